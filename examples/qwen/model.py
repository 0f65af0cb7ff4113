"""Qwen3.5-MoE's text model: Gated DeltaNet or gated attention, then experts, in each layer.

Its taps name the modules of transformers' model, and do nothing outside a replay. The layers are a
Python loop: `lax.scan` would copy each layer's experts out of their stack for the kernels.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import pallas_fa
from examples.pages import Pages, Step
from examples.qwen.checkpoint import FUSED, Config, Weights, layer_shapes
from lab import tap

PAGE_SIZE = 64
# Pages of keys and values; or pools of the convolution's last inputs and the delta rule's states
type Cache = tuple[jax.Array, jax.Array]


class Batch:
    """Sequences that are generated together. Each has pages, and a slot in the pools."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        longest: Sequence[int],
        fp8_cache: bool = False,
        **kernel: Any,
    ) -> None:
        """`longest` bounds each sequence's length; `kernel` is `backend` and `interpret`."""
        self._weights, self._pages = weights, Pages(longest, PAGE_SIZE)
        self._slots, dtype = jnp.arange(len(longest)), weights["norm"].dtype
        self._caches = empty_caches(config, self._pages, len(longest), dtype, fp8_cache)
        self._advance = functools.partial(advance, config, **kernel)

    def step(self, new_tokens: Sequence[Sequence[int]], every_token: bool = False) -> jax.Array:
        """Appends tokens to each sequence; returns the logits after its last, or after each."""
        counts = [len(tokens) for tokens in new_tokens]
        given = np.concatenate(new_tokens), self._pages.append(counts), self._slots
        logits, self._caches = self._advance(
            self._weights, self._caches, *given, max_seqlen_q=max(counts), every_token=every_token
        )
        return logits


def empty_caches(
    config: Config, pages: Pages, slots: int, dtype: DTypeLike, fp8: bool = False
) -> list[Cache]:
    kv = (pages.count, pages.size, config.num_key_value_heads, config.head_dim)
    recent = slots, config.linear_conv_kernel_dim - 1, sum(config.qkv_widths)
    heads = slots, config.linear_num_value_heads
    states = *heads, config.linear_key_head_dim, config.linear_value_head_dim
    kv_dtype = jnp.float8_e4m3fn if fp8 else dtype
    return [
        (jnp.zeros(kv, kv_dtype), jnp.zeros(kv, kv_dtype))
        if kind == "full_attention"
        else (jnp.zeros(recent, dtype), jnp.zeros(states, jnp.float32))
        for kind in config.layer_types
    ]


@functools.partial(
    jax.jit,
    static_argnames=("config", "max_seqlen_q", "every_token", "backend", "interpret"),
    donate_argnames="caches",
    # When the weights fill 80% of a GPU, XLA would compute much twice, to save next to nothing.
    compiler_options={"xla_disable_hlo_passes": "rematerialization"},
)
def advance(
    config: Config,
    weights: Weights,
    caches: list[Cache],
    tokens: jax.Array,
    step: Step,
    slots: jax.Array,
    *,
    max_seqlen_q: int,
    every_token: bool = False,
    backend: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, list[Cache]]:
    """Prefill and decode alike. The lengths are traced, so every decode step shares a program."""
    kernel = {"backend": backend, "interpret": interpret}
    mixer = _Cached(kernel, list(caches), step, slots, max_seqlen_q)
    x = _layers(config, weights, tokens, step.positions, mixer)
    x = x if every_token else x[step.cu_seqlens_q[1:] - 1]
    return _head(config, weights, x), mixer.caches


def forward(config: Config, weights: Weights, tokens: ArrayLike, **kernel: Any) -> jax.Array:
    """The logits of whole sequences, (batch, length), with no cache."""
    positions = jnp.arange(np.shape(tokens)[1])
    return _head(config, weights, _layers(config, weights, tokens, positions, _Whole(kernel)))


def loss(config: Config, weights: Weights, tokens: jax.Array, **kernel: Any) -> jax.Array:
    """The mean cross-entropy of each next token."""
    logits = forward(config, weights, tokens[:, :-1], **kernel)
    # A mask, since a gather's gradient would be a scatter into a second array of this size.
    is_next = tokens[:, 1:, None] == jnp.arange(config.vocab_size)
    with jax.named_scope("loss"):
        logits = logits.astype(jnp.float32)
        return (jax.nn.logsumexp(logits, -1) - jnp.where(is_next, logits, 0).sum(-1)).mean()


@functools.partial(
    jax.jit, static_argnames=("config", "backend", "interpret"), donate_argnames="weights"
)
def train_step(
    config: Config,
    weights: Weights,
    tokens: jax.Array,
    rate: float,
    backend: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, Weights]:
    """One step of plain SGD. Returns the loss before it, and the new weights."""
    value, gradients = jax.value_and_grad(loss, 1)(
        config, weights, tokens, backend=backend, interpret=interpret
    )
    with jax.named_scope("update"):
        return value, jax.tree.map(lambda w, g: w - (rate * g).astype(w.dtype), weights, gradients)


@dataclasses.dataclass
class _Whole:
    """The three ops that mix tokens, on a (batch, length) of whole sequences."""

    kernel: dict[str, Any]

    @jax.named_scope("attention")
    def attend(self, layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return pallas_fa.flash_attention(q, k, v, causal=True, **self.kernel)

    @jax.named_scope("delta_rule")
    def delta_rule(self, layer: int, *inputs: jax.Array) -> jax.Array:
        return pallas_fa.gated_delta_rule(*inputs, normalize_qk=True, **self.kernel)

    @jax.named_scope("convolution")
    def convolve(self, layer: int, x: jax.Array, taps: jax.Array, cuts: Any) -> list[jax.Array]:
        return jnp.split(_convolve(x, taps), cuts, -1)


@dataclasses.dataclass
class _Cached:
    """The same three on a step's new tokens, end to end. Each replaces its layer's cache."""

    kernel: dict[str, Any]
    caches: list[Cache]
    step: Step
    slots: jax.Array
    max_seqlen_q: int
    plan: Any = None

    @jax.named_scope("attention")
    def attend(self, layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        call: dict[str, Any] = self.kernel | {"layout": "TND", "layout_kv": "PA_ND"}
        call |= {x: getattr(self.step, x) for x in ("block_table", "cu_seqlens_q", "seqused_kv")}
        call["max_seqlen_q"] = self.max_seqlen_q
        cache = self.caches[layer] = pallas_fa.append_kv(*self.caches[layer], k, v, **call)
        if self.plan is None:  # one serves all layers
            self.plan = pallas_fa.plan_attention(q, *cache, causal=True, **call)
        return pallas_fa.flash_attention(q, *cache, causal=True, plan=self.plan, **call)

    @jax.named_scope("delta_rule")
    def delta_rule(self, layer: int, *inputs: jax.Array) -> jax.Array:
        recent, states = self.caches[layer]
        call = {"layout": "TND", "cu_seqlens_q": self.step.cu_seqlens_q, **self.kernel}
        out, states = pallas_fa.gated_delta_rule(
            *inputs, normalize_qk=True, initial_state=states, state_indices=self.slots, **call
        )
        self.caches[layer] = recent, states
        return out

    @jax.named_scope("convolution")
    def convolve(self, layer: int, x: jax.Array, taps: jax.Array, cuts: Any) -> list[jax.Array]:
        (recent, states), bounds, kept = self.caches[layer], self.step.cu_seqlens_q, len(taps) - 1
        past, starts, stops = recent[self.slots], bounds[:-1, None], bounds[1:, None]
        if self.max_seqlen_q == 1:
            window = jnp.concatenate([past, x[:, None]], 1)
            last, parts = window[:, 1:], jnp.split(_convolve(window, taps)[:, -1], cuts, -1)
        else:  # as one sequence; then each one's first tokens again, after their own past
            rows, tail = starts + jnp.arange(kept), stops + jnp.arange(-kept, 0)
            first = _convolve(jnp.concatenate([past, x[rows]], 1), taps)[:, kept:]
            rows = jnp.where(rows < stops, rows, len(x))
            pieces = zip(*(jnp.split(y, cuts, -1) for y in (x, taps, first)), strict=True)
            parts = [_convolve(y, w).at[rows].set(z, mode="drop") for y, w, z in pieces]
            older = jnp.take_along_axis(past, (tail - starts)[..., None], 1)
            last = jnp.where((tail < starts)[..., None], older, x[tail])
        self.caches[layer] = recent.at[self.slots].set(last, unique_indices=True), states
        return parts


@dataclasses.dataclass
class _Layer:
    config: Config
    w: Weights
    number: int
    mixer: _Whole | _Cached
    rotary: tuple[jax.Array, jax.Array]

    def __call__(self, x: jax.Array) -> jax.Array:
        mix = self.attention if "self_attn" in self.w else self.delta_net
        x += mix(self.norm("input_layernorm", x))
        x += self.experts(self.norm("post_attention_layernorm", x))
        return self.tap("", x)

    def delta_net(self, x: jax.Array) -> jax.Array:
        config, w, heads = self.config, self.w, (*x.shape[:-1], -1)
        qkv, z, b, a = self.projections("linear_attn", x)
        taps, cuts = w["linear_attn.conv1d"].astype(jnp.float32), np.cumsum(config.qkv_widths[:2])
        q, k, v = self.mixer.convolve(self.number, qkv, taps, cuts)
        q, k = (y.reshape(*heads, config.linear_key_head_dim) for y in (q, k))
        v, z = (y.reshape(*heads, config.linear_value_head_dim) for y in (v, z))
        rate = jax.nn.softplus(a.astype(jnp.float32) + w["linear_attn.dt_bias"])
        g, beta = -jnp.exp(w["linear_attn.A_log"]) * rate, jax.nn.sigmoid(b.astype(jnp.float32))
        out = self.mixer.delta_rule(self.number, q, k, v, g, beta)
        out = self.tap("linear_attn.norm", out, input=True)
        out = _norm(config, out, w["linear_attn.norm"] * jax.nn.silu(z.astype(jnp.float32)))
        out = self.tap("linear_attn.norm", out).reshape(heads)
        return self.tap("linear_attn", self.linear("linear_attn.out_proj", out))

    def attention(self, x: jax.Array) -> jax.Array:
        dim, heads = self.config.head_dim, (*x.shape[:-1], -1)
        q, k, v = self.projections("self_attn", x)
        q, gate = jnp.split(q.reshape(*heads, 2 * dim), 2, -1)
        q = _rotate(self.norm("self_attn.q_norm", q), *self.rotary)
        k = _rotate(self.norm("self_attn.k_norm", k.reshape(*heads, dim)), *self.rotary)
        out = self.mixer.attend(self.number, q, k, v.reshape(*heads, dim)) * jax.nn.sigmoid(gate)
        out = self.tap("self_attn.o_proj", out.reshape(heads), input=True)
        return self.tap("self_attn", self.linear("self_attn.o_proj", out))

    def experts(self, x: jax.Array) -> jax.Array:
        rows, kernel = x.reshape(-1, x.shape[-1]), self.mixer.kernel
        gate, up, logits, share = self.projections("mlp", rows)
        k = self.config.num_experts_per_tok
        weights, indices, _ = pallas_fa.route(logits, None, k, scoring="softmax", **kernel)
        _, weights, indices = self.tap("mlp.gate", (logits, weights, indices))
        matrices = self.w["mlp.experts.gate_up_proj"], self.w["mlp.experts.down_proj"]
        routed = self.tap("mlp.experts", pallas_fa.moe(rows, *matrices, weights, indices, **kernel))
        gate = self.tap("mlp.shared_expert.act_fn", jax.nn.silu(gate))
        shared = self.tap(
            "mlp.shared_expert", self.linear("mlp.shared_expert.down_proj", gate * up)
        )
        return self.tap("mlp", routed + jax.nn.sigmoid(share) * shared).reshape(x.shape)

    @jax.named_scope("projection")
    def projections(self, module: str, x: jax.Array) -> list[jax.Array]:
        shapes = layer_shapes(self.config, self.config.layer_types[self.number])
        ends = np.cumsum([shapes[f"{path}.weight"][0] for path in FUSED[module]])
        parts = zip(FUSED[module], jnp.split(_linear(x, self.w[module]), ends, -1), strict=False)
        # The router is tapped later, with its choice.
        return [y if path == "mlp.gate" else self.tap(path, y) for path, y in parts]

    @jax.named_scope("projection")
    def linear(self, path: str, x: jax.Array) -> jax.Array:
        return self.tap(path, _linear(x, self.w[path]))

    def norm(self, path: str, x: jax.Array) -> jax.Array:
        return self.tap(path, _norm(self.config, x, 1 + self.w[path].astype(jnp.float32)))

    def tap[T](self, path: str, x: T, input: bool = False) -> T:
        return tap(f"model.layers.{self.number}.{path}".rstrip("."), x, input=input)


def _layers(
    config: Config,
    weights: Weights,
    tokens: ArrayLike,
    positions: jax.Array,
    mixer: _Whole | _Cached,
) -> jax.Array:
    x = tap("model.embed_tokens", weights["embedding"][tokens])
    # Text gives all three axes of the multimodal rotary embedding the same position.
    dim = int(config.head_dim * config.partial_rotary_factor)
    rates = np.tile(config.rope_theta ** -(np.arange(0, dim, 2) / dim), 2).astype(np.float32)
    angles = jnp.broadcast_to(positions, x.shape[:-1])[..., None, None] * rates
    rotary = tap("model.rotary_emb", (jnp.cos(angles), jnp.sin(angles)))
    for number, w in enumerate(weights["layers"]):
        x = _Layer(config, w, number, mixer, rotary)(x)
    return x


@jax.named_scope("head")
def _head(config: Config, w: Weights, x: jax.Array) -> jax.Array:
    x = tap("model", tap("model.norm", _norm(config, x, 1 + w["norm"].astype(jnp.float32))))
    return tap("lm_head", _linear(x, w["embedding"] if w["head"] is None else w["head"]))


def _linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    # Accelerators would otherwise round float32 operands.
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum("...i,oi->...o", x, weight, precision=precision)


@jax.named_scope("norm")
def _norm(config: Config, x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + config.rms_norm_eps)
    return (wide * gain).astype(x.dtype)


@jax.named_scope("rotary")
def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Only each head's first channels turn."""
    dim = cos.shape[-1]
    first, second, rest = jnp.split(x, [dim // 2, dim], -1)
    turned = x[..., :dim] * cos + jnp.concatenate([-second, first], -1) * sin
    return jnp.concatenate([turned.astype(x.dtype), rest], -1)


def _convolve(x: jax.Array, taps: jax.Array) -> jax.Array:
    """Causal, with zeros before the first token; then SiLU."""

    def delayed(lag: int) -> jax.Array:
        padding = [(0, 0, 0)] * (x.ndim - 2) + [(lag, -lag, 0), (0, 0, 0)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), padding)

    sums = sum(delayed(lag) * tap for lag, tap in enumerate(taps[::-1]))
    return jax.nn.silu(jnp.asarray(sums, x.dtype))
