"""Faults that only change how a right result is written. Each yields the outputs put right."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import ml_dtypes
import numpy as np

from lab.faults import IMPROVEMENT, INAPPLICABLE
from lab.ops.attention.explain.trial import Trial
from lab.ops.attention.faults.fault import TILES
from lab.ops.attention.reference.arithmetic import OF_KEYS, OF_QUERIES
from lab.verdicts.findings import Cause

MIN_VALUES_TO_FIT = 16
LEAST_LSE_FACTOR = 0.05  # LSEs are much alike, so a factor nearer to 1 would fit any offset


def axes(trial: Trial) -> Trial:
    """Transposes the outputs whose shape alone shows that their axes are in another order."""
    for name, got in trial.outputs.items():
        if name not in trial.ratios or got.shape == (shape := trial.expected[name].shape):
            continue
        other = -1 if name == "lse" else -3
        turned = got.swapaxes(-2, other) if got.ndim >= len(shape) > 1 else got
        if turned.shape == shape:
            what = f"{name} has its token and head axes exchanged: {got.shape}, not {shape}"
            cause = Cause("layout-misread", what, f"transpose {name}, or set layout_out")
            trial = trial.suppose(cause, {name: turned})
    return trial


def _corrected(trial: Trial, per_sequence: list[np.ndarray], *names: str) -> dict[str, np.ndarray]:
    """Those of these outputs that it gave, with the rows that are flagged put right."""
    return {
        x: _put_right(trial, x, trial.marked(x, per_sequence)) for x in trial.well_shaped(*names)
    }


def _put_right(trial: Trial, name: str, rows: np.ndarray) -> np.ndarray:
    got = trial.outputs[name]
    return np.where(rows if name == "lse" else rows[..., None], trial.expected[name], got)


def padding(trial: Trial) -> Iterator[Trial]:
    names = trial.well_shaped("out", "lse", *OF_QUERIES, *OF_KEYS)
    outputs = {name: _put_right(trial, name, ~trial.real_rows(name)) for name in names}
    what = "the padding rows, past a sequence's length, are not 0: is seqused_q ignored?"
    fix = "write 0 (LSE -inf) to the rows i >= seqused_q[b]"
    yield trial.suppose(Cause("padding-not-zeroed", what, fix), outputs)


def unwritten_tail(trial: Trial) -> Iterator[Trial]:
    if not trial.well_shaped("out"):
        return
    got, lengths = trial.outputs["out"], trial.call.queries.lengths
    blank = trial.by_head("out", ~got.any(axis=-1) | np.isnan(got).all(axis=-1))
    wrong = trial.by_head("out", trial.ratios["out"] > 1)
    for size in (size for size in reversed(TILES) if size < lengths.max()):
        tails = [np.arange(length)[:, None] >= length // size * size for length in lengths]
        if all(np.where(t, b, ~(b & w)).all() for t, b, w in zip(tails, blank, wrong, strict=True)):
            what = f"the rows of the last, partial tile of {size} queries are never written"
            fix = f"launch ceil(Lq / {size}) tiles, and mask the last one's stores"
            cause = Cause("partial-tile-unwritten", what, fix)
            yield trial.suppose(cause, _corrected(trial, tails, "out", "lse", *OF_QUERIES))


def empty_rows(trial: Trial) -> Iterator[Trial]:
    if not trial.well_shaped("out"):
        return
    call = trial.call
    empty = []
    for b, allowance in enumerate(trial.by_head("out", trial.expected["allowance.out"])):
        first, end = call.key_range(b)
        # Only a row with no key has no rounding error.
        empty.append((end <= first)[:, None] | ((allowance == 0) & bool(call.mask_tensors)))
    if not any(each.any() for each in empty):
        return
    held = trial.outputs["out"][trial.marked("out", empty)]
    outputs = _corrected(trial, empty, "out", "lse", *OF_QUERIES)
    cause = partial(Cause, fix="where a row sees no key, write 0 and an LSE of -inf")
    if not np.isfinite(held).any():
        yield trial.suppose(cause("empty-rows-nan", "rows with no key are NaN (0 / 0)"), outputs)
    elif all(_is_mean_of_v(trial, b, each) for b, each in enumerate(empty) if each.any()):
        what = "rows with no key get the mean of v, because hidden scores are finite"
        yield trial.suppose(cause("empty-rows-mean", what), outputs)
    elif held.any() and not trial.causes:
        yield trial.suppose(cause("empty-rows", "rows with no key are not 0"), outputs)
    elif "lse" in outputs and "sinks" not in call:
        value, *others = np.unique(trial.outputs["lse"][trial.marked("lse", empty)])
        what = f"the LSE of a row with no key is {value:g}{', as on Ascend' * int(value == np.inf)}"
        if not others:
            fix = "make it -inf, so that merging ignores the row"
            yield trial.suppose(Cause("empty-rows-lse", what, fix), {"lse": outputs["lse"]})


def _is_mean_of_v(trial: Trial, sequence: int, empty: np.ndarray) -> bool:
    row, head = np.argwhere(empty)[0].tolist()
    got = trial.call.rows("out", trial.outputs["out"], sequence, head)[row].astype(np.float64)
    for call in (trial.call, trial.call.but(seqused_kv=trial.call.keys.room)):
        v = call.real_rows("v", sequence, head // call.group)
        if len(v) and got.any() and np.abs(got - v.mean(0)).max() <= 0.02 * np.abs(got).max():
            return True
    return False


def not_finite(trial: Trial) -> Iterator[Trial]:
    """NaN in exactly the rows where one step would make it."""
    if not trial.well_shaped("out") or np.isfinite(trial.outputs["out"]).all():
        return
    call = trial.call
    lost = trial.by_head("out", ~np.isfinite(trial.outputs["out"]).all(axis=-1))
    outputs, whole = _corrected(trial, lost, "out", "lse"), call.but(seqused_kv=call.keys.room)

    def has_nan_in_padding(b: int) -> bool:
        tails = (whole.rows(name, call[name], b, 0)[call.keys.lengths[b] :] for name in "kv")
        return not all(np.isfinite(tail).all() for tail in tails)

    if all(has_nan_in_padding(b) for b, each in enumerate(lost) if each.any()):
        what = "NaN that lies past a length in k or v reaches the output"
        fix = "hide those keys, and zero their v too: a weight of 0 times NaN is NaN"
        yield trial.suppose(Cause("nan-from-padding", what, fix), outputs)
    lse = np.concatenate(trial.by_head("lse", trial.expected["lse"]))
    is_lost, real = np.concatenate(lost), np.isfinite(lse)
    lowest_lost = lse[real & is_lost].min(initial=np.inf)
    highest_kept = lse[real & ~is_lost].max(initial=-np.inf)
    slack = math.log(max(call.keys.lengths.max(), 1))
    # The LSE lies at most log(Lkv) above the largest score.
    if highest_kept - slack <= 65504 and 65504 * abs(call.scale) <= lowest_lost < np.inf:
        cause = Cause("score-overflow", "q.k overflows float16", "keep the scores in float32")
        yield trial.suppose(cause, outputs)
    for limit, dtype in ((11.09, "float16"), (88.72, "float32")):
        if -np.inf < highest_kept <= limit + slack and limit - 4 <= lowest_lost < limit + slack + 4:
            what = f"exp overflows {dtype} in the rows whose largest score is above {limit}"
            cause = Cause("max-not-subtracted", what, "subtract the row's maximum before exp")
            yield trial.suppose(cause, outputs)


def lse_convention(trial: Trial) -> Iterator[Trial]:
    if not trial.well_shaped("lse"):
        return
    call, lse = trial.call, trial.outputs["lse"].astype(np.float64)
    cause = Cause("lse-base-2", "the LSE is in base 2", "multiply it by ln 2 = 0.693147")
    yield trial.suppose(cause, {"lse": lse * math.log(2)})
    if "sinks" in call:
        what, fix = "the LSE leaves out the sinks", "return logaddexp(lse, sinks[h])"
        cause = Cause("lse-without-sinks", what, fix)
        with_sinks = np.logaddexp(lse, np.asarray(call["sinks"], np.float64)[:, None])
        yield trial.suppose(cause, {"lse": np.where(trial.real_rows("lse"), with_sinks, lse)})
    fix = "transpose it to (B, Nq, Sq), or (Nq, T) for TND"
    cause = Cause("layout-misread", "the LSE's memory has tokens before heads", fix)
    yield trial.suppose(cause, {"lse": lse.reshape(lse.mT.shape).mT})


def lse_rounded(trial: Trial) -> Iterator[Trial]:
    if not trial.well_shaped("lse"):
        return
    got, wanted = trial.outputs["lse"].astype(np.float64), trial.expected["lse"]
    for dtype in map(np.dtype, (ml_dtypes.bfloat16, np.float16)):
        # Two ulps: its terms, the maximum and the logarithm, may be rounded too.
        slack = 2 * float(ml_dtypes.finfo(dtype).eps) * np.maximum(np.abs(wanted), 1)
        near = np.isfinite(wanted) & (np.abs(got - wanted) <= slack)
        if (got.astype(dtype) == got).all() and near[trial.ratios["lse"] > 1].all():
            yield trial.suppose(rounded_lse(dtype), {"lse": np.where(near, wanted, got)})


def rounded_lse(dtype: np.dtype) -> Cause:
    return Cause("lse-rounded", f"the LSE is rounded to {dtype}", "keep it in float32")


def constant_factor(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    for name in trial.well_shaped(*trial.wrong):
        got, wanted = trial.outputs[name].astype(np.float64), trial.expected[name]
        rows = np.isfinite(trial.ratios[name])
        a, b = got[rows].ravel(), wanted[rows].ravel()
        a, b = a[np.isfinite(a + b)], b[np.isfinite(a + b)]
        distinct = len(np.unique(b[:4096])) + len(np.unique(b[-4096:]))
        if distinct < 2 * MIN_VALUES_TO_FIT or not a @ b:
            continue
        factor = float(a @ b / (b @ b))
        if name == "lse" and abs(factor - 1) < LEAST_LSE_FACTOR:
            continue
        known = {1 / call.group: "it is the mean over a group's query heads, not the sum"}
        if call.scale:
            known |= {1 / call.scale: "the softmax scale is missing from it"}
            known |= {call.scale: "the softmax scale is applied once too often"}
        why = [text for x, text in known.items() if abs(factor / x - 1) < 0.01 and x != 1]
        what = ": ".join([f"{name} is multiplied by {factor:.4g}", *why[:1]])
        cause = Cause("constant-factor", what, f"multiply {name} by {1 / factor:.4g}")
        yield trial.suppose(cause, {name: got / factor})


FAULTS = (padding, empty_rows, not_finite, unwritten_tail, lse_convention, lse_rounded)


def undone(trial: Trial, faults: Sequence[Callable[[Trial], Iterator[Trial]]] = FAULTS) -> Trial:
    """Undoes each fault whose undoing fixes wrong rows and leaves no changed row wrong."""
    for undo in faults:
        with contextlib.suppress(*INAPPLICABLE):
            while trial.wrong and (
                fixed := next(filter(partial(_fixes, trial), undo(trial)), None)
            ):
                trial = fixed
    return trial


def _fixes(before: Trial, after: Trial) -> bool:
    gained = False
    for name, ratios in after.ratios.items():
        old, new = before.outputs[name], after.outputs[name]
        if new is old:
            continue
        changed = ((old != new) & ~(np.isnan(old) & np.isnan(new))).reshape(*ratios.shape, -1)
        rows = changed.any(axis=-1) & ~np.isnan(ratios)
        if (ratios[rows] > 1).any():
            return False
        worst = before.ratios[name][rows].max(initial=0.0)
        gained |= worst > max(1.0, IMPROVEMENT * ratios[rows].max(initial=0.0))
    return gained
