"""Attention on many devices: sharded by batch and heads, or context-parallel by tokens."""
