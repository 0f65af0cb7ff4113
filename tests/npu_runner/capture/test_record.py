import json
import shutil

import pytest

from lab import cases, cli
from lab.compare.rows import compare_case, skipped_calls
from npu_runner.store import Run, Store


@pytest.fixture(scope="module")
def folder(tmp_path_factory, run_module):
    folder = tmp_path_factory.mktemp("programs")
    run_module("tests.npu_runner.capture.programs", folder)
    return folder


@pytest.fixture(scope="module")
def report(folder):
    return json.loads((folder / "report.json").read_text())


def agreeing_cases(path):
    """The store's cases, once the model's own output has passed on each."""
    store = Store(path)
    found = [store.read_case(name) for name in store.case_names()]
    for case in found:
        if case.op != "custom":
            cases.from_tensors(case.name, case.op, store.read_inputs(case), case.params)
        (row,) = compare_case(store, case.name)
        assert (row["backend"], row["verdict"]) == ("recorded-cpu", "pass"), row["reason"]
    return found


@pytest.mark.parametrize(
    ("program", "count", "params", "shapes"),
    [
        ("bias_before_the_scale", 1, {"scale": 0.25, "causal": True}, {"bias": [1, 4, 6, 9]}),
        ("in_place", 1, {"scale": 0.3, "causal": True}, {"bias": [1, 4, 6, 9]}),
        ("capped", 1, {"scale": 0.25, "softcap": 1.5, "causal": True}, {}),
        ("softmax_written_out", 1, {"scale": 0.25}, {}),
        ("einsum_by_token", 1, {"scale": 1.0}, {"q": [2, 4, 6, 16]}),
        ("einsum_decode", 1, {}, {"q": [2, 4, 1, 16], "k": [2, 4, 9, 16]}),
        ("grouped_heads", 1, {}, {"q": [2, 4, 6, 16], "k": [2, 2, 9, 16]}),
        ("one_head", 1, {}, {"q": [1, 1, 6, 16]}),
        ("dropout", 1, {"dropout_rate": 0.25}, {"dropout_mask": [2, 4, 6, 9]}),
        ("left_padded", 2, {}, {"mask": [2, 1, 6, 9]}),
        ("random_orders", 30, {}, {}),
        ("torch_modules", 2, {}, {}),
        ("list_of_tensors", 1, {"dim": 2}, {"tensors_1": [2, 4, 9, 16]}),
        ("compiled", 1, {}, {}),
        ("inside_a_custom_op", 1, {}, {}),
        ("topk_then_softmax", 1, {"scoring": "softmax", "renormalize": True, "route_scale": 2}, {}),
        ("scattered_softmax", 1, {"scoring": "softmax", "renormalize": True, "k": 2}, {}),
        ("gate_of_gathered_logits", 1, {"scoring": "softmax", "renormalize": True}, {}),
        ("gathered_gates", 1, {"scoring": "softmax", "renormalize": False}, {}),
        ("shared_experts", 1, {"n_shared": 2, "route_scale": 8}, {"bias": [14]}),
        ("mixing_experts_with_matmuls", 1, {"k": 4}, {"bias": [16]}),
        ("biased_and_rounded", 1, {"scoring": "sigmoid", "route_scale": 2.5}, {"bias": [16]}),
    ],
)
def test_calls_that_are_written_out_become_cases(folder, report, program, count, params, shapes):
    assert report[program] == {"skipped": [], "warned": []}
    found = agreeing_cases(folder / program)
    assert len(found) == count
    for case in found:
        assert params.items() <= case.params.items()
        assert {name: case.tensors[name]["shape"] for name in shapes} == shapes


@pytest.mark.parametrize(
    ("program", "count", "skipped"),
    [
        ("autocast_then_backward", 2, []),
        ("autocast_bias", 1, []),
        ("checkpointed", 6, []),
        ("checkpointed_reentrant", 4, []),
        ("checkpointed_selectively", 5, []),
        ("random_ops", 0, ["it is random"] * 3),
        ("overwritten_operands", 2, []),
        ("native_fast_path", 2, []),
        ("warnings_are_errors", 0, ["dropout"]),
        ("traced", 0, []),
        ("odd_modules", 1, []),
        ("in_a_thread", 0, ["another thread"]),
    ],
)
def test_recording_changes_no_bit_and_stores_what_the_op_got(
    folder, report, program, count, skipped
):
    assert all(report[program]["same"]), report[program]
    reasons = [reason for _, reason in report[program]["skipped"]]
    assert len(reasons) == len(skipped) and all(map(str.__contains__, reasons, skipped)), reasons
    assert len(agreeing_cases(folder / program)) == count


def test_an_rms_norm_module_is_judged_by_its_name_or_its_pass_is_blind(folder):
    store = Store(folder / "norms")
    rows = [compare_case(store, name)[0] for name in store.case_names()]
    assert [row["verdict"] for row in rows] == ["pass", "mismatch"] * 2 + ["pass"] * 2
    guessed = ["weight for 1 + weight" in (row["blind_to"] or ()) for row in rows]
    assert guessed == [False] * 4 + [True] * 2


def test_the_workers_of_an_engine_record_in_their_own_processes(folder, report):
    assert report["engine"]["cases"] == [case.name for case in agreeing_cases(folder / "engine")]
    assert len(report["engine"]["cases"]) == 2
    no_extension, graphs, no_op = report["engine"]["refusals"]
    assert (
        "worker_extension_cls" in no_extension and "enforce_eager" in graphs and "nosuch" in no_op
    )


@pytest.mark.parametrize("program", ["sampling", "another_thread"])
def test_seeing_no_call_is_a_warning(folder, report, program):
    (warning,) = report[program]["warned"]
    assert "no call of attention or router" in warning
    assert not list((folder / program).iterdir())


def test_skipped_calls_are_stored_and_shown(folder, report, tmp_path, capsys):
    store = shutil.copytree(folder / "inexpressible", tmp_path / "store")
    reasons = ["through relu", "through mul", "through a view", "dropout", "float64", "best one"]
    reasons += ["its matmul", "its matmul", "its selection"]
    skipped = report["inexpressible"]["skipped"]
    assert sorted(next(x for x in reasons if x in why) for _, why in skipped) == sorted(reasons)
    assert len(report["inexpressible"]["warned"]) == 8 and len(agreeing_cases(store)) == 1

    assert cli.main(["compare", str(store)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "the 9 calls that the recording skipped" in text and all(x in text for x in reasons)
    assert cli.main(["compare", str(store), "--strict", "--json"]) == 1
    rows = json.loads(capsys.readouterr().out)
    assert sum(row["skipped_calls"] or 0 for row in rows if not row["ok"]) == 9
    assert cli.main(["report", str(store)]) == 0
    for page in ("report.md", "report.html"):
        text = (store / page).read_text()
        assert "skipped 9 calls" in text and "Every run agrees" not in text
        assert "2 calls of LinearAttention" in text

    next(store.glob("*.skipped.json")).write_text("[")
    assert cli.main(["compare", str(store)]) == 1
    assert "no list of skipped calls" in " ".join(capsys.readouterr().out.split())


def test_named_ops_are_stored_with_their_modules(folder, report):
    found = [(x.source["module"], x.source["call"]) for x in agreeing_cases(folder / "other_ops")]
    block = [(".norm", "aten.rms_norm.default"), (".up", "aten.addmm.default")]
    block += [(".act", "aten.silu_.default"), ("", "matmul, softmax, matmul")]
    assert found == [(f"{layer}{path}", op) for layer in (0, 1) for path, op in block]
    assert report["other_ops"]["warned"] == ["the model made no call of gelu"]
    assert [x.params["op.aten"] for x in agreeing_cases(folder / "limited")] == [
        "aten.linear.default",
        "aten.max.dim",
    ]
    assert "rms_norm" in report["refused"] and not (folder / "refused").exists()


def test_backends_run_recorded_aten_ops_and_no_other_op_that_a_store_names(folder, tmp_path):
    store = Store(shutil.copytree(folder / "limited", tmp_path / "store"))
    case = store.read_case("call-0000")
    params = case.params | {"op.aten": "aten.add_.Tensor"}
    store.write_case("impure", case.op, params, store.read_inputs(case))
    cli.main(["run", str(store.root), "--backends", "xla,torch-cpu", "--repeats", "0"])
    verdicts = [
        [row["verdict"] for row in compare_case(store, name, ["xla", "torch-cpu"])]
        for name in store.case_names()
    ]
    assert verdicts == [["pass", "pass"], ["unsupported", "pass"], ["unsupported"] * 2]


def test_the_report_has_a_line_a_layer_and_names_the_first_that_departs(folder, tmp_path, capsys):
    store = Store(shutil.copytree(folder / "other_ops", tmp_path / "store"))
    for name in store.case_names():
        case = store.read_case(name)
        out = store.read_outputs(case, store.read_run(name, "recorded-cpu"))["out"]
        store.write_run(case, Run("port", "ok"), {"out": out * (1.1 if name > "call-0004" else 1)})
    (store.root / "call-0005").rename(store.root / "z")  # the model's order counts, not the names'
    assert cli.main(["report", str(store.root)]) == 1
    assert "port first departs at 1.up (z)." in capsys.readouterr().out
    section = (store.root / "report.md").read_text().split("## Layers")[1].split("##")[0]
    cells = [line.replace("|", " ").split() for line in section.splitlines() if "|" in line]
    assert cells[0] == ["layer", "calls", "port", "recorded-cpu"]
    assert [row[:3] for row in cells[2:]] == [["0", "4", cells[2][2]], ["1", "4", "MISMATCH"]]
    assert cells[2][3] == "checked" and "pass" not in section  # its residual sum has no case
    assert cli.main(["compare", str(store.root)]) == 1
    text = capsys.readouterr().out
    assert "port first departs at 1.up (z)." in text and "call-0000 (0.norm)" in text


def test_what_no_case_covers_is_found_by_its_ops_and_fails_strict(folder):
    rows = skipped_calls(Store(folder / "hard_parts"), strict=True)
    kinds = {row["module"]: row["reason"].partition("covers its ")[2].split()[0] for row in rows}
    assert kinds == {
        **{"convolution": "convolution", "cumulative": "scan", "recurrence": "scan"},
        **{"sorting": "selection", "best": "selection", "scores": "matmul", "experts": "matmul"},
        "triton": "kernel",
    }
    assert not any(row["ok"] for row in rows)


def test_the_share_of_flops_and_the_parts_that_did_not_run_are_stated(folder, tmp_path, capsys):
    store = shutil.copytree(folder / "partly_covered", tmp_path / "store")
    attention, linear = 4 * 2 * 4 * 6 * 9 * 16, 2 * 2 * 4 * 6 * 16 * 16
    share = 100 * attention / (attention + 2 * linear)
    for command in ("compare", "report"):
        assert cli.main([command, str(store)]) == 0
        text = " ".join(capsys.readouterr().out.split())
        assert f"cover {share:.3g}% of the FLOPs" in text and f"Linear {100 - share:.3g}%" in text
        assert "Conv1d (tower, 10 parameters)" in text
    layers = (store / "report.md").read_text().split("## Layers")[1].split("##")[0]
    assert "52.9% checked" in layers and "unchecked" in layers and "pass" not in layers
    next(store.glob("*.coverage.json")).unlink()  # as an earlier release left it
    assert cli.main(["report", str(store)]) == 0
    assert "partly checked" in (store / "report.md").read_text()
