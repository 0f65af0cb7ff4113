"""A user's own op: its reference runs when a case is made, and never again."""
