"""Why a router's outputs differ: first its choice of experts, then its weights for that choice."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from lab.ops.op import Arguments, Tensors
from lab.ops.router import reference as router_op
from lab.ops.router import tolerance
from lab.ops.router import verdict as rule
from lab.output import cell
from lab.verdicts.findings import Cause, ErrorMap, Explanation, among
from lab.verdicts.verdict import Verdict

WEIGHTS = ("routed_weights", "shared_weights")
IMPROVEMENT = 2.0


@dataclasses.dataclass(frozen=True)
class Router:
    """A router with a switch for each thing that a port gets wrong. The defaults are right."""

    logits: np.ndarray
    bias: np.ndarray
    k: int
    n_shared: int = 0
    route_scale: float = 1.0
    global_scale: float = 1.0
    scoring: str = "sigmoid"
    renormalize: bool = True
    n_groups: int = 1
    top_groups: int = 1
    bias_on_logits: bool = False
    score_dtype: DTypeLike = np.float64
    group_terms: int = 2
    bias_in_weights: bool = False
    shared_in_sum: bool = True
    shared_divided: bool = True
    shared_scaled: bool = True
    sum_over_all: bool = False
    epsilon: float = 0.0

    @property
    def experts(self) -> int:
        return self.logits.shape[1] - self.n_shared

    def scores(self) -> tuple[np.ndarray, np.ndarray]:
        """What experts are ranked by (-inf outside the chosen groups), and its rounding error."""
        routed, bias = self.logits[:, : self.experts], self.bias
        if self.bias_on_logits:
            routed, bias = routed + bias, 0 * bias
        scores, ulps = router_op.selection_scores(routed, bias, self.scoring)
        if self.score_dtype is not np.float64:
            ulps = (
                np.maximum(np.abs(scores), scores - bias)
                * float(ml_dtypes.finfo(self.score_dtype).eps)
                / 2
            )
        grouped = np.sort(scores.reshape(len(scores), self.n_groups, -1), axis=-1)
        totals = grouped[..., -self.group_terms :].sum(axis=-1)
        ranks = np.argsort(np.argsort(-totals, axis=1, kind="stable"), axis=1)
        allowed = np.repeat(ranks < self.top_groups, self.experts // self.n_groups, axis=1)
        return np.where(allowed, scores, -np.inf), ulps

    def would_choose(self, indices: np.ndarray, *, ordered: bool) -> np.ndarray:
        """For each row, whether `indices` are its best, near-ties apart."""
        scores, ulps = self.scores()
        chosen = np.take_along_axis(scores, indices, axis=1)
        slack = (
            tolerance.NEAR_TIE_ULPS * np.take_along_axis(ulps, indices, axis=1).max(axis=1)[:, None]
        )
        chosen = chosen if ordered else -np.sort(-chosen, axis=1)
        best = -np.sort(-scores, axis=1)[:, : self.k]
        return ((chosen == best) | (np.abs(chosen - best) <= slack)).all(axis=1) | np.isnan(
            scores
        ).any(axis=1)

    def weights(self, indices: np.ndarray) -> np.ndarray:
        gates = router_op.selection_scores(self.logits, None, self.scoring)[0]
        routed, shared = gates[:, : self.experts], gates[:, self.experts :]
        if self.bias_in_weights:
            routed = dataclasses.replace(self, n_groups=1, top_groups=1).scores()[0]
        chosen = np.take_along_axis(routed, indices, axis=1)
        total = (routed if self.sum_over_all else chosen).sum(axis=1, keepdims=True)
        total += self.shared_in_sum * shared.sum(axis=1, keepdims=True) + self.epsilon
        total = total if self.renormalize else np.ones_like(total)
        factor = self.route_scale * self.global_scale
        shared = (
            shared * (factor if self.shared_scaled else 1) / (total if self.shared_divided else 1)
        )
        return np.concatenate([chosen * factor / total, shared], axis=1)


type Fault = tuple[Cause, dict[str, Any]]


def _either_stage(right: Router) -> Iterator[Fault]:
    other = "softmax" if right.scoring == "sigmoid" else "sigmoid"
    fix = f"pass scoring={right.scoring!r}. Ascend's default, norm_type=0, is softmax"
    yield Cause("wrong-scoring", f"the gate is a {other}", fix), {"scoring": other}
    if right.n_shared:
        cause = Cause(
            "shared-first", "the first columns are taken as the shared experts", "they are the last"
        )
        yield cause, {"logits": np.roll(right.logits, -right.n_shared, axis=1)}


def choice_faults(right: Router) -> Iterator[Fault]:
    if right.bias.any():
        fix = f"rank by {right.scoring}(logits) + bias"
        yield (
            Cause("bias-ignored", "the bias is left out of the choice", fix),
            {"bias": 0 * right.bias},
        )
        yield (
            Cause("bias-before-gate", "the bias is added to the logits", fix),
            {"bias_on_logits": True},
        )
        yield Cause("bias-subtracted", "the bias is subtracted", fix), {"bias": -right.bias}
    if right.top_groups < right.n_groups:
        fix = f"choose within the {right.top_groups} groups whose best two scores sum highest"
        yield Cause("groups-ignored", "the groups are ignored", fix), {"top_groups": right.n_groups}
        for terms, how in ((1, "its best expert"), (right.experts, "the sum of all its experts")):
            yield Cause("group-score", f"a group is scored by {how}", fix), {"group_terms": terms}
    yield from _either_stage(right)
    for dtype in (np.float16, ml_dtypes.bfloat16):
        what = f"experts are ranked by scores in {np.dtype(dtype)}"
        cause = Cause("low-precision-scores", what, "compute the gate and add the bias in float32")
        yield cause, {"score_dtype": dtype}


def weight_faults(right: Router) -> Iterator[Fault]:
    if right.bias.any():
        fix = "use the bias only to choose: weigh by the gates of the chosen logits"
        cause = Cause("bias-in-weights", "the bias leaks into the weights", fix)
        yield cause, {"bias_in_weights": True}
        yield cause, {"bias_in_weights": True, "bias_on_logits": True}
    if right.n_shared:
        fix = "divide by the sum of all k + n_shared gates; npu_moe_gating_top_k sums only k"
        cause = Cause("shared-not-in-sum", "the shared experts are left out of the sum", fix)
        yield cause, {"shared_in_sum": False}
        yield cause, {"shared_in_sum": False, "shared_divided": False}
        yield cause, {"shared_in_sum": False, "shared_divided": False, "shared_scaled": False}
        cause = Cause(
            "scale-dropped", "the shared weights are not scaled", "scale them like the others"
        )
        yield cause, {"shared_scaled": False}
    fix = "multiply every weight once by route_scale and once by global_scale"
    scales = [name for name in ("route_scale", "global_scale") if getattr(right, name) != 1]
    for names in [[name] for name in scales] + [scales] * (len(scales) == 2):
        what = f"the weights lack {' and '.join(names)}"
        yield Cause("scale-dropped", what, fix), dict.fromkeys(names, 1.0)
    for name in scales:
        yield (
            Cause("scale-twice", f"{name} is applied twice", fix),
            {name: getattr(right, name) ** 2},
        )
    what = f"the weights are {'not ' * right.renormalize}divided by their sum"
    cause = Cause("renormalize", what, f"pass renormalize={right.renormalize}")
    yield cause, {"renormalize": not right.renormalize}
    cause = Cause(
        "sum-over-all", "the sum is over all experts", "sum only the chosen and the shared"
    )
    yield cause, {"sum_over_all": True}
    for epsilon in (1e-20, 1e-12, 1e-9, 1e-8, 1e-6):
        cause = Cause(
            "epsilon-in-sum", f"an epsilon such as {epsilon:g} is added to the sum", "add none"
        )
        yield cause, {"epsilon": epsilon}
    yield from _either_stage(right)


def explain(
    outputs: Tensors, arguments: Arguments, expected: Tensors, ordered_ties: bool
) -> Explanation:
    if "indices" not in outputs:
        return Explanation()
    verdict = rule.judge(outputs, ordered_ties=ordered_ties, **arguments)
    found = Explanation(verdict.problems, notes=list(verdict.notes))
    in_order = rule.judge({"indices": outputs["indices"]}, ordered_ties=True, **arguments).passed
    if verdict.passed and in_order:
        return found
    settings = {key: x for key, x in arguments.items() if key in Router.__dataclass_fields__}
    settings["logits"] = np.asarray(arguments["logits"], np.float64)
    if settings.get("bias") is None:
        settings["bias"] = np.zeros(settings["logits"].shape[1] - settings.get("n_shared", 0))
    right, indices = Router(**settings), outputs["indices"]
    if indices.shape != (len(right.logits), right.k) or indices.dtype.kind not in "iu":
        found.unexplained = ["indices"]
        return found
    indices = indices.astype(np.int64)
    with np.errstate(all="ignore"):
        if not in_order:
            indices = _explain_choice(right, indices, found)
        if indices.min() >= 0 and indices.max() < right.experts:
            _explain_weights(right, indices, outputs, arguments["logits"].dtype, found)
    if verdict.passed:
        found.notes.append("this backend promises no order among equal scores, so it still agrees")
    found.causes = list(dict.fromkeys(found.causes))
    if verdict.ratios.get("dlogits", 0) > 1:
        found.unexplained.append("dlogits")
    return found


def _is_valid(right: Router, indices: np.ndarray) -> np.ndarray:
    distinct = (np.diff(np.sort(indices, axis=1), axis=1) > 0).all(axis=1)
    return distinct & ((indices >= 0) & (indices < right.experts)).all(axis=1)


def _explain_choice(right: Router, indices: np.ndarray, found: Explanation) -> np.ndarray:
    best = np.argsort(-right.scores()[0], axis=1, kind="stable")[:, : right.k]
    tokens, slots = np.nonzero(indices != best)
    if len(tokens):
        found.where.append(
            f"indices: {among('token', tokens, len(best))}; {among('slot', slots, right.k)}"
        )
    if _is_valid(right, indices - 1).all() and right.would_choose(indices - 1, ordered=True).all():
        found.causes.append(Cause("indices-from-one", "the indices count from 1", "subtract 1"))
        found.evidence.append(f"less 1, the indices are right for all {len(best)} tokens")
        return indices - 1
    if not _is_valid(right, indices).all():
        found.unexplained.append("indices")
        return indices
    for mistake in (None, *choice_faults(right)):
        router = dataclasses.replace(right, **mistake[1]) if mistake else right
        found.tried += 1
        if not router.would_choose(indices, ordered=False).all():
            continue
        causes = [mistake[0]] if mistake else []
        if not (ordered := bool(router.would_choose(indices, ordered=True).all())):
            rising = (np.diff(indices, axis=1) > 0).all()
            what = f"the experts are {'listed by index' if rising else 'not in order of score'}"
            fix = "sort them by descending gate + bias (torch.topk: sorted=True)"
            fix += ", or compare them as sets, with --unordered"
            causes.append(Cause("indices-unsorted", what, fix))
        elif not mistake:
            backwards = np.argsort(-right.scores()[0][:, ::-1], axis=1, kind="stable")
            higher = (right.experts - 1 - backwards[:, : right.k] == indices).all()
            how = "to the higher index" if higher else "in another order"
            fix = (
                "give ties to the lower index, as a stable sort does; torch.topk promises no order"
            )
            causes.append(Cause("tie-order", f"equal scores go {how}", fix))
        found.causes += causes
        found.add_alternatives(
            cause
            for cause, changes in (choice_faults(right) if mistake else ())
            if dataclasses.replace(right, **changes).would_choose(indices, ordered=ordered).all()
        )
        found.evidence.append(f"with that supposed, the choice is right for all {len(best)} tokens")
        return indices
    found.unexplained.append("indices")
    return indices


def _explain_weights(
    right: Router,
    indices: np.ndarray,
    outputs: Mapping[str, np.ndarray],
    dtype: DTypeLike,
    found: Explanation,
) -> None:
    """Judged for the backend's own indices, so that a wrong choice is not counted again."""
    names = [name for name in WEIGHTS if name in outputs]

    def ratios(weights: np.ndarray) -> dict[str, float]:
        verdict = Verdict()
        parts = dict(zip(WEIGHTS, np.split(weights, [right.k], axis=1), strict=True))
        for name in names:
            # The verdict lets anything pass where the reference is NaN.
            wanted = np.where(np.isnan(parts[name]) & ~np.isnan(exact[name]), np.inf, parts[name])
            verdict.check(name, outputs[name], wanted, atol, dtype, rtol)
        return {name: verdict.ratios.get(name, np.inf) for name in names}

    atol, rtol = tolerance.of_weights(right.logits, dtype)
    keywords = ("n_shared", "route_scale", "global_scale", "scoring", "renormalize")
    given = {key: getattr(right, key) for key in keywords}
    exact = router_op.route(right.logits, None, right.k, indices=indices, **given)
    weights = np.concatenate([exact[name] for name in WEIGHTS], axis=1)
    before = ratios(weights)
    if not (wrong := [name for name in names if before[name] > 1]):
        return
    for name in wrong:
        if outputs[name].shape == exact[name].shape:
            errors = tolerance.weight_ratios(outputs[name], exact[name], right.logits, dtype)
            tokens, slots = np.nonzero(errors > 1)
            where = among("token", tokens, len(errors)), among("slot", slots, errors.shape[1])
            found.where.append(f"{name}: {'; '.join(where)}")
    mistakes, worst = list(weight_faults(right)), max(before.values())
    for count in (1, 2):
        fits = []
        for chosen in itertools.combinations(mistakes, count):
            changes = {key: value for _, change in chosen for key, value in change.items()}
            ratio = max(ratios(dataclasses.replace(right, **changes).weights(indices)).values())
            found.tried += 1
            if ratio <= min(1.0, worst / IMPROVEMENT):
                fits.append((round(ratio, 1), [cause for cause, _ in chosen], ratio))
        if fits:
            _, causes, ratio = min(fits, key=lambda fit: fit[0])
            found.causes += causes
            found.add_alternatives(cause for _, each, _ in fits for cause in each)
            found.evidence.append(
                f"with that supposed, the weights of all {len(indices)} tokens agree: the worst "
                f"error is {ratio:.2f} of the tolerance, and was {cell(worst)} times it"
            )
            return
    found.unexplained += wrong


def error_maps(
    outputs: Tensors, arguments: Arguments, expected: Tensors, passed: bool
) -> list[ErrorMap]:
    """The weights' errors for the backend's own choice, and where a wrong choice differs."""
    weights, best = expected["routed_weights"], expected["indices"]
    with contextlib.suppress(IndexError, ValueError):  # its indices are out of range
        weights = router_op.route(**arguments, indices=outputs.get("indices"))["routed_weights"]
    maps = []
    got, chosen = outputs.get("routed_weights"), outputs.get("indices")
    if got is not None and got.shape == weights.shape and got.size:
        ratios = tolerance.weight_ratios(
            got, weights, arguments["logits"], arguments["logits"].dtype
        )
        maps.append(ErrorMap("routed_weights", ratios.T, "slot", "token"))
    # A run that passes may still swap near-ties, which is no error.
    if not passed and chosen is not None and chosen.shape == best.shape and (chosen != best).any():
        maps.append(ErrorMap("indices", (chosen != best).T * np.finfo(float).max, "slot", "token"))
    return maps
