"""The `ascend` backend: the card, its errors and its timers. The ops' calls are in `ops`."""
