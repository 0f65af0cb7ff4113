"""The reference's own float64 arithmetic, compiled by XLA for a GPU. Imported only there."""

import functools
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np

from lab import turns
from lab.ops.attention.reference import arithmetic
from lab.ops.attention.reference import head as on_host
from lab.ops.attention.reference.arithmetic import Arrays, Constants, Keys, Rows, ScoreTerms, take
from lab.ops.attention.reference.head import Head

BLOCK_ELEMENTS = 2**25  # a block's temporaries take about 4 GB
BLOCK_ROWS = 2048
LEAST_SCORES, LEAST_ROWS = 2**17, 32  # of a head; with fewer, the host is as fast
Error = jax.errors.JaxRuntimeError
_one_head_at_a_time = threading.Lock()


def device() -> jax.Device | None:
    """None if this installation of JAX cannot use the GPU."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # backends need it too
    try:
        return jax.devices("cuda")[0]
    except RuntimeError:
        return None


def solve(head: Head, gpu: jax.Device) -> Arrays:
    """As `reference.head.solve`. Sizes are padded to powers of two, so few programs compile."""
    n_rows, n_keys = len(head.rows.q), len(head.keys.k)
    if head.rows.n_keys.sum() < LEAST_SCORES or n_rows < LEAST_ROWS or head.dbias is not None:
        return on_host.solve(head)
    most_rows = BLOCK_ELEMENTS // _power_of_two(head.rows.n_keys.max())
    height = min(max(most_rows, 1), BLOCK_ROWS, _power_of_two(n_rows))
    blocks = list(head.blocks(height, 2**62))
    width = _power_of_two(max(keys.stop - keys.start for _, keys in blocks))
    if is_listed := head.terms.indices is not None:
        height = max(rows.stop - rows.start for rows, _ in blocks)
    room = _power_of_two(n_keys)
    result, found = head.without_keys(), []
    keys = Keys(*(_padded(x, room) for x in head.keys))
    sums = arithmetic.key_sums(keys) if head.wants_gradients else {}
    with _one_head_at_a_time, turns.take(turns.OF_THIS_PROCESS), jax.enable_x64(True):
        keys, sums = jax.device_put((keys, sums), gpu)
        for at, of_keys in blocks:
            rows = Rows(*(_padded(x, height) for x in take(head.rows, at)))
            if is_listed:
                places = _padded(head.places(at, of_keys) + 1, width) - 1
                times = on_host.times_listed(places)
                of_rows, sums = _list(head.constants, places, times, rows, keys, sums)
            else:
                start, of, block = min(of_keys.start, room - width), head.terms, (at, of_keys)
                terms = ScoreTerms(of.shown(*block), of.added(*block), of.dropout(*block))
                columns = of_keys.start - start, width
                terms = jax.tree.map(
                    functools.partial(_padded, size=height, columns=columns), terms
                )
                of_rows, sums = _block(head.constants, width, start, rows, keys, terms, sums)
            found.append(jax.device_get(of_rows))
        sums = jax.device_get(sums)
    for (at, _), of_rows in zip(blocks, found, strict=True):
        for name, value in of_rows.items():
            result[name][at] = value[: at.stop - at.start]
    if sums:
        sums = {name: value[:n_keys] for name, value in sums.items()}
        result |= arithmetic.finish_keys(head.constants, sums, n_rows)
    return result


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=6)
def _block(
    c: Constants, width: int, start: int, rows: Rows, keys: Keys, terms: ScoreTerms, sums: Arrays
) -> tuple[Arrays, dict[str, jax.Array]]:
    """Some rows against `width` keys from `start`. A padding row sees no key, and adds nothing."""
    cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=width)
    keys, key = jax.tree.map(cut, keys), start + jnp.arange(width)
    visible = (key >= rows.first_key[:, None]) & (key < rows.end_key[:, None])
    visible &= True if terms.visible is None else terms.visible
    of_rows, of_keys = _solved(c, rows, keys, terms._replace(visible=visible), bool(sums))  # type: ignore[arg-type]
    return of_rows, {
        name: jax.lax.dynamic_update_slice_in_dim(sums[name], cut(sums[name]) + term, start, 0)
        for name, term in of_keys.items()
    }


@functools.partial(jax.jit, static_argnums=0, donate_argnums=5)
def _list(
    c: Constants, places: np.ndarray, times: np.ndarray, rows: Rows, keys: Keys, sums: Arrays
) -> tuple[Arrays, dict[str, jax.Array]]:
    """One query's heads against the keys at `places`, each of which it lists so many `times`."""
    seen = places >= 0
    keys = jax.tree.map(lambda x: jnp.where(seen, x[places].T, 0).T, keys).repeated(times)
    of_rows, of_keys = _solved(c, rows, keys, ScoreTerms(seen[None], (), None), bool(sums))
    return of_rows, {
        name: jnp.asarray(sums[name])
        .at[places]
        .add((x.T * seen * times ** name.startswith("variance")).T)
        for name, x in of_keys.items()
    }


def _solved(
    c: Constants, rows: Rows, keys: Keys, terms: ScoreTerms, grad: bool
) -> tuple[Arrays, Arrays]:
    """The rows' results, and the terms of the keys' gradients."""
    softmax = arithmetic.softmax(jnp, c, rows, keys, terms)
    output = arithmetic.output(jnp, c, rows, keys, softmax)
    of_rows = arithmetic.forward_results(c, rows, softmax, output)
    if not grad:
        return of_rows, {}
    grads = arithmetic.backward(jnp, c, rows, keys, softmax, output)
    return of_rows | grads.of_rows, grads.of_keys


def _power_of_two(n: int) -> int:
    return 1 << (int(n) - 1).bit_length()


def _padded(x: np.ndarray, size: int, columns: tuple[int, int] | None = None) -> np.ndarray:
    """With zeros to `size` rows. `columns` is where x starts in a row, and that row's length."""
    widths = [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1)
    if columns:
        widths[1] = columns[0], columns[1] - columns[0] - x.shape[1]
    return np.pad(x, widths) if np.any(widths) else x
