"""The list of ops. docs/extending.md says how to add one."""

from lab.ops.attention import listed_case
from lab.ops.attention import op as attention
from lab.ops.custom import op as custom
from lab.ops.matmul import op as matmul
from lab.ops.op import Op
from lab.ops.router import op as router
from lab.ops.topk import op as top_k

OPS: dict[str, Op] = {
    op.name: op
    for op in (attention.OP, attention.LATENT_OP, router.OP, top_k.OP, matmul.OP, custom.OP)
}
CASE_LISTS = (listed_case.READER,)
