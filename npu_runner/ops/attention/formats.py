"""Since store format 3, a draft's position is its depth in the tree. Before, it was its row.

Only since then may a latent case lack a rotary part, or have gradients or scales for blocks.
"""

from __future__ import annotations

import numpy as np

from npu_runner.core.signature import Arguments
from npu_runner.core.tensors import Arrays
from npu_runner.ops.attention.call import AttentionCall


def version(given: Arguments) -> int:
    """The first format in which a case with these arguments means what it does now."""
    if "kv" in given and ("k_rope" not in given or "dout" in given or _has_blocks(given)):
        return 3
    uses_positions = any(given.get(name) for name in ("causal", "window", "alibi_slopes"))
    return 3 if "tree_mask" in given and uses_positions else 1


def _has_blocks(given: Arguments) -> bool:
    """A manifest that is being read may hold anything."""
    try:
        return bool(1 < given["kv_scale"]["shape"][-1] < given["kv"]["shape"][-1])
    except (LookupError, TypeError):
        return False


def migrated(params: Arguments, inputs: Arrays) -> Arrays:
    """Inputs that ask today what these asked in an earlier format, or ValueError."""
    new = AttentionCall({**params, **inputs})
    shape = (new.batch, 1, new.queries.extent, new.keys.extent)
    if "tree_mask" not in new or all(_is_unchanged(new, b) for b in range(new.batch)):
        return inputs
    if new.layout == "TND" or new["latent"]:  # these take no dense mask
        raise ValueError(
            "it was stored when a draft's position was its row in tree_mask. That is now its "
            "depth, which gives this case other results; make it anew, and run it again"
        )
    mask = np.ones(shape, bool)
    for b, (lq, lkv) in enumerate(zip(new.queries.lengths, new.keys.lengths)):
        mask[b, 0, :lq, :lkv] = new.tree(b)
    rest = {name: x for name, x in inputs.items() if name != "tree_mask"}
    return rest | {"mask": mask & inputs.get("mask", True)}


def _is_unchanged(new: AttentionCall, b: int) -> bool:
    old = new.but(tree_mask=None)
    visible = new.visible(b)
    same_scores = np.where(visible, new.added(b) == old.added(b), True).all()
    return bool(same_scores and (visible == (old.visible(b) & new.tree(b))).all())
