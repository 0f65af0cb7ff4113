import json

import numpy as np
import pytest

from lab import cases, cli
from lab.ops.custom.cases import Reference, from_reference
from npu_runner.store import Store

AWKWARD = """it's a "test" $HOME; `x` 数"""


@pytest.fixture
def awkward(tmp_path):
    """A folder whose name a careless shell command would break on."""
    (folder := tmp_path / AWKWARD).mkdir()
    return folder


@pytest.fixture
def make_store(awkward):
    def make(count):
        store = Store(awkward / "the store")
        cases.attention(f"-{AWKWARD}", 1, 2, 1, 5, 9, 16, dtype="bfloat16").write(store)
        for seed in range(1, count):
            cases.router(f"router {seed}", 3, 16, 2, seed=seed).write(store)
        return store

    return make


@pytest.fixture
def oplab(capsys):
    """Runs a command with --json. Returns its status, its rows and what it wrote as errors."""

    def run(*arguments):
        capsys.readouterr()
        status = cli.main([*map(str, arguments), "--json"])
        printed = capsys.readouterr()
        return status, json.loads(printed.out or "null"), printed.err

    return run


@pytest.fixture
def own_op(awkward):
    """A store with a user's op, and a file of its kernels that imports a package beside it."""
    (package := awkward / "code" / "parts").mkdir(parents=True)
    (package / "__init__.py").write_text("from .scale import SCALE")
    (package / "scale.py").write_text("SCALE = 2")
    (file := package.with_name("mine.py")).write_text(
        "import jax\nimport torch\nfrom parts import SCALE\n"
        "def on_torch(x): return torch.tanh(x) * SCALE\n"
        "def on_jax(x): return jax.numpy.tanh(x) * SCALE\n"
    )
    store, x = Store(awkward / "own"), np.linspace(-2, 2, 16, dtype=np.float32)
    from_reference("c", Reference(lambda x: 2 * np.tanh(x), "r"), {"x": x}, {}).write(store)
    return store, file, [f"--backends={file}:{name}" for name in ("on_jax", "on_torch")]
