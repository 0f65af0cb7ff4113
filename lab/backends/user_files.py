"""Which framework a user's function is written in and which files it needs, without running it."""

import ast
from collections.abc import Iterator
from pathlib import Path

from npu_runner.core.loading import FRAMEWORKS
from npu_runner.core.sources import changed, source_hash
from npu_runner.store import Case

REFERENCE_FILES = "reference_files"  # in a case's source: each absolute path's hash
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def framework_of(path: Path, function: str) -> str:
    """ "jax", "torch" or "numpy": what the function uses, or else what its file imports."""
    tree = _parse(path)
    imported = _imports(tree, path, {path})
    everywhere = set().union(*imported.values())
    if len(everywhere) < 2:
        return everywhere.pop() if everywhere else "numpy"
    definitions: dict[str, ast.AST] = {}
    for node in tree.body:
        if isinstance(node, _DEFINITIONS):
            definitions[node.name] = node
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            definitions[node.targets[0].id] = node
    reached, waiting = {function}, [function]
    while waiting:
        if definition := definitions.get(waiting.pop()):
            names = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
            waiting += names - reached
            reached |= names
    used = set().union(*(imported.get(name, ()) for name in reached))
    if len(used) > 1:
        raise ValueError(
            f"{path.name}:{function} uses both JAX and PyTorch; say which arrays it takes with "
            "--option framework=jax or --option framework=torch"
        )
    return used.pop() if used else "numpy"


def local_sources(main: Path) -> list[Path]:
    """`main`, then the modules and whole packages beside it that it imports, however indirectly."""
    found = [main]
    for path in found:
        for node in ast.walk(_parse(path)):
            for _, package in _imported(node):
                beside = [main.with_name(f"{package}.py"), *main.with_name(package).rglob("*.py")]
                found += sorted(file for file in beside if file.is_file() and file not in found)
    return found


def fingerprint(reference: Path) -> dict[str, dict[str, str]]:
    """For the source of a case whose results the code in this file gave."""
    files = local_sources(reference.expanduser().absolute())
    return {REFERENCE_FILES: {str(path): source_hash(path) for path in files}}


def edited_reference(case: Case) -> list[str]:
    """The files of the case's reference that are here, and differ from those that made it."""
    hashes = case.source.get(REFERENCE_FILES)
    return [Path(x).name for x in changed(Path(), hashes)] if isinstance(hashes, dict) else []


def _imported(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that an import statement binds, and the top-level package that it is from."""
    for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
        package = (getattr(node, "module", None) or alias.name).partition(".")[0]
        yield alias.asname or alias.name.partition(".")[0], package


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise ValueError(f"cannot read the backend's file {path}: {error.strerror}") from error
    except SyntaxError as error:
        raise ValueError(f"{path}, line {error.lineno}: {error.msg}") from error


def _imports(tree: ast.Module, path: Path, seen: set[Path]) -> dict[str, set[str]]:
    """Each imported name -> its frameworks, following modules that lie beside the file."""
    found: dict[str, set[str]] = {}
    for node in ast.walk(tree):
        for name, package in _imported(node):
            frameworks = found.setdefault(name, set())
            sibling = path.with_name(f"{package}.py")
            if package in FRAMEWORKS:
                frameworks.add(FRAMEWORKS[package])
            elif sibling not in seen and sibling.is_file():
                frameworks.update(*_imports(_parse(sibling), sibling, seen | {sibling}).values())
    return found
