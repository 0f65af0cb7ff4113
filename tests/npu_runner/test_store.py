"""The store's guarantees: exact bytes, whole writes, and a clear error for every kind of damage."""

import contextlib
import json
import multiprocessing
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from npu_runner.core import tensors
from npu_runner.store import Run, Store, StoreError, Timing

DTYPES = [bool, np.int8, np.uint16, np.int32, np.int64, np.float16, ml_dtypes.bfloat16, np.float64]
FILES = ["case.json", "inputs.safetensors", "runs/b/run.json", "runs/b/outputs.safetensors"]
RUN = Run("b", "ok", versions={"x": "1"}, timing=Timing("wall", [1.5], 2.0, parts_us={"a": [1]}))


def write_case(store, value, size=4, name="c"):
    return store.write_case(name, "router", {"k": value}, {"logits": np.full(size, value)})


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "store")
    store.write_run(write_case(store, 1), RUN, {"indices": np.arange(4)})
    return store


def read_all(store):
    case = store.read_case("c")
    run = store.read_run("c", "b")
    return store.read_inputs(case)["logits"][0], store.read_outputs(case, run)["indices"].tolist()


def snapshot(store):
    return {path: path.read_bytes() for path in store.root.rglob("*") if path.is_file()}


def edit(store, file, change):
    path = store.case_dir("c") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


@pytest.mark.parametrize("seed", range(10))
def test_any_bits_come_back_exactly_and_safetensors_reads_them(tmp_path, seed):
    rng, arrays = np.random.default_rng(seed), {}
    for number, dtype in enumerate(map(np.dtype, DTYPES)):
        shape = rng.integers(0, 5, rng.integers(0, 4))
        bits = rng.integers(2 if dtype.kind == "b" else 256, size=shape.prod() * dtype.itemsize)
        arrays[f"张量 {number}"] = bits.astype(np.uint8).view(dtype).reshape(shape).T
    store = Store(tmp_path)
    case = store.write_case("c", "router", {}, arrays)
    save_file({name: x.copy() for name, x in arrays.items()}, tmp_path / "theirs")
    with open(tmp_path / "theirs", "rb") as file:
        theirs, _ = tensors.read(file)
    for found in (store.read_inputs(case), load_file(tmp_path / "c/inputs.safetensors"), theirs):
        assert found.keys() == arrays.keys()
        for name, x in arrays.items():
            y = found[name]
            assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())
    reordered = store.write_case("d", "router", {}, dict(reversed(arrays.items())))
    assert reordered.sha256 == case.sha256


@pytest.mark.parametrize("name", ["", " ", "..", "../x", "/x", "a\\b", ".x", "a\nb", "数" * 67])
def test_a_name_cannot_leave_the_store(store, tmp_path, name):
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(StoreError, match="case name"):
        write_case(store, 2, name=name)
    with pytest.raises(StoreError, match="backend name"):
        store.write_run(store.read_case("c"), Run(name, "failed"))
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("params", "inputs", "reason"),
    [({"k": 1}, 2, "inputs changed"), ({"k": 2}, 1, "parameters changed")],
)
def test_a_run_of_another_question_is_stale(store, params, inputs, reason):
    store.write_case("c", "router", params, {"logits": np.full(4, inputs)})
    with pytest.raises(StoreError, match=reason):
        read_all(store)
    write_case(store, 1)
    assert read_all(store) == (1, [0, 1, 2, 3])


def test_a_failed_run_replaces_the_outputs_of_an_earlier_one(store):
    store.write_run(store.read_case("c"), Run("b", "failed", "why"))
    assert os.listdir(store.run_dir("c", "b")) == ["run.json"]
    with pytest.raises(StoreError, match="has no outputs: its status is failed"):
        read_all(store)


@contextlib.contextmanager
def files_of_at_most(size):
    """The kernel then refuses a write halfway through, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [50, 200], ids=["in the tensors", "in the manifest"])
def test_a_write_that_the_disk_refuses_changes_nothing(store, room):
    before, case = snapshot(store), store.read_case("c")
    with files_of_at_most(room), pytest.raises(StoreError, match="cannot write"):
        write_case(store, 2)
    with files_of_at_most(room), pytest.raises(StoreError, match="cannot write"):
        store.write_run(case, RUN, {"indices": np.ones(4)})
    assert snapshot(store) == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named(store, monkeypatch):
    def write_to_a_full_disk(file, arrays):
        with open("/dev/full", "wb", buffering=0) as full:
            full.write(b"x")

    monkeypatch.setattr(tensors, "write", write_to_a_full_disk)
    with pytest.raises(StoreError, match="the disk is full"):
        write_case(store, 2)
    assert read_all(store)[0] == 1


@pytest.mark.parametrize("renames", [0, 1])
def test_ctrl_c_among_the_renames_still_leaves_one_whole_version(store, monkeypatch, renames):
    rename, calls = os.replace, []

    def interrupted(*paths):
        calls.append(paths)
        if len(calls) == renames + 1:
            raise KeyboardInterrupt
        rename(*paths)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_case(store, 2)
    case = store.read_case("c")
    assert store.read_inputs(case)["logits"][0] == case.params["k"]
    assert not list(store.root.rglob(".*"))


def die_while_writing(store):
    def write_half(file, arrays):
        file.write(b"half")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    tensors.write = write_half
    write_case(store, 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_writer_leaves_the_old_version_and_no_lock(store):
    writer = multiprocessing.get_context("fork").Process(target=die_while_writing, args=[store])
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL and read_all(store)[0] == 1
    assert store.read_inputs(write_case(store, 3))["logits"][0] == 3


def test_writers_that_race_leave_one_whole_version(store):
    with ThreadPoolExecutor(4) as pool:
        for _ in range(40):
            list(pool.map(lambda value: write_case(store, value, 5000), range(4)))
            case = store.read_case("c")
            assert (store.read_inputs(case)["logits"] == case.params["k"]).all()
    assert not list(store.root.rglob(".*"))


@pytest.mark.parametrize("file", FILES)
def test_a_file_cut_anywhere_is_refused_by_name(store, file):
    path = store.case_dir("c") / file
    whole = path.read_bytes().rstrip(b"\n")
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(StoreError, match=f"{file}: it is truncated"):
            read_all(store)


@pytest.mark.parametrize("file", FILES[1::2])
def test_a_bit_flipped_anywhere_in_the_tensors_is_refused(store, file):
    path = store.case_dir("c") / file
    whole = path.read_bytes()
    for at, byte in enumerate(whole):
        path.write_bytes(whole[:at] + bytes([byte ^ 1 << at % 8]) + whole[at + 1 :])
        with pytest.raises(StoreError, match=f"cannot read .*{file}"):
            read_all(store)


def test_changed_inputs_are_found_without_loading_them(store):
    case = store.read_case("c")
    store.verify_inputs(case)
    save_file({"logits": np.full(4, 2)}, store.case_dir("c") / "inputs.safetensors")
    for check in (store.verify_inputs, store.read_inputs):
        with pytest.raises(StoreError, match=f"changed or truncated.*{case.inputs_sha256[:12]}"):
            check(case)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("case.json", {"format_version": 2}, "format version 2 .* upgrade"),
        ("case.json", {"format_version": None}, "not a file of a pallas-fa store"),
        ("case.json", {"op": "conv"}, "its op is 'conv'"),
        ("case.json", {"params": []}, "its 'params' is"),
        ("case.json", {"tensors": {"logits": {"dtype": "int64"}}}, "its tensor 'logits'"),
        ("runs/b/run.json", {"status": "fine"}, "its status is 'fine'"),
        ("runs/b/run.json", {"timing": {"timer": "wall"}}, "lacks 'samples_us'"),
        ("runs/b/run.json", {"timing": {"timer": "wall", "samples_us": ["1"]}}, "not a number"),
        ("runs/b/run.json", {"notes": [None]}, "not text"),
    ],
)
def test_a_wrong_manifest_is_refused_in_words(store, file, change, message):
    edit(store, file, change)
    with pytest.raises(StoreError, match=f"{file}: .*{message}"):
        read_all(store)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_manifests_saved_on_windows_or_with_later_keys_read_alike(store, encoding):
    before = store.read_case("c"), store.read_run("c", "b")
    for file in FILES[::2]:
        path = store.case_dir("c") / file
        values = json.loads(path.read_text()) | {"added later": 1}
        path.write_text(json.dumps(values, indent=2, sort_keys=True), encoding, newline="\r\n")
    assert (store.read_case("c"), store.read_run("c", "b")) == before
    assert read_all(store)[0] == 1
