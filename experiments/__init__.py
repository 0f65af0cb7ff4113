"""One short script for each question, in a folder for each subject. Each writes one table.

`python -m experiments NAME` calls the script's `main()`, or `main(argv)` if it has flags. The
first line of its docstring is the question.
"""

from typing import NamedTuple


class Check(NamedTuple):
    """What a second run must repeat, row by row."""

    exact: tuple[str, ...] | None  # columns; None is all but those of floats
    close: str | None = None  # a column of times, or of their ratios
    spread: float = 0.03  # of one run's `close` column, where a row does not give a larger one


class Experiment(NamedTuple):
    script: str  # its module, in this package
    needs: str  # "cuda", "ascend", "libtpu" or packages; "runner:" marks one of the runner's Python
    minutes: int  # roughly, once its needs are met
    measures: str  # the files and folders that its figures depend on, beside its imports
    check: Check


COUNTS = Check(None)
VERDICTS = Check(("case", "backend", "verdict", "platform", "status"))
RATIOS = Check(("case",), "ratio")

_SHARED = "pallas_fa/*.py pallas_fa/sharding"
_ON_GPU = f"{_SHARED} pallas_fa/_gpu"
_ATTENTION = f"{_ON_GPU} pallas_fa/attention/*.py pallas_fa/attention/gpu pallas_fa/attention/xla"
_TOP_K = f"{_ON_GPU} pallas_fa/topk/*.py pallas_fa/topk/gpu"
_ROUTER = f"{_ON_GPU} pallas_fa/topk/*.py pallas_fa/router/*.py pallas_fa/router/gpu"
_TPU_ATTENTION = f"{_SHARED} lab/cycles pallas_fa/attention/*.py pallas_fa/attention/tpu"
_TPU_TOP_K = f"{_SHARED} lab/cycles pallas_fa/topk/*.py pallas_fa/topk/tpu"
_TPU_ROUTER = f"{_TPU_TOP_K} pallas_fa/router/*.py pallas_fa/router/tpu"
_LAB = "lab npu_runner"


def _timed(measures: str, *subjects: str) -> str:
    """With what the harness runs in other processes, which no script imports."""
    peers = (f"experiments/{subject}/torch_peers.py" for subject in subjects)
    return " ".join([measures, "experiments/bench", *peers])


# fmt: off
EXPERIMENTS = {name: Experiment(*fields) for name, *fields in (  # type: ignore[arg-type]
    ("attention_speed", "attention.speed", "cuda", 5, _timed(_ATTENTION, "attention"), RATIOS),
    ("attention_scaling", "attention.scaling", "cuda", 1, _timed(_ATTENTION), RATIOS),
    ("attention_shapes", "attention.shapes", "cuda", 2, _timed(_ATTENTION), RATIOS),
    ("attention_first_call", "attention.first_call", "cuda", 1, _ATTENTION,
     Check(("case",), "first_call_s", 0.25)),
    ("router_speed", "router.speed", "cuda", 2,
     _timed(f"{_ROUTER} experiments/router/in_pytorch.py npu_runner/ops/router/pytorch.py"),
     RATIOS),
    ("router_grouped", "router.grouped", "cuda", 2, _timed(_ROUTER, "router"), RATIOS),
    ("topk_speed", "topk.speed", "cuda", 1, _timed(_TOP_K, "topk"), RATIOS),
    ("moe_speed", "moe.speed", "cuda", 4, _timed(f"{_ON_GPU} pallas_fa/moe", "moe"), RATIOS),
    ("delta_rule_speed", "delta_rule.speed", "cuda", 5,
     _timed(f"{_ON_GPU} pallas_fa/delta_rule lab/ops/delta_rule/reference.py", "delta_rule"),
     RATIOS),
    ("sparse_speed", "sparse.speed", "cuda", 2,
     _timed(f"{_ATTENTION} {_TOP_K} pallas_fa/indexer", "sparse", "topk"), RATIOS),
    ("corners_speed", "corners.speed", "cuda", 1, "pallas_fa", Check(("case",), "ours_us", 0.1)),
    ("model_speed", "model.speed", "cuda runner:transformers", 5,
     _timed(f"{_ATTENTION} {_ROUTER} pallas_fa/moe pallas_fa/delta_rule experiments/model "
            "examples/qwen/model.py examples/qwen/checkpoint.py examples/pages.py"), RATIOS),
    ("attention_agreement", "attention.agreement", "cuda", 2, f"{_LAB} {_ATTENTION}", VERDICTS),
    ("captured_agreement", "attention.captured", "cuda runner:transformers", 2,
     f"{_LAB} {_ATTENTION}", VERDICTS),
    ("case_list_agreement", "attention.case_list", "cuda", 2, f"{_LAB} {_ATTENTION}", VERDICTS),
    ("router_agreement", "router.agreement", "cuda", 1, f"{_LAB} {_ROUTER}", VERDICTS),
    ("planted_faults", "faults.planted", "", 3, _LAB, COUNTS),
    ("fault_coverage", "faults.coverage", "", 2, _LAB, COUNTS),
    ("own_op_faults", "faults.own_ops", "", 1,
     "lab/verdicts lab/ops/custom npu_runner/ops/custom", COUNTS),
    ("model_capture", "oplab.model_capture", "runner:transformers", 10, _LAB, COUNTS),
    ("llama_sign_off", "oplab.llama_sign_off", "runner:transformers", 5,
     f"{_LAB} examples/llama.py examples/pages.py", Check(("port", "verdict", "first departs at"))),
    ("port_sign_off", "oplab.port_sign_off", "runner:transformers", 3,
     "npu_runner/signoff lab/ops/module experiments/planted_ports.py experiments/tiny_models.py",
     COUNTS),
    ("compare_scaling", "oplab.compare_scaling", "", 2, _LAB,
     Check(("cases", "reference"), "CPU s", 0.25)),
    ("doctor", "oplab.doctor", "cuda", 1, "lab/doctor npu_runner/core/checkup.py", VERDICTS),
    ("ascend_vendor", "ascend.vendor", "runner:mindstudio-probe", 1,
     "lab/ops pallas_fa/ascend pallas_fa/attention/*.py pallas_fa/attention/xla "
     "experiments/ascend/torch_peers.py", COUNTS),
    ("ascend_published", "ascend.published", "cuda", 1, _timed(_ATTENTION), RATIOS),
    ("ascend_agreement", "ascend.agreement", "ascend", 10, _LAB, VERDICTS),
    ("ascend_speed", "ascend.speed", "ascend", 10, "npu_runner", Check(("case",), "time_us")),
    ("topk_plans", "topk.plans", "libtpu", 30, _TPU_TOP_K, COUNTS),
    ("topk_chips", "topk.chips", "libtpu", 30, _TPU_ROUTER, COUNTS),
    ("topk_probe", "topk.probe", "libtpu", 5, _TPU_TOP_K, COUNTS),
    ("topk_methods", "topk.methods", "libtpu", 5, _TPU_TOP_K, COUNTS),
    ("router_probe", "router.probe", "libtpu", 15, _TPU_ROUTER, COUNTS),
    ("tpu_accuracy", "tpu.accuracy", "libtpu tokamax jaxtyping", 60, "lab/cycles", COUNTS),
    ("tpu_attention_speed", "tpu.speed", "libtpu", 30, _TPU_ATTENTION, COUNTS),
    ("tpu_decode_speed", "tpu.decode", "libtpu", 5, _TPU_ATTENTION, COUNTS),
    ("tpu_dma_probe", "tpu.dma_probe", "libtpu", 1, "lab/cycles", COUNTS),
    ("tpu_attention_probe", "tpu.attention_probe", "libtpu", 30, _TPU_ATTENTION, COUNTS),
)}
# fmt: on
