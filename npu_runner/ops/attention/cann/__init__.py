"""An `AttentionCall` as the arguments of each of CANN's attention ops, in NumPy alone.

`flash`, `infer` and `fusion` each repack what their op cannot take.
"""
