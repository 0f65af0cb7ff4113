"""Regressions against an earlier store: the same backend on the same case, beyond the noise."""

from collections.abc import Sequence

from lab.compare.judging import Policy
from lab.compare.rows import Row, compare_case
from lab.ops import OPS
from lab.output import cell
from npu_runner.store import Store, StoreError

ERROR_GROWTH = 1.5
LEAST_ERROR = 1e-7  # float32 noise
# Timer -> the factor and the microseconds by which two honest runs may differ.
TIME_NOISE = {"device": (1.05, 0.5), "wall": (1.5, 100.0)}


def check(store: Store, baseline: Store, rows: Sequence[Row], unordered: bool = False) -> None:
    """Sets `baseline` in one case's rows, and turns a pass that got worse into a "regression"."""
    name = rows[0]["case"]
    earlier: dict[str, Row] = {}
    absent = "not in the baseline"
    try:
        if baseline.has_case(name):
            if baseline.read_case(name).sha256 == store.read_case(name).sha256:
                named = [row["backend"] for row in rows if row["backend"]]
                # The baseline's kernel has been edited since: that is what is being checked.
                policy = Policy(unordered, current=False)
                found = compare_case(baseline, name, named, policy)
                earlier = {row["backend"]: row for row in found}
            else:
                absent = "the baseline's case has other inputs or parameters"
    except StoreError as error:
        absent = str(error)
    for row in rows:
        before = earlier.get(row["backend"])
        row["baseline"] = None
        if row["verdict"] not in ("pass", "mismatch"):
            continue
        if before is None or before["verdict"] != "pass":
            unusable = before and before["verdict"] != "missing"
            row["notes"].append("it did not pass in the baseline" if unusable else absent)
        elif worse := [*_accuracy(row, before), *_speed(row, before)]:
            row["verdict"] = "regression" if row["ok"] else row["verdict"]
            row |= {"ok": False, "baseline": "worse"}
            row["reason"] = "; ".join(filter(None, [row["reason"], *worse]))
        else:
            row["baseline"] = "no worse"


def _accuracy(row: Row, before: Row) -> list[str]:
    if not row["ok"]:
        return ["it passed in the baseline"]
    now, then = row["mean_abs_error"], before["mean_abs_error"]
    # Where an op chooses indices, a swapped near-tie moves the mean error and is no fault.
    chooses = any(x.indexes for x in OPS[row["op"]].signature.results.values())
    if not chooses and now > ERROR_GROWTH * then + LEAST_ERROR:
        return [f"less accurate: mean error {cell(now)}, baseline {cell(then)}"]
    # A worst row is noisier than a mean, so it must also come near its allowance.
    return [
        f"less accurate: {name} uses {cell(ratio)} of its allowance, baseline {cell(earlier)}"
        for name, ratio in row["ratios"].items()
        if ratio > max(2 * ERROR_GROWTH * (earlier := before["ratios"].get(name, 1.0)), 0.5)
    ]


def _speed(row: Row, before: Row) -> list[str]:
    if row["time_us"] is None or before["time_us"] is None:
        return []
    if (row["timer"], row["device"]) != (before["timer"], before["device"]):
        row["notes"].append(
            f"times not compared: the baseline's is {before['timer']} time on {before['device']}"
        )
        return []
    factor, slack = TIME_NOISE.get(row["timer"], TIME_NOISE["wall"])
    noise = slack + row["spread_us"] + before["spread_us"]
    if (
        row["time_us"] > factor * before["time_us"] + noise
        and row["min_us"] > factor * before["min_us"]
    ):
        return [f"slower: {cell(row['time_us'])} us, baseline {cell(before['time_us'])} us"]
    return []
