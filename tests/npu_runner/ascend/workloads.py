"""Cases for the ascend backend's tests, and how a stored run of one is judged."""

import functools

import numpy as np

import lab
from npu_runner.store import Store
from tests.npu_runner.pytorch.test_torch_backends import write
from tests.pallas_fa.attention.cases import FP16, make_case, random_options

SOCS = {"910B": 223, "A3": 251, "950": 260}
WIDE = {"dims": (128, 128)}
NAMED = {
    "plain": ([20, 20], [30, 30], {"dtype": FP16, "layout": "BNSD", "layout_out": "BSND"}),
    "causal-grad": ([20], [30], {"causal": True, "with_sinks": True, "grad": True}),
    "decode-window": ([1, 1], [40, 9], {"window": (5, 0), "layout_kv": "PA_NZ"}),
    "ragged-decode-window": ([1, 1], [40, 9], {"window": (5, 0), "layout": "TND", **WIDE}),
    "serving": ([9, 1], [30, 17], {"causal": True, "layout": "TND", "layout_kv": "PA_ND", **WIDE}),
    "ragged": ([9, 4], [30, 17], {"window": (3, None), "layout": "TND", "slack": 2, **WIDE}),
    "rows-with-no-key": ([9, 0, 4], [3, 5, 0], {"causal": True, "layout": "TND", "grad": True}),
    "ragged-fp16": ([9, 4], [30, 17], {"layout": "TND", "dtype": FP16, **WIDE}),
    "top-left": ([9, 4], [30, 17], {"causal": True, "q_offset": 0, "grad": True}),
    "dense": ([9], [30], {"mask_axes": "NQK", "grad": True}),
    "mla": ([9], [30], {"dims": (192, 128), "causal": True}),
    "dim-72": ([9], [30], {"dims": (70, 70)}),
    "softcap": ([9], [30], {"softcap": 2.0}),
    "no-keys": ([3], [0], {"slack": 2}),
}


@functools.cache
def arguments_of(name):
    if name in NAMED:
        *lengths, options = NAMED[name]
        case = make_case(*lengths, **options, return_lse=True)
    else:
        seed = int(name.removeprefix("random-"))
        options = random_options(np.random.default_rng(seed), 70, 3) | {"softcap": None}
        if seed % 2:  # more of what the ops take as it is
            options |= {"q_offset": None, "prefix": None, "mask_axes": None}
        case = make_case(**options, seed=seed, return_lse=seed % 5 > 0)
    return {"q": case.q, "k": case.k, "v": case.v, "dout": case.dout, **case.keywords}


def randoms(count):
    return [f"random-{seed}" for seed in range(count)]


def attention_store(folder, names):
    store = Store(folder)
    for name in names:
        write(store, name, "attention", arguments_of(name))
    return store


def argv(store, *options, repeats=0):
    flags = [f"--option={option}" if "=" in option else option for option in options]
    return ["--store", str(store.root), "--backend", "ascend", f"--repeats={repeats}", *flags]


def read(store, name, backend="ascend"):
    run = store.read_run(name, backend)
    return run, store.read_outputs(store.read_case(name), run) if run.status == "ok" else None


def refusals_by_cann(run):
    """The runner then tries another op, but on the stand-ins it means a limit was broken."""
    return [note for note in run.notes if note.startswith("CANN refused")]


def check_or_refused(store, name, reasons):
    """The run agrees with the reference, or was refused for one of `reasons`."""
    arguments, (run, outputs) = arguments_of(name), read(store, name)
    if run.status == "unsupported" and any(reason in run.reason for reason in reasons):
        return
    assert run.status == "ok", run.reason
    assert not refusals_by_cann(run)
    expected = {"out", *["lse"] * arguments["return_lse"]}
    if arguments["dout"] is not None:
        expected |= {"dq", "dk", "dv", *["dsinks"] * ("sinks" in arguments)}
    outputs.pop("metadata", None)
    assert set(outputs) == expected
    assert outputs["out"].dtype == arguments["q"].dtype
    lab.check_attention(outputs, **arguments)
