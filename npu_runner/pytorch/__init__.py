"""The PyTorch backends: `torch-cpu`, `torch-cuda` and users' functions."""
