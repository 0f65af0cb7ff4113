"""Reading a TPU's times from a trace. The traces are made up: none here came from a TPU."""

import types

import jax
import numpy as np
import pytest

from lab.backends import tpu_profile
from lab.backends.on_jax import Call, JaxBackend
from npu_runner.worker import Settings


def plane(name, line, microseconds):
    events = "".join(
        f"events {{ metadata_id: 1 offset_ps: {i * 10**9} duration_ps: {us * 10**6} }}"
        for i, us in enumerate(microseconds)
    )
    names = 'event_metadata { key: 1 value { id: 1 name: "jit_forward" } }'
    return f'planes {{ name: "{name}" lines {{ name: "{line}" {events} }} {names} }}'


def test_a_call_takes_the_sum_of_its_programs_on_its_slower_core():
    planes = [
        plane("/host:CPU", "XLA Modules", [500, 500]),
        plane("/device:TPU:0", "XLA Ops", [70, 70]),
        plane("/device:TPU:0", "XLA Modules", [1, 2, 3, 4]),
        plane("/device:TPU:1", "XLA Modules", [5, 6]),
        plane("/device:TPU:2", "XLA Modules", []),
    ]
    profile = jax.profiler.ProfileData.from_text_proto("".join(planes))
    assert tpu_profile.program_times(profile, 2) == [5, 7]
    with pytest.raises(LookupError, match="saw 6 programs on a TPU in 4 calls"):
        tpu_profile.program_times(profile, 4)


def test_a_trace_with_no_tpu_in_it_leaves_wall_time_and_says_so():
    call = Call(dict, {"x": np.ones(1, np.float32)}, "identity")
    backend = JaxBackend(Settings(repeats=2, warmup=0), lambda *_: call)
    backend.target = types.SimpleNamespace(platform="tpu")
    result = backend.run(types.SimpleNamespace(grad=False), {})
    assert (result.timing.timer, len(result.timing.samples_us)) == ("wall", 2)
    assert result.notes[0].startswith("wall time, since")
    assert "saw 0 programs on a TPU" in result.notes[0]
