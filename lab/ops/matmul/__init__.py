"""The matrix product, accumulated in float32."""
