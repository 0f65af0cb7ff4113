"""Top-k on a TPU: estimated cycles of each method, beside the published measurements."""
