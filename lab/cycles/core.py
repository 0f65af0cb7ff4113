"""The issue model: an in-order core that issues one bundle a cycle unless something is not ready.

The scalar side issues a bundle first and hands its vector instructions to a short queue. So the
scalar side runs a little ahead of a vector stall, and the vector side never passes it.
"""

import collections
from collections.abc import Iterable, Sequence

from lab.cycles import machine
from lab.cycles.machine import Needs

ISSUE = "issue"

type Tally = collections.Counter[str]
# The vector side's cycle, and when each name, result and queue entry is ready.
type State = tuple[
    int, frozenset[tuple[str, int]], frozenset[tuple[str, tuple[int, ...]]], tuple[int, ...]
]


class Core:
    def __init__(self, state: State | None = None) -> None:
        self.scalar = 0  # the cycle in which the scalar side issued its last bundle
        self.vector = -machine.QUEUE_RELEASE  # and the vector side
        self._ready: dict[str, int] = {}  # registers, VMEM rows and units
        self._results = collections.defaultdict[str, collections.deque[int]](collections.deque)
        self._queue: collections.deque[int] = collections.deque(maxlen=machine.QUEUE_ENTRIES)
        if state:
            self.vector, ready, results, queue = state
            self._ready.update(ready)
            for name, waiting in results:
                self._results[name].extend(waiting)
            self._queue.extend(queue)

    @property
    def now(self) -> int:
        return max(self.scalar, self.vector)

    def issue(self, bundles: Iterable[Sequence[Needs]]) -> Tally:
        """Issues the bundles, and says what each cycle that passed was spent on."""
        spent: Tally = collections.Counter()
        for bundle in bundles:
            before = self.now
            cause = self._issue_one(bundle)
            if passed := self.now - before:
                spent[ISSUE] += 1
                if passed > 1:
                    spent[cause] += passed - 1
        return spent

    def _issue_one(self, bundle: Sequence[Needs]) -> str:
        """Returns what the bundle waited for last."""
        scalar, vector = self.scalar + 1, self.vector + 1
        scalar_cause = vector_cause = ISSUE
        has_vector = False
        for each in bundle:
            has_vector |= each.vector
            for name in (*each.reads, each.unit) if each.unit else each.reads:
                ready = self._ready.get(name, 0)
                if each.vector and name[0] not in "sp":
                    if ready > vector:
                        vector, vector_cause = ready, _cause(name)
                elif ready > scalar:
                    scalar, scalar_cause = ready, "scalar load"
            if each.pops and (waiting := self._results[each.pops]):
                ready = waiting.popleft()
                if each.vector and ready > vector:
                    vector, vector_cause = ready, _result_cause(each.pops)
                elif not each.vector and ready > scalar:
                    scalar, scalar_cause = ready, "vector to scalar"
        if has_vector:
            if len(self._queue) == machine.QUEUE_ENTRIES and self._queue[0] > scalar:
                scalar, scalar_cause = self._queue[0], "issue queue"
            self.vector = max(vector, scalar)
            self._queue.append(self.vector + machine.QUEUE_RELEASE)
        self.scalar = scalar
        for each in bundle:
            self._start(each, self.vector if each.vector else scalar)
        return vector_cause if has_vector and vector > scalar else scalar_cause

    def _start(self, each: Needs, cycle: int) -> None:
        for name in each.writes:
            self._ready[name] = cycle + each.latency
        if each.unit:
            self._ready[each.unit] = cycle + each.interval
        if each.marks:
            self._ready[each.marks[0]] = cycle + each.marks[1]
        if each.pushes:
            ready = max(cycle + each.latency, self._ready.get(each.result_after or "", 0))
            self._results[each.pushes].extend([ready] * each.results)

    def state(self) -> State:
        """All that can still delay something, in cycles after the scalar side's."""
        origin = self.scalar
        self._ready = {name: at for name, at in self._ready.items() if at > origin}
        return (
            max(self.vector - origin, -machine.QUEUE_RELEASE),
            frozenset((name, at - origin) for name, at in self._ready.items()),
            frozenset(
                (name, tuple(max(at - origin, 0) for at in waiting))
                for name, waiting in self._results.items()
                if waiting
            ),
            tuple(at - origin for at in self._queue if at > origin),
        )


def _cause(name: str) -> str:
    if name.startswith(("xlu", "mxu", "eup")):
        return f"{name[:3].upper()} busy"
    return "store to load" if "+" in name else "VALU result"


def _result_cause(queue: str) -> str:
    return "CMEM load" if queue == "cmem" else f"{queue[:3].upper()} result"
