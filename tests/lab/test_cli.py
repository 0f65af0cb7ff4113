import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from lab import cli, devices, output, sweep
from lab.compare.files import csv_cell
from npu_runner.store import Store
from tests.lab.workbench import kernel, oplab


def test_the_demo_runs_every_backend_here_and_names_the_others(tmp_path, runner_python):
    finished = oplab("demo", "--store", tmp_path, "--json")
    assert finished.status == 0, finished.out
    passed = {(row["op"], row["backend"]) for row in finished.rows if row["verdict"] == "pass"}
    here = ["pallas-gpu-interpret", "pallas-tpu-interpret", "xla", "torch-cpu"]
    if devices.absent("cuda"):
        assert "Not run: pallas-gpu: no NVIDIA GPU" in finished.err
    else:
        here += ["pallas-gpu", "torch-cuda"]
    assert passed >= {(op, backend) for op in ("attention", "router") for backend in here}
    for row in finished.rows:
        if row["ok"] and row["verdict"] != "skipped":
            assert (row["time_us"] is None) == row["backend"].endswith("interpret")
    assert oplab("compare", tmp_path).status == 0


@pytest.mark.parametrize(
    "command",
    [
        "router --T 5 --N 16 --k 3 --shared 2 --n-groups 4 --top-groups 2 --grad",
        "attention --N1 4 --N2 2 --S1 5,0,9 --S2 7,3,4 --D 24 --Dv 8 --layout tnd --dtype bf16 "
        "--mask 4 --wL 3 --causal --prefix 2 --sinks --softcap 5 --lse-grad --normal",
    ],
)
def test_one_case_from_flags_with_gradients(command, tmp_path):
    finished = oplab(*command.split(), "--backends", "XLA", "--store", tmp_path, "--json")
    (row,) = finished.rows
    assert finished.status == 0 and row["timer"] in ("wall", "device") and row["time_us"] > 0
    assert {"dlogits"} <= set(row["ratios"]) or {"dq", "dk", "dv", "dsinks"} <= set(row["ratios"])


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("nonsense", "No such command"),
        ("attention --N1 6 --N2 4", "multiple"),
        ("attention --S1 0", "--S1 0"),
        ("attention --S1 many", "--S1 many"),
        ("attention --mask 9", "--mask 9"),
        ("attention --wL 4", "needs --mask 4"),
        ("attention --qMin 3 --qMax -3", "minimum"),
        ("attention --vMax nan", "range"),
        ("attention --dtype int8", "float16"),
        ("attention --B 99999999999999999999999", "too large"),
        ("attention --name ../up", "slash"),
        ("attention --backends tpu", "pallas-tpu"),
        ("attention --backends absent.py:f", "absent.py"),
        ("attention --backends torch-cpu --runner-python nowhere", "--runner-python"),
        ("attention --npu-dump absent.txt", "absent.txt"),
        ("attention --option kernel", "KEY=VALUE"),
        ("router --k 300", "k=300"),
        ("router --scoring softmax --shared 1", "n_shared"),
        ("top_k --N 40 --k 41", "k=41"),
        ("top_k --k 0", "empty"),
        ("matmul --dtype int8", "float16"),
        ("run absent", "no store"),
    ],
)
def test_bad_input_exits_with_2_says_why_and_stores_nothing(command, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finished = oplab(*command.split())
    assert finished.status == 2 and said in finished.err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "shapes"),
    [
        ("router --T 3 --N 8 --k 2 --shared 2", {"logits": [3, 10], "bias": [8]}),
        ("router --tokens 3 --experts 8 --scoring softmax --no-bias", {"logits": [3, 8]}),
        ("top_k --T 3 --width 9", {"x": [3, 9]}),
        ("top_k --rows 3 --N 9", {"x": [3, 9]}),
        ("matmul --M 2 --K 3 --N 4", {"a": [2, 3], "b": [3, 4]}),
    ],
)
def test_released_flags_size_the_case(command, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "run", lambda *_: [])
    oplab(*command.split(), "--store", tmp_path)
    tensors = Store(tmp_path).read_case(command.split()[0]).tensors
    assert {name: tensor["shape"] for name, tensor in tensors.items()} == shapes


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_has_help(name):
    finished = oplab(name, "--help")
    assert finished.status == 0 and f"oplab {name}" in finished.out and name in oplab().out


def test_comparing_never_imports_jax(tmp_path, repository):
    flags = ("--N1", 1, "--S1", 4, "--S2", 4, "--layout", "BSND", "--store", tmp_path)
    assert oplab("attention", *flags, "--backends", kernel("right")).status == 0
    script = "import sys, lab.cli; sys.exit(lab.cli.main() or 'jax' in sys.modules)"
    assert not subprocess.run(
        [sys.executable, "-c", script, "compare", tmp_path], cwd=repository
    ).returncode


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*"a1 _*`|\\<>&[]()!#~$=\"',\n\x1b é", "http://", "&lt;"])).map(
        "".join
    )
)
def test_a_cell_stays_text_in_every_format(text):
    rows, visible = [{"name": text, "next": "end"}], output.printable(text).strip()
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(output.markdown_table(rows))
    cells = [token.children for token in tokens if token.type == "inline"][2:]
    assert {part.type for cell in cells for part in cell} <= {"text"}
    assert ["".join(part.content for part in cell) for cell in cells] == [visible, "end"]
    assert len(output.text_table(rows).splitlines()) == 3 and visible in output.text_table(rows)
    first, second = map(csv_cell, rows[0].values())
    assert not first.lstrip().startswith("=") and first.endswith(output.printable(text))
    assert second == "end" and json.loads(json.dumps(output.plain(rows))) == rows


def test_a_misspelt_option_is_refused(tmp_path):
    refused = oplab("moe", "--option", "compil=true", "--store", tmp_path)
    assert refused.status == 2 and "compile" in refused.err
