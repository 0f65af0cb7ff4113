"""Qwen3.5-MoE's text model in JAX."""
