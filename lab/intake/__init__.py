"""Readers of users' files: case lists, tensors and text dumps; see docs/check/add.md."""
