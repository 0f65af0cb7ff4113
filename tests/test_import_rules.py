"""Which package may import which. Imports inside functions count too."""

import ast
import functools
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
JAX = {"jax", "jaxlib"}
PYTORCH = {"torch", "torch_npu", "cann_ops_transformer", "transformers"}
# These run on machines that have little else, so all that they may import is listed.
ONLY = {
    "pallas_fa": {"pallas_fa", "numpy", *JAX},
    "npu_runner": {"npu_runner", "numpy", "ml_dtypes", "safetensors", *PYTORCH},
    "scripts": set(),
}
NEVER = {
    "lab": {"experiments", "examples", "tests", *PYTORCH},
    "experiments": {"examples", "tests", *PYTORCH},
    "examples": {"lab", "npu_runner", "experiments", "tests", *PYTORCH},
}
# Files that are handed to the runner's Python, and never imported.
RUN_BY_THE_RUNNER = {
    "examples.port.kernels",
    "experiments.faults.torch_is_causal",
    "experiments.tiny_models",
    "experiments.pytorch_peers",
}


def imports_of(node, package="", at_load=False):
    """Dotted names. `at_load` leaves out what functions and type checkers import."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        parents = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
        module = ".".join(filter(None, [*parents, node.module]))
        yield from (f"{module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
        if isinstance(node.args[0], ast.Constant):
            yield node.args[0].value
    elif not (at_load and runs_later(node)):
        for child in ast.iter_child_nodes(node):
            yield from imports_of(child, package, at_load)


def runs_later(node):
    for_checkers = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
    return for_checkers or isinstance(node, ast.FunctionDef)


@functools.cache
def sources(folder):
    """Module name -> (syntax tree, package)."""
    found = {}
    for path in (ROOT / folder).rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        found[name] = ast.parse(path.read_bytes()), ".".join(parts[:-1])
    assert found, folder
    return found


@functools.cache
def needs_pytorch(name, seen=frozenset()):
    """Whether importing this name loads PyTorch, directly or through the runner's modules."""
    if name.split(".")[0] in PYTORCH:
        return True
    loaded = {module for module in sources("npu_runner") if f"{name}.".startswith(f"{module}.")}
    return any(
        needs_pytorch(imported, seen | loaded)
        for module in loaded - seen
        for imported in imports_of(*sources("npu_runner")[module], at_load=True)
    )


def is_allowed(folder, name):
    top = name.split(".")[0]
    if folder in ONLY:
        return top in ONLY[folder] or top in sys.stdlib_module_names
    return top not in NEVER[folder] and not needs_pytorch(name)


@pytest.mark.parametrize("folder", [*ONLY, *NEVER])
def test_a_package_imports_only_what_it_may(folder):
    broken = [
        f"{module} imports {name}"
        for module, source in sources(folder).items()
        for name in imports_of(*source)
        if not is_allowed(folder, name) and module not in RUN_BY_THE_RUNNER
    ]
    assert not broken


def test_the_reference_shares_no_code_with_the_kernels():
    modules = {name: source for name, source in sources("lab/ops").items() if ".reference" in name}
    assert {"lab.ops.attention.reference.head", "lab.ops.router.reference"} <= set(modules)
    used = {name for source in modules.values() for name in imports_of(*source)}
    assert not {name.split(".")[0] for name in used} & {"pallas_fa", "npu_runner", *JAX}
    assert all(".reference" in name for name in used if name.startswith("lab."))


@pytest.mark.parametrize(
    ("folder", "code"),
    [
        ("pallas_fa", "def f():\n    from lab import reference"),
        ("npu_runner", "import jax.numpy"),
        ("npu_runner", "importlib.import_module('pallas_fa')"),
        ("lab", "from npu_runner.pytorch import backend"),
        ("lab", "from npu_runner.pytorch.operands import Operands"),
    ],
)
def test_the_rules_catch_a_planted_import(folder, code):
    (name,) = imports_of(ast.parse(code))
    assert not is_allowed(folder, name)


def test_the_runner_is_python_3_9():
    for path in (ROOT / "npu_runner").rglob("*.py"):
        tree = ast.parse(path.read_bytes(), str(path), feature_version=(3, 9))
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        newer = [
            ast.unparse(call)
            for call in calls
            for keyword in call.keywords
            if (ast.unparse(call.func), keyword.arg) == ("zip", "strict")
            or keyword.arg in ("slots", "kw_only")
        ]
        assert not newer, path
        hints = (getattr(n, key, None) for n in ast.walk(tree) for key in ("annotation", "returns"))
        if any("|" in ast.unparse(hint) for hint in hints if hint):
            assert "__future__.annotations" in imports_of(tree), f"{path}: `X | None` needs it"
