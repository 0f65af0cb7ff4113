"""Context parallelism by ring attention: tokens are sharded, and K and V go round the devices.

Under a causal mask late queries have more work than early ones, so a sequence is cut into twice as
many chunks as there are devices, and device d takes the d-th from each end ("zigzag"). Chunks are
stacked on a new first axis, and each pair of them is an ordinary call with a run-time `q_offset`,
which skips whatever the masks hide.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from pallas_fa import backends, sharding
from pallas_fa._op import Call
from pallas_fa.attention import dropout, layouts, shards, transforms
from pallas_fa.attention.arguments import AuxTensors, check_arguments
from pallas_fa.attention.lengths import GivenLengths, is_int
from pallas_fa.attention.merge import merge_attention
from pallas_fa.attention.options import Options, Window
from pallas_fa.attention.problem import PADDED_LAYOUTS, Sequences, Spec
from pallas_fa.attention.transforms import Results, Tensors
from pallas_fa.sharding.explicit import vary_alike
from pallas_fa.sharding.splits import mesh_of

ORDERS = ("contiguous", "zigzag")
_NOT_OPTIONS = ("q", "k", "v", "axis_name", "order", "backend", "interpret")
_BY_SCORE = ("mask", "bias", "dropout_mask", "dropout_key", "dropout_rate")
_BY_TOKEN = ("segment_ids", "k_scale", "v_scale")

type Arrays = dict[str, jax.Array]  # operands by name


def context_parallel_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    axis_name: Hashable,
    order: str = "contiguous",
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: ArrayLike | None = None,
    prefix: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    softcap: float | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    dropout_mask: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    layout: str = "BSND",
    seqused_q: ArrayLike | None = None,
    seqused_kv: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str = "auto",
    interpret: bool = False,
) -> Any:
    """`flash_attention` with the token axis of q, k and v cut over the mesh axis `axis_name`.

    No device ever holds more than its own keys and one other device's, in either pass.

    Args:
      q, k, v: whole arrays on a mesh; or, inside a `shard_map` over `axis_name`, their shards.
        With `causal`, a `window` or zigzag order, each device needs an even number of tokens.
      axis_name: the mesh axis.
      order: how the tokens lie, in the arguments and the results. "contiguous" is their natural
        order. "zigzag" is that of `zigzag_order`, and saves reordering them at every call.
      layout: "BSND" or "BNSD".
      mask, bias, dropout_mask: inside a `shard_map`, a device's own queries against all keys.
      segment_ids, k_scale, v_scale: sharded like the tokens that they belong to.
      The rest are `flash_attention`'s. Lengths and positions count in the whole sequence.
    """
    keywords = {name: value for name, value in locals().items() if name not in _NOT_OPTIONS}
    if not isinstance(order, str) or order not in ORDERS:
        raise ValueError(f"order={order!r} must be 'contiguous' or 'zigzag'")
    layout = layouts.canonical_layout("layout", layout, PADDED_LAYOUTS)
    check_arguments(q, k, v, Options(layout=layout))
    mesh = mesh_of((q, k, v))
    if axis_name not in mesh.axis_names:
        raise ValueError(
            f"axis_name={axis_name!r} must be one of the mesh's axes, {mesh.axis_names}; shard "
            "q, k and v over a mesh, or call this under jax.set_mesh or jax.shard_map"
        )
    devices, inside = mesh.shape[axis_name], axis_name in mesh.manual_axes

    def whole(x: Any) -> jax.ShapeDtypeStruct:
        shape = list(x.shape)
        shape[layout.index("S")] *= devices if inside else 1
        return jax.ShapeDtypeStruct(shape, x.dtype)

    by_score, by_token = ({n: keywords.pop(n) for n in names} for names in (_BY_SCORE, _BY_TOKEN))
    spec, aux = check_arguments(whole(q), whole(k), whole(v), Options(**keywords))
    scores, more = check_arguments(q, whole(k), whole(v), Options(layout=layout, **by_score))
    spec = dataclasses.replace(spec, dropout_rate=scores.dropout_rate, bias_dtype=scores.bias_dtype)
    aux.arrays.update(
        more.arrays | check_arguments(q, k, v, Options(layout=layout, **by_token))[1].arrays
    )
    uneven = spec.causal or spec.left is not None or spec.right is not None
    ring = Ring(axis_name, devices, 2 if uneven or order == "zigzag" else 1, order)
    for name, tokens in (("q", spec.extent_q), ("k", spec.extent_kv)):
        if not tokens or tokens % (ring.chunks * devices):
            raise ValueError(
                f"{name} has {tokens} tokens in all; on {devices} devices it must have a positive "
                f"multiple of {ring.chunks * devices}: pad it, and give the lengths as seqused_*"
            )
    op = transforms.attention("context_parallel_attention")
    call, arrays = op.choose(spec, ((q, k, v), aux), backend, interpret, trivial=not spec.batch)
    # On "xla" the LSE's second term costs little, and keeps huge scores right as on one device.
    call = call.with_spec(split_lse=bias is not None or call.resolve(op.forward, *arrays) == "xla")
    out, lse, _ = _compiled(call, ring, inside, *arrays)
    return (out, lse) if spec.return_lse else out


def zigzag_order(length: int, devices: int) -> np.ndarray:
    """The positions of a sequence's tokens in zigzag order: `tokens[:, zigzag_order(S, n)]`.

    They are also the positions for a rotary embedding, and their `np.argsort` undoes the order.
    """
    if not is_int(devices) or devices < 1:
        raise ValueError(f"devices={devices!r} must be an int, 1 or more")
    if not is_int(length) or length < 1 or length % (2 * devices):
        raise ValueError(f"length={length!r} must be a positive multiple of {2 * devices}")
    chunks = np.arange(length, dtype=np.int32).reshape(2 * devices, -1)
    return np.stack([chunks[:devices], chunks[::-1][:devices]], axis=1).ravel()


class Ring(NamedTuple):
    axis: Hashable
    devices: int
    chunks: int  # on each device
    order: str  # the caller's

    @property
    def reorders(self) -> bool:
        """Whether the caller's chunks must change devices first."""
        return self.chunks == 2 and self.order == "contiguous"

    def chunk_ids(self) -> np.ndarray:
        """[devices, chunks]: which chunks of the sequence each device works on."""
        numbers = zigzag_order(2 * self.devices, self.devices).reshape(-1, 2)
        if self.reorders:  # even chunk first, so that each of two ppermutes moves one per device
            return np.take_along_axis(numbers, np.argsort(numbers % 2), 1)
        return numbers if self.chunks == 2 else np.arange(self.devices)[:, None]

    def current(self, step: int | jax.Array = 0) -> jax.Array:
        """The chunks that reach this device after `step` rotations."""
        origin = (lax.axis_index(self.axis) - step) % self.devices
        return jnp.asarray(self.chunk_ids(), jnp.int32)[origin]

    def place(self, chunk: jax.Array) -> jax.Array:
        """Where a chunk lies in the caller's order."""
        if self.order == "contiguous":
            return chunk
        return jnp.asarray(np.argsort(self.chunk_ids().ravel()), jnp.int32)[chunk]

    def rotate[T](self, tree: T) -> T:
        moves = [(d, (d + 1) % self.devices) for d in range(self.devices)]
        return lax.ppermute(tree, self.axis, moves)

    def to_zigzag(self, x: jax.Array, token_axis: int) -> jax.Array:
        """A shard as the stack of the chunks that this device works on."""
        return jnp.stack(self._exchange(jnp.split(x, self.chunks, token_axis), 1))

    def from_zigzag(self, x: jax.Array, token_axis: int) -> jax.Array:
        """The inverse of `to_zigzag`."""
        return jnp.concatenate(self._exchange(list(x), -1), token_axis)

    def _exchange(self, chunks: list[jax.Array], direction: int) -> list[jax.Array]:
        if not self.reorders:
            return chunks
        return [
            lax.ppermute(
                x, self.axis, [(int(n) // 2, d)[::direction] for d, n in enumerate(current)]
            )
            for x, current in zip(chunks, self.chunk_ids().T, strict=True)
        ]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled(call: Call, ring: Ring, inside: bool, tensors: Tensors, aux: AuxTensors) -> Any:
    def on_shard(spec: Spec, tensors: Tensors, aux: AuxTensors, _: object) -> Any:
        tokens = spec.layout_q.index("S")
        sequences = jax.tree.map(jnp.asarray, aux.lengths.sequences(spec))
        q, k, v = (ring.to_zigzag(x, tokens) for x in tensors)
        sizes = q.shape[1 + tokens], k.shape[1 + tokens]
        pair = call._replace(spec=spec).with_spec(
            extent_q=sizes[0], max_q=sizes[0], extent_kv=sizes[1], max_kv=sizes[1], return_lse=True
        )
        with_q, with_kv, shared = {"q": q}, {"k": k, "v": v}, {}
        for name, x in aux.arrays.items():
            roles = layouts.operand_roles(spec, name, x.ndim)
            if "q" in roles:
                axis = roles.index("q")
                stack = jnp.stack([x] * ring.chunks) if x.shape[axis] == 1 else None
                with_q[name] = ring.to_zigzag(x, axis) if stack is None else stack
            elif "k" in roles:
                with_kv[name] = ring.to_zigzag(x, roles.index("k"))
            else:
                shared[name] = x
        # Each device's share of the result differs, even if it was given the same arrays.
        arguments = vary_alike((with_q, with_kv, shared, sequences, ring.current()))
        out, *lse = _attend(pair, ring, *arguments[:-1])
        lse = jax.tree.map(lambda x: ring.from_zigzag(x, 2) if spec.return_lse else None, lse)
        return ring.from_zigzag(out, tokens), *lse

    with backends.own_settings():
        op = shards.as_op(on_shard, call.spec, tensors, aux, None, tokens="." if inside else "s")
        also = {} if inside else {"s": (ring.axis,)}
        return sharding.over_explicit_axes(op, tensors, aux, None, also=also)


def _key_slice(spec: Spec, ring: Ring, x: jax.Array, kv_chunk: jax.Array) -> tuple[jax.Array, int]:
    """The start and size of a chunk of keys on the last axis of an array shaped like the scores."""
    size = min(x.shape[-1], spec.extent_kv)
    return ring.place(kv_chunk) * spec.extent_kv * (x.shape[-1] > 1), size


def _pair(
    spec: Spec, ring: Ring, shared: Arrays, whole: Sequences, queries: Arrays, keys: Arrays
) -> tuple[Tensors, AuxTensors]:
    """The call of one chunk of queries against one chunk of keys. Each has its "chunk" number."""
    first_q, first_key = queries["chunk"] * spec.extent_q, keys["chunk"] * spec.extent_kv
    lengths = GivenLengths(
        seqused_q=whole.q_len - first_q,  # all are clamped to the chunk later
        seqused_kv=whole.kv_len - first_key,
        q_offset=whole.offset + first_q - first_key,
        prefix=whole.prefix - first_key,
    )
    if spec.traced_window:
        lengths = lengths._replace(left=whole.left, right=whole.right)
    arrays = {n: x for n, x in (shared | queries | keys).items() if n != "chunk"}
    for name in arrays.keys() & _BY_SCORE:
        where = _key_slice(spec, ring, arrays[name], keys["chunk"])
        arrays[name] = lax.dynamic_slice_in_dim(arrays[name], *where, axis=3)
    if "dropout_seeds" in arrays:
        arrays["dropout_seeds"] = dropout.shift(arrays["dropout_seeds"], first_q, first_key)
    names = ("q", "k", "v", "lse", "delta", "dout")
    return tuple(arrays.pop(name) for name in names if name in arrays), AuxTensors(lengths, arrays)


def _swap[T](tree: T, swapped: int) -> T:
    """Swaps the two stacked chunks if `swapped` is 1, so that each meets both chunks of keys."""
    return jax.tree.map(lambda x: x[::-1], tree) if swapped else tree


def _ring_loop[T](ring: Ring, accumulate: Callable[[T, Arrays], T], keys: Arrays, state: T) -> T:
    """`state = accumulate(state, keys)` for every device's keys in turn."""

    def step(number: jax.Array, carry: tuple[Arrays, T]) -> tuple[Arrays, T]:
        keys, state = carry
        # The transfer does not wait for the attention, so XLA can overlap them.
        return ring.rotate(keys), accumulate(state, keys | {"chunk": ring.current(number)})

    keys, state = lax.fori_loop(0, ring.devices - 1, step, (keys, state))
    return accumulate(state, keys | {"chunk": ring.current(ring.devices - 1)})


def _merged(spec: Spec, *parts: Results) -> Results:
    outs, lses = [out.astype(jnp.float32) for out, *_ in parts], [lse for _, lse, _ in parts]
    merge = jax.vmap(functools.partial(merge_attention, layout=spec.layout_out))
    if not spec.split_lse:
        return *merge(outs, lses), None
    top = jnp.stack(lses).max(0, initial=jnp.finfo(jnp.float32).min)
    out, log_sum = merge(outs, [lse - top + remainder for _, lse, remainder in parts])
    return out, *transforms.add_exactly(top, log_sum)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    call: Call, ring: Ring, with_q: Arrays, with_kv: Arrays, shared: Arrays, whole: Sequences
) -> Results:
    """`with_q` and `with_kv` are stacks of chunks. The first stays, and the second goes round."""
    spec, q = call.spec, with_q["q"]
    turns = [_swap(with_q | {"chunk": ring.current()}, swapped) for swapped in range(ring.chunks)]

    def attend(queries: Arrays, keys: Arrays) -> Any:
        others = {name: x for name, x in shared.items() if name != "sinks"}
        return call.op.compiled(call, *_pair(spec, ring, others, whole, queries, keys), None)

    def accumulate(so_far: Results, keys: Arrays) -> Results:
        parts = (jax.vmap(attend)(queries, keys) for queries in turns)
        return _merged(spec, so_far, *(_swap(part, swapped) for swapped, part in enumerate(parts)))

    out = jnp.zeros_like(q, jnp.float32, (ring.chunks, *layouts.out_shape(spec)))
    lse = start = jnp.full_like(q, -jnp.inf, jnp.float32, (ring.chunks, *layouts.lse_shape(spec)))
    if "sinks" in shared:  # a first part, whose output is 0
        tokens = ring.current()[:, None] * spec.extent_q + jnp.arange(spec.extent_q)
        real = tokens[:, None, None] < whole.q_len[:, None, None]
        if "q_segment_ids" in with_q:
            real &= with_q["q_segment_ids"][:, :, None] >= 0
        start = jnp.where(real, shared["sinks"][:, None], lse)
        lse = jnp.minimum(start, jnp.finfo(jnp.float32).max)  # a merge reads +inf as "no keys"
    empty: Results = out, lse, jnp.zeros_like(lse) if spec.split_lse else None
    out, lse, remainder = _ring_loop(ring, accumulate, with_kv, empty)
    return out.astype(spec.dtype), jnp.maximum(lse, start), remainder


def _attend_fwd(call: Call, ring: Ring, *primals: Any) -> Any:
    arguments = custom_vjp_primal_tree_values(primals)
    bias_grad = transforms.wants_bias_grad(primals[0])
    transforms.check_gradient(
        call.with_spec(bias_grad=bool(bias_grad)), AuxTensors(GivenLengths(), {})
    )
    results, saved = transforms.save(_attend(call, ring, *arguments))
    return results, (*arguments, saved, bias_grad)


def _attend_bwd(call: Call, ring: Ring, residuals: Any, cotangents: Any) -> Any:
    """A second ring, in which dk and dv travel with their keys, and end on their own device."""
    with_q, with_kv, shared, whole, saved, bias_grad = residuals
    call = call.with_spec(bias_grad=bool(bias_grad))
    spec, (lse, delta, dout) = call.spec, transforms.backward_rows(call.spec, saved, cotangents)
    rows = with_q | {"lse": lse, "delta": delta, "dout": dout, "chunk": ring.current()}
    turns = [_swap(rows, swapped) for swapped in range(ring.chunks)]

    def add_pair(sums: Tensors, queries: Arrays, keys: Arrays) -> Tensors:
        pair = _pair(spec, ring, shared, whole, queries, keys)
        terms = call.launch(transforms.BACKWARD, *pair, None)
        added = [x + term.astype(jnp.float32) for x, term in zip(sums[:3], terms, strict=False)]
        for dbias in sums[3:]:
            start, size = _key_slice(spec, ring, dbias, keys["chunk"])
            term = lax.dynamic_slice_in_dim(dbias, start, size, 3) + terms[3].astype(jnp.float32)
            added.append(lax.dynamic_update_slice_in_dim(dbias, term, start, 3))
        return tuple(added)

    def accumulate(sums: Tensors, keys: Arrays) -> Tensors:
        dq, dk, dv, *dbias = sums
        for swapped, queries in enumerate(turns):
            dq, dbias = _swap((dq, dbias), swapped)
            dq, dk, dv, *dbias = jax.vmap(add_pair)((dq, dk, dv, *dbias), queries, keys)
            dq, dbias = _swap((dq, dbias), swapped)
        return dq, *ring.rotate((dk, dv)), *dbias

    primals = with_q["q"], with_kv["k"], with_kv["v"], *(with_q["bias"] for _ in bias_grad)
    zeros = tuple(jnp.zeros_like(x, jnp.float32) for x in primals)
    sums = _ring_loop(ring, accumulate, with_kv, zeros)
    gradients = transforms.operand_gradients(with_q | with_kv | shared, sums[3:], lse, delta)
    gradients |= {name: x.astype(spec.dtype) for name, x in zip("qkv", sums, strict=False)}
    return *({name: gradients[name] for name in side} for side in (with_q, with_kv, shared)), None


_attend.defvjp(_attend_fwd, _attend_bwd, symbolic_zeros=True)
