import json

import pytest

from lab import cases, cli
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
