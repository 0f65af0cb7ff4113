import torch
from torch import Tensor

OP_CALLED = "torch.matmul"
# By default cuBLAS may add split-K partial sums in 16 bits.
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b)
