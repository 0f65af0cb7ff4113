"""How fast and how exact are the gated delta rule and KDA on a Hopper GPU, beside their peers?"""

import functools
import multiprocessing
from collections.abc import Iterator, Sequence

import numpy as np

from experiments.bench import contest, report
from experiments.bench.case import Case, Contender, distance
from experiments.delta_rule import contenders
from experiments.delta_rule.contenders import HEAD_DIM, RESULTS, Shape
from experiments.tables import Row
from lab import output

NAME, TITLE = "delta_rule_speed", "The gated delta rule's and KDA's speed on a Hopper GPU"
BYTES_PER_US = 3.0e6  # what a copy moves on this card
_TORCH = "experiments.delta_rule.torch_peers"
PEERS = {
    "FlashInfer": Contender(f"{_TORCH}:flashinfer", "flashinfer-python"),
    "FlashQLA": Contender(f"{_TORCH}:flash_qla", "flash-qla"),
    "FlashKDA": Contender(f"{_TORCH}:flash_kda", "tokenspeed-flashkda"),
    "FLA": Contender(f"{_TORCH}:fla", "fla-core"),
}
HEADS = {"gated": [(16, 32), (16, 64)], "KDA": [(32, 32), (64, 64)]}  # Qwen3.5's, Kimi's and GLM's
METHOD = (
    f"{report.METHOD} Tensors are bfloat16, at head dim {HEAD_DIM}. Our time includes the L2 norm "
    "of q and k, and for KDA making g and beta from their logits. So does the peers', but for "
    "FlashInfer and FlashQLA's forward pass, which get q and k already normalised. Heads forget at "
    "rates from 0.0001 to 1 a token, and KDA's gate is -5·sigmoid. A decode reads and writes every "
    "state. The floor moves each input and result once at 3.0 TB/s."
)
NOTES = [
    "FLA is flash-linear-attention. It and FlashQLA compile for minutes for each count of heads. "
    "So they run only at those of the models, and FLA neither at 16/64 nor ragged."
]


def case(shape: Shape, group: str) -> Case:
    gated, usual = shape.kind == "gated", shape.heads in HEADS[shape.kind]
    enters = {
        "FlashInfer": gated and not shape.grad,
        "FlashQLA": gated and usual,
        "FlashKDA": not (gated or shape.grad),
        "FLA": usual and not shape.ragged and shape.heads != (16, 64),
    }
    peers = ["FLA"] if shape.decodes else filter(enters.get, PEERS)
    entered = {"ours": Contender(contenders.ours)}
    for name in peers:
        kernels = shape.decodes or (shape.heads, shape.ragged)
        process = {"FLA": kernels, "FlashQLA": (kernels, len(shape.lengths) > 1)}.get(name)
        entered[name] = PEERS[name]._replace(process=process)
    reference = Contender(functools.partial(contenders.ours, backend="xla"))
    return Case(shape.name, shape, shape.inputs, entered, reference, group, tolerance=0.03)


def _both(shape: Shape, group: str) -> list[Case]:
    training = shape._replace(grad=True)
    return [case(shape, f"{group}, forward"), case(training, f"{group}, with backward")]


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    short = tuple(rng.integers(16, 512, 64).tolist())

    def random_lengths() -> tuple[int, ...]:
        return (int(rng.integers(300, 6000)),) * int(rng.integers(1, 7))

    for kind, (small, large) in HEADS.items():
        yield from _both(Shape(kind, (8192,), small), kind)
        yield from _both(Shape(kind, (4096,) * 8, small), kind)
        yield case(Shape(kind, (32768,), small, grad=True, for_error=True), "")
        yield case(Shape(kind, (1024,), small, grad=True, for_error=True), "")
        for _ in range(2):
            yield from _both(Shape(kind, random_lengths(), small), "random shapes")
        yield from _both(Shape(kind, (32768 if kind == "gated" else 8192,), large), kind)
        yield from _both(Shape(kind, short, small), "ragged")
    for kind, group in (("gated", 1), ("gated", 2), ("gated", 3), ("KDA", 1), ("KDA", 1)):
        heads = int(rng.integers(2, 25))
        yield case(Shape(kind, random_lengths(), (heads, heads * group)), "random shapes, forward")
    yield case(Shape("gated", (1,) * 128, (16, 32)), "decode")
    yield case(Shape("gated", (1,), (16, 32)), "decode")
    yield case(Shape("KDA", (1,) * 64, (64, 64)), "decode")
    yield case(Shape("gated", (4,) * 32, (16, 32)), "")


def row(outcome: contest.Outcome) -> Row:
    facts = outcome.facts.get("ours", {})
    moved = facts.get("input_bytes", 0) + facts.get("output_bytes", 0)
    return report.row(outcome) | {"floor_us": moved / BYTES_PER_US or None}


def errors(outcome: contest.Outcome, exact: list[np.ndarray]) -> dict[str, dict[str, float]]:
    ran = {name: facts["results"] for name, facts in outcome.facts.items() if "results" in facts}
    return {
        name: {key: distance([x], [y]) for key, x, y in zip(RESULTS, found, exact, strict=True)}
        for name, found in ran.items()
        if name != contest.REFERENCE
    }


def error_notes(rows: Sequence[Row]) -> list[str]:
    lines = [
        {"case": each["case"], "kernel": name} | {key: 100 * x for key, x in found.items()}
        for each in rows
        for name, found in each.get("errors", {}).items()
    ]
    title = (
        "The error against the token-by-token recurrence in float64, in % of the norm, on the "
        "first and the middle key head:"
    )
    return [title, output.markdown_table(lines, None)] if lines else []


def main(argv: Sequence[str]) -> int:
    chosen = report.choose(NAME, list(cases()), argv)
    judged = [each.options for each in chosen if each.options.for_error]
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        exact = {shape: pool.apply_async(contenders.exact, [shape]) for shape in judged}
        outcomes, device = contest.run(chosen)
        rows = [row(outcome) for outcome in outcomes]
        for each, outcome in zip(rows, outcomes, strict=True):
            if outcome.case.options in exact:
                each["errors"] = errors(outcome, exact[outcome.case.options].get())
    columns = {"case": "kind, sequences × tokens, key/value heads"}
    columns |= report.times(rows, list(PEERS)) | {"floor_us": "memory floor µs (estimated)"}
    about = {"device": device, "versions": report.versions(outcomes), "method": METHOD}
    notes = [*error_notes(rows), *NOTES]
    return report.finish(NAME, TITLE, rows, columns, keep_table=bool(argv), notes=notes, **about)
