import jax
import pytest

from tests import jax_internals
from tests.pallas_fa.attention.harness import BACKENDS

# The GPU interpreter takes seconds a launch. CI leaves out what only varies another test's path.
SLOW = {
    "test_a_key_drops_the_same_weights_in_a_ragged_batch[gpu-interpret]",
    "test_one_huge_score_takes_all_the_weight[gpu-interpret]",
    "test_left_padding_as_a_finite_bias[gpu-interpret-lowest-sink]",
    "test_huge_scores_with_no_bias_give_a_right_gradient_or_nan[gpu-interpret]",
    "test_remat_in_a_scan[gpu-interpret-save]",
    "test_remat_in_a_scan[tpu-interpret-save]",
    "test_batch_invariance[gpu-interpret-PA_ND]",
    "test_feature_agrees_with_the_reference[gpu-interpret-dims-odd]",
    "test_feature_agrees_with_the_reference[gpu-interpret-paged-nz-tokens]",
    "test_grad_of_vmap_with_mapped_sinks[gpu-interpret]",
    "test_vmap_of_grad[gpu-interpret]",
    *(f"test_random_options_agree_with_the_reference[gpu-interpret-seed{n}]" for n in (2, 5, 6, 7)),
}


def pytest_itemcollected(item):
    if item.name in SLOW:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(params=[backend.param() for backend in BACKENDS])
def backend(request):
    return request.param


@pytest.fixture(params=[backend.param() for backend in BACKENDS if not backend.interpret])
def compiled(request):
    """The backends that are quick enough for a test which makes many calls."""
    return request.param


@pytest.fixture(autouse=True)
def no_races(request, monkeypatch):
    """Fails a test if any of its launches in an interpreter has a data race."""
    chosen = getattr(request.node, "callspec", None) and request.node.callspec.params.get("backend")
    if not getattr(chosen, "interpret", False):
        yield
        return
    records = jax_internals.record_races(chosen.name, monkeypatch)
    yield
    jax.effects_barrier()
    assert records, "no kernel ran in the interpreter"
    assert not any(record.races_found for record in records), "the kernel has a data race"
