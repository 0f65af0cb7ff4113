"""Tensors from torch.save, msprobe and raw files."""

import subprocess

import ml_dtypes
import numpy as np
import pytest

from lab import runner_process
from lab.intake import arrays
from lab.intake.formats import Formats
from npu_runner.store import Store
from tests.lab.workbench import oplab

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
    found = arrays.read_tensors(paths, {"m.f": "f"}, Formats(), as_named=True)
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
