"""Attention on a TPU: estimated cycles beside those of JAX's own kernels."""
