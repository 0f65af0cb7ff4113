"""An op is known to its own folder and to the list of ops, and to nothing else."""

import ast

from npu_runner import ops


def test_generic_code_names_no_op(repository):
    # matmul and topk are also PyTorch's functions, which a recording follows.
    names = set(ops.OPS) - {"matmul"}
    folders = tuple(f"npu_runner.ops.{folder}" for folder in ops.FOLDERS)
    root = repository / "npu_runner"
    own = {root / "ops", root / "signoff"}  # a module's call is the op of the latter
    paths = [path for path in root.rglob("*.py") if not own & set(path.parents)]
    found = [
        f"{path.relative_to(root)}, line {node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if (isinstance(node, ast.Constant) and node.value in names)
        or (isinstance(node, ast.ImportFrom) and node.module.startswith(folders))
    ]
    assert paths and not found
