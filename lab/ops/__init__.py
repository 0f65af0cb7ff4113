"""The table of ops. docs/extending.md says how to add one."""

from lab.ops.attention.op import LATENT_OP
from lab.ops.attention.op import OP as ATTENTION
from lab.ops.op import Op
from lab.ops.router.op import OP as ROUTER


class _Ops(dict[str, Op]):
    def __missing__(self, name: str) -> Op:
        raise ValueError(f"op={name!r} must be one of {', '.join(self)}")


OPS = _Ops(attention=ATTENTION, latent_attention=LATENT_OP, router=ROUTER)
