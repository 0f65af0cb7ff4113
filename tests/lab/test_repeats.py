"""A pass holds for the last timed call too, and only for the code that ran."""

import itertools
import shutil
import types

import pytest

from npu_runner import worker
from npu_runner.ascend.launch import Launch, Samples, measure
from tests.lab.workbench import KERNELS, honest_outputs, kernel, oplab, small, store_of


@pytest.fixture
def store(tmp_path):
    return store_of(tmp_path / "s", small())


def verdicts(store, *flags):
    return {row["backend"]: row for row in oplab("compare", store.root, "--json", *flags).rows}


@pytest.mark.parametrize("framework", ["numpy", "jax", "torch"])
def test_both_the_first_call_and_the_last_are_judged(store, framework):
    named = ",".join(kernel(name, "stateful") for name in ("zeros_later", "same_buffer"))
    flags = ("--backends", named, "--option", f"framework={framework}", "--repeats", 2)
    ran = oplab("run", store.root, *flags)
    assert ran.status == 0, ran.out
    rows = verdicts(store)
    later, first = rows["stateful.py:zeros_later"], rows["stateful.py:same_buffer"]
    assert (later["verdict"], later["bits_repeat"]) == ("mismatch", False)
    assert later["reason"].startswith("the first call is right, and the last timed call is not")
    assert first["verdict"] == "mismatch" and "last timed" not in first["reason"]
    explained = oplab("explain", store.root, "--json").by("backend")
    assert explained["stateful.py:zeros_later"]["cause"] == "changes-between-calls + all-zero"


def test_it_says_whose_bits_repeat(store):
    oplab(
        "run", store.root, "--backends", f"{kernel('right')},{kernel('last_bit_later', 'stateful')}"
    )
    finished = oplab("compare", store.root)
    assert finished.status == 0
    assert "Bits repeat from the first call to the last timed one: with_numpy.py" in finished.out
    assert "Bits change from the first call to the last timed one: stateful.py" in finished.out
    oplab("run", store.root, "--backends", kernel("right"), "--again", "--repeats", 0)
    assert verdicts(store)["with_numpy.py:right"]["bits_repeat"] is None


def test_the_ascend_backend_keeps_its_last_timed_call():
    calls = itertools.count()
    card = types.SimpleNamespace(synchronize=lambda: None, peak_bytes=lambda: 0)
    card.time = lambda call, count: Samples([call() for _ in range(count)], [])
    launch = Launch("op", calls.__next__, lambda number: {"out": number}, {"part": calls.__next__})
    result = measure(card, launch, worker.Settings(repeats=3))
    assert (result.outputs, result.last) == ({"out": 0}, {"out": result.timing.samples_us[-1]})


def test_a_last_call_that_lacks_an_output_fails(store):
    outputs = honest_outputs(store, "small")

    class Forgetful:
        device, versions = "", {}

        def run(self, case, inputs):
            return worker.Result(outputs, "", last={"out": outputs["out"]})

    assert not worker.serve(store, "mine", Forgetful, ["small"], lambda event: None)
    assert "the last timed call gave no lse" in verdicts(store)["mine"]["reason"]


@pytest.fixture
def project(tmp_path):
    """A kernel that imports a module at once, and a package's module only when it is called."""
    folder = tmp_path / "project"
    (folder / "parts").mkdir(parents=True)
    shutil.copy(KERNELS / "with_numpy.py", folder / "helper.py")
    (folder / "parts" / "late.py").write_text("FACTOR = 1\n")
    (folder / "unused.py").write_text("")
    (folder / "mine.py").write_text(
        "import helper\n\n"
        "def f(q, k, v):\n"
        "    from parts.late import FACTOR\n"
        "    return helper.right(q, k, v) * FACTOR\n"
    )
    return folder


def test_an_edit_to_any_file_that_ran_makes_the_run_stale(store, project):
    def run():
        return oplab("run", store.root, "--backends", f"{project}/mine.py:f", "--json").rows[0]

    assert run()["status"] == "ok"
    (project / "unused.py").write_text("# edited\n")
    assert run()["status"] == "stored"
    for name in ("mine.py", "helper.py", "parts/late.py"):
        before = (project / name).read_text()
        (project / name).write_text(f"{before}# edited\n")
        row = verdicts(store)["mine.py:f"]
        assert (row["verdict"], row["reason"].split()[0]) == ("stale", name)
        assert oplab("explain", store.root).status == oplab("report", store.root).status == 1
        (project / name).write_text(before)
        assert oplab("compare", store.root).status == 0
    (project / "parts/late.py").write_text("FACTOR = 2\n")  # of the same size, within a second
    assert run()["status"] == "ok" and verdicts(store)["mine.py:f"]["verdict"] == "mismatch"
    (project / "helper.py").unlink()
    assert verdicts(store)["mine.py:f"]["verdict"] == "stale"


def test_a_moved_function_is_checked_where_it_is_named_and_a_baseline_not_at_all(store, project):
    oplab("run", store.root, "--backends", f"{project}/mine.py:f", "--repeats", 0)
    baseline = shutil.copytree(store.root, store.root.with_name("baseline"))
    (project / "helper.py").write_text((project / "helper.py").read_text() + "# edited\n")
    oplab("run", store.root, "--backends", f"{project}/mine.py:f", "--repeats", 0)
    assert verdicts(store, "--baseline", baseline)["mine.py:f"]["baseline"] == "no worse"
    moved = project.rename(project.with_name("moved"))
    row = verdicts(store)["mine.py:f"]
    assert row["verdict"] == "pass" and "its file is not here" in row["notes"][-1]
    assert (
        verdicts(store, "--backends", f"{moved}/mine.py:f")["mine.py:f"]["notes"]
        == row["notes"][:-1]
    )
    (moved / "helper.py").write_text("")
    assert verdicts(store, "--backends", f"{moved}/mine.py:f")["mine.py:f"]["verdict"] == "stale"
