"""The library's parameters as flags, for a case whose tensors the user brings."""

import dataclasses
import re
from typing import Annotated, Any

import typer

_LISTS = (
    "window",
    "q_offset",
    "prefix",
    "cu_seqlens_q",
    "cu_seqlens_kv",
    "seqused_q",
    "seqused_kv",
)


def option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


@dataclasses.dataclass
class ParameterFlags:
    layout: Annotated[str | None, option(help="BSND (default), BNSD or TND.")] = None
    layout_kv: Annotated[
        str | None, option(help="Default: --layout. Or paged: PA_BBND, PA_BNBD, PA_NZ.")
    ] = None
    layout_out: Annotated[str | None, option(help="Default: --layout.")] = None
    scale: Annotated[float | None, option(help="Default: 1/sqrt(D).")] = None
    causal: Annotated[bool, option("--causal", help="A causal mask, aligned bottom-right.")] = False
    window: Annotated[str | None, option(help="-1 is unbounded.", metavar="LEFT,RIGHT")] = None
    softcap: Annotated[
        float | None, option(help="Scores become softcap * tanh(scores / softcap).")
    ] = None
    q_offset: Annotated[
        str | None, option(help="Query i sits at key i + this.", metavar="N,..")
    ] = None
    prefix: Annotated[
        str | None, option(help="With --causal: all see this many keys.", metavar="N,..")
    ] = None
    cu_seqlens_q: Annotated[
        str | None, option(help="For TND: running totals.", metavar="0,N,..")
    ] = None
    cu_seqlens_kv: Annotated[
        str | None, option(help="For TND: running totals.", metavar="0,N,..")
    ] = None
    seqused_q: Annotated[str | None, option(help="Each sequence's queries.", metavar="N,..")] = None
    seqused_kv: Annotated[str | None, option(help="Each sequence's keys.", metavar="N,..")] = None
    k: Annotated[int | None, option("--k", "--top-k", help="Router: experts a token.")] = None
    n_shared: Annotated[
        int | None, option("--n-shared", "--shared", help="Router: the last columns.")
    ] = None
    route_scale: Annotated[float | None, option(help="Router: multiplies the weights.")] = None
    global_scale: Annotated[float | None, option(help="Router: and so does this.")] = None
    scoring: Annotated[str | None, option(help="Router: sigmoid (default) or softmax.")] = None
    renormalize: Annotated[
        bool, option(help="Router: divide the weights by their sum (default).")
    ] = True
    n_groups: Annotated[int | None, option(help="Router: groups of experts.")] = None
    top_groups: Annotated[int | None, option(help="Router: groups to choose from.")] = None

    def given(self) -> dict[str, Any]:
        """The flags that were set, as the library's keyword arguments."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            key: _numbers(key, value) if key in _LISTS else value
            for key, value in values.items()
            if value is not getattr(ParameterFlags, key)
        }


def _numbers(key: str, text: str) -> Any:
    words = re.split(r"[,\s]+", text.strip("[]() "))
    try:
        numbers = [
            -1 if key == "window" and word.lower() == "none" else int(word) for word in words
        ]
    except ValueError:
        raise ValueError(
            f"--{key.replace('_', '-')} {text!r} must be whole numbers, with commas"
        ) from None
    if any(abs(number) >= 2**31 for number in numbers):
        raise ValueError(f"--{key.replace('_', '-')} {text!r} must fit 32-bit integers")
    if key == "window":
        return [None if side == -1 else side for side in numbers]
    return numbers[0] if key in ("q_offset", "prefix") and len(numbers) == 1 else numbers
