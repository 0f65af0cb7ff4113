"""Where in a case the wrong rows lie, in words and as heat maps."""

from collections.abc import Iterator

import numpy as np

from lab.ops.attention.explain.trial import Trial
from lab.ops.attention.faults.fault import TILES
from lab.ops.attention.reference.arithmetic import OF_KEYS
from lab.verdicts.findings import ErrorMap, Tensors, among, ranges
from lab.verdicts.judges import Call

# An error points at one key if its direction is this close to that key's.
ONE_KEY_COSINE = 0.98
MIN_DIM_FOR_KEYS = 16
ROWS_FOR_KEYS = 16


def describe(trial: Trial) -> list[str]:
    """A line for each wrong tensor, and the patterns in the first."""
    lines = []
    for name in trial.well_shaped(*trial.wrong):
        wrong = trial.ratios[name] > 1
        if name == "dsinks":
            lines.append(f"dsinks: {among('head', np.flatnonzero(wrong), trial.call.heads)}")
        elif name == "dbias":
            lines.append(f"dbias: {wrong.sum()} of {wrong.size} elements")
        else:
            rows = _Rows(trial, name)
            lines += rows.summary()
            if name == trial.wrong[0] and rows.wrong.any():
                lines += [*rows.contents(), *rows.tiles(), *rows.keys_seen(), *rows.single_keys()]
    if right := [name for name in trial.ratios if name not in trial.wrong]:
        lines.append(f"no error in {', '.join(right)}")
    return lines


def error_maps(outputs: Tensors, call: Call, passed: bool) -> list[ErrorMap]:
    """The map of `out`, and those of the other tensors that are wrong."""
    trial, maps = Trial.of(outputs, call), []
    for name in trial.well_shaped(*dict.fromkeys(["out", *trial.wrong])):
        if name not in ("dsinks", "dbias"):
            sequences = trial.by_head(name, trial.ratios[name])
            starts = np.cumsum([0, *map(len, sequences)])[:-1].tolist()
            maps.append(ErrorMap(name, np.concatenate(sequences).T, "head", "row", starts))
    return [each for each in maps if each.ratios.size]


class _Rows:
    """The checked real rows of one tensor, as flat arrays."""

    def __init__(self, trial: Trial, name: str) -> None:
        self.trial, self.name, self.call = trial, name, trial.call
        ratios = trial.by_head(name, trial.ratios[name])
        self.heads = ratios[0].shape[1]
        places = [np.insert(np.argwhere(~np.isnan(x)), 0, b, 1) for b, x in enumerate(ratios)]
        self.sequence, self.row, self.head = np.concatenate(places).T
        self.ratio = np.concatenate([each[~np.isnan(each)] for each in ratios])
        self.wrong = self.ratio > 1
        self.length = trial.call.place(name).lengths[self.sequence]

    def summary(self) -> Iterator[str]:
        wrong = self.wrong
        if wrong.any():
            at = int(self.ratio.argmax())
            rows = among("row", self.row[wrong], self.length.max())
            parts = (
                among("sequence", self.sequence[wrong], self.call.batch),
                among("head", self.head[wrong], self.heads),
                "every row" if wrong.all() else rows.replace("every row", "rows throughout"),
            )
            yield (
                f"{self.name}: {wrong.sum()} of {wrong.size} rows, in {'; '.join(parts)}. Worst: "
                f"sequence {self.sequence[at]}, head {self.head[at]}, row {self.row[at]}"
            )
        if padding := int((self.trial.ratios[self.name] > 1).sum() - wrong.sum()):
            yield f"{self.name}: {padding} padding rows, past a sequence's length"

    def contents(self) -> Iterator[str]:
        ratios = self.trial.ratios[self.name]
        rows = (ratios > 1) & self.trial.real_rows(self.name)
        got = self.trial.outputs[self.name][rows].astype(np.float64).reshape(rows.sum(), -1)
        if not got.any():
            yield "the wrong rows are all 0, as if they were never written"
        if lost := int((~np.isfinite(got)).any(axis=1).sum()):
            yield f"{lost} of the wrong rows hold NaN or inf"
        if self.name != "lse":
            errors = np.abs(got - self.trial.expected[self.name][rows])
            allowed = self.trial.expected[f"allowance.{self.name}"][rows][:, None]
            # Only a large error shows where it stops.
            clear = (errors > 8 * allowed).sum(axis=1) >= 1
            columns = np.flatnonzero((~(errors <= 2 * allowed))[clear].any(axis=0))
            if 0 < len(columns) <= got.shape[1] * 3 // 4 and np.ptp(columns) < len(columns):
                yield f"only in {among('column', columns, got.shape[1])} of the head dim"

    def _sets_apart(self, chosen: np.ndarray) -> bool:
        """Whether the wrong rows are all among `chosen`, fill most of it, and leave rows out."""
        inside = self.wrong[chosen].sum()
        return bool(inside == self.wrong.sum() and 2 * inside > chosen.sum() and not chosen.all())

    def tiles(self) -> Iterator[str]:
        for size in reversed(TILES):
            if self._sets_apart((self.row >= self.length // size * size) & (self.length > size)):
                yield f"only in the last, partial tile of {size} rows"
                return
        for size in TILES:
            for edge, word in ((0, "first"), (size - 1, "last")):
                on_edge = self.row % size == edge
                if self._sets_apart(on_edge) and len(np.unique(self.row[self.wrong])) > 1:
                    yield f"only in the {word} row of each tile of {size}"
                    return

    def keys_seen(self) -> Iterator[str]:
        call, page = self.call, self.call.page_size
        if self.name in OF_KEYS or call.mask_tensors:
            return
        spans = np.concatenate([np.stack(call.key_range(b), 1) for b in range(call.batch)])
        starts = np.cumsum(call.queries.lengths) - call.queries.lengths
        first, end = spans[starts[self.sequence] + self.row].T
        if self._sets_apart(end <= first):
            yield "only in rows that see no key"
            return
        count = call.keys.lengths[self.sequence]
        sizes = [(page, "page")] * bool(page) + [(size, "tile") for size in reversed(TILES)]
        for size, unit in sizes:
            if self._sets_apart(first // size < (end - 1) // size):
                yield f"only in rows whose keys cross a {unit} boundary, at a multiple of {size}"
                return
        for size, unit in sizes:
            if self._sets_apart((end > count // size * size) & (count > size)):
                yield f"only in rows that see the last, partial {unit} of {size} keys"
                return

    def single_keys(self) -> Iterator[str]:
        """A wrong weight on key j alone moves the output along v[j] - out."""
        call, trial = self.call, self.trial
        if self.name != "out" or trial.outputs["out"].shape[-1] < MIN_DIM_FOR_KEYS:
            return
        worst = np.argsort(-self.ratio)[: min(ROWS_FOR_KEYS, int(self.wrong.sum()))]
        blamed = []
        for b, head, row in np.transpose([self.sequence, self.head, self.row])[worst]:
            right = call.rows("out", trial.expected["out"], b, head)[row]
            error = call.rows("out", trial.outputs["out"], b, head)[row].astype(np.float64) - right
            pulls = call.real_rows("v", b, head // call.group) - right
            cosines = np.abs(pulls @ error) / np.linalg.norm(pulls, axis=1) / np.linalg.norm(error)
            # With two keys that matter, or equal values, several directions coincide.
            if len(close := np.flatnonzero(cosines > ONE_KEY_COSINE)) == 1:
                blamed.append((int(close[0]), int(call.keys.lengths[b])))
        if 2 * len(blamed) <= len(worst):
            return
        keys, counts = np.array(blamed).T
        page, kind = call.page_size, ""
        if (keys == counts - 1).all():
            kind = ", the last of the sequence"
        elif page and ((keys % page == 0).all() or (keys % page == page - 1).all()):
            kind = f", at a page boundary (pages of {page})"
        elif len(set(keys.tolist())) > 3:
            return
        yield (
            f"in {len(blamed)} of the {len(worst)} worst rows one key alone has the wrong weight: "
            f"key {ranges(keys)}{kind}"
        )
