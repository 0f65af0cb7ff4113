"""An op whose rows go to experts: what the grouped matmul and the expert layer share.

A whole reference may take seconds, and a row needs only its own experts. So a fault is tried on a
few rows first, and on all only if that settles nothing.
"""

import dataclasses
from typing import ClassVar

import numpy as np

from lab import faults, room
from lab.ops.grouped_matmul import misrouting
from lab.ops.grouped_matmul.verdict import Judge
from lab.ops.op import Op, Shapes
from lab.verdicts.findings import Cause, Explanation, Tensors, among
from lab.verdicts.judges import Call, Numbers
from lab.verdicts.verdict import SURE_TO_SHOW
from npu_runner.core.signature import Arguments

FIRST_ROWS = 2
MOST_PRODUCTS = 10**11  # of running every expert on the wrong rows
MOST_KEPT = 2**25  # elements of what that gives
_UNWRITTEN = Cause("padding-unwritten", "rows that no expert takes are not 0", "write zeros there")
_JUDGE = Judge(as_stored=True)


@dataclasses.dataclass(frozen=True)
class Routed(Op):
    """Its second input holds a matrix for each expert. Its reference takes `indices`."""

    judge: Numbers = _JUDGE

    by_row: ClassVar[tuple[str, ...]]  # the arguments that have a row for each of x's
    most_for_pairs = 2**22  # and for faults of the backward pass
    takes_tolerances = True

    def indices(self, arguments: Arguments) -> np.ndarray:
        """(rows, k): each row's experts. One that is out of range is padding."""
        return np.asarray(arguments["indices"])

    def from_files(self, tensors: Tensors) -> Tensors:
        """Ascend's scales are (E, N) and (M,)."""
        lacking = {name: x.ndim == (1 if name == "x_scale" else 2) for name, x in tensors.items()}
        return {
            name: x[:, None] if name.endswith("_scale") and lacking[name] else x
            for name, x in tensors.items()
        }

    def shapes(self, stored: Arguments) -> Shapes:
        shapes = super().shapes(stored)
        if "dout" in stored:
            if any(name.endswith("_scale") for name in stored):
                raise ValueError("8-bit weights have no gradients; leave out dout or --grad")
            weights = [stored[name] for name in self.inputs if len(stored[name].shape) == 3]
            nbytes, size = sum(x.nbytes for x in weights), sum(x.size for x in weights)
            room.require_memory(self.name, nbytes, 3 * size)
        return shapes

    def _shows(self, call: Call, faulty: Arguments) -> bool:
        given = self._routed(call.arguments)
        touched = _touched(given, faulty := {**given, **faulty})
        for rows in (touched[:FIRST_ROWS], touched[FIRST_ROWS:]):
            right = {name: call.expected[name][rows] for name in ("out", "allowance.out")}
            if (self._ratios(self._of_rows(faulty, rows)["out"], right, call) > SURE_TO_SHOW).any():
                return True
        return False

    def _search(self, outputs: Tensors, ratios: Tensors, call: Call, found: Explanation) -> None:
        wrong = {name: x for name, x in outputs.items() if (ratios[name] > 1).any()}
        if "out" in wrong:
            self._explain_rows(outputs["out"], ratios["out"], call, found)
        elif self._tries_pairs(call):
            self._explain_gradients(wrong, call, found)

    def _explain_rows(
        self, got: np.ndarray, ratios: np.ndarray, call: Call, found: Explanation
    ) -> None:
        given, wrong = self._routed(call.arguments), np.flatnonzero((ratios > 1).any(axis=1))
        indices, count = given["indices"], len(given[self.inputs[1]])
        is_taken = misrouting.present(indices, count)
        shared = [e for e in np.unique(indices[wrong[0]]) if (indices[wrong] == e).any(1).all()]
        if shared and is_taken[wrong].all() and 1 < len(wrong) < len(got):
            experts = among("expert", np.array(shared), count)
            found.where.append(f"every wrong row goes to {experts}")

        def errors(faulty: Arguments) -> dict[str, float]:
            if faulty is given:
                return {"out": float(ratios.max())}
            first = np.union1d(wrong[:FIRST_ROWS], _touched(given, faulty)[:FIRST_ROWS])
            worst = 0.0
            for rows in (first, np.setdiff1d(np.union1d(wrong, _touched(given, faulty)), first)):
                supposed = self._of_rows(faulty, rows)
                # What a kernel never wrote may hold NaN.
                is_lost = (is_taken & ~misrouting.present(faulty["indices"], count))[rows].any(1)
                seen = np.where(is_lost[:, None] & np.isnan(got[rows]), supposed["out"], got[rows])
                each = self._ratios(seen, supposed, call)
                # The judge lets anything pass where the reference is NaN.
                is_free = ~np.isfinite(supposed["allowance.out"]) & np.isfinite(seen)
                is_free &= np.isfinite(call.expected["allowance.out"][rows])
                if (worst := max(worst, np.inf if is_free.any() else each.max(initial=0.0))) > 1:
                    break
            return {"out": float(worst)}

        listed = self._listed(given)
        faults.explain(listed, given, errors, found)
        if not found.causes and not is_taken[wrong].any():
            found.causes.append(_UNWRITTEN)
        size = sum(given[name].size for name in self.inputs if given[name].ndim == 3)
        is_few = len(wrong) * size <= MOST_PRODUCTS and got[wrong].size * count <= MOST_KEPT
        if not found.causes and is_few:
            residuals = got[wrong].astype(np.float64) - call.expected["out"][wrong]
            fitted = misrouting.fitted(given, wrong, residuals, self._every_expert(given, wrong))
            faults.explain(fitted, given, errors, found)
        if not found.causes and self._tries_pairs(call):
            faults.explain(listed, given, errors, found, pairs=True)

    def _explain_gradients(self, wrong: Tensors, call: Call, found: Explanation) -> None:
        """The result is right, so a fault is in the backward pass, and perhaps in one kernel."""

        def errors(faulty: Arguments) -> dict[str, float]:
            return self._errors(wrong, call, self.reference(**faulty))

        given = self._routed(call.arguments)
        faults.explain(self._listed(given), given, errors, found)
        where = f"in the backward pass of {', '.join(wrong)}, "
        found.causes = [dataclasses.replace(x, what=where + x.what) for x in found.causes]
        idle = np.setdiff1d(np.arange(len(given[self.inputs[1]])), given["indices"])
        if not found.causes and all(self.signature.row(n).axes[0] == "E" for n in wrong):  # type: ignore[index]
            cleared = {name: x.copy() for name, x in wrong.items()}
            for gradient in cleared.values():
                gradient[idle] = 0
            if all((x <= 1).all() for x in self.judge.error_ratios(cleared, call).values()):
                what = "the gradient of an expert that has no row is not 0"
                found.causes.append(Cause("empty-expert", what, "write zeros there"))

    def _routed(self, arguments: Arguments) -> Arguments:
        return {**arguments, "indices": self.indices(arguments)}

    def _listed(self, arguments: Arguments) -> list[faults.Fault]:
        count = len(arguments[self.inputs[1]])
        return [*super()._listed(arguments), *misrouting.listed(self.indices(arguments), count)]

    def _of_rows(self, given: Arguments, rows: np.ndarray) -> dict[str, np.ndarray]:
        cut = {name: given[name][rows] for name in self.by_row if given.get(name) is not None}
        return self.reference(**{**given, **cut, "dout": None})

    def _ratios(self, out: np.ndarray, expected: Tensors, call: Call) -> np.ndarray:
        tolerances = {name: x for name, x in call.expected.items() if name.startswith("op.")}
        call = dataclasses.replace(call, expected={**expected, **tolerances})
        return self.judge.error_ratios({"out": out}, call).get("out", np.zeros(out.shape))

    def _every_expert(self, given: Arguments, rows: np.ndarray) -> np.ndarray:
        """(experts, rows, columns), before any weights."""
        ones = np.ones((len(given["x"]), 1), np.int32)
        alone = {"weights": ones.astype(np.float32)} if "weights" in given else {}
        each = ({**given, **alone, "indices": e * ones} for e in range(len(given[self.inputs[1]])))
        return np.stack([self._of_rows(x, rows)["out"] for x in each])

    def work(self, arguments: Arguments, grad: bool) -> tuple[float, float]:
        """Only the experts that have rows are read."""
        indices, count = self.indices(arguments), len(arguments[self.inputs[1]])
        taken = indices[misrouting.present(indices, count)]
        weights = [x for x in arguments.values() if np.ndim(x) == 3]
        idle = sum(x.nbytes for x in weights) * (1 - len(np.unique(taken)) / count)
        terms = sum(arguments[n][0].size for n in self.inputs if arguments[n].ndim == 3)
        return 2 * len(taken) * terms * (3 if grad else 1), super().work(arguments, grad)[1] - idle


def _touched(given: Arguments, faulty: Arguments) -> np.ndarray:
    """The rows that a fault can change."""
    if all(faulty[name] is given.get(name) for name in faulty.keys() - {"indices"}):
        return np.flatnonzero((faulty["indices"] != given["indices"]).any(axis=1))
    return np.arange(len(given["x"]))
