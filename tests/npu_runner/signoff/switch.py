"""Switch Transformers, which reads its encoder's result by name, with decode steps."""

import sys

import torch
import transformers

import npu_runner

if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_heads": 2}
    layers = dict.fromkeys(("num_layers", "num_decoder_layers"), 1)
    sparse = dict.fromkeys(("num_sparse_encoder_layers", "num_sparse_decoder_layers"), 1)
    config = transformers.SwitchTransformersConfig(**sizes, **layers, **sparse, num_experts=2)
    model = transformers.SwitchTransformersForConditionalGeneration(config).eval()
    tokens = torch.randint(32, (1, 8))
    npu_runner.golden(sys.argv[1], model, decode=1, input_ids=tokens, decoder_input_ids=tokens)
    npu_runner.replay(sys.argv[1], model)
