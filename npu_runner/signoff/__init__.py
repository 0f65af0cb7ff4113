"""Signing off a model's port against a golden run; see docs/models/sign_off.md.

`cases`, `rounding`, `choices`, `names`, `observer`, `free` and `session` need only NumPy, and serve
a port in any framework. The others follow a PyTorch model.
"""
