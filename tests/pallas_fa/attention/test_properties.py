"""Seeded random combinations of every option, against the float64 reference."""

import numpy as np
import pytest

import pallas_fa
from tests.pallas_fa.attention.cases import make_case, random_options
from tests.pallas_fa.attention.harness import BACKENDS

DRAWS = [b.param(seed, id=f"seed{seed}") for b in BACKENDS for seed in range(b.size(8, 12, 160))]


@pytest.mark.parametrize(("backend", "seed"), DRAWS)
def test_random_options_agree_with_the_reference(backend, seed):
    rng = np.random.default_rng(seed)
    options = random_options(rng, backend.size(140, 600, 1500), backend.size(2, 3, 5))
    scores = np.dot(options["q_lengths"], options["kv_lengths"]) * options["heads"][0]
    if backend.interpret or scores > backend.size(0, 2e6, 8e6):  # keeps the reference quick
        options["heads"] = (min(options["heads"][0], 3), 1)
    print(options)
    case = make_case(seed=seed, **options)
    plan = None
    if backend.name != "xla" and seed % 4 == 0:
        cores = int(rng.integers(1, backend.size(5, 5, 200)))
        plan = pallas_fa.plan_attention(case.q, case.k, case.v, cores=cores, **case.keywords)
    backend.check(case, plan=plan)
