"""The DMAs in flight. Their fixed costs overlap, and those on one bus share it equally."""

import collections
import dataclasses
import functools
import heapq
import itertools
from collections.abc import Hashable

from lab.cycles.chips import Chip, Link

type Semaphore = Hashable


@dataclasses.dataclass
class _Bus:
    served: float = 0.0  # the cycles of the bus that a transfer which never left it would have had
    # A heap of (`served` at its end, a tie-breaker, its semaphore, what it adds to that).
    transfers: list[tuple[float, int, Semaphore, int]] = dataclasses.field(default_factory=list)


class Engine:
    """Times are in cycles. It runs behind the cores, and only catches up when one of them waits."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.link = functools.cache(chip.link)
        self.now = 0.0
        self.semaphores: dict[Semaphore, int] = collections.defaultdict(int)
        self.busy: dict[str, float] = collections.defaultdict(float)  # by bus
        self._buses: dict[str, _Bus] = collections.defaultdict(_Bus)
        self._arrivals: list[tuple[float, int, str, float, Semaphore, int]] = []
        self._order = itertools.count()

    @property
    def idle(self) -> bool:
        return not self._arrivals and not any(bus.transfers for bus in self._buses.values())

    def start(self, time: float, link: Link, size: int, semaphore: Semaphore, count: int) -> None:
        """A DMA of `size` bytes, which adds `count` to its semaphore when it is done."""
        work = link.cycles_per_kib * size / 1024
        self.busy[link.bus] += work
        arrival = time + link.latency, next(self._order), link.bus, work, semaphore, count
        heapq.heappush(self._arrivals, arrival)

    def finish_next(self) -> bool:
        """Moves `now` to the end of the next DMA. False if none is in flight."""
        while True:
            end, first = float("inf"), None
            active = [bus for bus in self._buses.values() if bus.transfers]
            for bus in active:
                at = self.now + (bus.transfers[0][0] - bus.served) * len(bus.transfers)
                if at < end:
                    end, first = at, bus
            if self._arrivals and self._arrivals[0][0] < end:
                end, first = self._arrivals[0][0], None
            elif first is None:
                return False
            for bus in active:
                bus.served += (end - self.now) / len(bus.transfers)
            self.now = end
            if first is not None:
                _, _, semaphore, count = heapq.heappop(first.transfers)
                self.semaphores[semaphore] += count
                return True
            _, order, name, work, semaphore, count = heapq.heappop(self._arrivals)
            bus = self._buses[name]
            heapq.heappush(bus.transfers, (bus.served + work, order, semaphore, count))
