"""The expert layer."""
