"""Does the judge of a user's own op fail no honest kernel, and pass no planted fault unmarked?"""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from experiments import tables
from experiments.faults.user_ops import OPS, UserOp
from lab import devices, output
from lab.ops.custom.cases import Reference, from_reference
from lab.ops.custom.op import OP
from npu_runner.ops.custom.case import named_results

NAME = "own_op_faults"
BF16, FP16, FP32 = map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32))
# The dtype of the inputs, and that of an op's `wide` ones
DTYPES = {"float32": (FP32, FP32), "float16": (FP16, FP16), "bfloat16": (BF16, BF16)}
DTYPES |= {"bfloat16 with float32": (BF16, FP32), "float16 with float32": (FP16, FP32)}
COLUMNS = ("honest", "honest marked", "false alarms", "faults", "caught", "marked", "unmarked")
MANY = 512  # distinct values in a result, for a fault of rounding to be planted in it
METHOD = f"""\
The ops are in `experiments/faults/user_ops.py`, and are judged as `lab.check_op` and `oplab add
--op` do. Each has 1 to 47 rows of a random length, in float32, float16 and bfloat16. One with a
weight or a state also has that in float32 beside each 16-bit dtype.

The honest kernels are NumPy: one works in float32 and rounds once, one also adds in turn, and
one rounds every step and constant, with float32 only inside a sum, a mean or a log-softmax.
They order ties the other way.

The faults are each op's own bugs; each input ignored, shifted or cut short, at random; and a
result that is an input. A result with {MANY} distinct values is also truncated, made an ulp
larger, or passed through bfloat16. Every fault is counted, however small, with one exception: one
whose results have the same bits as an honest kernel's, which no judge could tell from it.

Not measured here: a small bug in a kernel that also rounds every step. The faulty kernels work in
float32, and such noise hides more."""

type Arrays = dict[str, np.ndarray]


class Stepwise(np.ndarray):
    """Rounds each step and each constant to its dtype, as JAX does. Sums are in float32."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        own = max((x.dtype for x in inputs if isinstance(x, np.ndarray)), key=lambda x: x.itemsize)
        wide = [np.asarray(x).astype(own).astype(FP32) for x in inputs]
        result = np.asarray(getattr(ufunc, method)(*wide, **options))
        return result.astype(own).view(Stepwise) if result.dtype == FP32 else result


class InTurn(np.ndarray):
    """Adds the terms of a sum one by one."""

    def sum(self, axis: int | None = None, keepdims: bool = False) -> Any:  # type: ignore[override]
        sums = np.take(np.cumsum(self, axis), [-1] if keepdims else -1, axis or 0)
        return np.asarray(sums).view(InTurn)


def is_float(x: np.ndarray) -> bool:
    return "float" in x.dtype.name


class Kernels:
    """One op on one set of inputs."""

    def __init__(self, op: UserOp, dtypes: tuple[np.dtype, np.dtype], rng: np.random.Generator):
        self.op, self.rng = op, rng
        rows, columns = (int(np.exp(rng.uniform(*np.log(x)))) for x in ((1, 48), (24, op.longest)))
        drawn = {name: draw(rng, rows, columns) for name, draw in op.draws.items()}
        self.inputs = {
            name: x.astype(dtypes[name in op.wide]) if is_float(x) else x
            for name, x in drawn.items()
        }
        # A result has the dtype that promotion gives it.
        self.dtypes = {name: x.dtype for name, x in self.run(self.inputs, Stepwise, None).items()}

    def run(self, inputs: Arrays, kind: type, dtype: Any = FP32, bug: str = "") -> Arrays:
        given = {
            n: x.astype(dtype or x.dtype).view(kind) if is_float(x) else x
            for n, x in inputs.items()
        }
        results = self.op.function(**given, **self.op.constants, bug=bug)
        return {name: np.asarray(x) for name, x in named_results(results).items()}

    def rounded(self, results: Arrays) -> Arrays:
        return {n: x.astype(self.dtypes[n]) if x.dtype == FP32 else x for n, x in results.items()}

    def honest(self) -> Iterator[tuple[str, Arrays]]:
        yield "rounds once", self.rounded(self.run(self.inputs, np.ndarray))
        yield "adds in turn", self.rounded(self.run(self.inputs, InTurn))
        yield "rounds every step", self.run(self.inputs, Stepwise, None)

    def faulty(self) -> Iterator[tuple[str, Arrays]]:
        for bug in self.op.bugs:
            yield bug, self.rounded(self.run(self.inputs, np.ndarray, bug=bug))
        for name, x in self.inputs.items():
            axis = int(self.rng.integers(x.ndim))
            tail = np.indices(x.shape)[axis] >= x.shape[axis] * self.rng.uniform(0.7, 0.97)
            changes = {"ignored": np.full_like(x, self.rng.integers(2))}
            changes |= {"shifted": np.roll(x, self.rng.choice([-1, 1, 2]), axis)}
            changes |= {"cut short": np.where(tail, np.zeros_like(x), x)}
            for fault, changed in changes.items():
                yield (
                    f"{name} {fault}",
                    self.rounded(self.run(self.inputs | {name: changed}, np.ndarray)),
                )
        exact = self.run(self.inputs, np.ndarray)
        right = self.rounded(exact)
        for name, y in right.items():
            for key, x in self.inputs.items():
                if x.shape == y.shape and is_float(x) and is_float(y):
                    yield f"{name} is {key}", right | {name: x.astype(y.dtype)}
            if len(np.unique(exact[name])) < MANY or not is_float(y):
                continue
            if y.dtype in (FP16, FP32) and all(x.dtype != BF16 for x in self.inputs.values()):
                yield f"{name} through bfloat16", right | {name: y.astype(BF16).astype(y.dtype)}
            if y.itemsize == 2:
                bits, is_over = y.view(np.uint16), abs(y.astype(FP32)) > abs(exact[name])
                yield f"{name} truncated", right | {name: (bits - is_over).view(y.dtype)}
                yield f"{name} an ulp larger", right | {name: (bits + (y != 0)).view(y.dtype)}


def outcomes(op: UserOp, dtypes: str, seed: int) -> Iterator[tuple[str, str, str]]:
    """For each kernel: its column, its name, and what the verdict says."""
    kernels = Kernels(
        op, DTYPES[dtypes], np.random.default_rng([seed, *op.function.__name__.encode()])
    )
    reference = Reference(functools.partial(op.function, bug=""), op.function.__name__)
    case = from_reference("case", reference, kernels.inputs, op.constants)
    judge = functools.partial(OP.verdict, call=OP.call(case.params | case.tensors))
    honest = dict(kernels.honest())
    for name, results in honest.items():
        verdict = judge(results)
        said = "; ".join([*verdict.problems, *verdict.blind_to, verdict.unjudged or ""])
        yield "honest" if verdict.passed and not verdict.unjudged else "false alarms", name, said
        if verdict.blind_to:
            yield "honest marked", name, said
    for name, results in kernels.faulty():
        if any(
            all(np.array_equal(x, right[n]) for n, x in results.items())
            for right in honest.values()
        ):
            continue  # on these inputs it changes nothing
        verdict = judge(results)
        if not verdict.passed or verdict.unjudged:
            yield "caught", name, ""
        elif verdict.blind_to:
            yield "marked", name, ", ".join(verdict.blind_to)
        else:
            yield "unmarked", name, str(verdict.ratios)


def count(op: UserOp, seeds: range) -> collections.Counter[str]:
    found: collections.Counter[str] = collections.Counter()
    for dtypes, seed in itertools.product(list(DTYPES)[: 5 if op.wide else 3], seeds):
        with np.errstate(all="ignore"):
            for column, kernel, said in outcomes(op, dtypes, seed):
                found[column] += 1
                if column in ("false alarms", "unmarked"):
                    output.note(
                        f"{column}: {op.function.__name__}, {dtypes}, seed {seed}: {kernel}: {said}"
                    )
        found["cases"] += 1
    found["honest"] += found["false alarms"]
    found["faults"] = sum(found[column] for column in COLUMNS[4:])
    return found


def main(argv: Sequence[str]) -> int:
    parser = tables.parser(NAME)
    parser.add_argument(
        "--seeds", type=int, nargs=2, default=(1000, 1020), metavar=("FIRST", "STOP")
    )
    seeds = range(*parser.parse_args(argv).seeds)
    counts = {name: count(OPS[name], seeds) for name in output.track("ops", list(OPS))}
    total = counts["all"] = sum(counts.values(), collections.Counter())
    keys = ("cases", *COLUMNS)
    tables.write(
        NAME,
        "A user's own op: honest kernels and planted faults",
        [{"op": name} | {key: found[key] for key in keys} for name, found in counts.items()],
        device=devices.cpu_name(),
        versions={"numpy": np.__version__},
        flags=argv,
        method=f"Measured. In {total['cases']} cases of {len(OPS)} ops, {total['false alarms']} of "
        f"{total['honest']} honest kernels failed, and {total['honest marked']} passed marked as "
        f"blind. Of {total['faults']} faulty ones, {total['caught']} were caught, "
        f"{total['marked']} passed marked, and {total['unmarked']} "
        f"passed unmarked.\n\n{METHOD} The seeds are {seeds.start} to {seeds.stop - 1}.",
    )
    return int(bool(total["false alarms"] or total["unmarked"]))
