"""One short script for each question, in a folder for each subject. Each writes one table.

`python -m experiments.NAME` runs the script that writes results/NAME.md, wherever it lies.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

# A table's name -> its script, and the device that it needs: "cpu", "cuda", "tpu" or "ascend".
EXPERIMENTS: dict[str, tuple[str, str]] = {
    "attention_agreement": ("attention/agreement.py", "cuda"),
    "router_agreement": ("router/agreement.py", "cuda"),
    "case_list_agreement": ("attention/case_list.py", "cuda"),
    "planted_faults": ("faults/planted.py", "cpu"),
    "fault_coverage": ("faults/coverage.py", "cpu"),
    "compare_scaling": ("oplab/compare_scaling.py", "cpu"),
    "model_capture": ("oplab/model_capture.py", "cpu"),
    "attention_speed": ("attention/speed.py", "cuda"),
    "attention_scaling": ("attention/scaling.py", "cuda"),
    "attention_shapes": ("attention/shapes.py", "cuda"),
    "attention_first_call": ("attention/first_call.py", "cuda"),
    "router_speed": ("router/speed.py", "cuda"),
    "router_grouped": ("router/grouped.py", "cuda"),
    "topk_speed": ("topk/speed.py", "cuda"),
    "doctor": ("oplab/doctor.py", "cuda"),
    "ascend_published": ("ascend/published.py", "cuda"),
    "topk_plans": ("topk/plans.py", "cpu"),
    "topk_chips": ("topk/chips.py", "cpu"),
    "topk_probe": ("topk/probe.py", "cpu"),
    "topk_methods": ("topk/methods.py", "cpu"),
    "router_probe": ("router/probe.py", "cpu"),
    "tpu_accuracy": ("tpu/accuracy.py", "cpu"),
    "tpu_attention_speed": ("tpu/speed.py", "cpu"),
    "tpu_decode_speed": ("tpu/decode.py", "cpu"),
    "tpu_dma_probe": ("tpu/dma_probe.py", "cpu"),
    "tpu_attention_probe": ("tpu/attention_probe.py", "cpu"),
    "ascend_vendor": ("ascend/vendor.py", "cpu"),
    "ascend_agreement": ("ascend/agreement.py", "ascend"),
    "ascend_speed": ("ascend/speed.py", "ascend"),
}


class _ScriptFinder:
    """Resolves the module `experiments.NAME` to the script of that table."""

    def find_spec(self, module: str, *_: object) -> ModuleSpec | None:
        package, _dot, name = module.partition(".")
        if package != __name__ or name not in EXPERIMENTS:
            return None
        return spec_from_file_location(module, Path(__file__).parent / EXPERIMENTS[name][0])


sys.meta_path.append(_ScriptFinder())
