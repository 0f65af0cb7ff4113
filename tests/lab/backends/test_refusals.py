"""An option that joins the table is refused by every backend that has not been taught it."""

import pkgutil
import subprocess
from types import SimpleNamespace

import jax
import pytest

import pallas_fa
from lab import backends
from lab.backends import on_jax
from lab.ops import OPS as RECORDS
from lab.ops import recipe
from lab.ops.attention.cudnn import fused
from npu_runner import worker
from npu_runner.ascend import backend as ascend
from npu_runner.core.signature import Option
from npu_runner.ops import OPS
from npu_runner.store import Store
from tests.lab.workbench import kernel

ADD_ROW = """
import sys
from npu_runner import cli
from npu_runner.ops import OPS
from npu_runner.core.signature import Option
for op in OPS.values():
    op.options["made_up"] = Option("made_up", "float", default=1.0)
cli.main(sys.argv[1:])
"""
FUNCTIONS = [kernel(name, "with_frameworks") for name in ("in_jax", "in_torch")]


@pytest.fixture
def store(tmp_path, monkeypatch):
    store = Store(tmp_path / "store")
    for name, op in RECORDS.items():
        for sample in list(op.samples.values())[-1:]:
            made = recipe.drawn(op, name, **sample)
            store.write_case(name, name, made.params | {"made_up": 2.0}, made.inputs())
    for op in OPS.values():
        monkeypatch.setitem(op.options, "made_up", Option("made_up", "float", default=1.0))
    return store


@pytest.fixture
def every_device(monkeypatch):
    monkeypatch.setattr(on_jax, "_open_device", lambda *_: jax.devices("cpu")[0])
    monkeypatch.setattr(pallas_fa.backends, "available", lambda _: True)
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 9)
    monkeypatch.setattr(ascend, "Runtime", lambda _: SimpleNamespace(name="950", versions={}))


# torch-cuda is torch-cpu's class on another device.
@pytest.mark.parametrize("name", sorted({*backends.BACKENDS, *FUNCTIONS} - {"torch-cuda"}))
def test_a_made_up_option_is_refused(name, store, every_device, runner_python, repository):
    entry = backends.resolve(name)
    if entry.factory == backends.RUNNER and name != "ascend":
        options = [f"--option={key}={value}" for key, value in entry.options.items()]
        arguments = ["--store", store.root, "--backend", entry.name, *options]
        subprocess.run([runner_python, "-c", ADD_ROW, *arguments], cwd=repository, check=True)
    else:
        make = ascend.AscendBackend if name == "ascend" else pkgutil.resolve_name(entry.factory)
        settings = worker.Settings(options={"abi": "A", **entry.options})
        worker.serve(store, entry.name, lambda: make(settings), store.case_names(), print)
    for case in store.case_names():
        run = store.read_run(case, entry.name)
        assert run.status == ("failed" if name == backends.REFERENCE else "unsupported")
        reasons = "made_up", f"has no {case}", "no PyTorch call", f"{case} needs torch_npu"
        assert any(reason in run.reason for reason in reasons)
