"""What every backend shares. Needs only NumPy."""
