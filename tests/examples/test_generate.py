import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest

import lab
from examples import generate, llama
from lab import cli
from lab.compare.rows import compare_case
from npu_runner.store import Store
from pallas_fa import backends


@pytest.fixture(scope="module", params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def model(request, tmp_path_factory, transformers_oracle):
    """A checkpoint's folder, and what transformers makes of it in float32."""
    folder = tmp_path_factory.mktemp(request.param)
    real = request.param == "real"
    transformers_oracle("generate", folder, *([generate.MODEL, *generate.PROMPTS] if real else []))
    expected = json.loads((folder / "expected.json").read_text())
    expected["logits"] = np.load(folder / "logits.npy")
    return generate.find_checkpoint(generate.MODEL) if real else folder, expected


def logits_along(model, steps, dtype, **kernel):
    """Our logits at each step when fed transformers' tokens, and transformers' own."""
    folder, expected = model
    prompts = expected["prompts"]
    batch = llama.Batch(*llama.load(folder, dtype), [len(p) + steps for p in prompts], **kernel)
    feeds = [prompts, *np.array(expected["answers"]).T[: steps - 1, :, None]]
    return np.stack([batch.step(feed) for feed in feeds]), expected["logits"][:steps]


def test_float32_on_xla_gives_the_greedy_tokens_of_transformers(model, capsys):
    folder, expected = model
    flags = ["--model", str(folder), "--steps", "12", "--dtype", "float32", "--backend", "xla"]
    generate.main([*flags, *expected["texts"]])
    tokenizer = generate.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert capsys.readouterr().out.splitlines() == [
        f"{text!r} -> {tokenizer.decode(answer)!r}"
        for text, answer in zip(expected["texts"], expected["answers"], strict=True)
    ]
    np.testing.assert_allclose(*logits_along(model, 12, jnp.float32, backend="xla"), atol=1e-3)


@pytest.mark.parametrize(
    "backend",
    [pytest.param("gpu", marks=[] if backends.available("gpu") else pytest.mark.slow), "tpu"],
)
def test_pallas_logits_agree_within_bfloat16_rounding(model, backend):
    interpret = not backends.available(backend)
    steps = 2 if interpret else 12  # the first decode step already takes a new page

    def errors(**kernel):
        ours, exact = logits_along(model, steps, jnp.bfloat16, **kernel)
        return np.sqrt(np.mean((ours - exact) ** 2, -1)) / exact.std(-1)

    # The same model in bfloat16 without the Pallas kernels shows what rounding alone does.
    rounding, found = errors(backend="xla"), errors(backend=backend, interpret=interpret)
    print(f"largest relative error: {found.max():.4f} on {backend}, {rounding.max():.4f} on xla")
    assert rounding.max() < 0.1
    assert found.max() <= 2 * rounding.max()


def test_an_fp8_cache_changes_the_logits_by_its_rounding_only(model):
    ours, exact = logits_along(model, 4, jnp.float32, backend="xla", fp8_cache=True)
    error = (np.sqrt(np.mean((ours - exact) ** 2, -1)) / exact.std(-1)).max()
    print(f"largest relative error with an FP8 cache: {error:.4f}")
    assert 0.001 < error < 0.25  # FP8 rounds by up to 1/16, and a misplaced token gives about 1


def test_another_architecture_is_refused_by_name(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(SystemExit, match="2"):
        generate.main(["--model", str(tmp_path)])
    assert "model_type='gpt2'" in capsys.readouterr().err


def test_it_is_signed_off_with_decode_steps_and_a_wrong_rotary_base_is_found(model, tmp_path):
    flags = ["--golden", "--decode=1", "--max-tokens=18", f"--store={tmp_path}"]
    flags.append(f"--text={' '.join(3 * model[1]['texts'])}")
    assert cli.main(["capture", str(model[0]), *flags]) == 0
    config, weights = llama.load(model[0], jnp.bfloat16)
    lab.replay(tmp_path, llama.port(config, weights, 18))
    assert cli.main(["compare", str(tmp_path), "--strict"]) == 0
    wrong = dataclasses.replace(config, rope_theta=config.rope_theta / 10)
    lab.replay(tmp_path, llama.port(wrong, weights, 18))
    store = Store(tmp_path)
    rows = [row for name in store.case_names() for row in compare_case(store, name)]
    blamed = {row["module"] for row in rows if not row["ok"]}
    assert blamed == {f"model.layers.{i}.self_attn" for i in range(config.layers)}
