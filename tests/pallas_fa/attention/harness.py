"""The backends that the shared suite runs on, and how it calls and judges them."""

import dataclasses

import jax
import numpy as np
import pytest

import lab
import pallas_fa
from pallas_fa import backends
from pallas_fa.attention import dropout
from pallas_fa.attention.arguments import check_arguments
from pallas_fa.attention.options import Options
from pallas_fa.attention.transforms import unsupported


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    interpret: bool = False

    @property
    def id(self):
        return f"{self.name}-interpret" if self.interpret else self.name

    @property
    def full_size(self):
        return self.name != "xla" and not self.interpret

    def size(self, tiny, small, full):
        """The value for an interpreter, for xla, and for a kernel on its own hardware."""
        return tiny if self.interpret else full if self.full_size else small

    def attend(self, q, k, v, **keywords):
        keywords |= {"backend": self.name, "interpret": self.interpret}
        if "q_rope" in keywords:
            return pallas_fa.latent_attention(**as_latent(q, k, keywords))
        return pallas_fa.flash_attention(q, k, v, **keywords)

    def takes(self, case):
        """Whether the backend states every option of the case."""
        spec, aux = check_arguments(case.q, case.k, case.v, Options(**case.keywords))
        bias_grad = case.dout is not None and "bias" in case.keywords
        spec = dataclasses.replace(spec, bias_grad=bias_grad)
        return not unsupported(self.name, spec, None, aux)

    def run(self, case, **overrides):
        """Every output of a case as NumPy arrays, with gradients if it has cotangents."""
        keywords = case.keywords | overrides | {"return_lse": True}
        sinks, bias = keywords.pop("sinks", None), keywords.pop("bias", None)

        def forward(q, k, v, sinks, bias):
            given = {n: x for n, x in (("sinks", sinks), ("bias", bias)) if x is not None}
            return self.attend(q, k, v, **given, **keywords)

        if case.dout is None:
            results = forward(case.q, case.k, case.v, sinks, bias)
        else:
            results, pull_back = jax.vjp(forward, case.q, case.k, case.v, sinks, bias)
            results += pull_back((case.dout, case.dlse))
        names = ("out", "lse", "dq", "dk", "dv", "dsinks", "dbias")
        outputs = {n: np.asarray(x) for n, x in zip(names, results, strict=False) if x is not None}
        for name, x in outputs.items():
            like = bias if name == "dbias" else case.q
            assert x.dtype == (np.float32 if name in ("lse", "dsinks") else like.dtype), name
        return outputs

    def check(self, case, **overrides):
        outputs = self.run(case, **overrides)
        judge(outputs, case)
        return outputs

    def param(self, *values, id=None):
        """A pytest parameter. An interpreter stands in wherever the hardware is missing."""
        here = backends.available(self.name)
        reason = f"{self.name} hardware is {'present' if here else 'absent'}"
        marks = [pytest.mark.skipif(here == self.interpret, reason=reason)]
        if self.full_size and self.name == "gpu":
            marks.append(pytest.mark.gpu)
        return pytest.param(self, *values, id=f"{self.id}-{id}" if id else self.id, marks=marks)


BACKENDS = (
    Backend("xla"),
    Backend("gpu", interpret=True),
    Backend("gpu"),
    Backend("tpu", interpret=True),
    Backend("tpu"),
)


def as_latent(q, kv, keywords):
    renamed = {"kv_scale" if name == "k_scale" else name: x for name, x in keywords.items()}
    return {"q": q, "kv": kv, **renamed}


def mask_of_key(case):
    """The weights that the case's `dropout_key` keeps, as the `dropout_mask` of a padded call."""
    spec, aux = check_arguments(case.q, case.k, case.v, Options(**case.keywords))
    seeds = np.asarray(aux.arrays["dropout_seeds"])[:, :, None, None]
    index = np.arange(spec.extent_q)[:, None], np.arange(spec.extent_kv)
    return np.asarray(dropout.keep(seeds[..., 0], seeds[..., 1], *index, spec.dropout_rate))


def judge(outputs, case):
    keywords = dict(case.keywords)
    if "q_rope" in keywords:
        return lab.check_latent_attention(outputs, **as_latent(case.q, case.k, keywords))
    if keywords.pop("dropout_key", None) is not None:
        keywords["dropout_mask"] = mask_of_key(case)
    lab.check_attention(outputs, case.q, case.k, case.v, dout=case.dout, dlse=case.dlse, **keywords)


def assert_same_bits(actual, expected):
    def bits(x):
        x = np.asarray(x)
        return x.view(f"u{x.itemsize}")

    jax.tree.map(lambda a, b: np.testing.assert_array_equal(bits(a), bits(b)), actual, expected)
