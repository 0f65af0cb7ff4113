"""The `ascend` backend.

A case becomes an `AttentionCall`. One of `flash`, `infer` and `fusion` turns that into its op's
arguments, repacking what it must, in NumPy alone. `torch_ops` or `c_ops` then makes the call.
"""
