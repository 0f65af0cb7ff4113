"""What a launch may hold when XLA's partitioner asks for its shard."""

import jax
import numpy as np

from pallas_fa import sharding
from tests.pallas_fa.sharding.meshes import BATCH, make_mesh


def test_a_launch_may_make_its_own_refs_as_the_gpu_kernels_do():
    def doubled(_, x):
        ref = jax.new_ref(x)
        ref[...] += x
        return jax.freeze(ref)

    x = np.arange(32.0, dtype=np.float32).reshape(8, 4)
    op = sharding.Op(doubled, ("b" + sharding.WHOLE,), "b" + sharding.WHOLE)
    placed = jax.device_put(x, jax.NamedSharding(make_mesh(), BATCH))
    result = jax.jit(lambda x: sharding.over_auto_axes(op, x))(placed)
    np.testing.assert_array_equal(result, 2 * x)
    assert result.sharding.is_equivalent_to(placed.sharding, 2)
