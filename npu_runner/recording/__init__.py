"""`npu_runner.record`: a model's attention and router calls become stored cases."""
