"""All that the lab knows about the router; `op.py` ties it together."""
