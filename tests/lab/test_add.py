import numpy as np
import pytest
from safetensors.numpy import save_file

from lab import cases
from lab.ops import OPS, recipe
from npu_runner.store import Store
from tests.lab.workbench import honest_outputs, oplab, small, store_of


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "s")


def add(store, *arguments):
    return oplab("add", *arguments, "--store", store.root, "--json")


def saved(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        save_file({name: np.ascontiguousarray(x) for name, x in arrays.items()}, path)
    return path


def verdicts(store):
    return {row["backend"]: row["verdict"] for row in oplab("compare", store.root, "--json").rows}


def dump_text(out, name):
    header = f"# shape=[{','.join(map(str, out.shape))}]  case={name}  elems={out.size}\n"
    return header + "".join(f"{x:.8f}\n" for x in out.ravel().tolist())


@pytest.mark.parametrize("file", ["x.safetensors", "x.npz", "bits.npz"])
def test_bfloat16_is_kept_exact_and_flags_are_the_parameters(file, store, tmp_path):
    inputs = small(dtype="bfloat16").inputs()
    flags = ["--name", "x", "--causal", "--window", "7,-1", "--seqused-kv", 30, "--scale", 0.5]
    arrays = {"Query": inputs["q"], "key": inputs["k"], "mine": inputs["v"]}
    if file == "bits.npz":
        arrays = {name: x.view(np.uint16) for name, x in arrays.items()}
        flags += ["--dtype", "bf16"]
    assert add(store, saved(tmp_path / file, arrays), *flags, "--rename", "mine=v").status == 0
    case = store.read_case("x")
    stored = store.read_inputs(case)
    assert all(stored[name].tobytes() == x.tobytes() for name, x in inputs.items())
    assert stored["v"].dtype.name == "bfloat16" and stored["seqused_kv"].tolist() == [30]
    assert [case.params[key] for key in ("causal", "window", "scale")] == [True, [7, None], 0.5]


def test_router_tensors_with_their_outputs(store, tmp_path):
    made = store_of(tmp_path / "t", cases.router("r", 8, 16, 2, n_shared=1, route_scale=2.0))
    arrays = made.read_inputs(made.read_case("r")) | honest_outputs(made, "r")
    path, flags = saved(tmp_path / "r.npz", arrays), ("--k", 2, "--n-shared", 1)
    assert add(store, path, *flags, "--route-scale", 2, "--backend", "mine").status == 0
    assert verdicts(store) == {"mine": "pass"}
    assert add(store, path, *flags, "--backend", "mine", "--replace").status == 0
    assert verdicts(store) == {"mine": "mismatch"}


def test_outputs_from_elsewhere_become_a_run_and_replace_nothing_unasked(store, tmp_path):
    small(q_len=48, causal=True).write(store)
    outputs = honest_outputs(store, "small")
    outputs["lse"][np.isneginf(outputs["lse"])] = np.inf
    path = saved(tmp_path / "small.safetensors", outputs)
    assert add(store, path, "--backend", "ascend", "--device", "910B").rows[0]["result"] == "added"
    assert add(store, path, "--backend", "other").status == 0
    assert verdicts(store) == {"ascend": "pass", "other": "mismatch"}
    assert store.read_run("small", "ascend").device == "910B"
    saved(path, {"out": -outputs["out"]})
    assert "--replace" in add(store, path, "--backend", "ascend").err
    assert verdicts(store)["ascend"] == "pass"


@pytest.mark.parametrize(("batch", "layout", "case"), [(1, "BSND", "x"), (2, "BNSD", "x-seq0")])
def test_a_text_dump_is_a_run_of_the_first_sequence(batch, layout, case, store, tmp_path):
    cases.attention("x", batch, 2, 1, 5, 9, 16, layout=layout).write(store)
    out = honest_outputs(store, "x")["out"][:1]
    text = dump_text(out if layout == "BNSD" else out.swapaxes(1, 2), "x")
    path = tmp_path / "fa_npu_out_x.txt"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert add(store, path, "--backend", "ascend").rows[0]["case"] == case
    assert verdicts(store)["ascend"] == "pass"
    for damaged, said in (
        (text[:-4], "truncated"),
        (text[:500], "truncated"),
        (text.replace("\n0.", "\nx.", 1), r"is not a number"),
    ):
        path.write_text(damaged)
        refused = add(store, path, "--backend", "other")
        assert refused.status == 2 and said in refused.err


Q, K, V = small().inputs().values()


@pytest.mark.parametrize(
    ("arrays", "flags", "said"),
    [
        ({"q": Q, "k": K}, (), "v is missing"),
        ({"q": Q, "k": K, "v": V, "rope": Q}, (), "--rename rope=NAME"),
        ({"q": Q, "k": K, "v": V.astype(np.float32)}, (), "float32"),
        ({"q": Q.view(np.int16), "k": K, "v": V}, (), "--dtype bfloat16"),
        ({"q": Q * np.float32(1e6), "k": K, "v": V}, ("--dtype", "fp16"), "too large for float16"),
        ({"q": Q, "k": K, "v": V}, ("--name", "../up"), "has a slash"),
        ({"q": Q, "k": K, "v": V}, ("--window", "a,b"), "whole numbers"),
        ({"q": Q, "k": K, "v": V}, ("--backend", "mine"), "has only inputs"),
        ({"q": Q, "k": K, "v": V, "out": K}, (), "out has shape"),
        ({"q": Q, "k": K, "v": V, "out": Q}, ("--backend", "Reference"), "the lab's own"),
        ({"out": Q}, (), "has no case 'x'"),
        ({"q": np.array([{}]), "k": K, "v": V}, (), "pickle"),
        ({"logits": Q[0, 0]}, (), "needs k"),
    ],
)
def test_bad_tensors_are_refused_and_nothing_is_stored(arrays, flags, said, store, tmp_path):
    refused = add(store, saved(tmp_path / "x.npz", arrays), *flags)
    assert refused.status == 2 and said in refused.err
    assert [path.name for path in tmp_path.iterdir()] == ["x.npz"]


@pytest.mark.parametrize("file", ["x.safetensors", "x.npz", "x.npy", "x.pt"])
@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_truncated_file_or_a_pickle_is_refused_by_name(file, kept, store, tmp_path):
    path = saved(tmp_path / file, {"q": Q, "k": K, "v": V})
    if file == "x.npy":
        np.save(path, Q)
    path.write_bytes(path.read_bytes()[:kept])
    refused = add(store, path)
    assert refused.status == 2 and file in refused.err and not store.root.exists()


def sample(op, name, **changes):
    return recipe.drawn(OPS[op], "x", **OPS[op].samples[name] | changes).inputs()


def test_experts_come_as_transformers_and_ascend_keep_them(store, tmp_path):
    ours = sample("moe", "int8", I=32)
    theirs = {"gate_up_proj": ours["w_in"].mT, "down_proj": ours["w_out"].mT}
    theirs |= {name: x[:, 0] if "scale" in name else x for name, x in ours.items()}
    del theirs["w_in"], theirs["w_out"]
    assert add(store, saved(tmp_path / "x.safetensors", theirs)).status == 0
    np.testing.assert_equal(store.read_inputs(store.read_case("x")), ours)


def test_an_unknown_tensor_is_named_under_the_op_that_knows_the_others(store, tmp_path):
    given = {"x": np.ones((2, 2), "f"), "weight": np.ones((1, 2, 2), "f"), "group_list": np.ones(1)}
    assert "those of grouped_matmul" in add(store, saved(tmp_path / "x.npz", given)).err


def test_a_delta_rule_comes_as_fla_packs_it_but_not_before_its_gate(store, tmp_path):
    ours = sample("gated_delta_rule", "ragged-kda", S=5)
    theirs = {name: x if x.ndim == 1 else x[None] for name, x in ours.items()}
    assert add(store, saved(tmp_path / "x.safetensors", theirs)).status == 0
    np.testing.assert_equal(store.read_inputs(store.read_case("x")), ours)
    raw = saved(tmp_path / "raw.safetensors", theirs | {"g": -theirs["g"]})
    assert "g is above 0" in add(store, raw).err
