"""A recorded model's verdicts by layer, and the first call at which each backend departs."""

from collections.abc import Iterator

from lab.compare.rows import Row, verdict_and_ratio


class Layers:
    """Takes the rows of a comparison in any order. Only those of recorded calls count."""

    def __init__(self) -> None:
        self._rows: list[Row] = []

    def add(self, row: Row) -> None:
        if row["recording"] and row["backend"] and row["verdict"] != "skipped":
            keys = ("recording", "order", "layer", "module", "case", "backend", "verdict", "ok")
            self._rows.append({key: row[key] for key in (*keys, "ratio", "blind_to", "sampled")})

    def table(self) -> tuple[list[Row], dict[str, str]]:
        """A line for each layer, as the model ran them, with each backend's worst verdict."""
        layers: dict[tuple[str, str], list[Row]] = {}
        for row in self._in_order():
            if row["layer"]:
                layers.setdefault((row["recording"], row["layer"]), []).append(row)
        backends = dict.fromkeys(row["backend"] for row in self._rows)
        lines = [
            {"recording": recording, "layer": layer, "calls": len({row["case"] for row in rows})}
            | {f":{name}": _worst([x for x in rows if x["backend"] == name]) for name in backends}
            for (recording, layer), rows in layers.items()
        ]
        several = len({recording for recording, _ in layers}) > 1
        columns = {key: key for key in ["recording"] * several + ["layer", "calls"]}
        return lines, columns | {f":{backend}": backend for backend in backends}

    def departures(self) -> Iterator[str]:
        """Every call is judged on the model's own inputs, so an error does not spread."""
        first: dict[tuple[str, str], Row] = {}
        for row in self._in_order():
            if row["verdict"] == "mismatch":
                first.setdefault((row["recording"], row["backend"]), row)
        for row in first.values():
            where = f"{row['module']} ({row['case']})" if row["module"] else row["case"]
            yield f"{row['backend']} first departs at {where}."
        if not first and self._rows and all(row["ok"] for row in self._rows):
            yield "No recorded call departs."

    def _in_order(self) -> list[Row]:
        return sorted(self._rows, key=lambda row: (row["recording"], row["order"]))


def _worst(rows: list[Row]) -> str | None:
    if not rows:
        return None
    row = max(rows, key=lambda x: (x["verdict"] == "mismatch", not x["ok"], x["ratio"] or 0))
    limits = {key: any(x[key] for x in rows) for key in ("blind_to", "sampled")}  # of any call
    return verdict_and_ratio(row | limits)
