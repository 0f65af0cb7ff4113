"""Attention values on which every standard fault shows in `out`, in bfloat16 too.

Random values cannot do that: wide ones make the softmax one-hot, and narrow ones average a lost
key away. These are normal values with a structure added, which docs/check/verdicts.md explains.
"""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from lab._math import cdiv
from lab.ops.attention.blindness import KEY_BLOCK
from lab.ops.attention.faults.fault import KEY_TILES
from lab.verdicts.findings import Tensors
from npu_runner.core.signature import Arguments
from npu_runner.ops.attention import layouts
from npu_runner.ops.attention.call import AttentionCall

type Part = tuple[slice, slice]  # of the pages (or sequences) and the slots of a tensor

SCORE_NOISE = 0.5  # the standard deviation of the scores about their level
DEPTH = 20.0  # scores lie this far below 0
# The heaviest key's score is this far above the others', whose weights stay normal float16 numbers.
GAP = 7.0
OTHER_HEAVY = 0.87  # of that gap, for all but one of a sequence's heavy keys
MOST_HEIGHT = 1.2  # of that gap, for the heaviest key of a long row with sinks
HEAVY_SHARE = 0.7  # of a long row's weight
LONG_ROW = 256  # keys for each column of v
CHUNK_ELEMENTS = 2**22
QUIET = 2.0**-7  # of the columns of a 16-bit latent cache that set the scores


class _KeyPlan:
    """What each slot of the cache gets, in every head: arrays of (pages, slots)."""

    def __init__(
        self, call: AttentionCall, rng: np.random.Generator, period: int, columns: int
    ) -> None:
        shape = call.keys.pages, call.keys.page_size
        # Of its score: 0 if light, and 1 at the gap. Padding is heavy, so that one slot shows.
        self.height = np.ones(shape, np.float32)
        self.quiet = np.zeros(shape, bool)  # its v is as small as its weight is large
        self.noise = np.ones(shape, np.float32)  # less where a key's weight must be dependable
        self.spike = np.zeros(shape, np.float32)  # added to one element of v
        self.column = np.zeros(shape, np.int32)
        # Added to v's first column, so that `out` is large enough to show a common factor
        self.shift = np.zeros(shape, np.float32)
        self.tallest = 1.0  # spike
        self.widest = 1  # the most keys that a row sees
        pages, slots = call.keys.places()
        for b, start in enumerate(call.keys.cu_seqlens[:-1]):
            seen, edges = _seen_and_edges(call, b)
            if not len(seen):
                continue
            key, size = np.arange(call.keys.lengths[b]), math.sqrt(len(seen))
            page, slot = pages[start + key], slots[start + key]
            self.widest = max(self.widest, len(seen))
            # A block's first and last keys have spikes, together as large as all the noise in a
            # column. The blocks that share a column alternate in sign, so that `out` stays small.
            turn, column = np.divmod(key // KEY_BLOCK, columns)
            spike = size / 2 * (1 - 2 * (turn % 2))
            calm = _block_ends(key, seen)
            if len(seen) > LONG_ROW * columns:  # shared by all its keys, they round less
                spike, calm = spike / 4, np.zeros_like(calm)
            else:
                spike *= calm
            scatter = math.sqrt(len(seen) + (spike[seen] ** 2).sum() / columns)
            self.shift[page, slot] = scatter / len(seen)
            column[edges], calm[edges] = np.resize(rng.permutation(columns), len(edges)), True
            spike[edges] = max(size, scatter / 2) * rng.choice([-1, 1], len(edges))
            self.tallest = max(self.tallest, float(np.abs(spike).max()))
            # Every row as wide as the widest gets a heavy key, and that one in its last block.
            anchor = seen[-2:][0]
            if len(seen) < period and seen[-1] // KEY_BLOCK != anchor // KEY_BLOCK:
                anchor = seen[-1]
            every = min(period, seen[-1] + 1 - seen[0])
            heavy = ((key - anchor) % every == 0) & (len(seen) > 1)
            self.column[page, slot], self.spike[page, slot] = column, spike
            # One heavy key near the middle stands out, so that a running maximum must rise.
            height = OTHER_HEAVY * heavy
            if len(heavies := seen if "indices" in call else seen[heavy[seen]]):
                # It must also top the sinks, where some kernels start that maximum.
                over_sinks = (_tenth(len(seen)) + 1) / GAP * ("sinks" in call)
                tops = _tops(call, b, heavies[len(heavies) // 2])
                height[tops], heavy[tops] = np.clip(over_sinks, 1.0, MOST_HEIGHT), True
            self.height[page, slot], self.quiet[page, slot] = height, heavy
            marked = calm | heavy
            self.noise[page[marked], slot[marked]] = min(1.0, 4 / size)


def sharpen(arguments: Arguments, rng: np.random.Generator) -> Tensors:
    """Writes into the inputs, and returns the other tensors that change."""
    call = AttentionCall(arguments)
    cap, scale, latent = call["softcap"], call.scale or 1.0, call["latent"]
    # Scaling an 8-bit k rounds it, and that error grows with the score.
    gap, depth = GAP, DEPTH / 2 if call["k"].itemsize == 1 else DEPTH
    if cap:  # deep enough for the softcap to bend the scores, but not to flatten them
        gap = min(GAP, 1.3 * cap)
        depth = max(min(depth, 0.4 * cap), 0.3 * cap, gap / 2)
    light, heavy = (cap * math.atanh(x / cap) if cap else x for x in (-depth, gap - depth))
    period = max(round(math.exp(OTHER_HEAVY * gap) * (1 - HEAVY_SHARE) / HEAVY_SHARE), 3)
    # A latent cache is also the key, so q must look away from the columns that have spikes.
    columns = max(call.head_dim_v // 4, 1) if latent else call.head_dim_v
    plan = _KeyPlan(call, rng, period, columns)

    # q and k lie some way along one direction, which sets the level of their score. Their noise
    # is orthogonal to it.
    dim = (call.rope_dim or max(call.head_dim // 2, 1)) if latent else call.head_dim
    direction = rng.choice(np.array([-1, 1], np.float32), dim)
    noise = math.sqrt(SCORE_NOISE / (abs(scale) * dim**0.5))
    along = math.sqrt(-light / (abs(scale) * dim))

    def orthogonal(x: np.ndarray) -> np.ndarray:
        return noise * (x - (x @ direction)[..., None] * direction / dim)

    def keys(x: np.ndarray, part: Part) -> np.ndarray:
        offset = (light + (heavy - light) * plan.height[part]) / (scale * dim * along)
        return (
            plan.noise[part][..., None, None] * orthogonal(x) + offset[..., None, None] * direction
        )

    def values(x: np.ndarray, part: Part) -> np.ndarray:
        chosen = plan.column[part][..., None, None] == np.arange(x.shape[3])
        x += chosen * plan.spike[part][..., None, None]
        x[..., :1] += plan.shift[part][..., None, None]
        x[plan.quiet[part]] *= math.exp(-gap)
        return x

    def queries(x: np.ndarray, gain: float) -> np.ndarray:
        return (orthogonal(x) + along * direction) / gain

    def latents(x: np.ndarray, part: Part) -> np.ndarray:
        """With no rotary part, the last columns stand in for it, too small to show in `out`."""
        return np.concatenate([values(x[..., :-dim], part), quiet * keys(x[..., -dim:], part)], -1)

    has_own_k, quiet = bool(call.rope_dim) or not latent, QUIET if call["k"].itemsize > 1 else 1.0
    if has_own_k:
        q, k = ("q_rope", "k_rope") if latent else "qk"
        k_gain = _fill(call, k, rng, keys, along + 4 * noise)
        _fill(call, q, rng, lambda x, _: queries(x, k_gain))
    v_gain = _fill(call, "v", rng, values if has_own_k else latents, plan.tallest + 4)
    if latent:
        size = np.full(call.head_dim, SCORE_NOISE / (2 * scale * call.head_dim**0.5 * v_gain))
        size[:columns] /= plan.tallest

        def latent_queries(x: np.ndarray, _: Part) -> np.ndarray:
            tail = [] if has_own_k else [queries(x[..., -dim:], quiet * v_gain)]
            return np.concatenate([(x * size)[..., : None if has_own_k else -dim], *tail], -1)

        _fill(call, "q", rng, latent_queries)
    changed = {}
    if "bias" in call:
        changed["bias"] = (SCORE_NOISE * call["bias"]).astype(call["bias"].dtype)
    if "sinks" in call:  # below the heaviest key if that leaves them a tenth of the widest row
        sinks = max(gap - 0.4, _tenth(plan.widest) + 0.6) - depth - rng.uniform(0, 0.6, call.heads)
        # Exact in 16 bits, the only form that Ascend's infer op takes.
        changed["sinks"] = sinks.astype(ml_dtypes.bfloat16).astype(np.float32)
    return changed


def _tenth(n_keys: int) -> float:
    """The score, above a light key's, that weighs a tenth as much as a long row."""
    return math.log(n_keys / (1 - HEAVY_SHARE) / 10)


def _tops(call: AttentionCall, sequence: int, top: int) -> list[int]:
    """`top`, and a second key if no row meets that one after a boundary of the largest tiles."""
    if "indices" in call:  # its tiles are of slots: the key that a list reaches latest
        listed = _fullest_list(call, sequence)
        return [listed[np.unique(listed, return_index=True)[1].max()]]
    first, end = call.key_range(sequence)
    for tile in reversed(KEY_TILES):
        if len(crossing := np.flatnonzero(first // tile < (end - 1) // tile)):
            if ((first // tile < top // tile) & (top < end)).any():
                break
            return [top, (end[crossing[0]] - 1) // tile * tile]
    return [top]


def _fullest_list(call: AttentionCall, sequence: int) -> np.ndarray:
    """Its keys, in order."""
    lists = call.listed(sequence)
    fullest = lists[(lists >= 0).sum(axis=1).argmax()] if len(lists) else lists
    return fullest[fullest >= 0]


def _block_ends(key: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Flags of each block's first and last key; where a mask hides one, the next that is seen."""
    flags, inside = (key + 1) % KEY_BLOCK < 2, (key >= seen[0]) & (key <= seen[-1])
    firsts, lasts = (key[inside & (key % KEY_BLOCK == at)] for at in (0, KEY_BLOCK - 1))
    flags[seen[np.searchsorted(seen, firsts)]] = True
    flags[seen[np.searchsorted(seen, lasts, "right") - 1]] = True
    return flags


def _seen_and_edges(call: AttentionCall, sequence: int) -> tuple[np.ndarray, np.ndarray]:
    """The keys of the widest row; those around the outer rows' ends and the first page's."""
    first, end = call.key_range(sequence)
    if not len(live := np.flatnonzero(end > first)):
        return live, live
    row = len(first) - 1 - int((end - first)[::-1].argmax())
    seen = np.flatnonzero(call.visible(sequence, 0, slice(row, row + 1))[0])
    seen = np.unique(_fullest_list(call, sequence)) if "indices" in call else seen
    ends = np.concatenate([first[live[[0, -1]]], end[live[[0, -1]]], seen[:1], seen[-1:] + 1])
    if page := call.page_size:
        ends = np.append(ends, max(cdiv(first[live[0]], page), 1) * page)
    edges = np.unique([ends - 1, ends])
    return seen, edges[(edges >= 0) & (edges < call.keys.lengths[sequence])]


def _fill(
    call: AttentionCall,
    name: str,
    rng: np.random.Generator,
    shaped: Callable[[np.ndarray, Part], np.ndarray],
    largest: float = 0.0,
) -> float:
    """Fills a tensor with `shaped` normal values, a part at a time.

    An 8-bit cache keeps its scales, so the values, up to `largest`, are stretched to its range.
    Returns that factor.
    """
    array, layout, gain = call[name], call.place(name).layout, 1.0
    tokens = layouts.by_token(array, layout)
    if quantised := array.itemsize == 1:
        scales = np.asarray(call.arguments.get(f"{name}_scale", 1.0), np.float32)
        most = 127 if array.dtype == np.int8 else 448
        gain = most * float(np.abs(scales).min()) / largest
        scales = layouts.by_token(call.scales(name), layout)
    pages, slots, heads, dim = tokens.shape
    some_slots = max(CHUNK_ELEMENTS // max(heads * dim, 1), 1)
    some_pages = max(some_slots // max(slots, 1), 1)
    for page in range(0, pages, some_pages):
        for slot in range(0, slots, some_slots):
            part = slice(page, page + some_pages), slice(slot, slot + some_slots)
            x = shaped(rng.standard_normal(tokens[part].shape, np.float32), part)
            if quantised:
                x = (x * gain / scales[part]).clip(-most, most)
            tokens[part] = x.round() if array.dtype == np.int8 else x
    if not np.may_share_memory(array, tokens):  # an NZ layout has no such view
        in_order = array.transpose(layouts.token_order(layout))
        in_order[...] = tokens.reshape(in_order.shape)
    return gain
