"""Is every planted fault caught and rightly named, and is no right kernel accused?"""

import tempfile
from collections.abc import Sequence

from experiments import tables
from experiments.faults import catalogue
from experiments.faults.catalogue import Fault
from lab import backends, cases, devices, output, sweep
from lab.compare.rows import Row, compare_case
from lab.explain import explain
from npu_runner.store import Store

RANDOM_CASES = 200
_UNTIMED = sweep.Settings(repeats=0)


def _run(store: Store, recipes: Sequence[cases.Recipe], backend: str) -> list[Row]:
    names = [recipe.write(store).name for recipe in recipes]
    sweep.run(store, names, [backend], _UNTIMED)
    stored = [backends.stored_name(backend)]
    return [row for name in names for row in compare_case(store, name, stored)]


def _notes_ties(row: Row) -> bool:
    return any(note.startswith("equal scores in another order") for note in row["notes"])


def diagnosed(store: Store, fault: Fault) -> Row:
    rows = _run(store, fault.recipes(), fault.backend)
    caught = [row for row in rows if row["verdict"] == "mismatch" or _notes_ties(row)]
    found = [explain(store, store.read_case(row["case"]), row["backend"]) for row in caught]
    return {
        "fault": fault.bug,
        "right answer": fault.causes or "nothing fits",
        "shapes": len(rows),
        "caught": len(caught),
        "rightly named": sum(map(fault.is_named_by, found)),
        "least error/allowed": min((row["ratio"] or 0.0 for row in caught), default=None),
        "caught by Ascend's rule": sum(row["ascend_rule"] == "fail" for row in rows),
        "versions": rows[0]["versions"] or {},
    }


def acquitted(store: Store, recipes: Sequence[cases.Recipe], backend: str) -> Row:
    rows = _run(store, recipes, backend)
    return {
        "backend": backends.stored_name(backend),
        "cases": len(rows),
        "false alarms": sum(row["verdict"] != "pass" for row in rows),
        "largest error/allowed": max(row["ratio"] or 0.0 for row in rows),
        "failed by Ascend's rule": sum(row["ascend_rule"] == "fail" for row in rows),
    }


def main() -> int:
    faults = [*catalogue.FAULTS, catalogue.TORCH_IS_CAUSAL]
    recipes = [catalogue.random_case(seed) for seed in range(RANDOM_CASES)]
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        rows = [diagnosed(store, fault) for fault in output.track("faults", faults)]
        right = [
            acquitted(store, [recipe for recipe in recipes if recipe.op == op], backend)
            for op, backend in catalogue.FAULT_FREE.items()
        ]
        right += [acquitted(store, recipes, backend) for backend in ("xla", "torch-cpu")]
    total = {key: sum(row[key] for row in rows) for key in ("shapes", "caught", "rightly named")}
    alarms = sum(row["false alarms"] for row in right)
    versions = {name: x for row in rows for name, x in row.pop("versions").items()}
    tables.write(
        "planted_faults",
        "Planted faults: caught and named",
        rows,
        device=devices.cpu_name(),
        versions={name: versions[name] for name in ("numpy", "torch") if name in versions},
        method=f"Measured. {len(faults)} faults ran on {total['shapes']} cases: "
        f"{total['caught']} were caught by `oplab compare`, and {total['rightly named']} rightly "
        f"named by `oplab explain`. {RANDOM_CASES} random right cases gave {alarms} false alarms."
        "\n\nEach fault is a backend in `experiments/faults`, which shares no code with the lab, "
        "and ran in its own process. `torch_is_causal` is PyTorch's own "
        "`scaled_dot_product_attention(is_causal=True)`. Where no hypothesis covers a fault, the "
        "right answer is that nothing fits. The cases were chosen to expose their fault. A figure "
        "of 0 means that only indices or a shape are wrong. Ascend's rule looks only at `out` or "
        "`routed_weights`. `last_tie` is caught as a note, not a mismatch, since a user's function "
        "promises no order among equal scores.",
        notes=[
            "## Right kernels on random cases",
            "Layouts, pages, lengths, masks, sinks, softcap, dtypes and value ranges are drawn at "
            "random; every fifth case is the router's.",
            output.markdown_table(right),
        ],
    )
    output.print_rows(right)
    return int(bool(alarms) or total["rightly named"] < total["shapes"])
