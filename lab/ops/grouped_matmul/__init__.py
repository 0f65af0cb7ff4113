"""Consecutive groups of rows, each times its own matrix. The expert layer builds on this folder."""
