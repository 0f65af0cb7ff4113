"""Builds attention calls in any layout, with NaN or rubbish wherever a backend must not look."""

import dataclasses

import jax.numpy as jnp
import numpy as np

BF16, FP16, FP8 = jnp.bfloat16, np.float16, jnp.float8_e4m3fn
PAGED = ("PA_ND", "PA_BNBD", "PA_NZ", "PA_NZ_TOKENS")


@dataclasses.dataclass
class Case:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    keywords: dict
    dout: np.ndarray | None = None
    dlse: np.ndarray | None = None


def running_totals(lengths):
    return np.cumsum([0, *lengths]).astype(np.int32)


def pack(layout, sequences, slack):
    """(tokens, heads, dim) arrays as one. `slack` NaN tokens follow each, and pad the rest."""
    room = [len(x) + slack for x in sequences]
    if layout != "TND":
        room = [max(room)] * len(room)
    padded = [
        np.pad(x, ((0, n - len(x)), (0, 0), (0, 0)), constant_values=np.nan)
        for x, n in zip(sequences, room, strict=True)
    ]
    if layout == "TND":
        return np.concatenate([*padded, np.full((slack, *padded[0].shape[1:]), np.nan, "f4")])
    return np.stack(padded, axis=0).transpose((0, 1, 2, 3) if layout == "BSND" else (0, 2, 1, 3))


def shuffled_table(rng, lengths, page_size):
    """A block table whose unused entries are rubbish, and the number of pages, with spares."""
    counts = [-(-n // page_size) for n in lengths]
    free = list(rng.permutation(sum(counts) + 2))
    table = rng.choice([-1, 0, 2**31 - 1, -(2**31)], (len(counts), max(counts) + 1))
    for row, count in zip(table, counts, strict=True):
        row[:count] = [free.pop() for _ in range(count)]
    return table.astype(np.int32), sum(counts) + 2


def paginate(layout, sequences, table, pages, page_size):
    heads, dim = sequences[0].shape[1:]
    cache = np.full((pages, page_size, heads, dim), np.nan, np.float32)
    for row, x in zip(table, sequences, strict=True):
        tokens = np.arange(len(x))
        cache[row[tokens // page_size], tokens % page_size] = x
    if layout == "PA_NZ":
        return cache.reshape(pages, page_size, heads, -1, 16).transpose(0, 2, 3, 1, 4)
    if layout == "PA_NZ_TOKENS":
        return cache.reshape(pages, -1, 16, heads, dim).transpose(0, 3, 1, 4, 2)
    return cache.transpose(0, 2, 1, 3) if layout == "PA_BNBD" else cache


def segments(rng, batch, length, documents):
    """Ids that are neither sorted nor contiguous, and -1 for padding."""
    if documents == "shuffled":
        return rng.choice(np.int32([7, 2**31 - 1, 0, -1]), (batch, length))
    ends = np.sort(rng.integers(0, length + 1, (batch, documents)), axis=1)
    ends[:, -1] = length - rng.integers(0, length // 8 + 1, batch)
    numbers = (np.arange(length)[:, None] >= ends[:, None]).sum(-1)
    return np.append(3 * rng.permutation(documents), -1).astype(np.int32)[numbers]


def quantise(rng, x, layout, by, dtype):
    """The stored values, and a scale by "tensor", "head", "channel" or "token"."""
    nz = {"PA_NZ": "BNDSD", "PA_NZ_TOKENS": "BNSDS"}
    axes = {"TND": "SND", "PA_ND": "BSND", "PA_BNBD": "BNSD", **nz}.get(layout, layout)
    varying = {"tensor": "", "head": "N", "channel": "ND", "token": "BSN"}[by]
    shape = [n if axis in varying else 1 for axis, n in zip(axes, x.shape, strict=True)]
    scale = rng.uniform(0.02, 0.06, shape).astype(np.float32)
    stored = np.clip(x / scale, -127, 127)
    if by == "token":
        channels = tuple(i for i, axis in enumerate(axes) if axis == "D")
        scale[np.isnan(x).all(channels, keepdims=True)] = np.nan
    if dtype == np.int8:
        stored = np.nan_to_num(stored.round(), nan=-128)
    return stored, scale.reshape(()) if by == "tensor" else scale


def make_case(
    q_lengths,
    kv_lengths,
    *,
    heads=(2, 1),
    dims=(64, 64),
    dtype=BF16,
    layout="BSND",
    layout_kv=None,
    layout_out=None,
    page_size=16,
    slack=0,
    mask_axes=None,
    with_sinks=False,
    bias_axes=None,
    bias_dtype=np.float32,
    alibi_axes=None,
    documents=None,
    dropout_axes=None,
    kv_dtype=None,
    scale_by=("head", "head"),
    with_tree=False,
    rope_dim=None,
    grad=False,
    seed=0,
    **keywords,
):
    """Random normal inputs. Lengths are passed only where the layout or the padding needs them.

    `mask_axes` names the axes of a dense mask that are not broadcast, from "BNQK"; `bias_axes`,
    `dropout_axes` and `alibi_axes` ("N" or "BN") do likewise. `documents` is the number of packed
    documents a sequence, or "shuffled" for ids in no order; either has some padding. With a
    `kv_dtype`, `scale_by` says what k's and v's scales follow. A `rope_dim` makes a latent call.
    """
    rng = np.random.default_rng(seed)
    layout_kv, layout_out = layout_kv or layout, layout_out or layout
    keywords |= {"layout": layout, "layout_kv": layout_kv, "layout_out": layout_out}

    def draw(lengths, n_heads, dim):
        return [rng.standard_normal((n, n_heads, dim), np.float32) for n in lengths]

    for side, lengths, name in (("q", q_lengths, layout), ("kv", kv_lengths, layout_kv)):
        if name == "TND":
            keywords[f"cu_seqlens_{side}"] = running_totals([n + slack for n in lengths])
        if slack or name in PAGED or (name != "TND" and len(set(lengths)) > 1):
            keywords[f"seqused_{side}"] = np.array(lengths, np.int32)
    q = pack(layout, draw(q_lengths, heads[0], dims[0]), slack)
    k, v = (draw(kv_lengths, heads[1], dim) for dim in dims)
    extent_q, extent_kv = max(q_lengths) + slack, max(kv_lengths) + slack
    if layout_kv in PAGED:
        table, pages = shuffled_table(rng, kv_lengths, page_size)
        keywords["block_table"], extent_kv = table, table.shape[1] * page_size

    def store(sequences):
        if layout_kv in PAGED:
            return np.ascontiguousarray(paginate(layout_kv, sequences, table, pages, page_size))
        return np.ascontiguousarray(pack(layout_kv, sequences, slack))

    def shape_of(axes):
        full = (len(q_lengths), heads[0], extent_q, extent_kv)
        return [n if axis in axes else 1 for axis, n in zip("BNQK", full, strict=True)]

    k, v = store(k), store(v)
    if mask_axes is not None:
        keywords["mask"] = rng.random(shape_of(mask_axes)) < 0.7
    if with_sinks:
        keywords["sinks"] = 2 * rng.standard_normal(heads[0], np.float32)
    if bias_axes is not None:
        bias = 2 * rng.standard_normal(shape_of(bias_axes))
        keywords["bias"] = np.where(rng.random(bias.shape) < 0.1, -np.inf, bias).astype(bias_dtype)
    if alibi_axes is not None:
        shape = (len(q_lengths), heads[0])[-len(alibi_axes) :]
        keywords["alibi_slopes"] = (2 ** rng.uniform(-7, -1, shape)).astype(np.float32)
    if documents is not None:
        ids = segments(rng, len(q_lengths), max(extent_q, extent_kv), documents)
        pair = ids[:, ids.shape[1] - extent_q :], ids[:, :extent_kv]
        keywords["segment_ids"] = ids if extent_q == extent_kv else pair
    if dropout_axes is not None:
        rate = keywords.setdefault("dropout_rate", 0.25)
        keywords["dropout_mask"] = rng.random(shape_of(dropout_axes)) >= rate
    if with_tree:
        size = max(q_lengths) + 1
        keywords["tree_mask"] = rng.random((len(q_lengths), size, size)) < 0.5
    if rope_dim is not None:
        keywords["q_rope"] = pack(layout, draw(q_lengths, heads[0], rope_dim), slack).astype(dtype)
        keywords["k_rope"] = store(draw(kv_lengths, 1, rope_dim)).astype(dtype)
    if kv_dtype is not None:
        (k, keywords["k_scale"]), (v, keywords["v_scale"]) = (
            quantise(rng, x, layout_kv, by, kv_dtype)
            for x, by in zip((k, v), scale_by, strict=True)
        )
    k, v = (x.astype(kv_dtype or dtype) for x in (k, v))
    if rope_dim is not None:
        v, keywords["scale"] = k, keywords.get("scale") or (dims[0] + rope_dim) ** -0.5
        keywords.pop("v_scale", None)
    case = Case(np.ascontiguousarray(q).astype(dtype), k, v, keywords)
    if grad:
        case.dout = pack(layout_out, draw(q_lengths, heads[0], dims[1]), slack).astype(dtype)
        dlse = pack("TND" if layout == "TND" else "BSND", draw(q_lengths, heads[0], 1), slack)
        case.dlse = dlse[..., 0].swapaxes(-1, -2)
    return case


def random_options(rng, longest, most_sequences):
    """Arguments for `make_case` that combine every option of the contract at random."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def length():
        near_a_tile_edge = pick(16, 64, 128, 256, 512) + pick(-1, 0, 1)
        anywhere = (int(n) for n in rng.integers(0, longest + 1, 4))
        return min(longest, pick(pick(0, 1, 2), near_a_tile_edge, *anywhere))

    def per_sequence(low, high):
        values = rng.integers(low, high, batch).astype(np.int32)
        return pick(None, None, None, int(values[0]), values)

    batch = int(rng.integers(1, most_sequences + 1))
    q_length = pick(length, length, lambda: pick(1, 1, 1, 3), lambda: pick(1, 1, length()))
    q_lengths = [max(q_length(), 1)] + [q_length() for _ in range(batch - 1)]
    kv_lengths = [max(length(), 1)] + [length() for _ in range(batch - 1)]
    order = rng.permutation(batch)
    q_lengths, kv_lengths = ([x[i] for i in order] for x in (q_lengths, kv_lengths))
    if uniform := pick(True, False, False):
        q_lengths, kv_lengths = [max(q_lengths)] * batch, [max(kv_lengths)] * batch
    layout = pick("BSND", "BNSD", "TND")
    unpaged = ("TND",) if layout == "TND" else ("BSND", "BNSD")
    layout_kv = pick(layout, pick(*unpaged), pick(*PAGED))
    dims = pick(*[(d, d) for d in (64, 64, 72, 128, 128, 256)], (192, 128), None)
    dims = dims or tuple(int(d) for d in rng.integers(1, 257, 2))
    if layout_kv == "PA_NZ":
        dims = tuple(-(-d // 16) * 16 for d in dims)
    heads_kv, causal = pick(1, 1, 2, 3), pick(True, False)
    sides = (None, 0, int(rng.integers(longest // 4)), int(rng.integers(longest)))
    options = {
        "heads": (heads_kv * pick(1, 1, 2, 3, 4, 8), heads_kv),
        "dims": dims,
        "dtype": pick(BF16, FP16),
        "layout": layout,
        "layout_kv": layout_kv,
        "layout_out": pick(*unpaged),
        "page_size": pick(16, 16, 32, 48, 64, 128, 272, 1024),
        "slack": 0 if uniform else pick(0, 5),
        "mask_axes": None if layout == "TND" else pick(*[None] * 8, "BNQK", "QK", "BK", "NQ"),
        "with_sinks": pick(True, False, False),
        "grad": layout_kv not in PAGED and pick(True, False),
        "causal": causal,
        "window": pick(None, (pick(*sides), pick(*sides))),
        "q_offset": per_sequence(-longest // 4, longest),
        "prefix": per_sequence(0, longest) if causal else None,
        "scale": pick(None, None, None, None, 0.3, -0.1, 0.0),
        "softcap": pick(None, None, None, 1.5, 30.0),
        "deterministic": pick(True, False, False),
    }
    if not uniform and pick(True, False):
        options |= {"max_seqlen_q": max(q_lengths), "max_seqlen_kv": max(kv_lengths) + pick(0, 9)}
    return {"q_lengths": q_lengths, "kv_lengths": kv_lengths, **options}


def more_random_options(rng, options):
    """Adds the options of training or of serving to those of `random_options`."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def axes():
        return "".join(axis for axis in "BNQK" if rng.random() < 0.6)

    more = {"alibi_axes": pick(None, "N", "BN")}
    if options["layout"] != "TND":
        more |= {"bias_axes": pick(None, axes()), "documents": pick(None, 3, "shuffled")}
        more |= {"bias_dtype": pick(np.float32, options["dtype"])}
        key = {"dropout_rate": 0.2, "dropout_key": rng.integers(2**32, size=2, dtype=np.uint32)}
        more |= pick({}, key, {"dropout_axes": axes()})
    if not options["grad"]:
        kinds = "tensor", "head", "channel", "token"
        more |= {"kv_dtype": pick(None, np.int8, FP8), "scale_by": (pick(*kinds), pick(*kinds))}
        more |= {"with_tree": pick(True, False)}
    return options | more
