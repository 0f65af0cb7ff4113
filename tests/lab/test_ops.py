"""Checks that every op gets from its samples, on every backend. No test here names an op."""

import ast
import pkgutil
import shutil
import subprocess
import sys

import numpy as np
import pytest

from lab import backends, cases, runner_process, shrink
from lab.commands.op import has_command
from lab.ops import OPS, recipe
from npu_runner import ops as runner_ops
from npu_runner import worker
from npu_runner.store import Store
from tests.lab.workbench import oplab, put_run, store_of

BUILT_IN = {name: op for name, op in OPS.items() if op.inputs}
SAMPLES = {
    f"{name}-{sample}": (op, settings)
    for name, op in BUILT_IN.items()
    for sample, settings in op.samples.items()
}
SMALLEST = [f"{name}-{list(op.samples)[-1]}" for name, op in BUILT_IN.items()]
IMPORTED = {"imported": "file"}
each_sample = pytest.mark.parametrize("name", SAMPLES)
each_op = pytest.mark.parametrize("name", SMALLEST)


def made(name):
    op, settings = SAMPLES[name]
    return recipe.drawn(op, name, **settings)


def run_here(store, backend, names):
    make = pkgutil.resolve_name(backends.BACKENDS[backend].factory)
    worker.serve(store, backend, lambda: make(worker.Settings(1, 0)), names, lambda event: None)


def rows_of(store, backend):
    return oplab("compare", store.root, "--backends", backend, "--json").by("case")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Every sample, with the run of `xla`."""
    store = store_of(tmp_path_factory.mktemp("samples"), *map(made, SAMPLES))
    run_here(store, "xla", SAMPLES)
    return store


@pytest.fixture
def alone(store, name, tmp_path):
    """A store of one sample, and its right outputs."""
    shutil.copytree(store.case_dir(name), tmp_path / name)
    return Store(tmp_path), store.read_outputs(store.read_case(name), store.read_run(name, "xla"))


def test_the_store_and_the_lab_know_the_same_ops():
    assert {name: op.signature for name, op in OPS.items()} == runner_ops.OPS
    assert all(op.samples for op in BUILT_IN.values())


@each_sample
def test_xla_passes_and_gives_what_the_signature_says(name, alone):
    (store, outputs), case = alone, made(name)
    op, row = case.record, rows_of(alone[0], "xla")[name]
    assert (row["verdict"], row["reason"]) == ("pass", "") and row["gb_per_s"] > 0
    assert set(op.asked_for(cases.arguments_of(case, case.tensors))) <= outputs.keys()
    shapes = op.shapes(case.params | store.read_inputs(store.read_case(name)))
    assert all(outputs[key].shape == shapes[key] for key in shapes.keys() & outputs.keys())


@pytest.mark.parametrize(
    "backend",
    [
        *(pytest.param(f"pallas-{x}-interpret", marks=pytest.mark.slow) for x in ("gpu", "tpu")),
        *(pytest.param(x, marks=pytest.mark.gpu) for x in ("pallas-gpu", "cudnn", "torch-cuda")),
    ],
)
def test_a_backend_passes_or_refuses(backend, tmp_path):
    store = store_of(tmp_path, *map(made, SMALLEST if "interpret" in backend else SAMPLES))
    oplab("run", tmp_path, "--backends", backend, "--repeats=1")
    rows = rows_of(store, backend).values()
    assert [row["reason"] for row in rows if row["verdict"] not in ("pass", "unsupported")] == []
    assert any(row["ok"] for row in rows)


def test_pytorch_passes_from_a_packed_archive(store, tmp_path, runner_python):
    archive = tmp_path / "all.pyz"
    assert (
        oplab("pack", store.root, "-o", archive, "--backends=torch-cpu", "--repeats=1").status == 0
    )
    subprocess.run([runner_python, archive], cwd=tmp_path, env=runner_process.environment())
    oplab("merge", store.root, tmp_path / "all.runs.zip")
    rows = rows_of(store, "torch-cpu").values()
    assert all(row["ok"] or row["reason"] == f"{row['op']} has no PyTorch call" for row in rows), (
        rows
    )


@each_op
def test_the_files_of_a_case_are_added_as_that_case(name, alone, tmp_path):
    store, other = alone[0], Store(tmp_path / ".other")
    case = store.read_case(name)
    settings = [f"--set={key}={value!r}" for key, value in case.params.items()]
    files = [tmp_path / name / x for x in ("inputs.safetensors", "runs/xla/outputs.safetensors")]
    added = oplab("add", *files, "--name", name, "--store", other.root, *settings)
    assert added.status == 0, added.err
    assert other.read_case(name).inputs_sha256 == case.inputs_sha256
    assert rows_of(other, "imported")[name]["ok"]


@each_op
def test_each_output_is_required_judged_explained_and_drawn(name, alone):
    (store, outputs), case = alone, made(name)
    asked = case.record.asked_for(cases.arguments_of(case, case.tensors))
    for key in asked:
        rest = {other: x for other, x in outputs.items() if other != key}
        put_run(store, name, f"no {key}", rest or {"other": outputs[key]}, details=IMPORTED)
        put_run(store, name, f"wrong {key}", rest | {key: np.flip(outputs[key])})
    rows = oplab("compare", store.root, "--json").by("backend")
    for key in asked:
        assert rows[f"no {key}"]["verdict"] == rows[f"wrong {key}"]["verdict"] == "mismatch"
        assert f"it gave no {key}" in rows[f"no {key}"]["reason"]
    named = f"--backends=xla,no {asked[0]},wrong {asked[0]}"
    assert oplab("report", store.root, named).status == 1
    page = (store.root / "report.html").read_text("utf-8")
    assert f"<b>wrong {asked[0]}</b> {asked[0]}" in page and "<dt>Problem" in page
    explained = oplab("explain", store.root, "--json", named).rows
    assert [row["ok"] for row in explained] == [True, False, False]


@each_op
def test_a_crash_shrinks_to_a_small_case_that_runs(name, tmp_path):
    whole, failure = made(name), shrink.Failure("it always crashes")
    state = shrink.Shrunk(cases.from_tensors(name, whole.op, whole.inputs(), whole.params), failure)
    list(shrink.shrink(state, lambda recipe: failure, 60))
    assert state.finished and state.recipe.nbytes < whole.nbytes / 8
    run_here(store := store_of(tmp_path, state.recipe), "xla", [name])
    assert rows_of(store, "xla")[name]["verdict"] == "pass"


@each_op
def test_a_bad_input_is_refused_by_name(name):
    case = made(name)
    given = case.params | case.tensors
    bad = {"made_up": [1]}
    for key in case.record.inputs:
        tensor = given[key] if isinstance(given[key], np.ndarray) else case.inputs()[key]
        bad[key] = [None, tensor.astype(np.complex64), tensor.ravel()[0]]
    for key, values in bad.items():
        for value in values:
            with pytest.raises(ValueError, match=rf"\b{key}\b"):
                cases.from_tensors(name, case.op, given | {key: value})


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if has_command(op)])
def test_its_command_has_a_flag_for_each_axis(name, tmp_path):
    op = OPS[name]
    sample = next(iter(op.samples.values()))
    axis = next(key for key in sample if key in op.signature.axes and key.isalpha())
    flags = [f"--{axis}={sample[axis] // 2}", "--store", tmp_path, "--backends=reference"]
    assert oplab(name, *flags).status == 0 and name in oplab().out
    case = Store(tmp_path).read_case(name)
    assert (
        op.signature.sizes(case.params | Store(tmp_path).read_inputs(case))[axis]
        == sample[axis] // 2
    )
    assert oplab(name, *flags, f"--{axis}=0").status == 2


def test_making_a_case_opens_no_device(repository):
    """On a TPU, the process that opened it would keep every backend out."""
    script = "from tests.lab.test_ops import SAMPLES, made; list(map(made, SAMPLES))"
    variables = runner_process.environment(sys.executable) | {"JAX_PLATFORMS": "none of them"}
    subprocess.run([sys.executable, "-c", script], cwd=repository, env=variables, check=True)


GENERIC = "sweep expected explain shrink faults compare report intake remote backends commands"
# Huawei's example program and its plan, a model's capture, and the names of released flags
SPECIFIC = {"attention", "plan", "capture.py", "op.py"}


def test_generic_code_names_no_op(repository):
    # A recorded ATen call is a user's op, whatever its name.
    words, lab = BUILT_IN.keys() - {"matmul"}, repository / "lab"
    paths = [
        path for x in GENERIC.split() for path in (*lab.glob(f"{x}.py"), *lab.glob(f"{x}/**/*.py"))
    ]
    found = [
        f"{path.name}, line {node.lineno}"
        for path in paths
        if not SPECIFIC & set(path.relative_to(lab).parts)
        for node in ast.walk(ast.parse(path.read_bytes()))
        if (isinstance(node, ast.Constant) and node.value in words)
        or (isinstance(node, ast.ImportFrom) and words & set(node.module.split(".")))
    ]
    assert len(paths) > 40 and not found
