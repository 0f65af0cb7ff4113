"""Which kernels run a call."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_fa import backends
from pallas_fa._math import cdiv
from pallas_fa.delta_rule.gpu import decode, gradients, prepare, scan
from pallas_fa.delta_rule.gpu.gradient_work import WIDTH, Gradients, Saved
from pallas_fa.delta_rule.gpu.scanner import Results
from pallas_fa.delta_rule.gpu.work import Mode
from pallas_fa.delta_rule.problem import Lengths, Segment, Spec, Tokens

_ALIGNMENT = 8  # channels: TMA needs rows of whole 16 bytes
_DECODE_TOKENS = 8  # up to here, the recurrence is hidden by reading and writing the state
_WIDEST_DECODE = 256
_DECODE_BLOCKS = 8  # for each SM


def _decodes(spec: Spec) -> bool:
    longest = _DECODE_TOKENS * spec.sequences // 2 if spec.ragged else _DECODE_TOKENS
    fits = spec.dim_k % 16 == 0 and spec.dim_v % decode.COLUMNS == 0
    return fits and spec.dim_k <= _WIDEST_DECODE and spec.extent <= longest


def unsupported(spec: Spec, tokens: Tokens[jax.Array], gradient: bool) -> str | None:
    if _decodes(spec) and not gradient:
        return None
    if tokens.q.dtype != jnp.bfloat16:
        return f"q has dtype {tokens.q.dtype}, and prefill and gradients need bfloat16"
    if spec.dim_k % _ALIGNMENT or spec.dim_v % _ALIGNMENT or spec.dim_k > WIDTH:
        return (
            f"it has head dims {spec.dim_k} and {spec.dim_v}, and the kernels need multiples of "
            f"{_ALIGNMENT}, up to {WIDTH} for k"
        )
    if gradient and spec.dim_v > WIDTH:
        return f"v has head dim {spec.dim_v}, and gradients need at most {WIDTH}"
    if gradient and spec.pool is not None:
        return "no gradient with state_indices, only with one state for each sequence"
    return None


def _decode_columns(spec: Spec, interpret: bool) -> int:
    """Memory is fastest in whole rows of the state, if that leaves work for every SM."""
    channels, columns = spec.sequences * spec.heads_v * spec.dim_v, decode.COLUMNS
    fits_registers = WIDTH * WIDTH // max(spec.dim_k, WIDTH)
    most = min(fits_registers, channels // (_DECODE_BLOCKS * backends.num_sms(interpret)))
    while 2 * columns <= most and spec.dim_v % (2 * columns) == 0:
        columns *= 2
    return columns


def _with_float32_gates(tokens: Tokens[jax.Array]) -> Tokens[jax.Array]:
    return tokens._replace(g=tokens.g.astype(jnp.float32), beta=tokens.beta.astype(jnp.float32))


def _scan(
    spec: Spec,
    scans: scan.Scans,
    tokens: Tokens[jax.Array],
    lengths: Lengths[jax.Array],
    interpret: bool,
) -> dict[Mode, Results]:
    widened, prepared = _with_float32_gates(tokens), None
    tokens = widened._replace(g=tokens.g) if spec.per_channel else widened
    if spec.per_channel and not scan.prepares(spec, len(scans), interpret):
        prepared = prepare.prepare(spec, tokens, _chunks(spec, lengths), [*scans], interpret)
    return scan.scan(spec, scans, tokens, prepared, lengths, interpret)


def _chunks(spec: Spec, lengths: Lengths[jax.Array]) -> jax.Array:
    return jnp.stack(spec.chunks(lengths)[1:], axis=1)


def forward(
    spec: Spec,
    tokens: Tokens[jax.Array],
    lengths: Lengths[jax.Array],
    initial: jax.Array | None,
    interpret: bool,
) -> tuple[jax.Array | None, ...]:
    pool = None if spec.pool is None else jax.new_ref(initial)
    first, checkpoints = initial if pool is None else pool, None
    if _decodes(spec):
        columns = _decode_columns(spec, interpret)
        out, state = decode.decode(spec, tokens, lengths, first, interpret, columns)
    else:
        scans: scan.Scans = {"forward": scan.Scan(tokens.v, first)}
        out, state, checkpoints = _scan(spec, scans, tokens, lengths, interpret)["forward"]
    if checkpoints is not None:
        checkpoints = checkpoints.reshape(spec.checkpoints_shape)
    return out, state if pool is None else jax.freeze(pool), checkpoints


def backward(
    spec: Spec,
    tokens: Tokens[jax.Array],
    lengths: Lengths[jax.Array],
    initial: jax.Array | None,
    checkpoints: jax.Array | None,
    dout: jax.Array,
    dstate: jax.Array | None,
    interpret: bool,
) -> tuple[Tokens[jax.Array], jax.Array | None]:
    tokens, num_sms = _with_float32_gates(tokens), backends.num_sms(interpret)
    results = Tokens(*(jax.new_ref(lax.empty(x.shape, x.dtype)) for x in tokens))

    def run(spec: Spec, lengths: Lengths[jax.Array], state: Any, dstate: Any) -> jax.Array:
        """Fills in some tokens' gradients, and returns that of the state before them."""
        scans: scan.Scans = {
            "replay": scan.Scan(tokens.v, state),
            "reverse": scan.Scan(dout, dstate, results.v),
        }
        spec = dataclasses.replace(spec, return_state=state is not None)
        scanned = _scan(spec, scans, tokens, lengths, interpret)
        (updates, _, states), (_, dstate, dstates) = scanned["replay"], scanned["reverse"]
        (q, k, _, g, beta), (dq, dk, dv, dg, dbeta) = tokens, results
        saved = Saved(q, k, g, beta, dout, dv, updates, states, dstates, _chunks(spec, lengths))
        gradients.gradients(spec, saved, Gradients(dq, dk, dg, dbeta), num_sms, interpret)
        return dstate

    if checkpoints is None:
        dstate = run(spec, lengths, initial, dstate)
    else:
        dstate = _by_segment(spec, run, lengths, initial, checkpoints, dstate)
    return Tokens(*map(jax.freeze, results)), None if initial is None else dstate


def _by_segment(
    spec: Spec,
    run: Callable[..., jax.Array],
    lengths: Lengths[jax.Array],
    initial: jax.Array | None,
    checkpoints: jax.Array,
    dstate: jax.Array | None,
) -> jax.Array:
    """From the last segment to the first, so that only one's states exist at a time."""
    assert spec.segment
    sequences, size = spec.sequence(lengths, jnp.arange(spec.sequences)), spec.segment
    count = (sequences.span.max() + size - 1) // size if spec.ragged else cdiv(spec.extent, size)
    states, zeros = lax.collapse(checkpoints, 0, 2), jnp.zeros(spec.state_shape, jnp.float32)

    def step(index: jax.Array, dstate: jax.Array) -> jax.Array:
        offset = jnp.int32((count - 1 - index) * size)
        state = states.at[spec.checkpoint(sequences, offset)].get(mode="clip")
        state = jnp.where(offset > 0, state, zeros if initial is None else initial)
        return run(Segment(**vars(spec)), lengths._replace(offset=offset[None]), state, dstate)

    return lax.fori_loop(0, count, step, zeros if dstate is None else dstate)
