import itertools
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from lab import cases, cli
from lab.commands.plan import metadata
from npu_runner.store import Run, Store

# One KV head, 256 causal queries and 512 keys in blocks of 128: rows of 3 and 4 visible blocks.
SHAPE = ["--B=1", "--N1=1", "--S1=256", "--S2=512", "--mask=1"]
CUBES = [[(0, 0, 0, 0, 1, 1, 0), (0, 1, 1, 0, 1, 2, 1)], [(0, 1, 2, 1, 0, 0, 2)]]
VECTORS = [[], [(0, 1, 0, 3, 0, 64), (0, 1, 0, 3, 64, 64), (0, 1, 0, 3, 128, 0)]]


def buffer(header=(2, 1, 128, 128), cubes=CUBES):
    words = np.zeros(8192, np.int32)
    words[: len(header)] = header
    cube, vector = header[4:6] or (36, 72)
    parts = (16, cube, cubes), (16 + len(cubes) * cube * 16, vector, VECTORS)
    for start, cores, sections in parts:
        for section, slots in enumerate(sections):
            for core, slot in enumerate(slots):
                at = start + (section * cores + core) * 16
                words[at : at + len(slot)] = slot
    return words


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        assert cli.main(["plan", "--json", *map(str, arguments)]) == 0
        rows = json.loads(capsys.readouterr().out)
        return lambda who, kind: [r for r in rows if (r["plan"], r["kind"]) == (who, kind)]

    return run


@pytest.fixture
def saved(tmp_path):
    buffer().tofile(tmp_path / "metadata.bin")
    return tmp_path / "metadata.bin"


def test_one_long_row_is_cut_among_the_cores(plan):
    rows = plan("--N1=4", "--N2=1", "--S1=1", "--S2=8192", "--cores=4")
    [summary], [merge] = rows("ours", "summary"), rows("ours", "merge")
    items = [item for core in rows("ours", "core") for item in core["items"]]
    edges = [item[edge] for item in items for edge in ("first_block", "stop_block")]
    assert edges[0] == 0 and edges[1:-1:2] == edges[2::2]
    assert edges[-1] == summary["blocks"] == 8192 // summary["key_block"]
    assert merge["cores"] == [0, 1, 2, 3] and 1 <= summary["imbalance"] < 1.1


def test_idle_cores_count_as_imbalance(plan):
    [summary] = plan("--N1=1", "--S1=1", "--S2=16", "--cores=5")("ours", "summary")
    assert (summary["busy_cores"], summary["imbalance"]) == (1, 5)


@pytest.mark.parametrize(
    ("header", "name", "flag"),
    [
        ((2, 64, 256), "first", None),
        ((2, 0, 64, 256), "flagged", False),
        ((2, 1, 64, 256, 28, 56), "counted", True),
    ],
)
def test_each_header_is_read_and_named(plan, tmp_path, header, name, flag):
    buffer(header).tofile(tmp_path / "m")
    rows = plan("--metadata", tmp_path / "m")
    [summary] = rows("ascend", "summary")
    keys = ("header", "flash_decode", "sections", "query_block", "key_block", "merges", "blocks")
    assert [summary[key] for key in keys] == [name, flag, 2, 64, 256, 1, None]
    cores = rows("ascend", "core")
    assert [(core["section"], core["core"]) for core in cores] == [(0, 0), (0, 1), (1, 0)]
    assert (cores[2]["start"], cores[2]["first_workspace"]) == ({"bn2": 0, "m": 1, "s2": 2}, 2)
    merges = [(m["section"], m["workspaces"], m["first_row"]) for m in rows("ascend", "merge")]
    assert merges == [(1, 3, 0), (1, 3, 64)] and not rows("ours", "summary")


def test_a_stored_runs_metadata_is_shown_beside_ours(plan, tmp_path, capsys):
    store = Store(tmp_path)
    case = cases.attention("c", 1, 1, 1, 256, 512, 128, causal=True).write(store)
    store.write_run(case, Run("ascend", "ok"), {"metadata": buffer()})
    rows = plan(tmp_path / "c")
    assert [core["blocks"] for core in rows("ascend", "core")] == [4, 1, 2]
    assert rows("ascend", "summary")[0]["imbalance"] == pytest.approx(6 / (7 / 36))
    assert rows("ours", "core") == plan(*SHAPE)("ours", "core")
    assert cli.main(["plan", str(tmp_path / "c"), "--items"]) == 0
    text = capsys.readouterr().out
    assert "the later header" in text and "flash decode on" in text and "(0, 1, 2)" in text

    cases.attention("c", 1, 1, 1, 256, 640, 128).write(store)
    assert not plan(tmp_path / "c")("ascend", "summary")


@pytest.mark.parametrize(("split", "blocks"), [(0, [7, 7]), (1, [7, 7, 7, 7])])
def test_blocks_are_counted_on_the_headers_own_cores_and_heads(plan, tmp_path, split, blocks):
    """Two KV heads, each with two query heads. Every core takes one query head's 256 rows."""
    edges = [(0, 0, 0), (0, 2, 0), (1, 0, 0)] if split == 0 else [(i, 0, 0) for i in range(5)]
    cubes = [[(*start, *end, 0) for start, end in itertools.pairwise(edges)], []]
    buffer((2, 0, 128, 128, 28, 56, split), cubes).tofile(tmp_path / "m")
    rows = plan(*SHAPE, "--N1=4", "--N2=2", "--metadata", tmp_path / "m")
    assert [core["blocks"] for core in rows("ascend", "core")] == blocks
    assert rows("ascend", "summary")[0]["imbalance"] == pytest.approx(28 / len(blocks))


def as_text(form, encoding="utf-8"):
    return lambda words, path: path.write_text(form(words), encoding)


@pytest.mark.parametrize(
    "save",
    [
        lambda words, path: np.save(path, words.astype(np.int64).reshape(-1, 16)),
        lambda words, path: save_file({"out": np.ones(3), "metadata": words}, path),
        lambda words, path: np.savetxt(path, words, header="metadata", newline="\r\n"),
        as_text(lambda words: json.dumps(words.tolist()), "utf-8-sig"),
        as_text(lambda words: "\n".join(map(hex, words)), "utf-16"),
        as_text(lambda words: f"tensor({words.tolist()}, device='npu:0', dtype=torch.int32)"),
    ],
)
def test_a_buffer_reads_alike_however_it_was_saved(tmp_path, save):
    save(buffer(), tmp_path / "m.npy")
    assert metadata.read_metadata(tmp_path / "m.npy") == metadata.decode(buffer())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it has 0 words"),
        (bytes(32768), "after the metadata op has finished"),
        (buffer()[:2000].tobytes(), "counts 2 section(s), which take 3472"),
        (buffer(cubes=[[(5, 0, 0, 1, 0, 0, 0)], []]).tobytes(), "runs from (5, 0, 0) to (1, 0, 0)"),
        (buffer(cubes=[[(0, 0, 0, 9, 0, 0, 0)], []]).tobytes(), "this case has only B x Nkv = 1"),
        (buffer((2, 1, 128, 128, 28, 56, 2)).tobytes(), "words 4 to 6 are [28, 56, 2]"),
        (b"tensor([1, 128, ..., 0])", "line 1 has '...', not a 32-bit integer; print every word"),
        (b"1,128,128\n0,,0", "line 2 has an empty cell"),
        (b"PK\x03\x04", "an archive or a pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_buffer_is_refused_in_words(saved, capsys, content, message):
    saved.write_bytes(content)
    assert cli.main(["plan", *SHAPE, "--metadata", str(saved)]) == 2
    assert message in capsys.readouterr().err


def test_only_one_attention_case_has_a_plan(tmp_path, capsys):
    for name in "ab":
        cases.router(name, 1, 8, 2).write(Store(tmp_path))
    for arguments, message in [
        ([tmp_path], "holds 2 cases"),
        ([tmp_path / "a"], "only attention has a plan"),
        ([tmp_path / "a", "--B=2"], "not both"),
    ]:
        assert cli.main(["plan", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
