"""Verdicts, differences and timings from what a store holds. Nothing here needs a device."""
