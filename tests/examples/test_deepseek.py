"""A tiny random DeepSeek-V3 decodes through `latent_attention`, `append_kv` and `route`."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_fa
from pallas_fa import backends

TABLE = np.int32([[2, -1], [0, 1]])


@pytest.fixture(scope="module")
def model(tmp_path_factory, transformers_oracle):
    folder = tmp_path_factory.mktemp("deepseek")
    transformers_oracle("deepseek", folder)
    config = json.loads((folder / "expected.json").read_text())
    return config, dict(np.load(folder / "weights.npz")), np.load(folder / "logits.npy")


def norm(x, weight):
    return weight * x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def rotate(x, positions):
    angles = positions[:, None, None] * 10000.0 ** -(np.arange(0, 64, 2) / 64)
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., 0::2], x[..., 1::2]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def attention(config, w, x, cache, positions, call):
    """The key's up-projection is absorbed into q, and the value's follows the attention."""
    heads, nope, dtype = config["num_attention_heads"], config["qk_nope_head_dim"], cache[0].dtype
    q = norm(x @ w("q_a_proj").T, w("q_a_layernorm")) @ w("q_b_proj").T
    q, q_rope = jnp.split(q.reshape(len(x), heads, -1), [nope], -1)
    kv, k_rope = jnp.split((x @ w("kv_a_proj_with_mqa").T)[:, None], [512], -1)
    up_k, up_v = jnp.split(w("kv_b_proj").reshape(heads, -1, 512), [nope], 1)
    new = norm(kv, w("kv_a_layernorm")), rotate(k_rope, positions)
    cache = pallas_fa.append_kv(*cache, *(y.astype(dtype) for y in new), **call)
    queries = jnp.einsum("thd,hdc->thc", q, up_k), rotate(q_rope, positions)
    out = pallas_fa.latent_attention(
        *(y.astype(dtype) for y in queries), *cache, scale=(nope + 64) ** -0.5, causal=True, **call
    )
    return jnp.einsum("thc,hdc->thd", out, up_v).reshape(len(x), -1) @ w("o_proj").T, cache


def experts(config, w, x, backend):
    weights, chosen, _ = pallas_fa.route(
        x @ w("gate").T,
        w("gate.e_score_correction_bias"),
        config["num_experts_per_tok"],
        n_groups=config["n_group"],
        top_groups=config["topk_group"],
        route_scale=config["routed_scaling_factor"],
        backend=backend,
    )
    gate, up = jnp.split(jnp.einsum("td,tkfd->tkf", x, w("experts.gate_up_proj")[chosen]), 2, -1)
    hidden = jax.nn.silu(gate) * up * weights[..., None]
    gate, up, down = (w(f"shared_experts.{name}_proj").T for name in ("gate", "up", "down"))
    shared = (jax.nn.silu(x @ gate) * (x @ up)) @ down
    return jnp.einsum("tkf,tkdf->td", hidden, w("experts.down_proj")[chosen]) + shared


def step(config, backend, weights, caches, tokens, positions, lengths):
    def named(prefix):
        return lambda name: weights.get(f"{prefix}{name}.weight", weights.get(prefix + name))

    call = {"layout": "TND", "layout_kv": "PA_ND", "block_table": TABLE, "backend": backend}
    x, updated = weights["model.embed_tokens.weight"][tokens], []
    for number, cache in enumerate(caches):
        w, attn, mlp = (named(f"model.layers.{number}.{p}") for p in ("", "self_attn.", "mlp."))
        h = norm(x, w("input_layernorm"))
        out, cache = attention(config, attn, h, cache, positions, call | lengths)
        x += out
        x += experts(config, mlp, norm(x, w("post_attention_layernorm")), backend)
        updated.append(cache)
    last = norm(x[lengths["cu_seqlens_q"][1:] - 1], weights["model.norm.weight"])
    return last @ weights["lm_head.weight"].T, updated


def logits_along(model, backend, dtype):
    """A ragged prefill, and then decode steps that are fed transformers' tokens."""
    config, weights, _ = model
    run = jax.jit(functools.partial(step, config, backend))
    caches = [tuple(np.full((3, 16, 1, dim), np.nan, dtype) for dim in (512, 64))] * 2
    used, logits = np.zeros(2, np.int32), []
    for feed in config["prompts"], *np.transpose(config["answers"])[:-1, :, None]:
        counts = np.int32([len(tokens) for tokens in feed])
        positions = np.concatenate([n + np.arange(m) for n, m in zip(used, counts, strict=True)])
        used = used + counts
        lengths = {"cu_seqlens_q": np.cumsum([0, *counts]), "seqused_kv": used}
        with jax.default_matmul_precision("highest"):
            found, caches = run(weights, caches, np.concatenate(feed), positions, lengths)
        logits.append(found)
    return np.stack(logits)


def test_float32_gives_the_logits_and_greedy_tokens_of_transformers(model):
    config, _, expected = model
    logits = logits_along(model, "xla", np.float32)
    np.testing.assert_allclose(logits, expected, atol=1e-3)
    assert logits.argmax(-1).T.tolist() == config["answers"]


@pytest.mark.gpu
@pytest.mark.skipif(not backends.available("gpu"), reason="no H100")
def test_the_gpu_kernels_agree_within_float16_rounding(model):
    errors = np.abs(logits_along(model, "gpu", np.float16) - model[2]).max(-1)
    assert np.median(errors) < 0.02  # rounding may change a token's experts at a near tie
