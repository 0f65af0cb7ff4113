"""Private JAX names and patches stay in pallas_fa/_jax_compat.py, and load only when needed."""

import ast
import subprocess
import sys

import pytest

SOURCES = ("pallas_fa", "lab", "npu_runner", "experiments", "examples", "scripts")
HOMES = ("pallas_fa/_jax_compat.py", "tests/jax_internals.py", "tests/pallas_fa/test_jax_compat.py")
NOT_JAX = {"_replace", "_asdict", "_fields", "_field_defaults", "_make", "_exit"}  # the stdlib's


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NOT_JAX


def imports(tree):
    """Pairs of a dotted name and the name that it is bound to."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield prefix + alias.name, alias.asname or alias.name.partition(".")[0]


def private_imports(tree):
    for name, _ in imports(tree):
        parts = name.split(".")
        # MLIR's bindings are what `plgpu.inline_mgpu` is written in.
        in_jaxlib = parts[0] == "jaxlib" and parts[1:2] != ["mlir"]
        if in_jaxlib or (parts[0] == "jax" and any(map(is_private, parts))):
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and str(node.value).startswith("jax._src"):
            yield node.value


def private_uses(tree):
    """In a file that imports JAX: another object's private attributes, and patches of JAX."""
    of_jax = {bound for name, bound in imports(tree) if name.startswith("jax")}

    def root(node):
        return ast.unparse(node).partition(".")[0]

    for node in ast.walk(tree) if of_jax else ():
        if isinstance(node, ast.Attribute):
            foreign = is_private(node.attr) and root(node) not in ("self", "cls", "super()")
            if foreign or (isinstance(node.ctx, ast.Store) and root(node) in of_jax):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call):
            patches = ast.unparse(node.func).endswith(("setattr", "patch.object"))
            if patches and root(node.args[0]) in of_jax:
                yield ast.unparse(node)
            yield from (each.arg for each in node.keywords if is_private(each.arg or ""))


@pytest.mark.parametrize("folder", [*SOURCES, "tests"])
def test_no_other_file_reaches_into_jax(repository, folder):
    found = []
    for path in (repository / folder).rglob("*.py"):
        if (name := path.relative_to(repository).as_posix()) not in HOMES:
            tree = ast.parse(path.read_bytes())
            uses = [*private_imports(tree), *(private_uses(tree) if folder in SOURCES else ())]
            found += [f"{name}: {use}" for use in uses]
    assert not found


@pytest.mark.parametrize(
    "code",
    [
        "from jax._src import core",
        "from jax.interpreters.mlir import _lowerings",
        "from jaxlib import xla_client",
        "importlib.import_module('jax._src.core')",
        "import jax\ncontext._get_tma_desc()",
        "import jax\nmgpu.FragmentedArray(_registers=x)",
        "from jax.experimental import pallas as pl\npl.when = mine",
        "import jax\nmock.patch.object(jax.lax, 'top_k')",
    ],
)
def test_a_planted_use_is_caught(code):
    tree = ast.parse(code)
    assert [*private_imports(tree), *private_uses(tree)]


def test_importing_the_library_loads_no_interpreter_and_no_kernel_compiler(repository):
    command = [sys.executable, "-c", "import sys, pallas_fa; print(*sys.modules)"]
    loaded = subprocess.run(command, cwd=repository, capture_output=True, text=True).stdout
    assert "pallas_fa._jax_compat" in loaded
    assert "thread_map" not in loaded and "jax.experimental.mosaic" not in loaded
