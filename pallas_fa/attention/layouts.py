"""Memory layouts: their names, their axes, and conversions between them."""

import jax
import jax.numpy as jnp

from pallas_fa.attention.problem import PADDED_LAYOUTS, PAGED_LAYOUTS, Shaped, Spec

QUERY_LAYOUTS = (*PADDED_LAYOUTS, "TND")
KEY_LAYOUTS = (*QUERY_LAYOUTS, *PAGED_LAYOUTS)
NZ_TILE = 16  # the innermost axis of both NZ layouts; for 8-bit values it may also be 32

AXES = {
    "BSND": ("B", "S", "N", "D"),
    "BNSD": ("B", "N", "S", "D"),
    "TND": ("T", "N", "D"),
    "PA_BBND": ("blocks", "block_size", "N", "D"),
    "PA_BNBD": ("blocks", "N", "block_size", "D"),
    "PA_NZ": ("blocks", "N", "D/16", "block_size", "16"),
    "PA_NZ_TOKENS": ("blocks", "N", "block_size/16", "D", "16"),
}
_OPERAND_ROLES = {
    **dict.fromkeys(("mask", "bias", "dropout_mask"), "bhqk"),
    "block_table": "b.",
    "sinks": "h",
    "alibi_slopes": "bh",
    "q_segment_ids": "bq",
    "kv_segment_ids": "bk",
    "dropout_seeds": "bh.",
    "tree_mask": "b..",
}


def canonical_layout(argument: str, layout: object, allowed: tuple[str, ...]) -> str:
    name = layout.upper() if isinstance(layout, str) else None
    name = "PA_BBND" if name == "PA_ND" else name
    if name is None or name not in allowed:
        names = ", ".join(allowed).replace("PA_BBND", "PA_ND = PA_BBND")
        raise ValueError(f"{argument}={layout!r} must be one of {names}")
    return name


def logical_shape(layout: str, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """(sequences or pages, tokens in each, heads, head dim). TND counts as one long sequence."""
    match layout:
        case "TND":
            return 1, shape[0], shape[1], shape[2]
        case "BSND" | "PA_BBND":
            return shape[0], shape[1], shape[2], shape[3]
        case "BNSD" | "PA_BNBD":
            return shape[0], shape[2], shape[1], shape[3]
        case "PA_NZ":
            return shape[0], shape[3], shape[1], shape[2] * shape[4]
        case _:
            return shape[0], shape[2] * shape[4], shape[1], shape[3]


def axis_roles(layout: str) -> str:
    """A letter for each axis: B (sequence or page), S (token), N (head) or D (channel)."""
    nz = {"PA_NZ": "BNDSD", "PA_NZ_TOKENS": "BNSDS"}
    return {"TND": "SND", "PA_BBND": "BSND", "PA_BNBD": "BNSD", **nz}.get(layout, layout)


def scale_layout(layout_kv: str) -> str:
    """The layout of a scale that varies by token."""
    return "PA_BNBD" if layout_kv.startswith("PA_NZ") else layout_kv


def has_nz_tiles(x: Shaped) -> bool:
    return x.shape[-1] in (NZ_TILE, 2 * NZ_TILE if x.dtype.itemsize == 1 else NZ_TILE)


def nz_variant(layout: str, head_dim: int, k: Shaped, v: Shaped) -> str:
    """Ascend's name PA_NZ covers both NZ layouts. It means our PA_NZ wherever that fits."""
    variants = ("PA_NZ", "PA_NZ_TOKENS") if layout == "PA_NZ" else (layout,)
    for variant in variants:
        keys, values = logical_shape(variant, k.shape), logical_shape(variant, v.shape)
        if has_nz_tiles(k) and has_nz_tiles(v) and keys == (*values[:3], head_dim):
            return variant
    shapes = " or ".join(f"({', '.join(AXES[variant])})" for variant in variants)
    raise ValueError(
        f"k has shape {k.shape} and v has shape {v.shape}; with layout_kv={layout!r} and q's "
        f"head dim D={head_dim} they must be {shapes}"
    )


def out_shape(spec: Spec) -> tuple[int, ...]:
    sizes = {"B": spec.batch, "N": spec.heads_q, "D": spec.head_dim_v}
    return tuple(sizes.get(axis, spec.extent_q) for axis in AXES[spec.layout_out])


def lse_shape(spec: Spec) -> tuple[int, ...]:
    rows = (spec.heads_q, spec.extent_q)
    return rows if spec.layout_q == "TND" else (spec.batch, *rows)


def swap_lse_order(layout: str, rows: jax.Array) -> jax.Array:
    """One value a row, from `layout` less its D axis to the LSE's order of axes, or back."""
    return rows if layout == "BNSD" else jnp.swapaxes(rows, -1, -2)


def nz_to_bnbd(layout: str, cache: jax.Array) -> jax.Array:
    """A PA_NZ or PA_NZ_TOKENS cache as PA_BNBD. This copies the whole cache."""
    pages, page_size, heads, head_dim = logical_shape(layout, cache.shape)
    order = (0, 1, 3, 2, 4) if layout == "PA_NZ" else (0, 1, 2, 4, 3)
    return cache.transpose(order).reshape(pages, heads, page_size, head_dim)


def locate(
    layout: str, shape: tuple[int, ...], outer: jax.Array, head: jax.Array, token: jax.Array
) -> tuple[jax.Array, ...]:
    """The index of the vectors at (sequence or page, head, token), which broadcast together.

    The NZ layouts give each vector in pieces: reshape what the index selects to (..., head_dim).
    """
    match layout:
        case "TND":
            return token, head
        case "BSND" | "PA_BBND":
            return outer, token, head
        case "BNSD" | "PA_BNBD":
            return outer, head, token
    outer, head, token = outer[..., None], head[..., None], token[..., None]
    if layout == "PA_NZ":
        return outer, head, jnp.arange(shape[2]), token
    return outer, head, token // shape[4], jnp.arange(shape[3]), token % shape[4]


def operand_roles(spec: Spec, name: str, ndim: int) -> str:
    """What an operand's axes follow, unless their size is 1. vmap and sharding go by this.

    b is the batch, h the query heads, H the KV heads, q and k their tokens, and "." nothing.
    """
    if name == "q_rope":
        return tensor_roles(spec.layout_q, "hq")
    if name == "indices":
        return "bq."[-ndim:]
    if name == "k_rope":
        return tensor_roles(spec.layout_kv, "Hk")
    if name.endswith("_scale"):
        return "H." if ndim == 2 else tensor_roles(scale_layout(spec.layout_kv), "Hk")
    return _OPERAND_ROLES[name]


def tensor_roles(layout: str, head_and_token: str) -> str:
    """A cache's pages follow nothing, since any sequence may name any page."""
    roles = dict(zip("BNS", "b" + head_and_token, strict=True))
    return "".join(roles.get(axis, ".") for axis in AXES[layout])
