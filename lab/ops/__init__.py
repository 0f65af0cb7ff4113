"""The table of ops. docs/extending.md says how to add one."""

from lab.ops.attention import op as attention
from lab.ops.op import Op
from lab.ops.router import op as router

OPS: dict[str, Op] = {
    "attention": attention.OP,
    "router": router.OP,
}
