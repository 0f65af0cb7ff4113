import json
import shutil

import pytest

from lab.compare.rows import compare_case, skipped_calls
from npu_runner.signoff.names import Names
from npu_runner.store import Store
from tests.lab.workbench import blamed, oplab

PASSES = ("forward", "backward")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, run_module):
    folder = tmp_path_factory.mktemp("ports")
    run_module("tests.npu_runner.signoff.ports", folder)
    return folder


@pytest.fixture(scope="module")
def report(folder):
    return json.loads((folder / "report.json").read_text())


def rows_of(path, port="port"):
    store = Store(path)
    rows = (compare_case(store, name, [port])[0] for name in store.case_names())
    return {row["module"]: row for row in rows}


@pytest.mark.parametrize("store", PASSES)
@pytest.mark.parametrize(
    "port", ["honest", "float16", "float32", "fused", "vendor-router", "joined"]
)
def test_an_honest_port_passes_at_every_module_with_nothing_hidden(folder, store, port):
    rows = rows_of(folder / store, port)
    assert {(row["verdict"], *row["blind_to"]) for row in rows.values()} == {("pass",)}
    assert len(rows) == 25 and "layers.1.moe.router" in rows


def test_the_honest_router_did_flip_near_ties(folder):
    notes = (
        x for row in rows_of(folder / "forward", "vendor-router").values() for x in row["notes"]
    )
    assert any("near-ties swapped" in note for note in notes)


@pytest.mark.parametrize("store", PASSES)
@pytest.mark.parametrize(
    ("port", "module"),
    [
        ("one-token", "layers.0.attn.v"),
        ("scale", "layers.1.norm2"),
        ("head", "head"),  # and not the embedding, whose weight it shares
        ("residual", "layers.0"),
        ("expert", "layers.1.moe.router"),
        ("blocks-scale", "layers.1.moe"),
    ],
)
def test_a_fault_shows_once_at_its_module(folder, store, port, module):
    assert blamed(folder / store, port) == {module}


def test_a_fused_modules_fault_is_its_parts(folder):
    assert blamed(folder / "forward", "joined-swapped") == {"layers.1.attn.k", "layers.1.attn.v"}


def test_a_fault_of_the_backward_pass_needs_a_loss(folder):
    assert blamed(folder / "forward", "cut-off") == set()
    assert blamed(folder / "backward", "cut-off") == {"layers.1.attn.o"}


def test_the_allowance_is_that_of_the_dtype_in_which_the_port_computes(folder):
    assert blamed(folder / "forward", "autocast") == set()
    assert blamed(folder / "forward", "lost-precision") == {"layers.0.norm1"}


@pytest.mark.parametrize("store", PASSES)
@pytest.mark.parametrize(
    ("port", "parent"), [("blocks", "layers.0.moe"), ("layers", "layers.0"), ("nothing", "Model")]
)
def test_what_has_no_counterpart_is_judged_at_its_nearest_parent(folder, store, port, parent):
    rows = rows_of(folder / store, port)
    assert all(row["ok"] for row in rows.values()) and rows[parent]["verdict"] == "pass"
    assert rows["layers.0.moe.router"]["reason"].endswith(f"part of {parent}")


def test_rounded_rotary_frequencies_pass_and_hide_no_fault_at_a_late_position(folder):
    kept, cast, late = (rows_of(folder / "rotary", x)["Rotary"] for x in ("kept", "cast", "late"))
    assert [x["verdict"] for x in (kept, cast, late)] == ["pass", "pass", "mismatch"]
    assert "buffers rounded" in cast["notes"][0] and not kept["notes"] + kept["blind_to"]


def test_what_the_input_hides_is_marked(folder):
    assert rows_of(folder / "few")["Picker"]["blind_to"] == ["taking the first k"]
    assert rows_of(folder / "same")["Echo"]["blind_to"] == ["positions and masks"]
    assert "no token chose 0-1" in rows_of(folder / "one")["Picker"]["notes"][0]
    hidden = rows_of(folder / "forward", "blocks")["layers.0.moe"]["blind_to"]
    assert hidden == ["a fault in tokens at a near-tie"]


def test_a_fault_within_rounding_fails_by_its_direction_or_is_marked(folder):
    honest, scaled = (rows_of(folder / "faint", name)["Faint"] for name in ("honest", "scaled"))
    assert honest["ok"] and honest["blind_to"] == ["ignoring lost"]
    assert "along the change that ignoring slight makes" in scaled["reason"]
    assert rows_of(folder / "deep")["Sequential"]["blind_to"] == ["ignoring 0.lost"]


def test_a_state_that_hardly_counts_is_marked(folder):
    def marks(name):
        return [
            x for row in oplab("compare", folder / name, "--json").rows for x in row["blind_to"]
        ]

    assert marks("forgets") == ["ignoring the cache's state"] and not marks("remembers")


def test_all_pairs_are_not_stored_and_are_judged_at_the_parent(folder):
    store = Store(folder / "pairs")
    tensors = (x for name in store.case_names() for x in store.read_case(name).tensors.values())
    assert all(x["shape"].count(300) < 2 for x in tensors)
    assert not blamed(store.root, "honest") and blamed(store.root, "scaled") == {"Mixer"}


def test_a_tower_that_did_not_run_fails_strict_unless_it_is_plain(folder):
    plain, strict = (
        oplab("compare", folder / "pairs", "--backends=honest", *x) for x in ([], ["--strict"])
    )
    assert (plain.status, strict.status) == (0, 1) and "tower and 1 more" in " ".join(
        plain.out.split()
    )
    (row,) = skipped_calls(Store(folder / "pairs"))
    assert row["module"] == "tower" and "convolution (conv1d)" in row["reason"]


def test_only_the_modules_in_float8_get_its_allowance(folder):
    assert blamed(folder / "forward", "float8") == {"layers.1.norm2"}
    assert blamed(folder / "forward", "float8-scale") == {"layers.1.norm2", "layers.0.attn.v"}


def test_the_free_run_stands_beside_the_golden_models(folder):
    store = Store(folder / "forward")
    honest, faulty = (
        store.read_run(store.case_names()[-1], port).details["free"]
        for port in ("honest", "residual")
    )
    assert list(honest["port"]["layers"]) == ["layers.0", "layers.1"]
    assert honest["port"] == honest["golden"] and 0 < honest["port"]["error"] < 0.1
    assert faulty["port"]["kl"] > 2 * honest["port"]["kl"]


def test_the_store_is_linear_in_the_tokens_and_holds_no_weights(folder):
    def shapes(name):
        store = Store(folder / name)
        cases = map(store.read_case, store.case_names())
        return [x["shape"] for case in cases for k, x in case.tensors.items() if "probe" not in k]

    for half, whole in zip(shapes("half"), shapes("forward"), strict=True):
        assert sorted(b / a for a, b in zip(half, whole, strict=True))[-2:] == [1, 2]
    assert not any(shape in ([500, 32], [16, 32, 32]) for shape in shapes("backward"))
    store = Store(folder / "forward")
    assert {store.read_case(name).format_version for name in store.case_names()} == {3}


def test_the_model_and_the_random_numbers_are_left_as_they_were(report):
    assert report["untouched"] and report["random"]


def test_a_port_that_raises_fails_there_and_passes_nothing_later(folder, report):
    rows = rows_of(folder / "half")
    assert "layers.1.moe" in report["raises"] and "no kernel" in rows["layers.1.moe"]["reason"]
    assert [rows[x]["verdict"] for x in ("layers.0", "head")] == ["pass", "missing"]


def test_a_model_that_does_not_run_in_16_bits_is_still_judged(folder, report):
    assert "imitated" in report["imitated"] and blamed(folder / "fft", "port") == set()


@pytest.mark.parametrize(
    ("what", "says"),
    [
        ("disk", "MB of disk"),
        ("vast", "of disk"),
        ("other model", "another model, Spectral"),
        ("cache", "decode=N"),
        ("dropout", ".eval()"),
        ("no golden", "holds no golden run"),
        ("reversed", "keys are the port's names"),
        ("misspelt", "layers.0.mo, which the golden run does not have"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(folder, report, what, says):
    assert report[what].startswith("ValueError") and says in report[what]
    assert not (folder / "full").exists()


def test_no_kernel_is_run_on_a_golden_runs_cases(folder):
    finished = oplab("run", folder / "few", "--backends", "xla")
    assert finished.status == 2 and "oplab replay" in finished.err
    assert not list(folder.glob("few/*/runs/xla"))


def test_a_golden_run_that_lacks_a_case_is_refused(folder, tmp_path, run_runner):
    shutil.copytree(folder / "fft", tmp_path / "store")
    shutil.rmtree(tmp_path / "store" / "golden-00000-mix")
    finished = run_runner("replay", tmp_path / "store", "port.py:make")
    assert finished.returncode == 2 and "incomplete" in finished.stderr


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--golden", "--layers", "0"], "every module"),
        (["--grad"], "needs --golden"),
        (["--golden", "--backends", "xla"], "oplab replay"),
    ],
)
def test_capture_refuses_flags_that_it_cannot_honour(tmp_path, capfd, flags, says):
    finished = oplab("capture", "model", "--store", tmp_path, *flags)
    assert finished.status == 2 and says in finished.err + capfd.readouterr().err


@pytest.mark.parametrize(
    ("mapping", "path", "golden"),
    [
        ({"h": "model.layers", "attn": "self_attn"}, "h.3.attn.o", ["model.layers.3.self_attn.o"]),
        ({"attn": "self_attn"}, "cross_attn.attn_norm", ["cross_attn.attn_norm"]),
        ({"net": ""}, "net.head", ["head"]),
        ({"h.*.ln": "layers.*.norm", "h": "layers"}, "h.12.ln", ["layers.12.norm"]),
        ({"gate_up": ["gate", "up"]}, "mlp.gate_up", ["mlp.gate", "mlp.up"]),
        ({"mlp": None}, "mlp.up", []),
    ],
)
def test_names_replace_whole_parts_of_a_path(mapping, path, golden):
    assert Names(mapping).golden(path) == golden
