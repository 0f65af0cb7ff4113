"""`top_k`, equal to `jax.lax.top_k` bit for bit."""
