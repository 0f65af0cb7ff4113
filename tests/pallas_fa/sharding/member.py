"""One of the processes of `test_processes.py`. Arguments: the coordinator's address, and a rank."""

import sys

import jax
import numpy as np
from jax import P
from jax.experimental.multihost_utils import process_allgather

import lab
import pallas_fa
from tests.pallas_fa.attention.cases import make_case
from tests.pallas_fa.sharding.meshes import BATCH, BOTH, make_mesh, place, run


def main(address, rank):
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    mesh = make_mesh(shape=(2, 2), devices=jax.devices())  # "data" crosses the processes
    case = make_case([8, 8], [8, 5], heads=(4, 2), dims=(8, 8), causal=True, grad=True)
    # device_put compares the processes' copies, and NaN differs from itself.
    tensors = tuple(np.nan_to_num(x.astype("f4")) for x in (case.q, case.k, case.v))
    lengths, dout = case.keywords["seqused_kv"], case.dout.astype("f4")
    logits = np.random.default_rng(0).standard_normal((8, 8), "f4")

    def local(tensors, lengths, logits):
        out = pallas_fa.flash_attention(*tensors, causal=True, seqused_kv=lengths)
        return out, pallas_fa.route(logits, None, 2)

    results, used = run(local, *place(mesh, (tensors, lengths, logits), (BOTH, BATCH, BATCH)))
    assert not used, used

    def ring(*tensors):
        options = {"axis_name": "data", "causal": True, "seqused_kv": lengths}
        return pallas_fa.context_parallel_attention(*tensors, **options)

    def ring_step(*tensors):
        out, pull_back = jax.vjp(ring, *tensors)
        return dict(zip(("out", "dq", "dk", "dv"), (out, *pull_back(dout)), strict=True))

    outputs, used = run(ring_step, *place(mesh, tensors, P(None, "data")))
    assert used == {"collective-permute"}, used
    (out, routing), outputs = process_allgather((results, outputs), tiled=True)
    lab.check_attention({"out": out}, *tensors, **case.keywords)
    lab.check_attention(outputs, *tensors, dout=dout, **case.keywords)
    lab.check_route(routing, logits, None, 2)
    print(f"agreed on {jax.device_count()} devices")


if __name__ == "__main__":
    main(*sys.argv[1:])
