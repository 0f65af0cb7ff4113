import jax
import pytest

from tests.pallas_fa.attention.harness import BACKENDS


@pytest.fixture(params=[backend.param() for backend in BACKENDS])
def backend(request):
    return request.param


@pytest.fixture(params=[backend.param() for backend in BACKENDS if not backend.interpret])
def compiled(request):
    """The backends that are quick enough for a test which makes many calls."""
    return request.param


@pytest.fixture(autouse=True)
def no_races(request, monkeypatch):
    """The interpreter only prints a race, and forgets it at the next launch: keep each record."""
    chosen = getattr(request.node, "callspec", None) and request.node.callspec.params.get("backend")
    if not getattr(chosen, "interpret", False):
        yield
        return
    if chosen.name == "tpu":
        from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter

        record_type, reset = "RaceDetectionState", interpreter.reset_tpu_interpret_mode_state
    else:
        from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as interpreter

        record_type, reset = "GPURaceDetectionState", interpreter.reset_gpu_interpret_mode_state
    records, make_record = [], getattr(interpreter, record_type)

    def keep_record(*arguments, **keywords):
        records.append(make_record(*arguments, **keywords))
        return records[-1]

    reset()
    monkeypatch.setattr(interpreter, record_type, keep_record)
    yield
    jax.effects_barrier()
    assert records, "no kernel ran in the interpreter"
    assert not any(record.races_found for record in records), "the kernel has a data race"
