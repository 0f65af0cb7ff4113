"""Why attention outputs differ from the reference; `search.py` is the entry."""
