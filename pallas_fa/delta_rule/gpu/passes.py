"""Which kernels run a call."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_fa import backends
from pallas_fa.delta_rule.gpu import decode, gradients, prepare, scan
from pallas_fa.delta_rule.gpu.gradient_work import WIDTH, Saved
from pallas_fa.delta_rule.gpu.scanner import Results
from pallas_fa.delta_rule.gpu.work import Mode
from pallas_fa.delta_rule.problem import Lengths, Spec, Tokens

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
) -> dict[Mode, Results[jax.Array]]:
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
) -> tuple[jax.Array, jax.Array | None]:
    pool = None if spec.pool is None else jax.new_ref(initial)
    first = initial if pool is None else pool
    if _decodes(spec):
        columns = _decode_columns(spec, interpret)
        out, state = decode.decode(spec, tokens, lengths, first, interpret, columns)
    else:
        scans: scan.Scans = {"forward": scan.Scan(tokens.v, first)}
        out, state, _ = _scan(spec, scans, tokens, lengths, interpret)["forward"]
    return out, state if pool is None else jax.freeze(pool)


def backward(
    spec: Spec,
    tokens: Tokens[jax.Array],
    lengths: Lengths[jax.Array],
    initial: jax.Array | None,
    dout: jax.Array,
    dstate: jax.Array | None,
    interpret: bool,
) -> tuple[Tokens[jax.Array], jax.Array | None]:
    tokens, chunks = _with_float32_gates(tokens), _chunks(spec, lengths)
    scans: scan.Scans = {"replay": scan.Scan(tokens.v, initial), "reverse": scan.Scan(dout, dstate)}
    own = dataclasses.replace(spec, return_state=initial is not None)
    results = _scan(own, scans, tokens, lengths, interpret)
    (updates, _, states), (dv, dinitial, dstates) = results["replay"], results["reverse"]
    assert states is not None and dstates is not None
    q, k, _, g, beta = tokens
    saved = Saved(q, k, g, beta, dout, dv, updates, states, dstates, chunks)
    dq, dk, dg, dbeta = gradients.gradients(spec, saved, backends.num_sms(interpret), interpret)
    return Tokens(dq, dk, dv, dg, dbeta), dinitial
