"""Attention times that Huawei has published, in µs. None was reproduced by this project."""

from typing import NamedTuple

HEAD_DIM = 128
SOURCES = (
    "The published times are not ours and were not reproduced. The gqa and mha rows are profiler "
    "kernel times of `npu_fused_infer_attention_score` in BSND, from hicann/cann-bench at d59d44c "
    "(`tasks/metadata/910b2.json` and `950pr.json`); that the same script made the 950PR column is "
    "unverified. The one-head rows are from hw-native-sys/pto-isa "
    "(`kernels/manual/common/flash_atten/README.md`), which calls its baseline torch_npu and names "
    "no op; it counts the work of an unmasked call, so they run here unmasked, in float16. "
    "The head dim is 128 throughout."
)


class Published(NamedTuple):
    name: str
    sizes: tuple[int, int, int, int, int]  # B, Nq, Nkv, Sq, Skv
    dtype: str
    causal: bool
    on_910b2: float
    on_950pr: float | None = None

    @property
    def shape(self) -> str:
        batch, heads_q, heads_kv, rows, keys = self.sizes
        mask = ", causal" * self.causal
        return f"B {batch}, heads {heads_q}/{heads_kv}, {rows} × {keys}, {self.dtype}{mask}"


TIMES = (
    Published("gqa-8", (4, 32, 8, 1024, 1024), "float16", True, 389.7, 135.1),
    Published("gqa-9", (4, 64, 8, 512, 512), "bfloat16", False, 257.8, 112.4),
    Published("mha-8", (4, 32, 32, 1024, 1024), "bfloat16", True, 429.6, 138.0),
    Published("gqa-11", (16, 32, 8, 1, 2048), "float16", False, 146.1, 105.6),
    Published("gqa-13", (60, 32, 8, 1, 2048), "float16", False, 488.3, 379.4),
    Published("mha-10", (1, 32, 32, 1, 2048), "float16", False, 53.4, 35.9),
    *(
        Published(f"one-head-{k}k", (1, 1, 1, 1024 * k, 1024 * k), "float16", False, us)
        for k, us in ((1, 58), (4, 118), (8, 353), (16, 1118), (32, 3646))
    ),
)
COLUMNS = {"on_910b2": "910B2 µs (published)", "on_950pr": "950PR µs (published)"}
