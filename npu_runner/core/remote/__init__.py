"""The far side of `oplab run --host` and `oplab pack`. Needs only NumPy."""
