"""What the attention benchmarks share: their workloads, the contenders, and the timer."""
