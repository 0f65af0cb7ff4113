import jax.numpy as jnp
import numpy as np
import pytest

from lab import backends, cases, expected
from lab.backends import cudnn
from lab.compare.judging import judge
from lab.ops.attention.cudnn import fused
from npu_runner.worker import Unsupported
from tests.lab.workbench import kernel, oplab, small, store_of


def test_users_functions_run_in_their_own_framework(tmp_path, runner_python):
    store_of(tmp_path, small("grad", grad=True), small("causal", causal=True))
    named = ",".join(kernel(name, "with_frameworks") for name in ("in_jax", "in_torch"))
    assert oplab("run", tmp_path, "--backends", named, "--repeats", 2).status == 0
    rows = oplab("compare", tmp_path, "--json").rows
    # Both frameworks align a causal mask top-left.
    assert [row["verdict"] for row in rows] == ["mismatch", "mismatch", "pass", "pass"]
    assert set(rows[2]["ratios"]) == set(rows[3]["ratios"]) == {"out", "dq", "dk", "dv"}
    assert "jax" in rows[2]["versions"] and "torch" in rows[3]["versions"]


@pytest.mark.parametrize(
    ("source", "factory"),
    [
        ("import numpy\ndef f(q, k, v): ...", "on_numpy"),
        ("from pallas_fa import flash_attention as f", "on_jax:Function"),
        ("from helper import f", "npu_runner"),
        ("import jax, torch as t\ndef g(): t.ones\ndef f(): g()", "npu_runner"),
    ],
)
def test_a_functions_framework_is_read_from_its_imports(source, factory, tmp_path):
    (tmp_path / "helper.py").write_text("import torch.nn\nimport mine")
    (tmp_path / "mine.py").write_text("\ufeff" + source, newline="\r\n")
    assert factory in backends.resolve(f"{tmp_path}/mine.py:f").factory


def plain_cudnn(q, k, v, *, mask, scale, qkv_layout, return_residual, **masking):
    """cuDNN's documented arithmetic: a top-left causal mask, and a finite bias for a dense one."""
    order = (0, 2, 1, 3) if qkv_layout == "BTNH" else (0, 1, 2, 3)
    q, k, v = (np.asarray(x, np.float32).transpose(order) for x in (q, k, v))
    scores = scale * q @ k.swapaxes(2, 3) + (0 if mask is None else np.where(mask, 0, -(2.0**15)))
    if masking:
        behind = np.arange(q.shape[2])[:, None] - np.arange(k.shape[2])
        width = masking["sliding_window_length"] or np.inf
        scores = np.where((behind >= 0) & (behind < width), scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1)
    return jnp.asarray((np.exp(scores - lse[..., None]) @ v).transpose(order), jnp.float16), lse


CUDNN_CASES = [
    ({}, False),
    ({"q_len": 1, "causal": True}, False),
    ({"q_len": 40, "causal": True, "layout": "BNSD"}, False),
    ({"q_len": 40, "window": (7, 0)}, False),
    ({"q_len": 40, "causal": True, "prefix": 5}, True),
    ({"q_len": 50, "causal": True, "layout_kv": "BNSD", "layout_out": "BNSD"}, True),
    ({"seqused_q": [9], "seqused_kv": [30], "dense_mask": 0.5}, True),
    ({"segment_ids": 3, "tree_mask": True}, True),
]


@pytest.mark.parametrize(("options", "dense"), CUDNN_CASES)
def test_cudnn_is_given_the_mask_that_the_case_means(options, dense, tmp_path, monkeypatch):
    monkeypatch.setattr(fused, "dot_product_attention", plain_cudnn)
    store = store_of(tmp_path, small(**options))
    case = store.read_case("small")
    inputs = store.read_inputs(case)
    if "seqused_kv" in options:
        inputs["v"][:, 30:] = np.nan
    call = cudnn.prepare(case, inputs)
    outputs = {name: np.asarray(x) for name, x in call.forward(call.arrays).items()}
    assert judge(case, inputs, outputs, expected.compute(case, inputs)).problems == []
    assert ("mask" in call.arrays) == dense


@pytest.mark.parametrize(
    "options",
    [{"sinks": True}, {"softcap": 3}, {"layout": "TND"}, {"bias": "K"}, {"kv_dtype": "int8"}],
)
def test_cudnn_refuses_what_it_would_ignore(options, tmp_path):
    recipe = small(**options)
    with pytest.raises(Unsupported):
        cudnn.prepare(recipe.write(store_of(tmp_path)), recipe.inputs())


@pytest.mark.gpu
def test_cudnn_agrees_on_a_gpu_and_reports_device_time(tmp_path):
    recipes = [
        cases.attention(
            f"case{i}",
            1,
            2,
            1,
            options.get("q_len", 24),
            40,
            64,
            **{k: x for k, x in options.items() if k != "q_len"},
        )
        for i, (options, _) in enumerate(CUDNN_CASES)
    ]
    store_of(tmp_path, *recipes)
    oplab("run", tmp_path, "--backends", "cudnn")
    rows = oplab("compare", tmp_path, "--json").rows
    assert [(row["reason"], row["timer"]) for row in rows] == [("", "device")] * len(recipes)
