"""Backends with planted faults, and the cases that expose them."""
