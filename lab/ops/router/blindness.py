"""Which tokens of a router case would show each standard fault."""

from collections.abc import Iterator

import numpy as np

from lab.ops.op import Arguments
from lab.ops.router import reference, tolerance
from lab.verdicts.verdict import SURE_TO_SHOW
from npu_runner.ops.router import ROUTER


def blind_to(arguments: Arguments, ordered: bool = True) -> tuple[list[str], list[str]]:
    """The standard faults of which some form would show on no token, and the 16-bit ones."""
    probe = Probe(arguments, ordered)
    standard = [name for name, tokens in probe.standard_faults() if not tokens.any()]
    may_round = probe.logits.itemsize == 2 and probe.has_choice
    hidden = may_round and not probe.shows_rounded_scores().any()
    return list(dict.fromkeys(standard)), ["scores"] * hidden


class Probe:
    """The right choice and weights of a call, to hold a faulty router's against."""

    def __init__(self, arguments: Arguments, ordered: bool = True) -> None:
        given = {**ROUTER.defaults, **arguments}
        self.logits, self.bias, self.k = given["logits"], given.get("bias"), given["k"]
        self.scoring, self.renormalize = given["scoring"], given["renormalize"]
        self.groups, self.ordered = (given["n_groups"], given["top_groups"]), ordered
        self.scale = given["route_scale"] * float(np.reshape(given["global_scale"], ()))
        self.experts = self.logits.shape[1] - given["n_shared"]
        self.routed = self.logits[:, : self.experts].astype(np.float64)
        self.scores, self.ulps = reference.selection_scores(self.routed, self.bias, self.scoring)
        self.best = self.choice(self.scores)
        self.has_choice = self.experts > 1 and (self.k < self.experts or ordered)

    def choice(self, scores: np.ndarray) -> np.ndarray:
        return reference.choose(scores, self.k, *self.groups)

    def shows_choice(self, chosen: np.ndarray) -> np.ndarray:
        """For each token, whether these experts are wrong by more than a near-tie."""
        got, wanted = (np.take_along_axis(self.scores, x, 1) for x in (chosen, self.best))
        if not self.ordered:
            got, wanted = np.sort(got, axis=1), np.sort(wanted, axis=1)
        slack = SURE_TO_SHOW * tolerance.NEAR_TIE_ULPS * self.ulps.max(axis=1, keepdims=True)
        return (np.abs(got - wanted) > slack).any(axis=1)

    @np.errstate(all="ignore")
    def shows_rounded_scores(self) -> np.ndarray:
        """For each token, whether ranking by scores in the logits' dtype changes its choice."""
        rounded = self.scores.astype(self.logits.dtype).astype(np.float64)
        return self.shows_choice(self.choice(rounded))

    def standard_faults(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each form of each fault that this call's options allow, and the tokens that show it."""
        with np.errstate(all="ignore"):
            return iter([*self._of_choice(), *self._of_weights()])

    def _of_choice(self) -> Iterator[tuple[str, np.ndarray]]:
        (n_groups, top_groups), tokens = self.groups, len(self.scores)
        if not self.has_choice:
            return
        if self.k > 1 and self.ordered:
            yield "order", self.shows_choice(np.sort(self.best, axis=1))  # listed by index
        if self.bias is not None:
            for logits in (self.routed, self.routed + self.bias):  # ignored, or added too early
                gates = reference.selection_scores(logits, None, self.scoring)[0]
                yield "bias", self.shows_choice(self.choice(gates))
        if top_groups < n_groups < self.experts:
            yield "groups", self.shows_choice(reference.choose(self.scores, self.k, 1, 1))
            # Scored by their best expert, and not by their best two.
            grouped = self.scores.reshape(tokens, n_groups, self.experts // n_groups)
            ranks = np.argsort(np.argsort(-grouped.max(axis=2), axis=1), axis=1)
            kept = np.where((ranks < top_groups)[..., None], grouped, -np.inf)
            chosen = reference.choose(kept.reshape(self.scores.shape), self.k, 1, 1)
            yield "groups", self.shows_choice(chosen)

    def _of_weights(self) -> Iterator[tuple[str, np.ndarray]]:
        gates = reference.selection_scores(self.logits, None, self.scoring)[0]
        routed, shared = np.take_along_axis(gates, self.best, 1), gates[:, self.experts :]

        def weights(
            routed: np.ndarray,
            shared: np.ndarray = shared,
            summed: int | None = None,
            renormalize: bool = self.renormalize,
        ) -> np.ndarray:
            both = np.concatenate([routed, shared], axis=1)
            total = both[:, :summed].sum(axis=1, keepdims=True) if renormalize else 1.0
            return self.scale * both / total

        def shows(got: np.ndarray) -> np.ndarray:
            ratios = tolerance.weight_ratios(got, weights(routed), self.logits, self.logits.dtype)
            return (ratios > SURE_TO_SHOW).any(axis=1)

        alone = self.renormalize and self.k + shared.shape[1] == 1  # its weight is always 1
        if self.bias is not None and not alone:
            yield "bias", shows(weights(routed + np.asarray(self.bias)[self.best]))
        if not alone or self.bias is not None or self.groups[1] < self.groups[0] < self.experts:
            other = "softmax" if self.scoring == "sigmoid" else "sigmoid"
            chosen = self.choice(reference.selection_scores(self.routed, self.bias, other)[0])
            gates = reference.selection_scores(self.logits, None, other)[0]
            got = weights(np.take_along_axis(gates, self.best, 1), gates[:, self.experts :])
            yield "scoring", shows(got) | self.shows_choice(chosen)
        if shared.shape[1] and self.renormalize:
            yield "shared-experts", shows(weights(routed, summed=self.k))
        if self.scoring == "sigmoid" or self.k < self.experts:  # a whole softmax sums to 1 anyway
            yield "renormalize", shows(weights(routed, renormalize=not self.renormalize))
