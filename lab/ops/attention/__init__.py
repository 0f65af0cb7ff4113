"""All that the lab knows about attention; `op.py` ties it together."""
