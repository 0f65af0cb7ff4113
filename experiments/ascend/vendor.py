"""Do our reference and `pallas_fa.ascend` agree with Huawei's own CPU references?

Those are in the package mindstudio-probe, which the runner's Python must have.
"""

import contextlib
import pickle
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments import needs, tables
from experiments.bench import contest
from experiments.bench.case import Contender, Job
from experiments.bench.worker import Failed, Worker
from experiments.tables import Row
from lab import devices, reference
from pallas_fa import ascend

NAME, TITLE = "ascend_vendor", "Agreement with Huawei's CPU references"
PACKAGE = "mindstudio-probe"
BATCH, HEADS, DIM, SCALE = 2, 4, 64, 0.125
TOLERANCE = {"reference": 1e-6, "library": 1e-5}  # of an output's largest value
_TEMPLATE = np.triu(np.ones((2048, 2048), bool), 1)
_BAND = {"sparse_mode": 4, "pre_tockens": 9, "next_tockens": 3}
# A case: its layout, KV heads, queries and keys; Ascend's keywords; and the library's.
type Case = tuple[str, int, int, int, dict[str, Any], dict[str, Any]]
CASES: dict[str, Case] = {
    "no mask": ("BNSD", 4, 24, 40, {}, {}),
    "BSH, GQA": ("BSH", 2, 24, 40, {}, {}),
    "SBH, one KV head": ("SBH", 1, 24, 40, {}, {}),
    "mode 1, dense mask": ("BSND", 2, 24, 40, {"sparse_mode": 1, "atten_mask": "dense"}, {}),
    "mode 2": ("BSND", 2, 24, 40, {"sparse_mode": 2}, {"causal": True, "q_offset": 0}),
    "mode 3": ("BSND", 2, 24, 40, {"sparse_mode": 3}, {"causal": True}),
    "mode 4, square": ("BNSD", 2, 40, 40, _BAND, {"window": (9, 3)}),
    "mode 4, more keys than queries": ("BNSD", 2, 24, 40, _BAND, {"window": (9, 3)}),
    "pse": ("BNSD", 2, 24, 40, {"pse": (1, HEADS, 24, 40)}, {}),
    "pse of one row, mode 3": (
        "BSH",
        2,
        24,
        40,
        {"pse": (BATCH, HEADS, 1, 40), "sparse_mode": 3},
        {"causal": True},
    ),
    "dropout mask, pse": ("BNSD", 4, 24, 40, {"keep_prob": 0.75, "pse": (1, HEADS, 24, 40)}, {}),
}
KNOWN_DIFFERENCE = "mode 4, more keys than queries"
COLUMNS = {
    "call": "call",
    "case": "case",
    "outputs": "outputs",
    "reference": "our reference's difference",
    "library": "pallas_fa.ascend's difference",
    "agree": "agree",
}


def _in_layout(x: np.ndarray, layout: str) -> np.ndarray:
    """From BNSD."""
    x = x if layout == "BNSD" else x.transpose((2, 0, 1, 3) if layout == "SBH" else (0, 2, 1, 3))
    return x.reshape(*x.shape[:2], -1) if "H" in layout else x


def _row(theirs: dict[str, np.ndarray], **sides: dict[str, Any]) -> Row:
    row: Row = {"outputs": ", ".join(theirs)}
    for side, ours in sides.items():
        row[side] = max(
            float(abs(np.asarray(ours[name], float) - x).max() / abs(x).max())
            for name, x in theirs.items()
            if name in ours
        )
    return row | {"agree": "yes" if all(row[s] <= TOLERANCE[s] for s in sides) else "no"}


def _theirs(pytorch: Worker, function: str, options: dict[str, Any], inputs: Any) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "inputs").write_bytes(pickle.dumps(inputs))
        contender = Contender(f"experiments.ascend.torch_peers:{function}")
        job = Job(contender, SimpleNamespace(**options), path, path)
        return pytorch.ask(600, "load", "", job)["results"]


def attention(pytorch: Worker, case: Case) -> Row:
    layout, heads_kv, queries, keys, keywords, meaning = case
    rng, keywords, meaning = np.random.default_rng(0), keywords | {"scale": SCALE}, dict(meaning)
    shapes = [(BATCH, HEADS, queries, DIM), (BATCH, heads_kv, keys, DIM)]
    q, dout, k, v = (rng.standard_normal(shapes[i // 2], np.float32) for i in range(4))
    arrays: dict[str, np.ndarray] = {}
    scores = (BATCH, HEADS, queries, keys)
    if keywords.pop("atten_mask", None):
        arrays["atten_mask"] = rng.random((queries, keys)) < 0.3
        meaning["mask"] = ~arrays["atten_mask"]
    elif "sparse_mode" in keywords:
        arrays["atten_mask"] = _TEMPLATE
    if shape := keywords.pop("pse", None):
        arrays["pse"] = np.asarray(8 * rng.standard_normal(shape, np.float32))
        meaning["bias"] = SCALE * arrays["pse"]
    theirs_only, ours_only = {}, {}
    if "keep_prob" in keywords:
        theirs_only["keep"] = keep = rng.random(scores) < keywords["keep_prob"]
        ours_only["dropout_mask"] = np.packbits(keep, bitorder="little")
        meaning |= {"dropout_rate": 1 - keywords["keep_prob"], "dropout_mask": keep}
    tensors = {n: _in_layout(x, layout) for n, x in {"q": q, "k": k, "v": v, "dout": dout}.items()}

    def results(out: Any, row_max: Any, row_sum: Any, *gradients: Any) -> dict[str, Any]:
        named = dict(zip(("dq", "dk", "dv"), gradients, strict=False))
        return {"out": out, "lse": (row_max + np.log(row_sum))[..., 0], **named}

    def library(
        q: jax.Array, k: jax.Array, v: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        given: dict[str, Any] = keywords | arrays | ours_only
        out, *statistics = ascend.npu_fusion_attention(q, k, v, HEADS, layout, **given)[:3]
        return out, tuple(statistics)

    options = {"head_num": HEADS, "input_layout": layout, "keywords": keywords}
    theirs = _theirs(pytorch, "attention", options, tensors | arrays | theirs_only)
    out, pull_back, statistics = jax.vjp(library, *(tensors[n] for n in "qkv"), has_aux=True)
    exact = reference.attention(
        q, k, v, dout=dout, layout="BNSD", scale=SCALE, return_lse=True, **meaning
    )
    return _row(
        results(*theirs),
        reference={n: _in_layout(x, layout) if x.ndim == 4 else x for n, x in exact.items()},
        library=results(out, *statistics, *pull_back(tensors["dout"])),
    )


def router(pytorch: Worker, k: int = 6) -> Row:
    rng, names = np.random.default_rng(0), ("y", "expert_idx", "row_idx")
    x, finished = rng.standard_normal((33, 64), np.float32), rng.random(33) < 0.2
    theirs = _theirs(pytorch, "router", {"k": k}, {"x": x, "finished": finished})
    ours = ascend.npu_moe_gating_top_k_softmax(jnp.asarray(x), jnp.asarray(finished), k)
    exact = reference.route(x, None, k, scoring="softmax", renormalize=False)
    experts = np.where(finished[:, None], x.shape[1], exact["indices"])
    return _row(
        dict(zip(names, theirs, strict=True)),
        reference={"y": exact["routed_weights"], "expert_idx": experts},
        library=dict(zip(names, ours, strict=True)),
    )


def measure() -> tuple[list[Row], dict[str, str]]:
    """No rows if the package is absent."""
    if needs.lacking(NAME):
        return [], {}
    with contextlib.closing(contest.torch_worker()) as pytorch:
        rows = [
            {"call": "npu_fusion_attention", "case": name, **attention(pytorch, case)}
            for name, case in CASES.items()
        ]
        rows.append({"call": "npu_moe_gating_top_k_softmax", "case": "finished", **router(pytorch)})
        return rows, pytorch.ask(600, "versions", PACKAGE)


def main() -> int:
    try:
        rows, versions = measure()
    except Failed as error:
        tables.not_run(NAME, f"Huawei's reference failed in the runner's Python: {error}")
    if not rows:
        tables.not_run(NAME, f"the runner's Python lacks PyTorch or {PACKAGE}")
    tables.write(
        NAME,
        TITLE,
        rows,
        COLUMNS,
        device=devices.cpu_name(),
        versions=versions,
        method="Computed on a CPU from float32 inputs; no Ascend card ran. Huawei's side is "
        "`msprobe.pytorch.bench_functions`. A difference is the largest over the outputs, as a "
        f"share of that output's largest value; up to {TOLERANCE['reference']:g} agrees for our "
        f"float64 reference, and {TOLERANCE['library']:g} for `pallas_fa.ascend` in float32.",
        notes=[
            "In mode 4 Huawei's reference anchors the band at the top left. The op's documentation "
            "and its tiling source anchor it at the bottom right, which we follow, so the two "
            "differ unless there are as many queries as keys.",
            "The package has no reference for the infer ops, `flash_attn`, `npu_moe_gating_top_k`, "
            "TND or sinks, and none for dropout's gradient behind its public call.",
        ],
    )
    return int(any(row["agree"] == "no" and row["case"] != KNOWN_DIFFERENCE for row in rows))
