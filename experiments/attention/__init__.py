"""Attention on a GPU: its speed beside its peers, and its agreement with the reference."""
