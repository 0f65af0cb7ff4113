"""top_k along the last axis."""
