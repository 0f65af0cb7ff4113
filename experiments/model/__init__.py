"""A whole model's speed."""
