"""The manual's links lead somewhere, its commands exist, and its Python runs."""

import re
import shlex
from pathlib import Path

import jax
import pytest

from lab import cli

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The pages whose Python blocks, in order, make a program that needs only the library.
PROGRAMS = [
    "README.md",
    *(f"docs/kernels/{n}.md" for n in ("attention", "training", "serving", "sparse")),
    *(f"docs/kernels/{n}.md" for n in ("delta_rule", "router", "moe", "sharding")),
]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def blocks(page, language):
    return [code for kind, code in FENCED.findall(page.read_text("utf-8")) if kind == language]


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_resolve():
    pages = [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("results/*.md")]
    assert [(p.name, link) for p in pages for link in links(p) if not resolves(link, p)] == []


def test_pages_that_the_source_names_exist():
    folders = ("pallas_fa", "lab", "npu_runner", "experiments", "examples")
    source = "".join(f.read_text("utf-8") for name in folders for f in ROOT.glob(f"{name}/**/*.py"))
    named = set(re.findall(r"\bdocs/[\w/]+\.md(?:#[\w-]+)?", source))
    assert named
    assert [link for link in named if not resolves(link, PAGES[0])] == []


def test_the_readme_lists_every_page():
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= set(links(PAGES[0]))


@every_page
def test_named_source_files_exist(page):
    folders = "pallas_fa|lab|npu_runner|experiments|examples|tests|results|scripts"
    named = re.findall(rf"`((?:{folders})/[a-z0-9_/.]*)`", prose(page))
    assert [name for name in named if not (ROOT / name).exists()] == []


@every_page
def test_commands_and_their_flags_exist(page, capsys):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for line in (line for line in lines if line.startswith("oplab ")):
        _, command, *words = shlex.split(line, comments=True)
        assert cli.main([command, "--help"]) == 0, line
        offered = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
        assert {word.split("=")[0] for word in words if word.startswith("--")} <= offered, line


@pytest.mark.parametrize(
    "name", [PROGRAMS[0], *(pytest.param(name, marks=pytest.mark.slow) for name in PROGRAMS[1:])]
)
def test_python_runs(name):
    if "sharding" in name and jax.device_count() < 8:
        pytest.skip("the page needs 8 devices")
    program = "".join(blocks(ROOT / name, "python"))
    assert program
    exec(compile(program, name, "exec"), {})
