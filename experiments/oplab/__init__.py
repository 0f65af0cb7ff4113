"""The `oplab` command itself: how `compare` scales, and what `doctor` finds."""
