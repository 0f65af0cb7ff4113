"""Each planted fault with the name that `oplab explain` must give it, and cases that expose it."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from lab import cases
from lab.explain import Explanation

_FOLDER = Path(__file__).parent
FAULT_FREE = {
    "attention": f"{_FOLDER}/attention_kernel.py:attention",
    "router": f"{_FOLDER}/router_kernel.py:route",
}
_PAGES = {"layout_kv": "PA_BNBD", "block_size": 16}
# batch, heads, KV heads, query lengths, key lengths, head dim, options
_SHAPES: dict[str, tuple[Any, ...]] = {
    "bsnd": (2, 4, 2, 70, 100, 64, {}),
    "bnsd": (1, 6, 2, 45, 135, 32, {"layout": "BNSD", "dtype": "bfloat16"}),
    "bnsd-square": (2, 2, 2, 72, 72, 128, {"layout": "BNSD", "values": cases.Uniform(-3, 3)}),
    "bnsd-wide": (1, 4, 4, 33, 50, 72, {"layout": "BNSD", "values": cases.Uniform(-10, 10)}),
    "square": (1, 8, 8, 40, 40, 32, {}),
    "square-bf16": (2, 2, 2, 64, 64, 64, {"dtype": "bfloat16"}),
    "tall": (1, 3, 3, 48, 24, 64, {}),
    "ragged": (3, 4, 2, [5, 60, 33], [41, 90, 70], 64, {"layout": "TND"}),
    "ragged-bf16": (2, 2, 1, [50, 20], [30, 75], 32, {"layout": "TND", "dtype": "bfloat16"}),
    "ragged-decode": (4, 4, 4, 1, [100, 37, 64, 9], 128, {"layout": "TND"}),
    "padded": (3, 4, 2, [30, 12, 21], [100, 45, 70], 64, {}),
    "padded-bf16": (2, 2, 2, [40, 9], [25, 77], 32, {"layout": "BNSD", "dtype": "bfloat16"}),
    "padded-queries": (2, 2, 1, [50, 31], 64, 128, {}),
    "paged": (3, 8, 2, 1, [100, 37, 70], 64, {"layout_kv": "PA_BBND", "block_size": 16}),
    "paged-bnbd": (2, 4, 2, [4, 9], [75, 140], 32, {"layout_kv": "PA_BNBD", "block_size": 32}),
    "paged-tnd": (2, 4, 4, [3, 20], [50, 90], 64, _PAGES | {"layout": "TND"}),
    "paged-bf16": (2, 2, 2, 1, [60, 33], 128, _PAGES | {"dtype": "bfloat16"}),
    "long": (1, 2, 1, 16, 8192, 32, {}),
    "long-bf16": (1, 1, 1, 24, 6000, 64, {"dtype": "bfloat16", "values": cases.Uniform(0, 1)}),
    "long-decode": (2, 8, 1, 1, 8000, 16, {"values": cases.Uniform(-1, 1)}),
    "loud": (1, 2, 2, 40, 200, 128, {"values": cases.Uniform(-10, 10)}),
    "loud-bf16": (2, 2, 1, 17, 90, 64, {"values": cases.Uniform(-5, 5), "dtype": "bfloat16"}),
}
# tokens, experts, k, shared experts, dtype
_ROUTER_SHAPES = {
    "r64": (8, 64, 8, 1, "float16"),
    "r128": (32, 128, 6, 2, "bfloat16"),
    "r256": (64, 256, 8, 1, "float32"),
    "many64": (256, 64, 8, 1, "bfloat16"),
    "many256": (256, 256, 8, 1, "float16"),
}
USUAL = "bsnd bnsd ragged padded paged-bnbd"
EMPTY_ROWS = "tall ragged-bf16 padded-bf16"
DENSE = "bsnd bnsd padded paged"
ROUTERS = "r64 r128 r256"
CAUSAL, WINDOW, SINKS = {"causal": True}, {"window": (20, 3)}, {"sinks": cases.Uniform(1, 4)}
SMALL_WEIGHTS = {"route_scale": 1.03e-3, "global_scale": 1.0, "renormalize": False}
GROUPS = {"n_groups": 8, "top_groups": 3}


@dataclasses.dataclass(frozen=True)
class Fault:
    bug: str  # a function of attention_kernel.py or router_kernel.py
    causes: str  # joined by " + "; "" where `explain` knows no such fault
    shapes: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    where: str = ""  # must be among the words about where the errors lie
    function: str = ""  # FILE.py:FUNCTION, if it is in neither of those

    @property
    def op(self) -> str:
        return "router" if self.shapes.split()[0] in _ROUTER_SHAPES else "attention"

    @property
    def backend(self) -> str:
        return f"{_FOLDER}/{self.function or f'{self.op}_kernel.py:{self.bug}'}"

    def is_named_by(self, found: Explanation) -> bool:
        """The right causes and no other, with nothing left over; or none, where none is right."""
        if not found.problems:  # only our own backends promise an order among equal scores
            return self.causes == "tie-order" and "equal scores go" in " ".join(found.notes)
        named = sorted(cause.name for cause in found.causes)
        return (
            named == sorted(filter(None, self.causes.split(" + ")))
            and bool(found.unexplained) != bool(self.causes)
            and self.where in " ".join(found.where)
        )

    def recipes(self) -> list[cases.Recipe]:
        return [
            recipe(shape, f"{self.bug}-{shape}", seed, **self.options)
            for seed, shape in enumerate(self.shapes.split())
        ]


def recipe(
    shape: str, name: str, seed: int = 0, ties: bool = False, **options: Any
) -> cases.Recipe:
    if shape in _SHAPES:
        *sizes, own = _SHAPES[shape]
        return cases.attention(name, *sizes, seed=seed, **own | options)
    tokens, experts, k, shared, dtype = _ROUTER_SHAPES[shape]
    options = {"n_shared": shared, "route_scale": 1.5, "global_scale": 2.0} | options
    made = cases.router(name, tokens, experts, k, dtype=dtype, seed=seed, **options)
    if not ties:
        return made
    return cases.from_tensors(
        name, "router", {"logits": np.round(made.inputs()["logits"])}, made.params
    )


FAULTS = (
    Fault("top_left", "top-left-causal", USUAL + " tall", CAUSAL),
    Fault("no_causal", "causal-ignored", USUAL, CAUSAL),
    Fault("strict_causal", "causal-off-by-one", USUAL, CAUSAL),
    Fault("upper_triangle", "mask-inverted", USUAL, CAUSAL),
    Fault(
        "padded_diagonal",
        "diagonal-from-padded-lengths",
        "padded padded-bf16 padded-queries",
        CAUSAL,
    ),
    Fault("no_mask", "mask-ignored", DENSE, {"dense_mask": 0.6}),
    Fault("mask_polarity", "mask-inverted", DENSE, {"dense_mask": 0.6}),
    Fault("no_window", "window-ignored", USUAL, WINDOW),
    Fault("short_window", "window-off-by-one", USUAL, WINDOW | CAUSAL),
    Fault("open_window", "window-off-by-one", USUAL, WINDOW),
    Fault("swapped_window", "window-sides-swapped", USUAL, WINDOW),
    Fault("unit_scale", "wrong-scale", USUAL + " bnsd-wide"),
    Fault("exp2_scale", "wrong-scale", USUAL),
    Fault("odd_scale", "wrong-scale", USUAL + " bnsd-wide", CAUSAL),
    Fault("tiled_heads", "gqa-pairing", USUAL, SINKS),
    Fault("reshape_layout", "layout-misread", "bnsd bnsd-square bnsd-wide", CAUSAL),
    Fault("swapped_axes", "layout-misread", "square square-bf16 tall"),
    Fault("cache_axes", "layout-misread", "paged-bnbd paged-tnd paged-bf16"),
    Fault("no_lengths", "lengths-ignored", "padded padded-bf16 paged paged-tnd"),
    Fault("no_boundaries", "lengths-ignored", "ragged ragged-bf16 ragged-decode"),
    Fault("no_table", "block-table-ignored", "paged paged-bnbd paged-tnd paged-bf16"),
    Fault("floor_tiles", "partial-tile-dropped", USUAL),
    Fault("unmasked_tail", "partial-tile-unmasked", "bsnd bnsd square"),
    Fault("skipped_row_tile", "partial-tile-unwritten", "bsnd bnsd bnsd-square"),
    Fault("no_sinks", "sinks-dropped", USUAL, SINKS),
    Fault("sink_per_split", "sinks-counted-twice", USUAL, SINKS),
    Fault("log2_lse", "lse-base-2", USUAL),
    Fault("sinkless_lse", "lse-without-sinks", USUAL, SINKS),
    Fault("last_key_lost", "length-off-by-one", USUAL),
    Fault("near_scale", "wrong-scale", USUAL),
    Fault("no_score_bias", "bias-ignored", DENSE, {"bias": "NQK"}),
    Fault("no_softcap", "softcap-ignored", USUAL, {"softcap": 3.0}),
    Fault("half_sums", "low-precision-accumulation", "bsnd bnsd ragged long long-bf16 long-decode"),
    Fault("half_scores", "low-precision-scores", "loud bnsd-square loud-bf16 bnsd-wide"),
    Fault("half_lse", "lse-rounded", USUAL),
    Fault("nan_rows", "empty-rows-nan", EMPTY_ROWS, CAUSAL),
    Fault("finite_fill", "empty-rows-mean", EMPTY_ROWS, CAUSAL),
    Fault("infinite_lse", "empty-rows-lse", EMPTY_ROWS, CAUSAL),
    Fault("dirty_padding", "padding-not-zeroed", "padded padded-bf16 paged-bnbd"),
    Fault("top_left__log2_lse", "top-left-causal + lse-base-2", "bsnd ragged paged-bnbd", CAUSAL),
    Fault("unit_scale__tiled_heads", "gqa-pairing + wrong-scale", "bsnd ragged paged"),
    Fault("biased_weights", "bias-in-weights", ROUTERS),
    Fault("routed_sum", "shared-not-in-sum", ROUTERS),
    Fault("no_route_scale", "scale-dropped", ROUTERS),
    Fault("no_global_scale", "scale-dropped", ROUTERS),
    Fault("by_index", "indices-unsorted", ROUTERS),
    Fault("last_tie", "tie-order", ROUTERS, {"ties": True}),
    Fault("no_bias", "bias-ignored", ROUTERS),
    Fault("early_bias", "bias-before-gate", ROUTERS),
    Fault("no_groups", "groups-ignored", ROUTERS, GROUPS),
    Fault("group_max", "group-score", ROUTERS, GROUPS),
    Fault("softmax", "wrong-scoring", ROUTERS, {"n_shared": 0}),
    Fault("raw_gates", "renormalize", ROUTERS),
    Fault("half_ranking", "low-precision-scores", "r128 many64 many256"),
    Fault("biased_weights__by_index", "indices-unsorted + bias-in-weights", ROUTERS),
    # `explain` names none of these, so the right answer is that nothing fits.
    Fault("no_rescale", "", USUAL),
    Fault("page_start_lost", "", "paged paged-bnbd paged-tnd", where="page boundary"),
    Fault("block_lost", "", "bsnd ragged paged-bnbd"),
    Fault("last_block_lost", "", "bsnd ragged paged-bnbd"),
    Fault("small_weights_lost", "", "r256 many256 r128", SMALL_WEIGHTS),
    Fault("noise", "", "bsnd bnsd loud loud-bf16 long"),
    Fault("one_row", "", "bsnd bnsd ragged loud", where="out: 1 of"),
    Fault("second_best", "", ROUTERS),
    Fault("jitter", "", ROUTERS),
)
TORCH_IS_CAUSAL = Fault(
    "torch_is_causal",
    "top-left-causal",
    "bsnd bnsd bnsd-wide tall",
    CAUSAL,
    function="torch_is_causal.py:attention",
)


def random_case(seed: int) -> cases.Recipe:
    """A case of any kind that the fault-free kernels here can run; every fifth is the router's."""
    random, name = np.random.default_rng(seed), f"random-{seed:03}"

    def pick(*choices: Any) -> Any:
        return choices[random.integers(len(choices))]

    if seed % 5 == 4:
        options = pick({"n_shared": 1}, {"n_shared": 2}, {"scoring": "softmax"}, GROUPS, {})
        sizes = int(random.integers(1, 65)), pick(32, 64, 160, 256), int(random.integers(1, 9))
        dtype = pick("float16", "bfloat16", "float32")
        return cases.router(
            name, *sizes, dtype=dtype, route_scale=pick(1.0, 2.5), seed=seed, **options
        )
    batch, kv_heads, layout = int(random.integers(1, 4)), pick(1, 2, 3), pick("BSND", "BNSD", "TND")
    q_len, kv_len = (
        random.integers(1, most, pick(1, batch)).tolist() for most in (pick(2, 100), 300)
    )
    options = {
        "layout": layout,
        "layout_kv": pick(layout, layout, "PA_BBND", "PA_BNBD"),
        "block_size": pick(16, 64),
        "dtype": pick("float16", "bfloat16"),
        "values": pick(cases.Normal(), cases.Uniform(-10, 10), cases.Uniform(0, 1)),
        "causal": pick(False, True),
        "window": pick(None, None, (int(random.integers(40)), pick(None, 0, 5))),
        "sinks": pick(None, None, True),
        "softcap": pick(None, None, None, 30.0),
        "scale": pick(None, None, 0.3),
        "dense_mask": None if layout == "TND" else pick(None, None, None, 0.5),
    }
    heads, dim = kv_heads * pick(1, 2, 4), pick(32, 64, 72, 128)
    return cases.attention(name, batch, heads, kv_heads, q_len, kv_len, dim, seed=seed, **options)
