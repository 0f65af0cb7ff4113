"""The delta rule on Hopper GPUs, in Pallas Mosaic GPU."""
