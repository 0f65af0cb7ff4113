"""What the top-k and router probes share."""
