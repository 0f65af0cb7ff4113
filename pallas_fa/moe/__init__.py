"""The expert layer of a mixture of experts, and the grouped matmul that it is made of."""
