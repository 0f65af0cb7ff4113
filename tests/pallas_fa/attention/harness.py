"""The backends that the shared suite runs on, and how it calls and judges them."""

import dataclasses

import jax
import numpy as np
import pytest

import lab
import pallas_fa
from pallas_fa import backends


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
        return pallas_fa.flash_attention(
            q, k, v, backend=self.name, interpret=self.interpret, **keywords
        )

    def run(self, case, **overrides):
        """Every output of a case as NumPy arrays, with gradients if it has cotangents."""
        keywords = case.keywords | overrides | {"return_lse": True}
        sinks = keywords.pop("sinks", None)

        def forward(q, k, v, sinks):
            return self.attend(q, k, v, sinks=sinks, **keywords)

        if case.dout is None:
            results = forward(case.q, case.k, case.v, sinks)
        else:
            results, pull_back = jax.vjp(forward, case.q, case.k, case.v, sinks)
            results += pull_back((case.dout, case.dlse))
        names = ("out", "lse", "dq", "dk", "dv", "dsinks")
        outputs = {n: np.asarray(x) for n, x in zip(names, results, strict=False) if x is not None}
        for name, x in outputs.items():
            assert x.dtype == (np.float32 if name in ("lse", "dsinks") else case.q.dtype), name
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


def judge(outputs, case):
    lab.check_attention(
        outputs, case.q, case.k, case.v, dout=case.dout, dlse=case.dlse, **case.keywords
    )


def assert_same_bits(actual, expected):
    def bits(x):
        x = np.asarray(x)
        return x.view(f"u{x.itemsize}")

    jax.tree.map(lambda a, b: np.testing.assert_array_equal(bits(a), bits(b)), actual, expected)
