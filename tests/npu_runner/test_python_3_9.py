"""What ruff's check of the syntax leaves out."""

import ast


def test_the_runner_is_python_3_9(repository):
    for path in (repository / "npu_runner").rglob("*.py"):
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
            assert "from __future__ import annotations" in ast.unparse(tree), path
