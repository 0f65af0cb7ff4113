"""The harness of the speed tables: ours and its peers on the same inputs, on one GPU, in one run.

case.py        what a script describes: cases, contenders and inputs
contest.py     compiles all of them side by side, then times them one at a time
report.py      rows, summaries and the table
worker.py      a process that may crash or hang, and the locks
on_jax.py      what such a process does for a JAX contender
on_torch.py    and for a PyTorch one, in the runner's Python
"""
