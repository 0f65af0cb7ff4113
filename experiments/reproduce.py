"""Whether a second run of an experiment repeats its table."""

from collections.abc import Iterator, Sequence

from experiments import Check
from experiments.tables import Row


def differences(check: Check, stored: Sequence[Row], remade: Sequence[Row]) -> Iterator[str]:
    if len(stored) != len(remade):
        yield f"the table has {len(stored)} rows, and this run {len(remade)}"
        return
    for number, (old, new) in enumerate(zip(stored, remade, strict=True), 1):
        keys = [key for key in check.exact or old | new if not isinstance(old.get(key), float)]
        changed = [key for key in keys if old.get(key) != new.get(key)]
        if check.close and not _within_spread(check, old, new):
            changed.append(check.close)
        label = f"row {number} ({old.get('case', next(iter(old.values())))})"
        for key in changed:
            yield f"{label}: {key} was {old.get(key)!r}, and is {new.get(key)!r}"


def _within_spread(check: Check, *rows: Row) -> bool:
    before, after = (row.get(str(check.close)) for row in rows)
    if before is None or after is None:
        return before is after
    spread = sum(max(check.spread, _own_spread(row)) for row in rows)
    return abs(after - before) <= spread * before


def _own_spread(row: Row) -> float:
    time = row.get("ours_us") or row.get("time_us")
    return (row.get("spread_us") or 0) / time if time else 0.0
