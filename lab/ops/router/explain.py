"""Why a router's outputs differ: first its choice of experts, then its weights for that choice."""

import contextlib
import dataclasses

import numpy as np

from lab import faults as search
from lab.ops.router import faults, reference
from lab.ops.router import verdict as rule
from lab.ops.router.model import Model
from lab.verdicts.findings import Cause, ErrorMap, Explanation, Order, Tensors, among
from lab.verdicts.judges import Call
from npu_runner.core.signature import Arguments

WEIGHTS = ("routed_weights", "shared_weights")


def explain(outputs: Tensors, call: Call) -> Explanation:
    if "indices" not in outputs:
        return Explanation()
    verdict, arguments, order = rule.judge(outputs, call), call.arguments, call.order
    found = Explanation(verdict.problems, notes=list(verdict.notes))
    strictly = dataclasses.replace(call, order="any" if order == "any" else "exact")
    in_order = rule.judge({"indices": outputs["indices"]}, strictly).passed
    if verdict.passed and in_order:
        return found
    right, indices = Model.of(arguments), outputs["indices"]
    if indices.shape != (len(right.logits), right.k) or indices.dtype.kind not in "iu":
        found.unexplained = ["indices"]
        return found
    indices = indices.astype(np.int64)
    with np.errstate(all="ignore"):
        if not in_order:
            indices = _explain_choice(right, indices, found, order)
        if indices.min() >= 0 and indices.max() < right.experts:
            _explain_weights(arguments, indices, outputs, found)
    if verdict.passed:
        found.notes.append("this backend promises no order among equal scores, so it still agrees")
    found.causes = list(dict.fromkeys(found.causes))
    if verdict.ratios.get("dlogits", 0) > 1:
        found.unexplained.append("dlogits")
    return found


def _is_valid(right: Model, indices: np.ndarray) -> np.ndarray:
    distinct = (np.diff(np.sort(indices, axis=1), axis=1) > 0).all(axis=1)
    return distinct & ((indices >= 0) & (indices < right.experts)).all(axis=1)


def _explain_choice(
    right: Model, indices: np.ndarray, found: Explanation, order: Order
) -> np.ndarray:
    best = right.choice
    is_stray = (indices[..., None] != best[:, None]).all(axis=2)
    tokens, slots = np.nonzero(is_stray if order == "any" else indices != best)
    if len(tokens):
        places = among("token", tokens, len(best)), among("slot", slots, right.k)
        found.where.append(f"indices: {'; '.join(places)}")
    if _is_valid(right, indices - 1).all() and right.would_choose(indices - 1, ordered=True):
        found.causes.append(Cause("indices-from-one", "the indices count from 1", "subtract 1"))
        found.evidence.append(f"less 1, the indices are right for all {len(best)} tokens")
        return indices - 1
    if not _is_valid(right, indices).all():
        found.unexplained.append("indices")
        return indices
    named = [fault for fault in faults.of_choice(right) if fault.name]
    models = [(list[Cause](), right)]
    models += [([x.cause], Model.of(search.planted([x], vars(right)))) for x in named]
    found.tried += len(models)
    if not (fits := [each for each in models if each[1].would_choose(indices, ordered=False)]):
        found.unexplained.append("indices")
        return indices
    causes, model = fits[0]
    found.causes += causes
    ordered = model.would_choose(indices, ordered=True)
    if not ordered and order != "any":
        rising = (np.diff(indices, axis=1) > 0).all()
        what = f"the experts are {'listed by index' if rising else 'not in order of score'}"
        fix = "sort them by descending gate + bias (torch.topk: sorted=True)"
        fix += ", or compare them as sets, with --unordered"
        found.causes.append(Cause("indices-unsorted", what, fix))
    elif not causes:
        backwards = np.argsort(-right.open_scores[:, ::-1], axis=1, kind="stable")
        is_higher = (right.experts - 1 - backwards[:, : right.k] == indices).all()
        how = "to the higher index" if is_higher else "in another order"
        fix = "give ties to the lower index, as a stable sort does; torch.topk promises no order"
        found.causes.append(Cause("tie-order", f"equal scores go {how}", fix))
    for others, other in fits if causes else ():
        found.add_alternatives(others * other.would_choose(indices, ordered=ordered))
    found.evidence.append(f"with that supposed, the choice is right for all {len(best)} tokens")
    return indices


def _explain_weights(
    arguments: Arguments, indices: np.ndarray, outputs: Tensors, found: Explanation
) -> None:
    """Judged for the backend's own indices, so that a wrong choice is not counted again."""
    right, exact = Model.of(arguments), reference.route(**arguments, indices=indices)
    names = [name for name in WEIGHTS if name in outputs]
    found.unexplained += [name for name in names if outputs[name].shape != exact[name].shape]
    names = [name for name in names if name not in found.unexplained and exact[name].size]

    def ratios(name: str, weights: Tensors) -> np.ndarray:
        # The judge lets anything pass where the reference is NaN.
        is_free = np.isnan(weights[name])
        each = np.where(is_free, np.inf, right.wanted(weights[name]).ratios(outputs[name]))
        return np.where(np.isnan(exact[name]), 0.0, each)

    def errors(given: Arguments) -> dict[str, float]:
        both = np.split(Model.of(given).weights(indices), [right.k], axis=1)
        weights = exact if given is arguments else dict(zip(WEIGHTS, both, strict=True))
        return {name: ratios(name, weights).max() for name in names}

    for name in names:
        if (wrong := ratios(name, exact) > 1).any():
            places = map(among, ("token", "slot"), np.nonzero(wrong), wrong.shape)
            found.where.append(f"{name}: {'; '.join(places)}")
    search.explain(faults.of_weights(right), arguments, errors, found, pairs=True)


def error_maps(outputs: Tensors, call: Call, passed: bool) -> list[ErrorMap]:
    """The weights' errors for the backend's own choice, and where a wrong choice differs."""
    arguments = call.arguments
    weights, best = call.expected["routed_weights"], call.expected["indices"]
    with contextlib.suppress(IndexError, ValueError):  # its indices are out of range
        weights = reference.route(**arguments, indices=outputs.get("indices"))["routed_weights"]
    maps = []
    got, chosen = outputs.get("routed_weights"), outputs.get("indices")
    if got is not None and got.shape == weights.shape and got.size:
        ratios = Model.of(arguments).wanted(weights).ratios(got)
        ratios[np.isnan(weights)] = np.nan
        maps.append(ErrorMap("routed_weights", ratios.T, "slot", "token"))
    # A run that passes may still swap near-ties, which is no error.
    if not passed and chosen is not None and chosen.shape == best.shape and (chosen != best).any():
        maps.append(ErrorMap("indices", (chosen != best).T * np.finfo(float).max, "slot", "token"))
    return maps
