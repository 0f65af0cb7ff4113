"""Finding a user's function, in a file or in an installed module."""

from __future__ import annotations
import __future__

import ast
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from npu_runner.worker import Unavailable, one_line

# A package -> the framework whose arrays its functions take
FRAMEWORKS = {
    **dict.fromkeys(("torch", "torch_npu", "triton", "flash_attn", "xformers"), "torch"),
    **dict.fromkeys(("jax", "flax", "pallas_fa", "tokamax"), "jax"),
}


def from_module(module: str, name: str) -> Callable[..., object]:
    try:
        function = pkgutil.resolve_name(f"{module}:{name}")
    except AttributeError:
        function = None
    except Exception as error:
        raise Unavailable(f"{module} could not be imported: {one_line(error)}") from error
    if not callable(function):
        raise Unavailable(f"{module} has no function {name!r}")
    return function


def from_file(path: Path, name: str, framework: str | None = None) -> Callable[..., object]:
    sys.path.append(str(path.parent))  # last, so that no file beside it shadows a package
    module_name = "oplab_user_file" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        _execute(path, module, name, framework)
    except (Exception, SystemExit) as error:
        raise Unavailable(f"{path.name} could not be imported: {one_line(error)}") from error
    if not callable(function := getattr(module, name, None)):
        own = [k for k, x in vars(module).items() if getattr(x, "__module__", "") == module_name]
        raise Unavailable(
            f"{path.name} has no function {name!r}; it has: {', '.join(own) or 'none'}"
        )
    return function


def _execute(path: Path, module: ModuleType, name: str, framework: str | None) -> None:
    """Runs a file in `module`, for its function `name`.

    One file may hold a function for each framework, although no Python here has them all. So a
    statement is left out if it imports a missing framework that is not `framework`, or if it needs
    a name from such a statement.
    """
    left_out: dict[str, Exception] = {}
    source = path.read_bytes()  # a cached .pyc misses an edit made within the same second
    flags = compile(source, str(path), "exec", dont_inherit=True).co_flags
    flags &= __future__.annotations.compiler_flag
    for statement in ast.parse(source).body:
        code = compile(ast.Module([statement], []), str(path), "exec", flags, dont_inherit=True)
        try:
            exec(code, vars(module))
        except (ModuleNotFoundError, NameError) as error:
            if (cause := _excuse(error, framework, left_out)) is None:
                raise
            left_out |= dict.fromkeys(_names_bound(statement), cause)
    if name in left_out:
        raise left_out[name]


def _excuse(
    error: Exception, framework: str | None, left_out: dict[str, Exception]
) -> Exception | None:
    """The failed import of another framework that `error` comes from, if it does."""
    if isinstance(error, ModuleNotFoundError):
        return error if FRAMEWORKS.get(error.name or "", framework) != framework else None
    missing = re.match(r"name '(\w+)'", str(error))  # NameError.name needs Python 3.10
    return left_out.get(missing[1]) if missing else None


def _names_bound(statement: ast.stmt) -> list[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return [statement.name]
    nodes = list(ast.walk(statement))
    imported = [(x.asname or x.name).partition(".")[0] for x in nodes if isinstance(x, ast.alias)]
    return imported + [x.id for x in nodes if isinstance(x, ast.Name) and type(x.ctx) is ast.Store]
