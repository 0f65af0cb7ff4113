"""How fast are the expert layer and the grouped matmul on a Hopper GPU?"""

import fnmatch
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_fa
from experiments import tables, timing
from experiments.tables import Row
from lab import output

NAME, TITLE = "moe_speed", "The expert layer's speed on a Hopper GPU"
ROUTINGS, CHECKED_TOKENS, BLOCK = 8, 3, 128

type Arrays = dict[str, jax.Array]


class Case(NamedTuple):
    shape: tuple[int, int, int, int, int]  # T, H, I, E, k
    kind: str = "forward"  # or "training", "skewed", "fp8" or "matmuls"
    peer: str | None = None
    peer_us: float | None = None  # as recorded: see METHOD


# The shape; then µs of SonicMoE, of it with gradients, and of DeepGEMM's two matmuls.
_LAYERS = {
    "qwen3.5-35b": ((16384, 2048, 512, 256, 8), 1788, 5525, 1533),
    "qwen3-next": ((8192, 2048, 512, 512, 10), 1710, 5268, 2104),
    "gpt-oss-20b": ((8192, 2880, 2880, 32, 4), 2661, 8701, 2464),
    "deepseek-v4-flash": ((8192, 4096, 2048, 32, 6), 3900, 12489, 3696),
    "fine-grained-7b": ((24576, 1536, 256, 128, 8), 1074, 3133, 889),
}
# The shape, the best peer and its µs, and those of DeepGEMM's two matmuls in FP8.
_DECODES = {
    "decode-1": ((1, 2048, 512, 256, 8), "Liger", 43.1, 52.8),
    "decode-64": ((64, 2048, 512, 256, 8), "tokamax", 492, 289),
    "decode-128": ((128, 4096, 2048, 32, 6), "tokamax", 589, 294),
}
_MATMULS = "DeepGEMM, matmuls only"


def _random_shape(seed: int) -> tuple[int, int, int, int, int]:
    rng = np.random.default_rng(seed)
    tokens, experts = int(2 ** rng.uniform(2, 14.5)), int(2 ** rng.uniform(3, 7.5))
    hidden, width = 64 * int(rng.integers(16, 80)), 64 * int(rng.integers(4, 32))
    return tokens, hidden, width, experts, int(rng.integers(1, 9))


def _cases() -> dict[str, Case]:
    cases = {}
    for name, (shape, forward, training, matmuls) in _LAYERS.items():
        cases[name] = Case(shape, "forward", "SonicMoE", forward)
        cases[f"{name}-training"] = Case(shape, "training", "SonicMoE", training)
        cases[f"{name}-skewed"] = Case(shape, "skewed")
        cases[f"{name}-matmuls"] = Case(shape, "matmuls", _MATMULS, matmuls)
    for name, (shape, peer, us, fp8) in _DECODES.items():
        cases[name] = Case(shape, "forward", peer, us)
        cases[f"{name}-fp8"] = Case(shape, "fp8", _MATMULS, fp8)
    return cases | {f"random-{seed}": Case(_random_shape(seed)) for seed in range(8)}


CASES = _cases()
COLUMNS = {
    "case": "case",
    "shape": "T, H, I, E, k",
    "ours_us": "ours µs",
    "tflops": "TFLOP/s",
    "weights_tb_s": "weights TB/s",
    "temporaries_mb": "temporaries MB",
    "peer": "peer",
    "peer_us": "peer µs, recorded",
    "ratio": "peer ÷ ours",
}
METHOD = f"""Ours is measured: the device time (CUPTI) of every kernel that the public call \
launches, the sort included, in bfloat16. It is the median over {ROUTINGS} routings, so a decode's \
weights are not in the L2 cache. Routing is uniform; `skewed` draws expert e in proportion to \
1 / (e + 1). `training` adds every gradient, `fp8` has e4m3 weights with a scale for each {BLOCK} \
by {BLOCK} block, and `matmuls` is the layer's two `grouped_matmul` calls alone. {CHECKED_TOKENS} \
rows of each result are checked against float32.

**The peers are not from this run.** They were measured earlier, on another H100 80GB HBM3 with \
the same shapes and timer: sonic-moe 0.1.2.post1 tuned over five tilings, \
tokenspeed-deepgemm 2.5.0, liger-kernel 0.8.7, and tokamax 0.0.17 untuned. \
H100s differ by about 3%."""


def _routing(case: Case, seed: int) -> np.ndarray:
    tokens, _, _, experts, k = case.shape
    keys = np.random.default_rng(seed).standard_exponential((tokens, experts), np.float32)
    keys *= np.arange(1, experts + 1) if case.kind == "skewed" else 1
    return np.argpartition(keys, k - 1)[:, :k].astype(np.int32)


def _arrays(case: Case, noise: jax.Array) -> Arrays:
    """A cycle of prime length stands in for a generator, which compiles for much longer."""
    (tokens, hidden, width, experts, k), fp8 = case.shape, case.kind == "fp8"

    def normal(*shape: int, scale: float = 1, dtype: Any = jnp.bfloat16) -> jax.Array:
        index = jnp.arange(np.prod(shape), dtype=jnp.uint32) % noise.size
        return (noise[index] * scale).astype(dtype).reshape(shape)

    rows = tokens * k if case.kind == "matmuls" else tokens
    arrays = {"x": normal(rows, hidden), "weights": normal(tokens, k, dtype=jnp.float32)}
    arrays["other"] = normal(rows, width if case.kind == "matmuls" else hidden, scale=-1)
    for name, depth, columns in (("w_in", hidden, 2 * width), ("w_out", width, hidden)):
        arrays[name] = normal(experts, depth, columns, scale=depth**-0.5)
        if fp8:
            arrays[name] = normal(experts, depth, columns, scale=64, dtype=jnp.float8_e4m3fn)
            blocks = experts, depth // BLOCK, columns // BLOCK
            arrays[f"{name}_scale"] = jnp.full(blocks, depth**-0.5 / 64, jnp.float32)
    return arrays


def _call(case: Case, arrays: Arrays, routing: jax.Array) -> tuple[jax.Array, Any]:
    """`routing` is the indices, or for the matmuls alone the group sizes."""
    other = arrays.pop("other")
    if case.kind == "matmuls":
        matmul = functools.partial(pallas_fa.grouped_matmul, group_sizes=routing, backend="gpu")
        return matmul(arrays["x"], arrays["w_in"]), matmul(other, arrays["w_out"])

    def layer(arrays: Any) -> jax.Array:
        return pallas_fa.moe(**arrays, indices=routing, backend="gpu")

    if case.kind != "training":
        return layer(arrays), None
    y, pull_back = jax.vjp(layer, arrays)
    return y, pull_back(other)


def _error(case: Case, arrays: Arrays, routing: jax.Array, y: jax.Array) -> jax.Array:
    def times(x: jax.Array, name: str, expert: jax.Array | int) -> jax.Array:
        scale = arrays[f"{name}_scale"][0, 0, 0] if case.kind == "fp8" else 1
        return (x[..., None] * arrays[name][expert].astype(jnp.float32)).sum(-2) * scale

    x = arrays["x"][-CHECKED_TOKENS:].astype(jnp.float32)
    if case.kind == "matmuls":
        wanted = times(x, "w_in", -1)
    else:
        chosen, weights = routing[-CHECKED_TOKENS:], arrays["weights"][-CHECKED_TOKENS:]
        gate, up = jnp.split(times(x[:, None], "w_in", chosen), 2, -1)
        wanted = (times(jax.nn.silu(gate) * up, "w_out", chosen) * weights[..., None]).sum(1)
    return jnp.linalg.norm(y[-CHECKED_TOKENS:] - wanted) / jnp.linalg.norm(wanted)


def prepare(name: str) -> Callable[[], Row]:
    """Compiles a case. The function that it returns measures it."""
    case = CASES[name]
    tokens, hidden, width, experts, k = case.shape
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
    routings = [_routing(case, seed) for seed in range(ROUTINGS)]
    used = statistics.mean(len(np.unique(each)) for each in routings)
    if case.kind == "matmuls":
        routings = [np.bincount(x.ravel(), minlength=experts).astype(np.int32) for x in routings]

    def compiled(function: Callable[..., object], *arguments: object) -> Any:
        return jax.jit(functools.partial(function, case)).lower(*arguments).compile()

    make = compiled(_arrays, noise)
    call = compiled(_call, make.out_info, routings[0])
    error = compiled(_error, make.out_info, routings[0], call.out_info[0])

    def measure() -> Row:
        arrays, inputs = make(noise), jax.device_put(routings)
        if not (found := error(arrays, inputs[0], call(arrays, inputs[0])[0])) < 1e-2:
            raise AssertionError(f"{name}: the relative error is {found}")
        us = statistics.median(timing.each_once(call, [(arrays, each) for each in inputs]))
        passes, size = 3 if case.kind == "training" else 1, arrays["w_in"].dtype.itemsize
        return {
            "case": name,
            "shape": ", ".join(map(str, case.shape)),
            "ours_us": us,
            "tflops": passes * 6 * tokens * k * hidden * width / us / 1e6,
            "weights_tb_s": passes * used * 3 * hidden * width * size / us / 1e6,
            "temporaries_mb": call.memory_analysis().temp_size_in_bytes // 10**6,
            "peer": case.peer,
            "peer_us": case.peer_us,
            "ratio": case.peer_us and case.peer_us / us,
        }

    return measure


def write(rows: Sequence[Row], device: str) -> None:
    tables.write(NAME, TITLE, rows, COLUMNS, device=device, method=METHOD)


def main(argv: Sequence[str]) -> None:
    parser = tables.parser(NAME)
    parser.add_argument("cases", nargs="*", help="names or patterns; with any, it only prints")
    patterns = parser.parse_args(argv).cases
    if unknown := [each for each in patterns if not fnmatch.filter(CASES, each)]:
        parser.error(f"no case matches {unknown[0]!r}; there are {', '.join(CASES)}")
    tables.require(NAME)
    names = [name for each in patterns or ["*"] for name in fnmatch.filter(CASES, each)]
    rows = [prepare(name)() for name in names]
    if patterns:
        output.say(output.text_table(rows, COLUMNS))
    else:
        write(rows, jax.devices()[0].device_kind)
