"""How fast are the expert layer and the grouped matmul on a Hopper GPU, beside SonicMoE?"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from experiments.bench import contest, report
from experiments.bench.case import Case, Contender, Inputs, Normal
from experiments.moe import contenders
from experiments.moe.contenders import Layer
from experiments.tables import Row

NAME, TITLE = "moe_speed", "The expert layer's speed on a Hopper GPU"
ROUTINGS, BLOCK = 8, 128
LAYERS = {  # T, H, I, E, k
    "qwen3.5-35b": (16384, 2048, 512, 256, 8),
    "qwen3-next": (8192, 2048, 512, 512, 10),
    "gpt-oss-20b": (8192, 2880, 2880, 32, 4),
    "deepseek-v4-flash": (8192, 4096, 2048, 32, 6),
    "fine-grained-7b": (24576, 1536, 256, 128, 8),
}
DECODES = {
    "decode-1": (1, 2048, 512, 256, 8),
    "decode-64": (64, 2048, 512, 256, 8),
    "decode-128": (128, 4096, 2048, 32, 6),
}
_TORCH = "experiments.moe.torch_peers"
PEERS = {
    "SonicMoE": Contender(f"{_TORCH}:sonic_moe", "sonic-moe"),
    "Liger": Contender(f"{_TORCH}:liger", "liger-kernel"),
    "DeepGEMM": Contender(f"{_TORCH}:deep_gemm", "tokenspeed-deepgemm"),
    "tokamax": Contender(contenders.tokamax, "tokamax"),
    "JAX Pallas": Contender(contenders.jax_pallas),
}
_LOOSER = {
    ("DeepGEMM", "fp8"): 0.1,  # it rounds the activations to FP8 too, twice
    ("tokamax", "training"): 0.05,  # its weights' gradients are 1 to 2% off, tuned or not
}
METHOD = (
    f"{report.METHOD} Tensors are bfloat16. The routing is given, and its sort is timed. A decode "
    f"cycles through {ROUTINGS} routings, so that its weights are not in the L2 cache. Routing is "
    "uniform, but `skewed` draws expert e in proportion to 1 / (e + 1). `training` adds every "
    f"gradient, `fp8` has e4m3 weights with a scale for each {BLOCK} by {BLOCK} block, and "
    "`matmuls` is the layer's two `grouped_matmul` calls alone."
)
NOTES = [
    "Peak memory is all that a call takes beside its inputs: results, gradients, residuals and "
    "temporaries. Ours is XLA's count for the one program, and SonicMoE's is the peak of PyTorch's "
    "allocator during the call.",
    "SonicMoE takes the fastest of five tilings for each matmul. Liger tunes itself for minutes a "
    "shape, so it runs only the models' decodes. tokamax is its `ragged_dot` in a plain JAX layer, "
    "with tiles of 128 where those fit and groups are large. JAX Pallas is JAX's own "
    "`ragged_dot_mgpu`. DeepGEMM's time is its two matmuls alone, on rows that were sorted, padded "
    "and (in FP8) quantised beforehand.",
]


def routings(layer: Layer) -> np.ndarray:
    shape = ROUTINGS if layer.decodes else 1, layer.tokens, layer.experts
    keys = np.random.default_rng(0).standard_exponential(shape, np.float32)
    keys *= np.arange(1, layer.experts + 1) if layer.kind == "skewed" else 1
    return np.argpartition(keys, layer.k - 1)[..., : layer.k].astype(np.int32)


def inputs(layer: Layer) -> Inputs:
    tokens, hidden, width, experts, k, kind = layer
    given: Inputs = {"x": Normal((tokens, hidden)), "routings": routings(layer)}
    given["weights"] = Normal((tokens, k), "float32", 0.2 / k, 1 / k)
    if kind == "training":
        given["dout"] = Normal((tokens, hidden))
    if kind == "matmuls":
        sizes = np.bincount(routings(layer)[0].ravel(), minlength=experts).astype(np.int32)
        given = {"x": Normal((tokens * k, hidden)), "activations": Normal((tokens * k, width))}
        given["group_sizes"] = sizes
    for name, depth, columns in (("w_in", hidden, 2 * width), ("w_out", width, hidden)):
        shape, scale = (experts, depth, columns), depth**-0.5
        given[name] = Normal(shape, scale=scale)
        if kind == "fp8":
            given[name] = Normal(shape, "float8_e4m3fn", 64)
            blocks = experts, depth // BLOCK, columns // BLOCK
            given[f"{name}_scale"] = Normal(blocks, "float32", scale / 512, scale / 64)
    return given


def case(name: str, layer: Layer, group: str, *peers: str) -> Case:
    entered = {"ours": Contender(contenders.ours)}
    for peer in peers:
        process = layer.kind if peer == "DeepGEMM" else layer.hidden // 1024
        tolerance = _LOOSER.get((peer, layer.kind))
        entered[peer] = PEERS[peer]._replace(process=process, tolerance=tolerance)
    reference = Contender(functools.partial(contenders.ours, backend="xla"))
    make = functools.partial(inputs, layer)
    return Case(name, layer, make, entered, reference, group, tolerance=0.015)


def _random_layer(seed: int) -> Layer:
    rng = np.random.default_rng(seed)
    tokens, experts = int(2 ** rng.uniform(2, 14.5)), int(2 ** rng.uniform(3, 7.5))
    hidden, width = 64 * int(rng.integers(16, 80)), 64 * int(rng.integers(4, 32))
    return Layer(tokens, hidden, width, experts, int(rng.integers(1, 9)))


def cases() -> Iterator[Case]:
    for name, shape in LAYERS.items():
        yield case(name, Layer(*shape), "forward", "SonicMoE", "tokamax")
        training = Layer(*shape, "training")
        yield case(f"{name}-training", training, "with backward", "SonicMoE", "tokamax")
        yield case(f"{name}-skewed", Layer(*shape, "skewed"), "skewed routing", "SonicMoE")
    for name, shape in DECODES.items():
        group = "decode of one token" if shape[0] == 1 else "larger decodes"
        yield case(name, Layer(*shape), group, "Liger", "tokamax")
        yield case(f"{name}-fp8", Layer(*shape, "fp8"), "decodes with FP8 weights", "DeepGEMM")
    for name, shape in LAYERS.items():
        peers = "DeepGEMM", "tokamax", "JAX Pallas"
        yield case(f"{name}-matmuls", Layer(*shape, "matmuls"), "grouped_matmul alone", *peers)
    for seed in range(8):
        yield case(f"random-{seed}", _random_layer(seed), "random shapes", "SonicMoE", "tokamax")


def row(outcome: contest.Outcome) -> Row:
    layer, found = outcome.case.options, report.row(outcome)
    found["shape"] = ", ".join(map(str, layer[:5]))
    if us := found.get("ours_us"):
        weights = 3 * layer.hidden * layer.width * (3 if layer.kind == "training" else 1)
        used = np.mean([len(np.unique(each)) for each in routings(layer)])
        found["tflops"] = 2 * layer.tokens * layer.k * weights / us / 1e6
        found["weights_tb_s"] = used * weights * (1 if layer.kind == "fp8" else 2) / us / 1e6
    for name in {"ours", "SonicMoE"} & outcome.us.keys():
        found[f"{name}_mb"] = round(outcome.facts[name]["peak_bytes"] / 1e6)
    return found


def main(argv: Sequence[str]) -> int:
    outcomes, device = contest.run(report.choose(NAME, list(cases()), argv))
    rows = [row(outcome) for outcome in outcomes]
    columns = {"case": "case", "shape": "T, H, I, E, k", **report.times(rows, list(PEERS))}
    columns |= {"tflops": "TFLOP/s", "weights_tb_s": "weights TB/s"}
    columns |= {"ours_mb": "our peak MB", "SonicMoE_mb": "SonicMoE's peak MB"}
    about = {"device": device, "versions": report.versions(outcomes), "method": METHOD}
    return report.finish(NAME, TITLE, rows, columns, keep_table=bool(argv), notes=NOTES, **about)
