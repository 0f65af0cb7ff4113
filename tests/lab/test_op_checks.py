"""`lab.check_*` of the ops that have only their record's rule."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lab
import pallas_fa
from lab import cases
from lab.ops import OPS, recipe

pytestmark = pytest.mark.filterwarnings("ignore::lab.BlindPassWarning")
# The sample, and an argument to misread
CALLS = {
    "moe": ("int8", "w_in_scale"),
    "grouped_matmul": ("gradients", "dout"),
    "gated_delta_rule": ("gradients", "dstate"),
    "lightning_indexer": ("paged-fp8", "k_scale"),
}


def call_of(op):
    case = recipe.drawn(OPS[op], "case", **OPS[op].samples[CALLS[op][0]])
    given = {x: y for x, y in cases.arguments_of(case, case.inputs()).items() if "softcap" not in x}
    return [given.pop(name) for name in OPS[op].signature.positional], given


@pytest.mark.parametrize("op", CALLS)
def test_the_library_passes_and_a_misread_argument_fails(op):
    (tensors, keywords), name = call_of(op), CALLS[op][1]
    check = getattr(lab, f"check_{op}")
    assert check(getattr(pallas_fa, op), *tensors, **keywords).passed

    def misread(kernel, *tensors, **given):
        if name in ("dout", "dstate"):  # the results stay, and their gradients vanish
            return kernel(*map(jax.lax.stop_gradient, tensors), **given)
        return kernel(*tensors, **given | {name: jnp.flip(given[name])})

    with pytest.raises(AssertionError, match="wrong"):
        check(functools.partial(misread, getattr(pallas_fa, op)), *tensors, **keywords)


def test_what_a_case_cannot_hold_is_refused():
    tensors, keywords = call_of("moe")
    with pytest.raises(ValueError, match="by its name"):
        lab.check_moe(tensors[0], *tensors, **keywords, activation=np.multiply)
    with pytest.raises(ValueError, match="swiglu_limt"):
        lab.check_moe(tensors[0], *tensors, **keywords, swiglu_limt=7)
