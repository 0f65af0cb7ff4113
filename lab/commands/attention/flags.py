"""The flags that describe one attention case: those of Huawei's example program, and ours."""

import dataclasses
import secrets
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from lab import cases
from lab.commands.options import Sharp
from lab.commands.parameter_flags import TableFlags, flags_of, numbers
from npu_runner.core.signature import tensor
from npu_runner.ops.attention import ATTENTION

_LENGTHS = "or one for each sequence: 5,9,2"
_LENGTH = tensor("length", "B", "int32", scalar=True)
# Rows whose flag has a default or a meaning of the example program's, or follows from the sizes.
_OURS = ("window", "layout", "scale", "cu_seqlens_q", "cu_seqlens_kv")
if TYPE_CHECKING:
    _TableFlags = TableFlags
else:
    _TableFlags = flags_of(row for row in ATTENTION.options.values() if row.name not in _OURS)


@dataclasses.dataclass
class AttentionFlags(_TableFlags):
    batch: Annotated[int | None, Option("--B", help="Batch size. Default: 1.")] = None
    heads: Annotated[int, Option("--N1", help="Query heads.")] = 19
    kv_heads: Annotated[int, Option("--N2", help="KV heads; -1 is N1, or 1 if latent.")] = -1
    q_len: Annotated[str, Option("--S1", metavar="N", help=f"Query length, {_LENGTHS}.")] = "640"
    kv_len: Annotated[str, Option("--S2", metavar="N", help=f"Key length, {_LENGTHS}.")] = "1024"
    head_dim: Annotated[int, Option("--D", help="Head dim.")] = 128
    mask_mode: Annotated[
        int, Option("--mask", help="0 none, 1 or 3 causal, 2 upper triangle, 4 window.")
    ] = 0
    left: Annotated[int, Option("--wL", help="The window's left side; -1 is unbounded.")] = -1
    right: Annotated[int, Option("--wR", help="The window's right side; -1 is unbounded.")] = -1
    q_min: Annotated[float, Option("--qMin")] = -10.0
    q_max: Annotated[float, Option("--qMax")] = 10.0
    k_min: Annotated[float, Option("--kMin")] = -10.0
    k_max: Annotated[float, Option("--kMax")] = 10.0
    v_min: Annotated[float, Option("--vMin")] = -10.0
    v_max: Annotated[float, Option("--vMax")] = 10.0
    name: Annotated[str, Option(help="The case's name.")] = "test"
    seed: Annotated[int, Option(help="0 picks one at random.")] = 42

    normal: Annotated[bool, Option("--normal", help="Normal values, in place of the ranges.")] = (
        False
    )
    sharp: Sharp = False
    dtype: Annotated[str, Option(help="float16, bfloat16 or float32.")] = "float16"
    head_dim_v: Annotated[int | None, Option("--Dv", help="v's head dim. Default: D.")] = None
    layout: Annotated[str, Option(help="BNSD, BSND or TND.")] = "BNSD"
    block_size: Annotated[int, Option(help="Tokens in a page.")] = 128
    scale: Annotated[float, Option(help="0 is 1/sqrt(D).")] = 0.0
    dense_mask: Annotated[float | None, Option(help="A random mask that keeps this share.")] = None
    sinks: Annotated[bool, Option("--sinks", help="A random sink for each head.")] = False
    bias: Annotated[
        str | None, Option(metavar="AXES", help="A random bias with these of the axes BNQK.")
    ] = None
    alibi: Annotated[bool, Option("--alibi", help="ALiBi, with its usual slopes.")] = False
    segments: Annotated[int | None, Option(help="Documents packed into each sequence.")] = None
    tree: Annotated[bool, Option("--tree", help="The queries are a random draft tree.")] = False
    kv_dtype: Annotated[str | None, Option(help="An 8-bit cache: int8 or fp8.")] = None
    kv_scales: Annotated[
        str | None,
        Option(help="Its scales: one a tensor, head, channel (default), token or block."),
    ] = None
    rope_dim: Annotated[
        int | None, Option(help="Latent attention, with this many rotary dims, or 0.")
    ] = None
    indices: Annotated[
        int | None, Option(metavar="K", help="Latent attention to a random list of K keys a query.")
    ] = None
    lse: Annotated[
        bool | None, Option(help="Require the LSE. Default: judge it where a backend gives it.")
    ] = None
    grad: Annotated[bool, Option("--grad", help="Also compare gradients, and time them.")] = False
    lse_grad: Annotated[bool, Option("--lse-grad", help="--grad, also through the LSE.")] = False

    def recipe(self) -> cases.Recipe:
        """The checked case. No tensor is drawn yet."""
        ranges = (self.q_min, self.q_max), (self.k_min, self.k_max), (self.v_min, self.v_max)
        if self.sharp and (self.normal or set(ranges) != {(-10.0, 10.0)}):
            raise ValueError("--sharp draws its own values; leave out --normal and the ranges")
        given: dict[str, Any] = self.given()
        q_len, kv_len = _lengths("--S1", self.q_len), _lengths("--S2", self.kv_len)
        used = {key: given.pop(key) for key in ("seqused_q", "seqused_kv") if key in given}
        lists = [x for x in (q_len, kv_len, *used.values()) if isinstance(x, list)]
        batch = max(map(len, lists), default=1) if self.batch is None else self.batch
        sizes = {"--B": batch, "--N1": self.heads, "--D": self.head_dim}
        sizes |= {} if self.kv_heads == -1 else {"--N2": self.kv_heads}
        sizes |= {f: n for f, n in (("--S1", q_len), ("--S2", kv_len)) if isinstance(n, int)}
        for flag, value in sizes.items():
            if value < 1:
                raise ValueError(f"{flag} {value} must be 1 or more")
        return cases.attention(
            self.name,
            batch,
            self.heads,
            None if self.kv_heads == -1 else self.kv_heads,
            q_len,
            kv_len,
            self.head_dim,
            head_dim_v=self.head_dim_v,
            dtype=self.dtype,
            values=cases.Normal() if self.normal else [cases.ExampleUniform(*r) for r in ranges],
            sharp=self.sharp,
            seed=self.seed or 1 + secrets.randbelow(2**31 - 1),
            layout=self.layout,
            block_size=self.block_size,
            **{key: x * batch if len(x) == 1 else x for key, x in used.items()},
            scale=self.scale or None,
            causal=given.pop("causal", False) or self.mask_mode in (1, 3),
            window=self._window(),
            dense_mask=self.dense_mask,
            sinks=self.sinks,
            bias=self.bias,
            alibi_slopes=self.alibi,
            segment_ids=self.segments,
            tree_mask=self.tree,
            kv_dtype=self.kv_dtype,
            kv_scales=self.kv_scales,
            rope_dim=self.rope_dim,
            indices=self.indices,
            return_lse=self.lse,
            grad=self.grad,
            lse_grad=self.lse_grad,
            **given,
        )

    def _window(self) -> tuple[int | None, int | None] | None:
        if self.mask_mode not in range(5):
            raise ValueError(
                f"--mask {self.mask_mode} must be 0 (none), 1 or 3 (causal), 2 (upper triangle) "
                "or 4 (window)"
            )
        for flag, side in (("--wL", self.left), ("--wR", self.right)):
            if side < -1:
                raise ValueError(f"{flag} {side} must be 0 or more, or -1 for unbounded")
            if side != -1 and self.mask_mode != 4:
                raise ValueError(f"{flag} {side} needs --mask 4, not --mask {self.mask_mode}")
        if self.mask_mode == 2:
            return 0, None
        if self.left == self.right == -1:
            return None
        return None if self.left < 0 else self.left, None if self.right < 0 else self.right


def _lengths(flag: str, text: str) -> int | list[int]:
    return cast("int | list[int]", numbers(flag, text, _LENGTH))
