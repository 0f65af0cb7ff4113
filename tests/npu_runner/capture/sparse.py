"""Records tiny sparse models on a padded batch. Runs in the runner's Python: sparse.py FOLDER"""

import sys
import warnings
from pathlib import Path

import torch

import npu_runner
from experiments import tiny_models

warnings.simplefilter("ignore")
folder = Path(sys.argv[1])
tokens = torch.randint(96, (2, 14), generator=torch.Generator().manual_seed(0))
real = (torch.arange(14) >= torch.tensor([[0], [5]])).long()


def run(model, name, lengths=(13, 14)):
    cache, start = None, 0
    with torch.no_grad(), npu_runner.record(folder / name) as recorder:
        for end in lengths:
            given = {"attention_mask": real[:, :end], "past_key_values": cache, "use_cache": True}
            cache, start = model(tokens[:, start:end], **given).past_key_values, end
    assert not [x for x in recorder.skipped if "no case covers" not in x[1]], recorder.skipped


v4 = tiny_models.save("deepseek_v4", folder / "checkpoint")
run(v4, "v4")
run(v4, "v4-short", (2,))
model = tiny_models.save("deepseek_v32", folder / "checkpoint")
run(model, "sdpa")
model.set_attn_implementation("eager")
run(model, "eager")
