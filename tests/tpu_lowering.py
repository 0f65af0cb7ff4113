"""Whether a TPU takes a call: lowered to Mosaic on any machine, and compiled where libtpu is."""

import jax
import pytest

from lab import cycles
from lab.cycles import chips

lowered_and_compiled = pytest.mark.parametrize(
    "build",
    [cycles.floor, pytest.param(cycles.estimate, marks=pytest.mark.libtpu)],
    ids=["lowered", "compiled"],
)


def lowered_text(function, *arguments, chip="v5e"):
    with chips.TABLE[chip].as_abstract_device():
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
