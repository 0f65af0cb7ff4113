"""Readers of the files that users bring: case lists, tensors and text dumps; see docs/cases.md."""
