"""Attention on Hopper GPUs, in Pallas Mosaic GPU. The backend is `passes`."""
