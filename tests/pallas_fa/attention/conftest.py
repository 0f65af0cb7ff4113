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
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    records, make_record = [], gpu_callbacks.GPURaceDetectionState

    def keep_record(*arguments, **keywords):
        records.append(make_record(*arguments, **keywords))
        return records[-1]

    gpu_callbacks.reset_gpu_interpret_mode_state()
    monkeypatch.setattr(gpu_callbacks, "GPURaceDetectionState", keep_record)
    yield
    jax.effects_barrier()
    assert records, "no kernel ran in the interpreter"
    assert not any(record.races_found for record in records), "the kernel has a data race"
