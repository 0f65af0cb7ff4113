"""Runs stored cases with PyTorch. Importing this package, `store` or `worker` needs only NumPy."""
