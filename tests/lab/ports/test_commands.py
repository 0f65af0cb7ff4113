"""`oplab replay`, here, over ssh and from an archive; and what is said of its runs."""

import json
import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import jax.numpy as jnp
import pytest

import lab
from lab import cli
from tests.lab.ports import in_jax
from tests.lab.ports.test_taps import departing, jitted, verdicts
from tests.lab.remote.test_hosts import relay, sshd  # noqa: F401
from tests.lab.remote.test_pack import run_archive

IN_TORCH, IN_JAX = (Path(__file__).with_name(f"in_{name}.py") for name in ("torch", "jax"))


def test_a_pytorch_port_is_judged_and_its_fault_is_named(store, oplab, capsys):
    status, rows, _ = oplab("replay", store, f"{IN_TORCH}:unscaled", "--name=mine")
    assert status == 1 and {row["backend"] for row in rows} == {"mine"}
    assert [row["module"] for row in rows if not row["ok"]] == ["layers.1.attn"]
    assert sorted(row["order"] for row in rows) == list(range(len(rows)))

    assert cli.main(["compare", str(store), "--junit", str(junit := store / "junit.xml")]) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert "mine first departs at layers.1.attn" in text and "cover 100% of the FLOPs" in text
    assert "mine, running freely: top-1 agreement" in text and "golden model in bfloat16" in text
    assert ElementTree.parse(junit).getroot().get("failures") == "1"

    case = next(row["case"] for row in rows if not row["ok"])
    assert "scale" in oplab("explain", store / case)[1][0]["cause"]
    assert cli.main(["report", str(store)]) == 1
    page = (store / "report.html").read_text()
    assert page.count("<svg") == 2 and page.count('class="case') == 1 and "1 inside" in page


def test_a_jax_port_passes_strict_with_what_it_does_not_tap(folder, store, oplab, monkeypatch):
    assert oplab("compare", store, "--strict")[0] == 1
    monkeypatch.setenv("PORT_WEIGHTS", str(folder / "weights.npz"))
    assert oplab("replay", store, f"{IN_JAX}:port")[0] == 0
    status, rows, said = oplab("compare", store, "--strict")
    assert status == 0 and "cover 100%" in said
    assert [(x["module"], x["judged_at"]) for x in rows if x["judged_at"]] == [("head", "Net")]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["nothing.py:port"], "cannot read"),
        ([IN_JAX], "FUNCTION"),
        ([f"{IN_JAX}:absent"], "no function 'absent'"),
        ([f"{IN_JAX}:port", "--dtype=float16"], "for a PyTorch port"),
        ([f"{IN_JAX}:port", "--names", IN_JAX], "not JSON"),
    ],
)
def test_a_port_that_is_refused_costs_no_earlier_replay(folder, store, capfd, arguments, says):
    lab.replay(store, jitted(in_jax.load(folder / "weights.npz", jnp.float32)))
    before = verdicts(store)
    assert cli.main(["replay", str(store), *map(str, arguments)]) == 2
    error = capfd.readouterr().err
    assert says in error and "Traceback" not in error and verdicts(store) == before


@pytest.mark.slow
def test_over_ssh(store, relay, oplab, runner_python, tmp_path):  # noqa: F811
    flags = ["--host=direct", "--host-dir", tmp_path / "far", "--runner-python", runner_python]
    status, rows, said = oplab("replay", store, f"{IN_TORCH}:unscaled", *flags)
    assert status == 1 and departing(store) == ["layers.1.attn"], said
    run = json.loads((store / rows[0]["case"] / "runs/port/run.json").read_bytes())
    assert run["details"]["host"] == "direct" and not list((tmp_path / "far").glob("replay-*"))


@pytest.mark.slow
def test_a_jax_port_on_a_host(folder, store, relay, oplab, tmp_path, repository):  # noqa: F811
    port = tmp_path / "port.py"
    weights = repr(str(folder / "weights.npz"))
    port.write_text(IN_JAX.read_text().replace('os.environ["PORT_WEIGHTS"]', weights))
    flags = ["--host=direct", "--host-dir", tmp_path / "far", "--host-python", sys.executable]
    (setup := tmp_path / "setup").write_text(f"export PYTHONPATH={shlex.quote(str(repository))}")
    flags += ["--host-setup", setup, "--name=sent"]
    status, _, said = oplab("replay", store, f"{port}:port", *flags)
    assert status == 0, said
    archive = tmp_path / "far" / "golden.pyz"
    assert cli.main(["pack", str(store), f"--port={port}:port", f"--out={archive}"]) == 0
    finished = run_archive(sys.executable, archive)
    assert finished.returncode == 0, finished.stderr
    assert oplab("merge", store, archive.with_suffix(".runs.zip"))[0] == 0
    status, rows, _ = oplab("compare", store, "--strict")
    assert status == 0 and {row["backend"] for row in rows} == {"sent", "port"}
    assert str(tmp_path) not in json.dumps(rows)


@pytest.mark.slow
def test_from_an_archive_with_no_jax(store, runner_python, tmp_path, oplab):
    archive = tmp_path / "far" / "golden.pyz"
    assert cli.main(["pack", str(store), f"--port={IN_TORCH}:honest", f"--out={archive}"]) == 0
    there = ["--port", f"{IN_TORCH}:unscaled", "--name=wrong", "--precision", "bfloat16"]
    for flags in ([], there):
        finished = run_archive(runner_python, archive, *flags)
        assert finished.returncode == 0, finished.stderr
    assert oplab("merge", store, archive.with_suffix(".runs.zip"))[0] == 0
    assert oplab("compare", store, "--backends=port", "--strict")[0] == 0
    wrong = [(x["backend"], x["module"]) for x in oplab("compare", store)[1] if not x["ok"]]
    assert wrong == [("wrong", "layers.1.attn")]
