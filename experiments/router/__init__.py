"""The router: its speed and agreement on a GPU, and its estimated cost on a TPU."""
