"""A recorded model's verdicts by layer, what they cover, and where each backend first departs."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator

from lab.compare.coverage import Coverage, percent
from lab.compare.rows import JUDGED, Row, verdict_and_ratio
from lab.output import cell
from npu_runner.core import coverage
from npu_runner.store import Store, StoreError

_KEPT = (
    *("recording", "order", "layer", "module", "case", "backend", "verdict", "ok", "op"),
    *("ratio", "blind_to", "sampled", "resolution", "free"),
)


@dataclasses.dataclass
class Layers:
    """Takes the rows of a comparison in any order. Only those of recorded calls count."""

    # By recording. None where only some cases are compared, which says nothing of the model.
    modules: dict[str, list[coverage.Module]] | None = None
    rows: list[Row] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, store: Store, recording: str | None = None) -> "Layers":
        with contextlib.suppress(StoreError):  # `skipped_calls` has a row for a damaged file
            return cls(coverage.read(store, recording))
        return cls({})

    def add(self, row: Row) -> None:
        if row["recording"] and row["backend"] and row["verdict"] != "skipped":
            self.rows.append({key: row[key] for key in _KEPT})

    def recordings(self) -> dict[str, dict[str, list[Row]]]:
        """The rows of each backend in each recording, as the model made the calls."""
        found: dict[str, dict[str, list[Row]]] = {name: {} for name in self.modules or ()}
        for row in self.rows:
            found.setdefault(row["recording"], {}).setdefault(row["backend"], []).append(row)
        for backends in found.values():
            for rows in backends.values():
                rows.sort(key=lambda row: row["order"])
        return found

    def coverage(self, recording: str, rows: list[Row]) -> Coverage | None:
        modules = (self.modules or {}).get(recording)
        return Coverage(modules, rows) if modules else None

    def table(self) -> tuple[list[Row], dict[str, str]]:
        """A line for each layer, as the model ran them, with each backend's worst verdict."""
        lines: dict[tuple[str, str], Row] = {}
        for recording, backends in self.recordings().items():
            modules = collections.defaultdict(list)
            named = {row["layer"] for rows in backends.values() for row in rows}
            for module in (self.modules or {}).get(recording, ()):
                # A module outside the layers, such as an embedding, has a line if it has a case.
                own_line = module.path if module.path in named else None
                modules[module.layer or own_line].append(module)
            for backend, rows in backends.items():
                covered = self.coverage(recording, rows)
                layers: dict[str | None, list[Row]] = {layer: [] for layer in modules}
                for row in rows:
                    layers.setdefault(row["layer"], []).append(row)
                for layer, own in ((layer, own) for layer, own in layers.items() if layer):
                    blank = {"recording": recording, "layer": layer, "calls": 0}
                    line = lines.setdefault((recording, layer), blank)
                    line["calls"] = max(line["calls"], len(own))
                    line[f":{backend}"] = _layer_cell(own, modules[layer], covered)
        several = len({recording for recording, _ in lines}) > 1
        columns = {key: key for key in ["recording"] * several + ["layer", "calls"]}
        return [*lines.values()], columns | {f":{x['backend']}": x["backend"] for x in self.rows}

    def departures(self) -> Iterator[str]:
        """Every call is judged on the model's own inputs, so an error does not spread."""
        for backends in self.recordings().values():
            for backend, rows in backends.items():
                if row := next((x for x in rows if x["verdict"] == "mismatch"), None):
                    where = f"{row['module']} ({row['case']})" if row["module"] else row["case"]
                    yield f"{backend} first departs at {where}."
        if self.rows and all(row["ok"] for row in self.rows):
            yield "No recorded call departs."

    def free_runs(self) -> Iterator[str]:
        """Sentences on each port's run with no golden results put in, where errors add up."""
        for backends in self.recordings().values():
            for backend, rows in backends.items():
                steps = [row["free"] for row in rows if row["free"]]
                for when, runs in (("", steps[:1]), (" in the decode steps", steps[1:])):
                    if runs:
                        text = f"{backend}, running freely{when}: {_free(runs, 'port')}"
                        if all(run["golden"] for run in runs):
                            honest = _free(runs, "golden")
                            text += f". The golden model in {runs[0]['precision']}: {honest}"
                        yield f"{text}."

    def sentences(self) -> list[str]:
        return [*self.departures(), *self.free_runs(), *self.covered()]

    def least_covered(self) -> float | None:
        """The smallest share of a recording's FLOPs that a backend's verdicts cover."""
        found = (x for name in self.recordings() for x in self._coverages(name).values())
        return min((x.share() for x in found), default=None)

    def covered(self) -> Iterator[str]:
        """Sentences on the share of each recording that has verdicts, and on the rest."""
        for recording in self.recordings() if self.modules is not None else ():
            if not (found := self._coverages(recording)):
                yield f"{recording} does not say what else its model computed; record it again."
                continue
            least = min(found.values(), key=Coverage.share)
            shares = {backend: percent(x.share()) for backend, x in found.items()}
            each = ", ".join(f"{backend} {share}" for backend, share in shares.items())
            total = cell(sum(x.flops for x in least.modules) / 1e9)
            yield (
                f"Verdicts cover {percent(least.share())} of the FLOPs of {recording} "
                f"({total} GFLOP{f'; {each}' if len(set(shares.values())) > 1 else ''})."
            )
            yield from least.rest()

    def _coverages(self, recording: str) -> dict[str, Coverage]:
        backends = self.recordings()[recording] or {"": []}
        found = {backend: self.coverage(recording, rows) for backend, rows in backends.items()}
        return {backend: x for backend, x in found.items() if x}


def _free(runs: list[Row], side: str) -> str:
    """The mean of each figure. One that is missing was not finite, unless there are no logits."""
    parts = []
    for key, name in (("top1", "top-1 agreement"), ("kl", "KL divergence"), ("error", "error")):
        values = [run[side][key] for run in runs]
        if None not in values:
            mean = sum(values) / len(values)
            parts.append(f"{name} {cell(mean) if key == 'kl' else percent(mean)}")
        elif key == "error":
            parts.append("results that are not finite")
    return ", ".join(parts)


def _layer_cell(rows: list[Row], modules: list[coverage.Module], covered: Coverage | None) -> str:
    ran = [module for module in modules if not module.idle_parameters]
    if not (covered and modules):
        return worst_cell(rows, None)
    if not ran:
        return "did not run"
    if not rows and (holder := covered.judged_at(ran[0])):
        return f"judged at {holder}"
    share = covered.share(ran)
    return worst_cell(rows, None if share == 1 and ran != modules else share)


def worst(rows: list[Row]) -> Row:
    row = max(rows, key=lambda x: (x["verdict"] == "mismatch", not x["ok"], x["ratio"] or 0))
    return row | {key: any(x[key] for x in rows) for key in ("blind_to", "sampled")}  # of any call


def worst_cell(rows: list[Row], share: float | None) -> str:
    """`share` is that of the FLOPs which the rows cover, if it is known. Only all is a pass."""
    if not any(row["verdict"] in JUDGED or not row["ok"] for row in rows):
        return "unchecked"
    text = verdict_and_ratio(row := worst(rows))
    if row["verdict"] != "pass" or share == 1:
        return text
    return text.replace("pass", f"{percent(share)} checked" if share else "partly checked", 1)
