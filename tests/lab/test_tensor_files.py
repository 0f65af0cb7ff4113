"""Tensors from torch.save, msprobe and raw files."""

import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from lab import runner_process
from lab.commands.options import parse_settings
from lab.intake import arrays
from lab.intake.formats import Formats
from npu_runner.store import Store
from tests.lab.workbench import honest_outputs, oplab, small, store_of

SAVE = """
import pathlib, torch
x = (torch.arange(12.0).reshape(3, 4) / 8).bfloat16()
dump = {"input.0": x, "input.2": x[1], "kwargs.bias": x[2], "output.0": x * x[1] + x[2]}
for name, value in dump.items():
    torch.save(value, f"NPU.npu_affine.0.forward.{name}.pt")
nested = {"f": x.to(torch.float8_e4m3fn)}
torch.save({"t": x.T, "p": torch.nn.Parameter(x), "m": nested, "eps": 0.1}, "dict.pt")
torch.save((x, torch.tensor(3)), "tuple.PTH", _use_new_zipfile_serialization=False)
torch.save(x, "alone.pt")

class Touch:
    def __reduce__(self):
        return pathlib.Path.touch, (pathlib.Path("was-run").absolute(),)

torch.save({"x": x, "y": Touch()}, "code.pt")
pathlib.Path("cut.pt").write_bytes(pathlib.Path("dict.pt").read_bytes()[:300])
"""
X = (np.arange(12).reshape(3, 4) / 8).astype(ml_dtypes.bfloat16)


@pytest.fixture(scope="module")
def saved(runner_python, tmp_path_factory):
    folder, variables = tmp_path_factory.mktemp("pt"), runner_process.environment()
    subprocess.run([runner_python, "-c", SAVE], cwd=folder, env=variables, check=True)
    return folder


def test_an_msprobe_dump_is_a_case_and_a_run(saved, tmp_path):
    (tmp_path / "op.py").write_text("def affine(x, bias, w):\n    return x * w + bias")
    flags = [f"--op={tmp_path}/op.py:affine", "--name=c", "--backend=npu", "--store", tmp_path]
    assert oplab("add", *saved.glob("NPU.*"), *flags).status == 0
    store = Store(tmp_path)
    assert store.read_inputs(store.read_case("c"))["w"].tobytes() == X[1].tobytes()
    assert oplab("compare", tmp_path, "--json").by("backend")["npu"]["verdict"] == "pass"


def test_what_torch_save_writes_is_read_bit_for_bit(saved, capsys):
    paths = [saved / name for name in ("dict.pt", "tuple.PTH", "alone.pt")]
    found = arrays.read_tensors(paths, {"m.f": "f"}, Formats(), "custom")
    wanted = {"t": X.T, "p": X, "f": X.astype(ml_dtypes.float8_e4m3fn), "alone": X}
    wanted |= {"input.0": X, "input.1": np.array(3)}
    assert {n: (x.dtype, x.tolist()) for n, x in found.items()} == {
        n: (x.dtype, x.tolist()) for n, x in wanted.items()
    }
    assert "left out: eps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("code.pt", "only tensors are read"),
        pytest.param("cut.pt", "truncated", marks=pytest.mark.slow),
    ],
)
def test_a_bad_pt_file_is_refused_and_runs_nothing(saved, name, message, tmp_path):
    finished = oplab("add", saved / name, "--store", tmp_path)
    assert finished.status == 2 and message in finished.err and name in finished.err
    assert not (saved / "was-run").exists()


@pytest.fixture
def raw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X.tofile("a.bin")
    X.T.tofile("b.BIN")
    np.savez("fp8.npz", X.astype(ml_dtypes.float8_e4m3fn))
    (tmp_path / "op.py").write_text("def f(x):\n    return -x")
    return Store("oplab-store")


def test_raw_files_take_shapes_and_dtypes(raw):
    assert (
        oplab("add", "a.bin", "b.BIN", "--shape=3,4", "--shape=b=[4x3]", "--dtype=bf16").status == 0
    )
    case = raw.read_case("a")
    assert case.op == "matmul" and (raw.read_inputs(case)["b"] == X.T).all()
    (X @ X.T).astype(np.float32).tofile("out.bin")
    assert oplab("add", "out.bin", "--shape=3,3", "--dtype=out=float32", "--name=a").status == 0
    assert oplab("compare", raw.root).status == 0


def test_fp8_from_numpy_needs_its_name(raw):
    assert "say which, as in --dtype" in oplab("add", "fp8.npz", "--op=op.py:f").err
    assert oplab("add", "fp8.npz", "--op=op.py:f", "--dtype=fp8").status == 0
    assert (raw.read_inputs(raw.read_case("fp8"))["expected.out"] == -X.astype(float)).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a.bin"], "needs a shape and a dtype"),
        (["a.bin", "--shape=3,4", "--dtype=float32"], "has 24 bytes, and float32 [3, 4] takes 48"),
        (["a.bin", "--shape=3,-1", "--dtype=bf16"], "must be whole numbers"),
        (["a.bin", "--shape=3,4", "--shape=4,3", "--dtype=bf16"], "--shape is given twice"),
        (["a.bin", "--shape=12", "--dtype=bf16", "--dtype=c=int8"], "--dtype names 'c'"),
        (["a.bin", "--shape=12", "--dtype=int4"], "dtype='int4' must be"),
        (["fp8.npz", "--dtype=fp8", "--shape=12"], "--shape is only for .bin files"),
    ],
)
def test_a_wrong_description_is_refused(raw, flags, message):
    finished = oplab("add", *flags)
    assert finished.status == 2 and message in finished.err


def save_dump(**named):
    """As msprobe names its files, and with _ for each dot."""
    for name, array in named.items():
        np.save(f"NPU.op.0.{name.replace('_', '.')}.npy", array)
    return [f"NPU.op.0.{name.replace('_', '.')}.npy" for name in named]


def test_msprobes_backward_files_are_cotangents_and_gradients(raw):
    store = store_of("made", small(grad=True))
    given, right = small(grad=True).inputs(), honest_outputs(store, "small")
    files = save_dump(
        **{f"forward_input_{n}": given[x] for n, x in enumerate("qkv")},
        **{f"backward_output_{n}": right[f"d{x}"] for n, x in enumerate("qkv")},
        forward_output_0=right["out"],
        backward_input_0=given["dout"],
    )
    assert oplab("add", *files, "--name=c", "--op=attention").status == 0
    assert (raw.read_inputs(raw.read_case("c"))["dout"] == given["dout"]).all()
    (row,) = oplab("compare", raw.root, "--json").rows
    assert row["verdict"] == "pass" and set(row["ratios"]) == {"out", "dq", "dk", "dv"}


def test_msprobes_lists_and_the_backward_pass_of_ones_own_op(raw):
    Path("op.py").write_text(
        "def forward(x, w, b_0, b_1):\n    return x * w + b_0 - b_1\n"
        "def backward(dout, x, w):\n    return dout * w, dout * x"
    )
    x, w, dout = np.random.default_rng(0).normal(size=(3, 4, 8)).astype(np.float32)
    inputs = save_dump(forward_input_0=x, forward_kwargs_w_0=w)
    pair = save_dump(forward_kwargs_b_0=x, forward_kwargs_b_1=w, forward_output_0_0=x * w + x - w)
    back = save_dump(backward_input_0=dout, backward_output_0=dout * w, backward_output_2=dout * x)
    assert oplab("add", *inputs, *pair, "--op=op.py:forward", "--name=f").status == 0
    assert oplab("add", *inputs, *back, "--op=op.py:backward", "--name=b").status == 0
    assert [row["verdict"] for row in oplab("compare", raw.root, "--json").rows] == ["pass"] * 2
    refused = oplab("add", *inputs, *pair, back[1], "--op=op.py:forward", "--name=g")
    assert refused.status == 2 and "'gradient.0' is neither" in refused.err


BITS = (X - 0.5).view(np.int16)


@pytest.mark.parametrize(
    ("x", "other", "stored"),
    [
        (np.int16([0, 3, -1, 2]), X.astype(np.float32), "int16"),
        (np.zeros(4, np.int16), X.astype(np.float32), "int16"),
        (np.uint16([7, 3, 900]), BITS, "uint16"),
        (BITS, X.astype(np.float32), "bfloat16"),
        (np.int16([20000, 15000]), X.astype(np.float32), None),
        (np.uint16([5, 50256, 17000, 31]), BITS, None),
    ],
)
def test_a_dtype_with_no_name_spares_indices(raw, x, other, stored):
    Path("op.py").write_text("def f(x, other):\n    return other.sum() + x")
    np.savez("t.npz", x=x, other=other)
    finished = oplab("add", "t.npz", "--op=op.py:f", "--dtype=bf16")
    if stored is None:
        assert finished.status == 2 and f"--dtype x={x.dtype} or" in finished.err
        assert (
            oplab("add", "t.npz", "--op=op.py:f", "--dtype=bf16", f"--dtype=x={x.dtype}").status
            == 0
        )
    inputs = raw.read_inputs(raw.read_case("t"))
    assert (inputs["x"].dtype.name, inputs["other"].dtype) == (stored or x.dtype.name, X.dtype)
    assert inputs["x"].tobytes() == x.tobytes()


def test_an_index_that_is_a_result_stays_one(raw):
    Path("op.py").write_text("def f(x):\n    return x.argmax(-1)")
    np.savez("t.npz", x=X.astype(np.float32), out=np.int16([3, 3, 3]))
    assert oplab("add", "t.npz", "--op=op.py:f", "--dtype=bf16").status == 0
    assert oplab("compare", raw.root).status == 0


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("FALSE", False), ("True", True), ("null", None), ("(TRUE, false)", (True, False))),
        *(
            ("-INF", -np.inf),
            ("Infinity", np.inf),
            ("1E-6", 1e-6),
            ("tanh", "tanh"),
            ("'no'", "no"),
        ),
    ],
)
def test_a_constant_is_read_in_any_letter_case(text, value):
    assert repr(parse_settings([f"x={text}"])) == repr({"x": value})


def test_a_word_that_may_be_a_switch_is_refused():
    with pytest.raises(ValueError, match="write true or false"):
        parse_settings(["flip=Off"])


def test_a_case_is_stale_once_its_reference_is_edited(raw):
    def verdict():
        return oplab("compare", raw.root, "--json").rows[0]["verdict"]

    Path("op.py").write_text("from part_of_op import sign\ndef f(x):\n    return sign * x")
    Path("part_of_op.py").write_text("sign = -1")
    np.savez("t.npz", x=X, out=-X)
    for file in (Path("op.py"), Path("part_of_op.py")):
        assert oplab("add", "t.npz", "--op=op.py:f").status == 0 and verdict() == "pass"
        file.write_text(file.read_text() + "  # edited")
        assert verdict() == "stale"
    Path("part_of_op.py").unlink()
    assert verdict() == "pass"
