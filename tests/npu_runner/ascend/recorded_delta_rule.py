"""The delta rules as vllm-ascend and the runner call them, on the stand-ins under `record`."""

import functools
import os
from pathlib import Path

import torch
import torch_npu
from delta_ops import recurrent
from scores import register

import npu_runner
from npu_runner import cli

torch.manual_seed(0)
folder, vendor = Path(os.environ["RECORDED_FOLDER"]), torch.library.Library("_C_ascend", "FRAGMENT")
vendor.define(str(torch.ops.npu.npu_recurrent_gated_delta_rule.default._schema)[len("npu::") :])
of_vllm = torch.ops._C_ascend.npu_recurrent_gated_delta_rule
register(vendor, of_vllm, functools.partial(recurrent, has_offset=True))

ints = functools.partial(torch.tensor, dtype=torch.int32)
q, k = (torch.randn(2, 7, 1, 16) / 4).bfloat16()
v, pool = torch.randn(7, 2, 8).bfloat16(), torch.randn(9, 2, 8, 16)
given = {"beta": torch.rand(7, 2).bfloat16(), "g": -torch.rand(7, 2), "scale": 0.25}
given |= {"ssm_state_indices": ints([8, 1, 5, 3, 0, 2, 7])}
with npu_runner.record(folder / "drafts"):
    drafts = {"actual_seq_lengths": ints([1, 3, 0, 2]), "num_accepted_tokens": ints([3, 1, 2])}
    of_vllm(q, k, v, pool, **given, **drafts)
    given |= {"actual_seq_lengths": ints([1, 3, 3]), "gk": -torch.rand(7, 2, 16)}
    torch_npu.npu_recurrent_gated_delta_rule(q, k, v, pool.bfloat16(), **given)
arguments = ["--store", str(folder / "given"), "--backend", "ascend", "--repeats"]
with npu_runner.record(folder / "runner"):
    cli.main([*arguments, "0", "ragged"])
cli.main([*arguments, "1"])
