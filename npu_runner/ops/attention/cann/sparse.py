"""The arguments of `npu_sparse_flash_attention`: latent attention to each query's own keys."""

from __future__ import annotations

import numpy as np

from npu_runner.ascend.launch import Keywords
from npu_runner.ops.attention.cann.infer import LATENT_DIM, LATENT_HEADS, ROPE_DIM
from npu_runner.ops.attention.cann.repack import Repacking
from npu_runner.worker import require

PAGE_SIZES = range(16, 1025, 16)
NO_MASK, CAUSAL = 0, 3  # `sparse_mode`
ABSORBED = 2  # `attention_mode`


def arguments(work: Repacking, is_950: bool) -> Keywords:
    """With packed queries. `key` is the value too."""
    call = work.call
    require("indices" in call, "it needs indices")
    work.require_16_bits()
    work.require_wide_cache()
    work.require_only("indices", "tree_mask", "q_rope", "k_rope")
    fits = call.heads in LATENT_HEADS or (is_950 and call.heads < LATENT_HEADS[-1])
    require(fits, f"it takes {LATENT_HEADS} heads, not {call.heads}")
    fits = call.head_dim <= LATENT_DIM and call.rope_dim <= ROPE_DIM
    require(fits, f"it takes up to {LATENT_DIM} latent and {ROPE_DIM} rotary dims")
    require(is_950 or "sinks" not in call, "it takes sinks only on a 950")
    require("sinks" not in call or "dout" not in call, "it has no gradient with sinks")
    work.fill_keyless_rows()
    is_causal = call.window[1] == 0 and "tree_mask" not in call
    lists = _lists(work, is_causal)
    wants_lse = bool(call["return_lse"]) or "dout" in call
    work.call = call.but(indices=None, window=None, tree_mask=None)
    if not call.rope_dim:
        work.convert_cache(call.layout_kv.replace("PA_NZ_TOKENS", "PA_NZ").replace("NZ", "BBND"))
        work.call = work.call.but(**{f"{x}_rope": work.call[x][..., :0] for x in "qk"})
    work.pad_dims((LATENT_DIM, LATENT_DIM), ROPE_DIM)
    work.compact("q", "TND")
    if is_paged := call.page_size in PAGE_SIZES and not wants_lse:  # which is only for unpaged
        work.convert_cache("PA_BBND")
    else:
        work.compact("kv", "TND")
    call = work.call
    lengths = call.keys.lengths if is_paged else call.keys.cu_seqlens[1:]
    return {
        **{"query": call["q"], "key": call["k"], "query_rope": call["q_rope"]},
        **{"key_rope": call["k_rope"], "sparse_indices": lists[:, None], "scale_value": call.scale},
        "actual_seq_lengths_query": call.queries.cu_seqlens[1:].astype(np.int32),
        "actual_seq_lengths_kv": lengths.astype(np.int32),
        **{"layout_query": "TND", "layout_kv": "PA_BSND" if is_paged else "TND"},
        **{"sparse_mode": CAUSAL if is_causal else NO_MASK, "attention_mode": ABSORBED},
        "return_softmax_lse": wants_lse,
        **({"block_table": work.block_table()} if is_paged else {}),
        **({"sinks": call["sinks"]} if "sinks" in call else {}),
    }


def _lists(work: Repacking, is_causal: bool) -> np.ndarray:
    """The real queries', with the used entries first. A causal mask is left to the op."""
    call = work.call
    if is_causal:
        call = call.but(window=(call.window[0], None))
    given = np.concatenate([call.lists(b) for b in range(call.batch)])
    lists = np.concatenate([call.listed(b) for b in range(call.batch)])
    lists = np.take_along_axis(lists, np.argsort(lists < 0, kind="stable"), 1)
    if not np.array_equal(lists, given):
        work.notes.append("unused and hidden entries of indices made -1 and put last, on the host")
    return lists.astype(np.int32)


@np.errstate(all="ignore")
def lse_of(row_max: np.ndarray, row_sum: np.ndarray, is_ragged: bool) -> np.ndarray:
    """From the op's (B, 1, S, N), or (1, T, N)."""
    lse = (row_max + np.log(row_sum)).swapaxes(-1, -2)
    return np.ascontiguousarray(lse[0] if is_ragged else lse[:, 0])
