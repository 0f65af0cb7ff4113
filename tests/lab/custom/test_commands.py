"""A user's op from `oplab add` to the report, and how its arguments reach a backend."""

import json
import runpy
import sys

import numpy as np
import pytest

import lab
from lab import backends
from lab.backends import on_numpy
from npu_runner import worker
from npu_runner.core import loading
from npu_runner.ops.custom.function import Binding
from npu_runner.store import Run, Store
from tests.lab.workbench import oplab, put_run

OPS = """
import pathlib
import numpy as np

pathlib.Path("was-run").touch()

def norm(x, w, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w

def wrong_eps(a, b, epsilon):
    return norm(a, b, 100 * epsilon)

def hard_coded(x, w):
    return norm(x, w, 1e-6)

def stats(A, dout, window, axis=-1):
    return {"sum": (A * dout)[:, :window].sum(axis), "best": A.argmax(-1), "any": (A > 99).any()}

def stats_as_tuple(A, dout, window, axis):
    return *stats(A, dout, window, axis).values(), A

def no_best(A, dout, window, axis):
    return stats(A, dout, window, axis)["sum"]

def raises(x, w):
    return x @ w @ x[0]

def random(x, w):
    return x * np.random.rand()

def nothing(x, w):
    pass

def picky(x, w):
    print("checking")
    assert (x == x.astype("float16")).all()
    return x

def undefined(x, w):
    return x * np.nan
"""
ADD = ["add", "x.npz", "--store=S"]
NORM = [*ADD, "--op=ops.py:norm", "--set=eps=1e-6"]


@pytest.fixture
def x(tmp_path, monkeypatch):
    """In a folder with ops.py and x.npz."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "ops.py").write_text(OPS)
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(16, 64)) * np.logspace(-2.5, 1, 16)[:, None]).astype(np.float16)
    np.savez("x.npz", w=rng.normal(size=64).astype(np.float16), x=x)
    return x


def run_here(*functions):
    for entry in map(backends.resolve, functions):
        backend = on_numpy.Function(worker.Settings(2, 0, entry.options))
        worker.serve(Store("S"), entry.name, lambda b=backend: b, Store("S").case_names(), id)


def wanted():
    store = Store("S")
    return store.read_inputs(store.read_case("x"))["expected.out"]


@pytest.mark.parametrize(
    ("case", "op", "flags"),
    [
        ("norm", "rms_norm", ["--set=eps=1e-6"]),
        pytest.param("rope", "rope", [], marks=pytest.mark.slow),
    ],
)
def test_the_example_agrees_in_pallas_and_pytorch(x, case, op, flags, repository, runner_python):
    port = repository / "examples" / "port"
    runpy.run_path(port / "reference.py", run_name="__main__")
    flags = [*flags, f"--op={port}/reference.py:{op}", "--dtype=bfloat16", "--store=S"]
    assert oplab("add", f"{case}.npz", *flags)[::2] == (0, "")
    named = [f"--backends={port}/kernels.py:{op}_{kind}" for kind in ("pallas", "torch")]
    assert oplab("run", "S", *named, "--repeats=1").status == 0
    compared = oplab("compare", "S", "--strict", "--json")
    assert compared.status == 0, compared.out
    pallas, torch = compared.rows
    assert (pallas["timer"], pallas["time_us"]) == ("interpreter", None)
    assert torch["gb_per_s"] > 0 and torch["rows_judged"] == torch["rows"] > 0


def test_a_fault_is_judged_placed_and_reported_without_running_any_code(x, tmp_path):
    assert oplab(*NORM, "--json").rows[0]["result"] == "added"
    assert oplab(*NORM, "--json").rows[0]["result"] == "unchanged"
    run_here("ops.py:norm", "ops.py:wrong_eps", "ops.py:hard_coded")
    (tmp_path / "was-run").unlink()
    rows = oplab("compare", "S", "--json").by("backend")
    assert (rows["ops.py:norm"]["verdict"], rows["ops.py:norm"]["blind_to"]) == ("pass", [])
    assert rows["ops.py:wrong_eps"]["verdict"] == "mismatch"
    assert rows["ops.py:wrong_eps"]["notes"] == ["eps was passed as epsilon"]
    assert rows["ops.py:hard_coded"]["reason"].endswith("no argument eps, which this case uses")
    explained = oplab("explain", "S", "--backends=ops.py:wrong_eps").out
    assert "[rows-scaled]" in explained and "axis 0: positions 0-" in explained
    assert oplab("report", "S").status == 1
    report = (tmp_path / "S" / "report.md").read_text("utf-8")
    assert "ops.py:norm: x 16×64, w 64, float16, eps=1e-06" in report
    assert oplab("shrink", "S/x").status == 2
    assert not (tmp_path / "was-run").exists()
    files = [path for path in (tmp_path / "S" / "x").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}


def test_a_module_that_a_store_names_is_not_run(x):
    store = Store("S")
    case = lab.cases.router("r", 2, 8, 2).write(store)
    store.write_run(case, Run("numpy:save", "failed"))
    finished = oplab("shrink", "S/r")
    assert finished.status == 2 and "names code to run, never a store" in finished.err


def test_several_outputs_keep_the_users_names(x):
    np.savez("x.npz", A=x, dout=x)
    assert oplab(*ADD, "--op=ops.py:stats", "--set=window=5", "--set=axis=(0,1)").status == 0
    run_here("ops.py:stats", "ops.py:stats_as_tuple", "ops.py:no_best")
    rows = oplab("compare", "S", "--json").by("backend")
    assert list(rows["ops.py:stats"]["ratios"]) == ["sum", "best", "any"]
    assert rows["ops.py:stats"]["blind_to"][0] == "an all-zero any"
    assert rows["ops.py:stats_as_tuple"]["verdict"] == "pass"
    assert "out3 was not judged" in rows["ops.py:stats_as_tuple"]["notes"][0]
    assert rows["ops.py:no_best"]["reason"] == "it gave no best, any"
    assert oplab("report", "S").status == 1


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda out: out * 0.9, "scaled"),
        (lambda out: out + 1, "offset"),
        (lambda out: out * np.arange(1, 65), "columns-scaled"),
        (lambda out: out.astype(np.float16), "rounded-to-16-bits"),
        (lambda out: out * 0, "all-zero"),
        (lambda out: out[::-1], None),
        (lambda out: out[1:], None),
    ],
)
def test_explain_names_only_a_cause_that_fits(x, spoil, cause):
    oplab(*NORM, "--dtype=float32")
    put_run(Store("S"), "x", "mine", {"out": spoil(wanted())})
    (row,) = oplab("explain", "S", "--json").rows
    assert [each["name"] for each in row["causes"]] == [cause] * bool(cause)


def test_tolerances_replace_the_allowance_when_adding_or_comparing(x):
    def status(*flags):
        put_run(Store("S"), "x", "mine", {"out": wanted() * 1.05})
        return oplab("compare", "S", *flags).status

    oplab(*NORM)
    assert (status(), status("--rtol=0.04")) == (1, 1)
    assert (status("--rtol=0.06"), status("--atol=1")) == (0, 0)
    assert oplab("report", "S", "--rtol=0.06").status == 0
    assert (status("--atol=100", "--strict"), status("--rtol=nan")) == (1, 2)
    assert oplab(*NORM, "--rtol=0.06").status == 2
    oplab(*NORM, "--rtol=0.06", "--replace")
    assert (status(), status("--rtol=0.04")) == (0, 1)
    lab.cases.router("r", 2, 8, 2).write(Store("S"))
    assert "router has a rule of its own" in oplab("compare", "S", "--rtol=0.06").err


def test_outputs_from_elsewhere_are_runs(x):
    oplab(*NORM)
    np.save("y.npy", wanted().astype(np.float16))
    assert oplab("add", "y.npy", "--name=x", "--backend=npu", "--store=S").status == 0
    np.save("y.npy", wanted() + 1)
    assert oplab("add", "x.npz", "y.npy", *NORM[2:], "--rename=y=out").status == 0
    rows = oplab("compare", "S", "--json").by("backend")
    assert (rows["npu"]["verdict"], rows["imported"]["verdict"]) == ("pass", "mismatch")


def test_strict_expects_a_backend_only_on_the_cases_of_its_op(x):
    oplab(*NORM)
    assert oplab(*ADD, "--op=ops.py:picky", "--atol=0", "--name=copy", "--json").rows
    put_run(Store("S"), "x", "norm-kernel", {"out": wanted()})
    put_run(Store("S"), "copy", "copy-kernel", {"out": x})
    assert oplab("compare", "S", "--strict").status == 0
    oplab(*NORM, "--name=second")
    rows = oplab("compare", "S", "--strict", "--json").rows
    assert [(r["case"], r["backend"]) for r in rows if not r["ok"]] == [("second", "norm-kernel")]


def test_a_reference_of_nan_is_never_a_pass(x):
    oplab(*ADD, "--op=ops.py:undefined")
    put_run(Store("S"), "x", "mine", {"out": x})
    assert oplab("compare", "S", "--json").rows[0]["verdict"] == "unjudged"


@pytest.mark.parametrize("key", ["op.outputs", "op.arguments"])
def test_a_damaged_case_is_an_error_row(x, key, tmp_path):
    oplab(*NORM)
    put_run(Store("S"), "x", "mine", {"out": x})
    manifest = json.loads((path := tmp_path / "S/x/case.json").read_text())
    manifest["params"][key] = 3
    path.write_text(json.dumps(manifest))
    assert oplab("compare", "S", "--json").rows[0]["verdict"] == "error"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--op=ops.py:norm"], "needs eps, and x.npz holds w, x; give a constant as --set eps="),
        ([*NORM[3:], "--set=epsilon=1"], "takes (x, w, eps), and no 'epsilon'"),
        ([*NORM[3:], "--set=w=1"], "w is given both as a tensor and as a constant"),
        (["--op=ops.py:norm", "--set=eps={1}"], "eps={1} cannot be stored"),
        (["--op=ops.py:norm", "--set=eps"], "must be NAME=VALUE"),
        (["--op=ops.py:norm", "--set=eps=small"], "ops.py:norm, line 8, failed: "),
        ([*NORM[3:], "--scale=2"], "--scale does not apply here"),
        ([*NORM[3:], "--rtol=-1"], "rtol=-1.0 must be a finite number"),
        ([*NORM[3:], "--precision=int8"], "precision='int8' must be one of"),
        (["--op=ops.py:norm", "--set=eps=1", "--set=w=1", "--rename=w=y"], "'y' is neither an"),
        (["--op=ops.py:raises"], "ops.py:raises, line 26, failed: ValueError"),
        (["--op=ops.py:random"], "changes from call to call"),
        (["--op=ops.py:picky"], "failed: AssertionError, on inputs that were moved by one"),
        (["--op=ops.py:nothing"], "returned nothing"),
        (["--op=ops.py:absent"], "ops.py has no function 'absent'"),
        (["--op=absent.py:norm"], "there is no file absent.py"),
        (["--op=ops.py"], "or FILE.py:FUNCTION"),
        (["--op=matmul", "--rtol=1"], "--rtol does not apply here"),
        ([], "--op FILE.py:FUNCTION"),
    ],
)
def test_bad_input_names_its_cause_and_stores_nothing(x, flags, message, tmp_path):
    finished = oplab(*ADD, *flags)
    assert finished.status == 2 and message in " ".join(finished.err.split())
    assert not (tmp_path / "S").exists()


def built_in(*arguments, **keywords):
    if keywords:
        raise TypeError("no keywords")
    return arguments


@pytest.mark.parametrize(
    ("function", "got"),
    [
        (lambda w, eps, x: (x, w, eps), "XWE"),
        (lambda a, b, c: (a, b, c), "XWE"),
        (lambda w, y, /, *, eps: (w, y, eps), "XWE"),
        (lambda a, eps, b, unused=0: (a, b, eps), "XWE"),
        (lambda a, *, w, eps: (a, w, eps), "XWE"),
        (lambda *tensors, eps: (*tensors, eps), "XWE"),
        (lambda x, **rest: (x, rest["w"], rest["eps"]), "XWE"),
        (lambda *tensors, **rest: (*tensors, rest["eps"]), "XWE"),
        (built_in, "XEW"),
    ],
)
def test_every_argument_reaches_the_function(function, got):
    binding = Binding(function, "f", ["x", "eps", "w"], {"x", "w"})
    assert "".join(binding({"x": "X", "eps": "E", "w": "W"})) == got


def test_a_function_that_needs_more_arguments_is_refused():
    with pytest.raises(worker.Unsupported, match="missing a required argument: 'bias'"):
        Binding(lambda x, bias: x, "f", ["x"], {"x"})


def test_only_another_frameworks_statements_are_left_out(x, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xformers", None)
    (path := tmp_path / "both.py").write_text(
        "from __future__ import annotations\nimport xformers as xf\nSCALE = xf.scale\n"
        "@xf.jit\ndef theirs(x): ...\ndef ours(x: Undefined): return x + 1\n"
    )
    assert loading.from_file(path, "ours", "jax")(1) == 2
    for name, framework in (("theirs", "jax"), ("ours", "torch")):
        with pytest.raises(worker.Unavailable, match="xformers"):
            loading.from_file(path, name, framework)
    path.write_text("typo\ndef ours(x): ...")
    with pytest.raises(worker.Unavailable, match="'typo' is not defined"):
        loading.from_file(path, "ours", "jax")


def test_a_modules_framework_is_known_or_asked_for():
    assert backends.resolve("torch.nn.functional:silu").factory == backends.RUNNER
    assert "on_jax" in backends.resolve("jax:nn.silu").factory
    with pytest.raises(ValueError, match=r"name a file as mine\.py:f"):
        backends.resolve("mine:f")
    assert backends.resolve("mine:f", "torch").options["module"] == "mine"


def test_check_op_copies_the_inputs_and_wants_every_output():
    def both(x, scale=2.0):
        return x * scale, x.argmax(-1)

    def in_place(y, scale):
        y *= scale
        return y, y.argmax(-1)

    x = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
    assert list(lab.check_op(in_place, both, x, scale=np.float32(3)).ratios) == ["out0", "out1"]
    with pytest.raises(AssertionError, match="it gave no out1"):
        lab.check_op(x * 2, both, x)
    with pytest.raises(AssertionError, match=r"out0 has shape \(8, 4\)"):
        lab.check_op((x.T, x.argmax(-1)), both, x=x)
    with pytest.raises(ValueError, match="x was not given"):
        lab.check_op(x, both)
