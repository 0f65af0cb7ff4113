"""A hash of the code that a table measures. Comments, docstrings and formatting do not count."""

import ast
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

from experiments import EXPERIMENTS

ROOT = Path(__file__).parent.parent
_SUFFIXES = (".py", ".json", ".jsonl")
# These list and write tables, and decide no figure.
_PLUMBING = {"experiments", "experiments.tables"}


def fingerprint(name: str) -> str:
    digest = hashlib.sha256()
    for path in sorted(measured_files(name)):
        text = path.read_text("utf-8")
        content = _code(text) if path.suffix == ".py" else text
        digest.update(repr((path.relative_to(ROOT).as_posix(), content)).encode())
    return digest.hexdigest()[:16]


def measured_files(name: str) -> set[Path]:
    """Those that the experiment names, its script, and what that imports from this package."""
    files = set[Path]()
    for pattern in EXPERIMENTS[name].measures.split():
        for path in ROOT.glob(pattern):
            files.update(path.rglob("*") if path.is_dir() else [path])
    pending = [f"experiments.{EXPERIMENTS[name].script}"]
    while pending:
        if (path := source_of(pending.pop())).is_file() and path not in files:
            files.add(path)
            pending += set(_imports(path.read_text("utf-8"))) - _PLUMBING
    return {path for path in files if path.suffix in _SUFFIXES}


def source_of(module: str) -> Path:
    return ROOT.joinpath(*module.split(".")).with_suffix(".py")


@functools.cache
def _imports(source: str) -> list[str]:
    return [
        module
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("experiments")
        for module in (str(node.module), *(f"{node.module}.{each.name}" for each in node.names))
    ]


@functools.cache
def _code(source: str) -> str:
    return " ".join(_tokens(ast.parse(source)))


def _tokens(node: object) -> Iterator[str]:
    """Unlike `ast.dump` and `ast.unparse`, the same in every Python: empty fields are left out."""
    if isinstance(node, list):
        for each in node:
            yield from _tokens(each)
    elif not isinstance(node, ast.AST):
        yield ascii(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield f"{type(node).__name__}("
        for field, value in ast.iter_fields(node):
            if value is not None and (inner := list(_tokens(value))):
                yield from (field, *inner)
        yield ")"
