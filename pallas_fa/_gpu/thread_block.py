"""SIMT-style operations across all warpgroups of a thread block, through shared memory.

Values are those of `pallas_fa._gpu.threads`, and buffers are int32 vectors. In the interpreter a
block is one warpgroup, since its race detector knows no atomics.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu import launch, threads
from pallas_fa._gpu.launch import WARP_THREADS, WARPGROUP_THREADS, interpreted
from pallas_fa._gpu.threads import map_ptx
from pallas_fa._gpu.types import Ref, Registers, Scratch, Value

type Wide = tuple[jax.Array, jax.Array]  # 64-bit integers, as their high and low words

_UPDATES = {"set": "st.shared.b32", "add": "red.shared.add.u32", "xor": "red.shared.xor.b32"}


def vector(length: int) -> Scratch:
    return plgpu.SMEM((length,), jnp.int32)


@dataclasses.dataclass(frozen=True)
class ThreadBlock:
    size: int  # threads
    warp_sums: Ref  # a `vector(WARP_THREADS)`

    @property
    def thread(self) -> jax.Array:
        if interpreted():
            return threads.thread_index()
        return threads.inline(lambda: [utils.thread_idx()], 1)

    def sync(self) -> None:
        if not interpreted():
            launch.run_ptx(f"bar.sync 0, {self.size};")

    def exclusive_sum(self, x: jax.Array) -> jax.Array:
        """Of the earlier threads' one register. A `sync` must come between two calls."""
        if interpreted():
            return jnp.cumsum(x, 1, x.dtype) - x
        warp, lane = self.thread >> 5, self.thread & WARP_THREADS - 1
        within = threads.exclusive_sum(x, lanes=WARP_THREADS)
        update("set", self.warp_sums, warp, within + x, lane == WARP_THREADS - 1)
        self.sync()
        earlier = jnp.where(lane < warp, threads.load(self.warp_sums, (lane,)), 0)
        return within + threads.reduce("sum", earlier, lanes=WARP_THREADS)


def update(
    op: str, ref: Ref, index: jax.Array, x: jax.Array, where: jax.Array | None = None
) -> None:
    """Does "set", or an atomic "add" or "xor", on `ref[index]`. No two "xor"s may share a bit."""
    if interpreted():
        active = jnp.ones(index.shape, bool) if where is None else where
        threads.fault_if(ref, (active & ((index < 0) | (index >= ref.shape[0]))).any())
        old, index = ref[...], jnp.where(active, index, ref.shape[0])
        if op == "xor":
            ref[...] = old ^ jnp.zeros_like(old).at[index].add(x, mode="drop")
        else:
            ref[...] = getattr(old.at[index], op)(x, mode="drop")
        return
    text = f"{_UPDATES[op]} [$0], $1;"
    address = launch.shared_address(ref) + 4 * index
    if where is None:
        map_ptx(text, address, x)
    else:
        map_ptx("@$2 " + text, address, x, where)


def clear(ref: Ref, block: ThreadBlock) -> None:
    """Its length is a multiple of four times the block's size."""
    if interpreted():
        ref[...] = jnp.zeros(ref.shape, ref.dtype)
        return
    offsets = range(0, 4 * ref.shape[0], 16 * block.size)
    text = "".join(f"st.shared.v4.b32 [$0 + {offset}], {{0, 0, 0, 0}};" for offset in offsets)
    map_ptx(text, launch.shared_address(ref) + 16 * block.thread)


def store_bytes(ref: Ref, index: jax.Array, x: jax.Array) -> None:
    """Sets the buffer's byte `index`. Each aligned four threads must fill one word."""
    if interpreted():
        words = (x << 8 * (index & 3)).reshape(len(x), -1, 4).sum(-1, jnp.int32)
        update("set", ref, index[:, ::4] >> 2, words)
    else:
        map_ptx("st.shared.u8 [$0], $1;", launch.shared_address(ref) + index, x)


def count_bits(x: jax.Array) -> jax.Array:
    if interpreted():
        return lax.population_count(x)
    return map_ptx("popc.b32 $0, $1;", x, returns=[x], pure=True)[0]


def shuffle_xor(x: jax.Array, mask: jax.Array) -> jax.Array:
    """x as the thread `thread ^ mask` has it, for a traced scalar under 32."""
    if interpreted():
        return x[:, jnp.arange(WARPGROUP_THREADS) ^ mask]

    def emit(xs: Registers, mask: Value) -> list[Registers]:
        return [[utils.shfl_bfly(each, mask) for each in xs]]

    return launch.inline(emit, x, mask, returns=[x], layout=threads.layout)[0]


def larger(a: Wide, b: Wide, unless: jax.Array) -> Wide:
    """The larger of each two, or the smaller where `unless`."""
    if interpreted():
        low_a, low_b = (low.astype(jnp.uint32) for _, low in (a, b))
        keep = ((a[0] > b[0]) | (a[0] == b[0]) & (low_a > low_b)) ^ unless
        return jnp.where(keep, a[0], b[0]), jnp.where(keep, a[1], b[1])
    text = """.reg .pred p; .reg .b64 a, b; mov.b64 a, {$3, $2}; mov.b64 b, {$5, $4};
    setp.gt.xor.s64 p, a, b, $6; selp.b32 $0, $2, $4, p; selp.b32 $1, $3, $5, p;"""
    high, low = map_ptx(text, *a, *b, unless, returns=a, pure=True)
    return high, low
