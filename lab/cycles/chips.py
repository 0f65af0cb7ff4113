"""Each chip's constants, and where they come from.

PUBLISHED: measured on a real v4 by ayaka14732 (pallas-tpu-tutorial, chapter02/02_dma_pipeline).
JAX: from `pltpu.get_tpu_info`. A clock is the peak bfloat16 rate over the MXUs' work in a cycle.
COMPILER: read from its listings and its `critical-path` dump.
FITTED: to whole calls timed on that chip, by `python -m experiments tpu_accuracy`.
"""

import contextlib
import dataclasses
from typing import NamedTuple

from jax import sharding


class Link(NamedTuple):
    """A DMA waits for `latency` cycles, and then shares its bus with the others on it."""

    bus: str
    latency: float
    cycles_per_kib: float


class Accuracy(NamedTuple):
    """The sizes of the estimates' errors, as shares of times measured on the chip."""

    median: float
    worst: float
    calls: int


HBM = "HBM"
# PUBLISHED, by source and destination.
_V4_LINKS = {
    ("hbm", "vmem"): Link(HBM, 483.6, 1.105),
    ("vmem", "hbm"): Link(HBM, 417.5, 1.051),
    ("hbm", "cmem"): Link(HBM, 438.0, 1.110),
    ("cmem", "hbm"): Link(HBM, 378.3, 1.001),
    ("cmem", "vmem"): Link("CMEM read", 311, 0.5),
    ("vmem", "cmem"): Link("CMEM write", 309, 1.0),
}


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str
    topology: str
    cores: int  # JAX: those that share one program and the HBM bandwidth (megacore)
    megahertz: float  # JAX
    hbm_gb_per_s: float  # JAX
    matmul_cycles: int  # COMPILER: for which a register of bfloat16 rows holds an MXU
    xlu_cycles: int  # COMPILER: between two submissions to one XLU
    hbm_efficiency: float = 1.0  # FITTED: the share of the peak bandwidth that DMAs reach
    dma_nanoseconds: float = 460  # FITTED: the fixed cost of a DMA from HBM
    slowdown: float = 1.0  # FITTED: real cycles for each that the compiler schedules
    accuracy: Accuracy | None = None

    @property
    def granule_bytes(self) -> int:
        """COMPILER: the unit of a DMA's size."""
        return 512 if self.name == "v4" else 32

    @property
    def delay_slots(self) -> int:
        """COMPILER: the bundles that run after a branch."""
        return 1 if self.name == "v4" else 4

    @property
    def has_issue_model(self) -> bool:
        """Whether its latencies are published. Other chips are timed by the compiler's schedule."""
        return self.name == "v4"

    def as_abstract_device(self) -> contextlib.AbstractContextManager[object]:
        """Makes Pallas trace and lower for this chip, with no TPU compiler."""
        kind = "TPU7x" if self.name == "v7x" else f"TPU {self.name}"
        device = sharding.AbstractDevice(device_kind=kind, num_cores=self.cores, platform="tpu")
        return sharding.use_abstract_mesh(sharding.AbstractMesh((), (), abstract_device=device))

    def link(self, source: str, destination: str) -> Link:
        """On later chips, the fixed costs keep the ratios that they have on v4."""
        if "hbm" in (source, destination):
            usual = ("vmem", "hbm") if destination == "hbm" else ("hbm", "vmem")
        else:
            usual = ("cmem", "vmem")
        link = _V4_LINKS.get((source, destination), _V4_LINKS[usual])
        if self.name == "v4":
            return link
        rate = 1.024 * self.megahertz / (self.hbm_gb_per_s * self.hbm_efficiency)
        from_hbm = self.dma_nanoseconds * self.megahertz / 1000
        latency = from_hbm * link.latency / _V4_LINKS["hbm", "vmem"].latency
        return Link(link.bus, latency, rate if link.bus == HBM else link.cycles_per_kib)


# The accuracies are those of results/tpu_accuracy.md; on v4, of topk_probe.md and tpu_dma_probe.md.
# v5e has no measurements: it borrows v6e's memory constants and v5p's slowdown.
TABLE = {
    chip.name: chip
    for chip in (
        Chip("v4", "v4:2x2x1", 2, 1050, 1230, 16, 8, accuracy=Accuracy(0.013, 0.047, 36)),
        Chip("v5e", "v5e:2x2", 1, 1500, 820, 16, 8, 0.81, 720, 1.01),
        Chip("v5p", "v5p:2x2x1", 2, 1750, 2460, 16, 8, 0.95, 280, 1.01, Accuracy(0.016, 0.038, 24)),
        Chip("v6e", "v6e:2x2", 1, 1750, 1640, 8, 4, 0.81, 720, 1.01, Accuracy(0.011, 0.121, 21)),
        Chip("v7x", "tpu7x:2x2x1", 1, 2200, 3700, 8, 4, 1.0, 880, 1.16, Accuracy(0.021, 0.122, 19)),
    )
}
