"""What the lab's tests share: the command in this process, and small stored cases."""

import contextlib
import io
import json
from pathlib import Path
from typing import NamedTuple

from lab import cases, cli, expected
from lab.compare.rows import compare_case
from npu_runner.store import Run, Store

KERNELS = Path(__file__).parent / "kernels"


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return json.loads(self.out)

    def by(self, key):
        return {row[key]: row for row in self.rows}


def oplab(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main([str(argument) for argument in arguments])
    return Finished(status, out.getvalue(), err.getvalue())


def kernel(function, file="with_numpy"):
    return f"{KERNELS / file}.py:{function}"


def small(name="small", q_len=24, **options):
    return cases.attention(name, 1, 2, 1, q_len, 40, 16, **options)


def store_of(folder, *recipes):
    store = Store(folder)
    for recipe in recipes:
        recipe.write(store)
    return store


def honest_outputs(store, name):
    """The reference's result, rounded once."""
    case = store.read_case(name)
    inputs = store.read_inputs(case)
    exact = expected.compute(case, inputs, sample_rows=0)
    dtype = inputs["q" if "q" in inputs else "logits"].dtype
    dtypes = {"lse": "float32", "dsinks": "float32", "indices": "int32"}
    return {key: x.astype(dtypes.get(key, dtype)) for key, x in exact.items() if "." not in key}


def put_run(store, name, backend, outputs=None, **fields):
    outputs = honest_outputs(store, name) if outputs is None else outputs
    return store.write_run(store.read_case(name), Run(backend, "ok", **fields), outputs)


def blamed(path, port="port"):
    """The modules at which a replayed port fails."""
    store = Store(path)
    rows = (compare_case(store, name, [port])[0] for name in store.case_names())
    return {row["module"] for row in rows if not row["ok"]}


SHADOWED = ("jax", "numpy", "torch", "json", "typing", "typer", "argparse", "pallas_fa", "absl")


def plant(folder, *modules):
    for module in modules:
        (folder / f"{module}.py").write_text(f"open({str(folder / 'was-run')!r}, 'w')\n")
