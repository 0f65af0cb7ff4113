"""One module for each `oplab` command, with a typer function named `command`.

It returns the exit status (None is 0) and raises ValueError for bad input.
"""
