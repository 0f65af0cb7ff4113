"""Public calls that no other table times."""
