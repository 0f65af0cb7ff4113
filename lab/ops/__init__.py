"""The table of ops. docs/extending.md says how to add one."""

from lab.ops.attention.op import LATENT_OP
from lab.ops.attention.op import OP as ATTENTION
from lab.ops.custom.op import OP as CUSTOM
from lab.ops.matmul.op import OP as MATMUL
from lab.ops.op import Arguments, Op
from lab.ops.router.op import OP as ROUTER
from lab.ops.topk.op import OP as TOP_K


class _Ops(dict[str, Op]):
    def __missing__(self, name: str) -> Op:
        raise ValueError(f"op={name!r} must be one of {', '.join(self)}")


OPS = _Ops(
    attention=ATTENTION,
    latent_attention=LATENT_OP,
    router=ROUTER,
    top_k=TOP_K,
    matmul=MATMUL,
    custom=CUSTOM,
)


def op_of(name: str, params: Arguments, tensors: Arguments) -> Op:
    """The op with the names of this case's inputs and outputs, which a user's op takes from it."""
    op = OPS[name]
    return op.of_case(params, tensors) if op.of_case else op
