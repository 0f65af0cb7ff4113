"""The flags that describe one attention case: those of Huawei's example program, and ours."""

import dataclasses
import secrets
from typing import Annotated, Any

from typer import Option

from lab import cases

_LENGTHS = "or one for each sequence: 5,9,2"


@dataclasses.dataclass
class AttentionFlags:
    batch: Annotated[int | None, Option("--B", help="Batch size. Default: 1.")] = None
    heads: Annotated[int, Option("--N1", help="Query heads.")] = 19
    kv_heads: Annotated[int, Option("--N2", help="Key heads; -1 is N1.")] = -1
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
    dtype: Annotated[str, Option(help="float16, bfloat16 or float32.")] = "float16"
    head_dim_v: Annotated[int | None, Option("--Dv", help="v's head dim. Default: D.")] = None
    layout: Annotated[str, Option(help="BNSD, BSND or TND.")] = "BNSD"
    layout_kv: Annotated[str | None, Option(help="Also PA_BBND, PA_BNBD, PA_NZ, PA_NZ_TOKENS.")] = (
        None
    )
    layout_out: str | None = None
    block_size: Annotated[int, Option(help="Tokens in a page.")] = 128
    seqused_q: Annotated[str | None, Option(metavar="N,N", help="Real lengths within S1.")] = None
    seqused_kv: Annotated[str | None, Option(metavar="N,N", help="Real lengths within S2.")] = None
    scale: Annotated[float, Option(help="0 is 1/sqrt(D).")] = 0.0
    causal: Annotated[bool, Option("--causal", help="Causal, on top of --mask.")] = False
    q_offset: Annotated[str | None, Option(metavar="N", help="Query 0's key; 0 is top-left.")] = (
        None
    )
    prefix: Annotated[str | None, Option(metavar="N", help="Keys that every query sees.")] = None
    dense_mask: Annotated[float | None, Option(help="A random mask that keeps this share.")] = None
    sinks: Annotated[bool, Option("--sinks", help="A random sink for each head.")] = False
    softcap: float | None = None
    lse: Annotated[bool, Option(help="Return and compare the LSE.")] = True
    grad: Annotated[bool, Option("--grad", help="Also compare gradients, and time them.")] = False
    lse_grad: Annotated[bool, Option("--lse-grad", help="--grad, also through the LSE.")] = False
    deterministic: Annotated[bool, Option("--deterministic")] = False

    def recipe(self) -> cases.Recipe:
        """The checked case. No tensor is drawn yet."""
        ranges = (self.q_min, self.q_max), (self.k_min, self.k_max), (self.v_min, self.v_max)
        q_len, kv_len = _numbers("--S1", self.q_len), _numbers("--S2", self.kv_len)
        used = {
            f"seqused_{side}": _numbers(f"--seqused-{side}", text)
            for side, text in (("q", self.seqused_q), ("kv", self.seqused_kv))
        }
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
            seed=self.seed or 1 + secrets.randbelow(2**31 - 1),
            layout=self.layout,
            layout_kv=self.layout_kv,
            layout_out=self.layout_out,
            block_size=self.block_size,
            **{key: [x] * batch if isinstance(x, int) else x for key, x in used.items()},
            scale=self.scale or None,
            causal=self.causal or self.mask_mode in (1, 3),
            window=self._window(),
            q_offset=_numbers("--q-offset", self.q_offset),
            prefix=_numbers("--prefix", self.prefix),
            dense_mask=self.dense_mask,
            sinks=self.sinks,
            softcap=self.softcap,
            return_lse=self.lse,
            grad=self.grad,
            lse_grad=self.lse_grad,
            deterministic=self.deterministic or None,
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


def _numbers(flag: str, text: str | None) -> Any:
    """One int, a list of several, or None."""
    if text is None:
        return None
    try:
        numbers = [int(part) for part in text.strip("[] ").split(",")]
    except ValueError:
        raise ValueError(f"{flag} {text} must be a whole number, {_LENGTHS}") from None
    return numbers if len(numbers) > 1 else numbers[0]
