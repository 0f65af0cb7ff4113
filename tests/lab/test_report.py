import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib import colors, image

from lab.ops.router import standard
from lab.report import contents, heat
from lab.verdicts.findings import ErrorMap
from npu_runner.store import Run, Timing
from tests.lab.workbench import honest_outputs, oplab, put_run, small, store_of

HOSTILE = '<script>x<img src=x onerror="y"> | [a](b) **c** `d` &amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + " "

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    store = store_of(
        tmp_path_factory.mktemp("s"), small(HOSTILE), standard.router(8, 16, 1, 2, name="router")
    )
    about = {"device": f"card {HOSTILE}", "versions": {"cann": "8.5"}}
    put_run(store, HOSTILE, "good", timing=Timing("device", [10, 20, 30, 40, 50]), **about)
    outputs = honest_outputs(store, HOSTILE)
    outputs["out"][0, 7, 1] += 1
    put_run(store, HOSTILE, "one-row", outputs, timing=Timing("wall", [900.0]))
    outputs = honest_outputs(store, HOSTILE)
    outputs["lse"] /= np.log(2)
    put_run(store, HOSTILE, "<b>base2", outputs, timing=Timing("interpreter", [777.0]))
    put_run(store, "router", "good")
    store.write_run(store.read_case("router"), Run("crashed", "failed", f"died: {HOSTILE}"))
    finished = oplab("report", store.root)
    html, markdown = ((store.root / f"report.{x}").read_text("utf-8") for x in ("html", "md"))
    return finished, Page(html), Page(MarkdownIt("commonmark").enable("table").render(markdown))


def test_both_forms_hold_verdicts_causes_times_and_versions(reported):
    finished, *pages = reported
    assert finished.status == 1 and "2 of 2 cases have a mismatch" in finished.out
    for page in pages:
        for said in ("2 pass", "2 mismatch", "1 failed", "[lse-base-2]", "cann 8.5", "device time"):
            assert said in page.text
        assert "head 1 of 2; row 7 of 24" in page.text and "synchronised wall time" in page.text
        assert "777" not in page.text


def test_users_text_stays_text_and_nothing_is_fetched(reported):
    _, html, markdown = reported
    for page in (html, markdown):
        for said in (f"card {HOSTILE}", f"died: {HOSTILE}", "<b>base2"):
            assert said in page.text
        assert not page.all("script") and not page.all("link")
    assert not markdown.all("img") and not markdown.all("a")
    assert all(img["src"].startswith("data:image/png") for img in html.all("img"))
    anchors = {f"#{div['id']}" for div in html.all("div") if "id" in div}
    assert {link["href"] for link in html.all("a")} == anchors


def test_the_heat_map_marks_the_wrong_row_of_the_wrong_head(reported):
    red = colors.to_rgb(heat.LEVELS[-2][1])
    marked = []
    for img in reported[1].all("img"):
        pixels = image.imread(io.BytesIO(base64.b64decode(img["src"].partition(",")[2])))
        marked.append(np.argwhere(np.isclose(pixels[..., :3], red).all(-1)).tolist())
    assert [[1, 7]] in marked and [] in marked
    assert f"|{'.' * 24}|\n|{'.' * 7}#{'.' * 16}|" in reported[2].text


def test_a_timing_bar_shows_the_median_the_quartiles_and_the_range(reported):
    styles = [mark["style"] for mark in reported[1].all("i") if "class" in mark]
    expected = ["left:0.00%;width:60.00%", "left:20.00%;width:80.00%", "left:40.00%;width:40.00%"]
    assert styles[:3] == expected


def test_one_wrong_row_survives_pooling():
    ratios = np.zeros((100, 5000))
    ratios[99, 2501] = 2
    pooled = heat.pool(ErrorMap("out", ratios, "head", "row"))
    assert np.argwhere(pooled.levels).tolist() == [[31, 128]]
    assert "".join(pooled.text()).count("x") == 1


def test_a_damaged_case_and_what_was_left_out_are_said(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "MAX_PASSING_MAPPED", 1)
    store = store_of(tmp_path / "s", small("a"), small("b"), small("c"))
    for name in "abc":
        put_run(store, name, "good")
    assert oplab("report", store.root, "-o", tmp_path / "r.pdf").status == 2
    assert oplab("report", store.root, "-o", tmp_path / "new" / "r.html").status == 0
    (store.case_dir("b") / "case.json").write_text("{")
    assert oplab("report", store.root, "-o", tmp_path / "r.html").status == 1
    text = Page((tmp_path / "r.html").read_text("utf-8")).text
    assert "truncated or not JSON" in text and "1 more passing runs have no heat map" in text
