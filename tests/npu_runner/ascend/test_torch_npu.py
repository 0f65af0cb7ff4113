"""The runner's own calls, through the real torch_npu schemas, into the CPU stand-ins."""

import inspect
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import lab
from experiments.ascend import checklist
from experiments.ascend import speed as ascend_speed
from lab import cases, devices, runner_process
from lab.compare.rows import compare_case
from lab.intake.case_lists import read_case_list
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.store import Store
from pallas_fa import ascend
from tests.npu_runner.ascend import workloads
from tests.npu_runner.ascend.workloads import NAMED, SOCS, argv, attention_store, read
from tests.npu_runner.pytorch.test_torch_backends import ROUTERS, router_arguments, write

CASES = [*NAMED, *workloads.randoms(int(os.environ.get("ASCEND_RANDOM_CASES", "80")))]
# name -> (SoC, options, timed calls, cases)
SMALL_JOBS = {
    "timed": (SOCS["950"], ["--device", "1"], 3, ["plain"]),
    "events": (SOCS["A3"], ["timer=events"], 3, ["plain"]),
    "forced": (SOCS["910B"], ["op=infer"], 0, ["causal-grad"]),
    "no-card": (None, [], 0, ["plain"]),
    "no-such-card": (SOCS["910B"], ["device=7"], 0, ["plain"]),
    "old-chip": (202, [], 0, ["plain"]),
    "bad-option": (SOCS["910B"], ["op=fastest"], 0, ["plain"]),
    "old-cann": (SOCS["910B"], [], 0, ["ragged-fp16"]),
    "old-cann-forced": (SOCS["910B"], ["op=infer"], 0, ["ragged-fp16"]),
    "device-fault": (SOCS["910B"], [], 0, ["ragged-fp16"]),
}
OLD_CANN = {"STANDIN_OLD_CANN": "1"}
ENVIRONMENTS = {
    "old-cann": OLD_CANN,
    "old-cann-forced": OLD_CANN,
    "device-fault": OLD_CANN | {"STANDIN_ERROR_CODE": "507015"},
}


@pytest.fixture(scope="module")
def stores(on_standins, tmp_path_factory):
    folder, stores, jobs = tmp_path_factory.mktemp("ascend"), {}, []
    whole = {chip: (SOCS[chip], [], 0, CASES) for chip in ("910B", "950")}
    for name, (soc, options, repeats, names) in (whole | SMALL_JOBS).items():
        stores[name] = attention_store(folder / name, names)
        arguments = argv(stores[name], *options, repeats=repeats)
        jobs.append({"soc": soc, "argv": arguments, "environment": ENVIRONMENTS.get(name, {})})
    for name in ROUTERS:
        write(stores["910B"], name, "router", router_arguments(name))
    write(stores["timed"], "router", "router", router_arguments(ROUTERS[0]))
    for chip in ("A3", "950"):
        stores[f"checks-{chip}"] = store = Store(folder / f"checks-{chip}")
        for recipe in checklist.recipes():
            recipe.write(store)
        jobs.append({"soc": SOCS[chip], "argv": argv(store)})
    stores["recorded"] = Store(folder / "recorded")
    script = Path(__file__).with_name("recorded_model.py")
    variables = {"RECORDED_STORE": stores["recorded"].root}
    on_standins([*jobs, {"soc": SOCS["910B"], "script": script, "environment": variables}])
    return stores


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("chip", ["910B", "950"])
def test_every_case_agrees_or_is_refused_with_a_reason(stores, chip, name):
    reasons = ["no argument softcap", "no query sees a key"]
    workloads.check_or_refused(stores[chip], name, reasons)


@pytest.mark.parametrize(
    ("chip", "name", "op", "notes"),
    [
        ("950", "plain", "aclnnFlashAttn (cann", []),
        ("950", "causal-grad", "aclnnFlashAttnGrad", []),
        ("950", "mla", "aclnnFlashAttn", []),
        ("950", "no-keys", "aclnnFlashAttn", []),
        ("950", "decode-window", "aclnnFlashAttn", ["unused block_table"]),
        ("950", "top-left", "aclnnFlashAttn", ["shorter key lengths"]),
        ("950", "dense", "ScoreV4", ["it has no dense mask", "no gradient", "dense mask"]),
        ("910B", "plain", "aclnnFusedInferAttentionScoreV4", []),
        ("910B", "serving", "npu_fused_infer", ["unused block_table"]),
        ("910B", "decode-window", "npu_fused_infer", ["PA_NZ to PA_BBND", "dense", "unused"]),
        ("910B", "ragged-decode-window", "npu_fused_infer", []),
        ("910B", "causal-grad", "aclnnFlashAttentionScoreV3", ["has no gradient"]),
    ],
)
def test_a_run_names_its_op_and_all_that_was_repacked(stores, chip, name, op, notes):
    run, _ = read(stores[chip], name)
    assert op in run.op_called
    assert len(run.notes) == len(notes), run.notes
    assert all(part in note for part, note in zip(notes, run.notes, strict=True)), run.notes


def test_the_next_op_takes_over_from_one_that_an_older_cann_refuses(stores):
    assert "infer" in read(stores["910B"], "ragged-fp16")[0].op_called
    run, outputs = read(stores["old-cann"], "ragged-fp16")
    assert run.op_called.startswith("npu_fusion_attention") and run.notes == [
        "CANN refused npu_fused_infer_attention_score_v2: call the stand-in failed, error code is "
        "161002 EZ1001: TND is bf16"
    ]
    lab.check_attention(outputs, **workloads.arguments_of("ragged-fp16"))


def test_most_random_cases_run_on_the_chips_own_op(stores):
    ops = {chip: [read(stores[chip], n)[0].op_called for n in CASES] for chip in ("910B", "950")}
    assert sum("aclnnFlashAttnMetadata" in op for op in ops["950"]) > 0.7 * len(CASES)
    assert sum("infer" in op for op in ops["910B"]) > 0.15 * len(CASES)
    assert sum(map(bool, ops["910B"])) > 0.9 * len(CASES)


@pytest.mark.parametrize("name", ROUTERS)
def test_router_agrees_with_the_reference(stores, name):
    arguments, (run, outputs) = router_arguments(name), read(stores["910B"], name)
    if not len(arguments["logits"]):
        assert (run.status, "no empty batch" in run.reason) == ("unsupported", True)
        return
    cotangents = {
        "drouted_weights": arguments.pop("dout"),
        "dshared_weights": arguments.pop("dshared"),
    }
    assert run.status == "ok", run.reason
    lab.check_route(outputs, **arguments, **cotangents, ordered_ties=False)


def test_the_checklist_passes_on_the_ops_that_it_is_about(stores, repository):
    page = (repository / "docs/ascend/card.md").read_text()
    names = stores["checks-A3"].case_names()
    assert set(re.findall(r"`(check-[\w-]+)`", page)) == set(names)
    training = {"dense-mask-grad", "alibi", "dropout"}
    for chip, op, others in (
        ("A3", "infer", {"sinks", "no-key-sinks", "ragged-grad", "dims-192-128", *training}),
        (
            "950",
            "aclnnFlashAttnMetadata",
            {"dense-mask", "bias", "int8-nz", "int8-tokens", *training},
        ),
    ):
        rows = [compare_case(stores[f"checks-{chip}"], name, ["ascend"])[0] for name in names]
        not_passed = [row["case"] for row in rows if row["verdict"] != "pass"]
        assert not_passed == ["check-dropout"] * (chip == "950")
        elsewhere = [r for r in rows if r["op"] == "attention" and op not in r["op_called"]]
        assert {row["case"].removeprefix("check-") for row in elsewhere} == others


def test_an_experiment_tabulates_the_runs_that_a_store_holds(stores, tmp_path, monkeypatch):
    monkeypatch.setenv("OPLAB_RESULTS", str(tmp_path))
    monkeypatch.setattr(devices, "absent", lambda kind: "no Ascend device")

    def table(*arguments):
        ascend_speed.main(list(arguments))
        return (tmp_path / "ascend_speed.md").read_text()

    monkeypatch.setattr(ascend_speed, "recipes", lambda: checklist.recipes()[:1])
    with pytest.raises(SystemExit, match="not run, table kept: no Ascend device"):
        table()
    filled = table("--store", str(stores["checks-950"].root))
    assert "CPU stand-in" in filled and "pass" in filled and "not run" not in filled


def test_the_metadata_is_stored_and_timed_apart(stores):
    run, outputs = read(stores["timed"], "plain")
    assert outputs["metadata"].dtype == np.int32 and outputs["metadata"].any()
    assert (run.timing.timer, run.timing.samples_us) == ("device", [7.0] * 3)
    assert run.timing.parts_us == {"metadata": [7.0] * 3}
    assert run.details["kernels"] == ["Attention"] and run.details["abi"] == "B"
    assert run.details["bits_repeat"] is True
    assert run.device.startswith("CPU stand-in 1") and run.versions["torch_npu"]
    assert list(read(stores["timed"], "router")[0].timing.parts_us) == ["npu_moe_gating_top_k"]


def test_event_times_are_not_shown_as_kernel_times(stores):
    timing = read(stores["events"], "plain")[0].timing
    assert (timing.timer, timing.method, timing.samples_us) == ("wall", "NPU events", [250.0] * 3)


@pytest.mark.parametrize(
    ("job", "status", "reason"),
    [
        ("forced", "unsupported", "not npu_fused_infer_attention_score_v2: it has no gradient"),
        ("no-card", "unavailable", "no Ascend card"),
        ("no-such-card", "unavailable", "there is no device 7: 2 can be seen"),
        ("old-chip", "unavailable", "is not a 910B, an A3 or a 950"),
        ("bad-option", "unavailable", "there is no op=fastest"),
        ("old-cann-forced", "failed", "error code is 161002 EZ1001: TND is bf16"),
        ("device-fault", "failed", "error code is 507015 EZ1001: TND is bf16"),
    ],
)
def test_what_cannot_run_is_a_row_with_its_reason(stores, job, status, reason):
    run, _ = read(stores[job], SMALL_JOBS[job][3][0])
    assert run.status == status and reason in run.reason


@pytest.mark.parametrize("missing", ["torch_npu is not installed", "no CANN: libhccl.so"])
def test_a_missing_library_is_named_in_one_line(runner_python, wheel, tmp_path, missing):
    store = attention_store(tmp_path, ["plain"])
    variables = runner_process.environment() | {"LD_LIBRARY_PATH": ""}
    variables["PYTHONPATH"] = str(wheel) if "CANN" in missing else ""
    command = runner_process.command(argv(store))
    process = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert read(store, "plain")[0].reason.startswith(missing)
    assert "Traceback" not in process.stderr


def test_recorded_calls_are_cases_whose_runs_agree_with_the_reference(stores):
    store = stores["recorded"]
    report = json.loads((store.root / "report.json").read_text())
    assert report["cases"] == [f"call-{n:04}" for n in range(14)], report["skipped"]
    assert store.case_names() == [*report["cases"], "call-0014"] and len(report["second"]) == 1
    reasons = ["dropout"]
    assert all(part in why for part, (_, why) in zip(reasons, report["skipped"], strict=True))
    for name in store.case_names():
        case, (run, outputs) = store.read_case(name), read(store, name, "recorded-cpu")
        inputs = store.read_inputs(case)
        cases.from_tensors(name, case.op, inputs, case.params)
        outputs.pop("metadata", None)
        check = lab.check_attention if case.op == "attention" else lab.check_route
        check(outputs, **cases.keywords(case, inputs))
        assert run.device == "CPU"
    assert store.read_case("call-0006").tensors["k"]["shape"][0] == 3  # of the cache's 50 blocks


def test_the_library_has_the_wheels_argument_names_order_and_defaults(stores):
    schemas = json.loads((stores["recorded"].root / "report.json").read_text())["schemas"]
    assert len(schemas) == 3
    for op, arguments in schemas.items():
        ours = inspect.signature(getattr(ascend, op)).parameters
        by_position = [name for name, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        assert by_position == [name for name, _, by_keyword in arguments if not by_keyword]
        for name, default, _ in arguments:
            if name in ours:
                assert ours[name].default in (default, inspect.Parameter.empty), (op, name)
            else:
                with pytest.raises(ascend.UnsupportedArgument, match=f"{name} asks for quant"):
                    getattr(ascend, op)(None, None, None, **{name: 1})


@pytest.mark.slow
def test_the_first_build_of_the_950_entry(on_standins, tmp_path):
    store = attention_store(tmp_path, ["mla", "top-left"])
    on_standins([{"soc": SOCS["950"], "argv": argv(store)}], STANDIN_BUILD="first")
    for name, note in (("mla", "to (256, 256)"), ("top-left", "has no gradient")):
        workloads.check_or_refused(store, name, [])
        assert note in read(store, name)[0].notes[0]


@pytest.mark.skipif("ASCEND_CASES" not in os.environ, reason="set ASCEND_CASES to a case list")
def test_a_list_of_huaweis_cases(on_standins, tmp_path):
    """The 950's op must take every case, and the 910B's nine in ten. Big ones are not computed."""
    store, most_scores = Store(tmp_path), 2e7
    for recipe in read_case_list(Path(os.environ["ASCEND_CASES"])):
        recipe.write(store)
    names = store.case_names()
    for chip, op, share in (("950", "aclnnFlashAttnMetadata", 1), ("910B", "npu_", 0.9)):
        jobs = [{"soc": SOCS[chip], "argv": argv(store)}]
        on_standins(jobs, STANDIN_MOST_SCORES=str(most_scores))
        taken = computed = 0
        for name in names:
            case, (run, outputs) = store.read_case(name), read(store, name)
            print(chip, name, run.op_called or run.reason, run.notes)
            assert run.status in ("ok", "unsupported"), run.reason
            assert not workloads.refusals_by_cann(run)
            taken += op in run.op_called
            keywords = cases.keywords(case, store.read_inputs(case))
            p = AttentionCall(keywords)
            if outputs and p.heads * p.queries.lengths @ p.keys.lengths <= most_scores:
                outputs.pop("metadata", None)
                lab.check_attention(outputs, **keywords)
                computed += 1
        print(f"{chip}: {taken} of {len(names)} taken, {computed} computed and checked")
        assert taken >= share * len(names) and computed > len(names) / 2
