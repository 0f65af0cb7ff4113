"""The table of ops. docs/extending.md says how to add one."""

from lab.ops import attention, router
from lab.ops.op import Op

OPS: dict[str, Op] = {
    "attention": attention.OP,
    "router": router.OP,
}
