"""Seeded cases with a bias, ALiBi, segments, dropout, a draft tree, or an 8-bit or latent cache."""

import contextlib
import functools

import numpy as np

from lab import cases


@functools.cache
def random_recipe(seed):
    """Options are drawn until the library takes them together."""
    rng = np.random.default_rng(seed)

    def one_of(*values):
        return values[rng.integers(len(values))]

    def sometimes(*values, chance=0.3):
        return one_of(*values) if rng.random() < chance else None

    while True:
        layout, batch, kv_heads = one_of("BSND", "BNSD", "TND"), one_of(1, 2, 3), one_of(1, 2)
        options = {
            "layout": layout,
            "dtype": one_of("float16", "bfloat16"),
            "causal": sometimes(True, chance=0.5),
            "tree_mask": sometimes(True),
        }
        if seed % 3 == 0:
            options |= {"rope_dim": 16, "kv_dtype": sometimes("int8", "fp8")}
        else:
            options |= {
                "bias": sometimes("BNQK", "NQK", "BK", "QK", "N", chance=0.5),
                "alibi_slopes": sometimes(True),
                "segment_ids": sometimes(3),
                "dropout_rate": sometimes(0.25),
                "sinks": sometimes(True),
                "window": sometimes((20, 3), chance=0.15),
                "kv_dtype": one_of("int8", "fp8") if seed % 3 == 1 else None,
                "lse_grad": seed % 12 == 2,
                "grad": seed % 6 == 2,
            }
        if options["kv_dtype"]:
            options["kv_scales"] = one_of("tensor", "head", "channel", "token")
        options["layout_kv"] = sometimes("PA_BBND", "PA_BNBD", "PA_NZ", "PA_NZ_TOKENS", chance=0.5)
        lengths = [rng.integers(1, most, one_of(1, batch)) for most in (12, 70)]
        kv_heads = 1 if seed % 3 == 0 else kv_heads
        with contextlib.suppress(ValueError):
            sizes = (batch, 2 * kv_heads, kv_heads, *lengths, 32)
            return cases.attention(f"options-{seed}", *sizes, block_size=32, seed=seed, **options)


@functools.cache
def sparse_recipe(seed, **changes):
    """Latent attention with any of key lists, a window, sinks, no rotary part and gradients."""
    rng = np.random.default_rng(seed)

    def one_of(*values):
        return values[rng.integers(len(values))]

    options = {
        "layout": one_of("BSND", "BNSD", "TND"),
        "dtype": one_of("float16", "bfloat16"),
        "rope_dim": one_of(0, 16),
        "indices": one_of(3, 20, 40) if seed % 5 else None,
        "causal": one_of(False, True),
        "window": one_of(None, None, (20, 0), (9, 3)),
        "sinks": one_of(False, False, True),
        "tree_mask": one_of(False, False, False, True),
        "return_lse": one_of(False, True),
    }
    if seed % 2:
        options |= {"grad": True, "lse_grad": seed % 6 == 1}
    else:
        layout = one_of(None, "PA_BBND", "PA_BNBD", "PA_NZ")
        options |= {"layout_kv": layout, "block_size": 32 if layout == "PA_NZ" else one_of(1, 16)}
        scales = one_of("token", "channel") if layout == "PA_NZ" else "block"
        options |= one_of({}, {}, {"kv_dtype": one_of("int8", "fp8"), "kv_scales": scales})
    batch = one_of(1, 2, 3)
    lengths = [rng.integers(1, most, one_of(1, batch)) for most in (9, 70)]
    return cases.attention(
        f"sparse-{seed}", batch, 4, 1, *lengths, 32, seed=seed, **options | changes
    )


def with_padding_of_nan():
    """Negative segment ids hide NaN, and have no sink."""
    given = cases.attention("x", 2, 2, 1, 9, 9, 32, sinks=True, lse_grad=True).inputs()
    ids = np.int32([[0, 0, -1, 1, 1, 0, -1, -1, 5], [-1] * 9])
    for name in ("q", "k", "v", "dout"):
        given[name][ids < 0] = np.nan
    return cases.from_tensors(
        "nan-padding", "attention", given, {"segment_ids": ids, "return_lse": True}
    )


def with_a_freed_page():
    recipe = cases.attention(
        "x", 1, 2, 1, 1, 70, 32, layout_kv="PA_BBND", block_size=16, window=(20, 0)
    )
    given = recipe.inputs()
    given["block_table"][0, :2] = -1, 999
    return cases.from_tensors("freed-page", "attention", given, recipe.params)
