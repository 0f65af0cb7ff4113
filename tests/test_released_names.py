"""Every name that a release offered, in its docs or an `__all__` list, can still be imported."""

import pkgutil

import pytest

RELEASED = {
    "lab": "cases check_attention check_route reference",
    "lab.cases": """ExampleUniform Normal Recipe Uniform attention attention_of_shapes check
        from_tensors keywords locate router Recipe.inputs Recipe.write""",
    "lab.compare": "Row compare_case judge read_outputs",
    "lab.cycles": "CHIPS Loop Row available estimate estimate_lowered in_vmem",
    "lab.explain": "Cause Explanation arguments_of explain explain_outputs",
    "lab.reference": "attention route",
    "lab.backends": "BACKENDS",
    "lab.ops": "OPS Op",
    "npu_runner": "record",
    "npu_runner.store": """Store StoreError Store.read_inputs Store.read_outputs Store.read_run
        Store.write_case""",
    "npu_runner.worker": "Result Settings Unavailable Unsupported",
    "pallas_fa": """ascend context_parallel_attention dot_product_attention flash_attention
        merge_attention plan_attention route top_k zigzag_order""",
    "pallas_fa.ascend": """Metadata UnsupportedArgument flash_attn flash_attn_grad
        flash_attn_metadata npu_fused_infer_attention_score_v2 npu_fusion_attention
        npu_moe_gating_top_k""",
    "pallas_fa.attention.gpu": "backward forward",
    "pallas_fa.attention.tpu": "backward forward",
    "pallas_fa.router": "finalize route score select",
    "pallas_fa.router.gpu": "forward",
    "pallas_fa.router.tpu": "choose_plan forward",
    "pallas_fa.sharding": "WHOLE Op Split over_auto_axes over_explicit_axes whole",
    "pallas_fa.topk.tpu": "forward",
}


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_can_be_imported(module):
    for name in RELEASED[module].split():
        assert pkgutil.resolve_name(f"{module}:{name}") is not None
