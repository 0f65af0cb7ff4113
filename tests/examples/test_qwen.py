import dataclasses
import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lab
from examples import generate
from examples.pages import Pages
from examples.qwen import checkpoint, model, sign_off
from tests.lab.workbench import blamed

SMALL = dataclasses.replace(sign_off.TINY, layer_types=("linear_attention", "full_attention"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory, transformers_oracle):
    """A checkpoint as transformers saves it, and its greedy tokens and their logits."""
    folder = tmp_path_factory.mktemp("qwen")
    transformers_oracle("qwen", folder)
    expected = json.loads((folder / "expected.json").read_text())
    return folder, expected | {"logits": np.load(folder / "logits.npy")}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sign_off.save_random(folder := tmp_path_factory.mktemp("small"), SMALL)
    return folder


def test_ragged_prompts_get_the_greedy_tokens_and_logits_of_transformers(saved, capsys):
    folder, expected = saved
    assert len(list(folder.glob("*.safetensors"))) > 1
    generate.main(["--model", str(folder), "--steps=12", "--dtype=float32", *expected["texts"]])
    tokenizer = generate.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert capsys.readouterr().out.splitlines() == [
        f"{text!r} -> {tokenizer.decode(answer)!r}"
        for text, answer in zip(expected["texts"], expected["answers"], strict=True)
    ]
    prompts = expected["prompts"]
    batch = model.Batch(*checkpoint.load(folder, jnp.float32), [len(p) + 12 for p in prompts])
    feeds = [prompts, *np.array(expected["answers"], np.int64).T[:-1, :, None]]
    np.testing.assert_allclose([batch.step(x) for x in feeds], expected["logits"], atol=1e-3)


def test_sequences_cut_anywhere_get_the_logits_of_the_uncached_model(small):
    config, weights = checkpoint.load(small, jnp.float32)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(3, 68))
    whole = jax.jit(functools.partial(model.forward, config))(weights, tokens)
    batch, done = model.Batch(config, weights, [68] * 3), np.zeros(3, int)
    for counts in ([1, 2, 65], [2, 65, 1], [65, 1, 2]):  # shorter than the convolution, too
        new = [(row, slice(done[row], done[row] + n)) for row, n in enumerate(counts)]
        logits = batch.step([tokens[each] for each in new], every_token=True)
        np.testing.assert_allclose(logits, np.concatenate([whole[each] for each in new]), atol=1e-4)
        done += counts


def test_the_loss_is_the_cross_entropy_and_falls(small):
    config, weights = checkpoint.load(small, jnp.float32)
    tokens, losses = np.random.default_rng(0).integers(config.vocab_size, size=(2, 9)), []
    logits = jax.jit(functools.partial(model.forward, config))(weights, tokens[:, :-1])
    entropy = -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], -1).mean()
    for _ in range(10):
        loss, weights = model.train_step(config, weights, tokens, 0.01)
        losses.append(float(loss))
    assert losses[0] == pytest.approx(float(entropy), 1e-5)
    assert losses[-1] < losses[0] / 2


def test_it_is_signed_off_and_planted_bugs_are_blamed_on_their_modules(
    small, tmp_path, capsys, monkeypatch, runner_python
):
    monkeypatch.setattr(sign_off, "TINY", SMALL)
    assert sign_off.main([f"--out={tmp_path}"]) == 0
    assert capsys.readouterr().out.count("Verdicts cover 100% of the FLOPs") == 2

    # The convolution forgets its cached inputs, and the rotary embedding turns the other way.
    convolve, rotate = model._Cached.convolve, model._rotate

    def forgetful(self, layer, *given):
        self.caches[layer] = jnp.zeros_like(self.caches[layer][0]), self.caches[layer][1]
        return convolve(self, layer, *given)

    monkeypatch.setattr(model._Cached, "convolve", forgetful)
    monkeypatch.setattr(model, "_rotate", lambda x, cos, sin: rotate(x, cos, -sin))
    lab.replay(tmp_path / "generating", sign_off.generating(small, jnp.bfloat16))
    assert blamed(tmp_path / "generating") == {
        "model.layers.0.linear_attn",
        "model.layers.1.self_attn",
    }


@pytest.mark.slow
def test_the_documented_sign_off_passes(tmp_path, runner_python):
    assert sign_off.main([f"--out={tmp_path}"]) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types='sliding_attention'"),
        ({"num_hidden_layers": 3}, "num_hidden_layers=3"),
        ({"layer_types": None, "num_hidden_layers": 3}, "has model.layers.1.linear_attn.in_proj"),
        ({"num_experts": 4}, r"has shape \(8, 128\), but config.json implies \(4, 128\)"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(small, tmp_path, change, message):
    shutil.copy(small / "model.safetensors", tmp_path)
    settings = json.loads((small / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | change))
    with pytest.raises(ValueError, match=message):
        checkpoint.load(tmp_path, jnp.float32)


def test_a_cut_download_is_named(small, tmp_path):
    shutil.copy(small / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_bytes((small / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        checkpoint.load(tmp_path, jnp.float32)


def test_pages_refuse_a_sequence_that_outgrows_its_bound():
    pages = Pages([5, 3], 2)
    assert pages.append([3, 1]).block_table.tolist() == [[0, 1, -1], [2, -1, -1]]
    with pytest.raises(ValueError, match="bounds"):
        pages.append([1, 3])
    assert pages.append([2, 2]).positions.tolist() == [3, 4, 1, 2]
