"""Storing real calls as cases: `npu_runner.record` and `python -m npu_runner capture`."""
