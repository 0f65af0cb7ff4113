"""What the probe of TPU attention is made of."""
