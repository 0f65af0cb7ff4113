"""With no TPU compiler, a program is still lowered, and gets a floor that is named as one."""

import json

import jax
import jax.numpy as jnp
import pytest

from lab import cycles
from lab.cycles import roofline
from tests.lab.workbench import oplab

MATRIX = jax.ShapeDtypeStruct((64, 64), jnp.float32)
MATMUL, BYTES = 2 * 64**3, 4 * 64**2


@pytest.fixture(autouse=True)
def without_libtpu(monkeypatch):
    monkeypatch.setattr(cycles, "available", lambda: False)


def attention(q, kv, *flags):
    done = oplab("cycles", "attention", "--arg", q, "--arg", kv, "--arg", kv, *flags, "--json")
    assert done.status == 0, done
    return done.rows


def test_every_chip_gets_a_floor_and_no_estimate():
    done = oplab("cycles", "top_k")
    assert done.status == 0 and "floor µs" in done.out and "estimated" not in done.out
    assert all(chip in done.out for chip in cycles.CHIPS) and "pip install '.[tpu]'" in done.out


def test_attention_counts_the_visible_pairs_and_stays_under_the_estimate(repository):
    estimates = json.loads((repository / "results/tpu_attention_speed.json").read_text())["rows"]
    case = next(row for row in estimates if row["chip"] == "v6e" and row["causal"])
    batch, seq, heads, dim = (case[key] for key in ("batch", "seq", "heads", "head_dim"))
    q, kv = (f"bf16[{batch},{seq},{n},{dim}]" for n in (heads, case["kv_heads"]))
    (row,) = attention(q, kv, "--set", "causal=true", "--chip", "v6e")
    assert row["flops"] == 2 * batch * heads * seq * (seq + 1) * dim
    assert (row["status"], row["microseconds"]) == ("floor", None)
    assert row["flops"] / 921e6 <= row["floor_microseconds"] < case["ours"]


@pytest.mark.parametrize(("lengths", "keys"), [(":800,30", 830), ("", None)])
def test_a_decode_reads_only_the_keys_that_are_known_to_be_in_use(lengths, keys):
    flags = "--arg", f"seqused_kv=s32[2]{lengths}", "--chip", "v5p"
    (row,) = attention("bf16[2,1,8,128]", "bf16[2,1024,2,128]", *flags)
    assert row["bytes"] == (512 * (2 * 8 + keys * 2) if keys else 2 * 8 * 256)
    assert row["floor_microseconds"] == pytest.approx(row["bytes"] / 2460e3)
    assert bool(row["notes"]) == (not keys)


@pytest.mark.parametrize(
    ("function", "flops", "moved"),
    [
        (lambda a, b: jnp.tanh(a @ b), MATMUL, 3 * BYTES),
        (lambda a, b: (a @ b, a + 1)[1], 0, 2 * BYTES),
        (lambda a, b: jax.jit(jnp.matmul)(a, b)[:16], MATMUL / 4, 3 * BYTES / 4),
        (lambda a, b: jax.lax.scan(lambda x, _: (x @ b, None), a, length=5)[0], 5 * MATMUL, None),
        (lambda a, b: jax.lax.cond(a[0, 0] > 0, lambda: a @ b, lambda: a), 0, 2 * BYTES),
        (lambda a, b: jax.lax.while_loop(lambda x: x[0, 0] > 0, lambda x: x @ b, a), 0, BYTES),
        (lambda a, b: jax.lax.conv(a[None], b[:, :, None], (1,), "VALID"), MATMUL, None),
        (cycles.in_vmem(jnp.matmul), MATMUL, 3 * BYTES),
    ],
)
def test_only_work_that_must_be_done_is_counted(function, flops, moved):
    work = roofline.of_jaxpr(jax.jit(function).trace(MATRIX, MATRIX).jaxpr)
    assert work.flops == flops and work.bytes == (moved or work.bytes)


def test_a_kernel_that_mosaic_cannot_lower_is_a_failed_row():
    row = cycles.floor(jnp.sort, "f32[8,128]", vmem=True)
    assert not row.ok and "sort" in row.reason and row.floor_microseconds is None


def test_the_flags_of_an_estimate_are_refused(tmp_path):
    done = oplab("cycles", "top_k", "--keep", tmp_path / "kept")
    assert done.status == 2 and "libtpu" in done.err and not list(tmp_path.iterdir())
