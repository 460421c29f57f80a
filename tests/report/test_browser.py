import shutil

import numpy as np
import pytest

from shardmill.audit import read_decisions
from shardmill.report import render_report
from shardmill.samples.schema import published_table
from support.reports import report_inputs, sample_table

MARKUP = "</script><img src=x onerror=alert(1)>\"'{{7*7}}"
CLASSES = ["cat", "dog", "=1+1", "'-a", 'é, "b"', MARKUP]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    text = {"key": MARKUP, "source": MARKUP, "label": MARKUP, "captions": [MARKUP]}
    text |= {"user.note": MARKUP, f"user.{MARKUP}": 1.5}
    rows = [
        text,
        {"status": "duplicate", "duplicate_of": "s0", "reason": MARKUP, "key": "x" * 300},
        {"split": MARKUP},
        {"status": "leak", "duplicate_of": "s2"},
        {"flags": ["mislabeled"], "suggested_label": "dog", "label_score": 0.9},
        *[{"flags": ["outlier"], "outlier_score": 0.8}] * 4,
        text | {"status": "failed", "reason": MARKUP},
        {"status": "filtered", "reason": "Blurred."},
        *[{"label": "dog"}] * 18,
        {"flags": ["lookalike"], "duplicate_of": "s11", "duplicate_score": 0.7},
        {"decision": "keep", "reason": MARKUP},
    ]
    inputs = report_inputs(
        sample_table(rows),
        name=MARKUP,
        classes=CLASSES,
        notes=[MARKUP],
        features=np.random.default_rng(0).normal(size=(len(rows), 4)),
        neighbor_indices=np.tile([0, 11, 12], (len(rows), 1)),
        decisions=[("s30", "keep", None, MARKUP), ("missing/today.jpg", "drop", None, "=blurred")],
        previous=("v1", published_table(sample_table([{}, {}, text | {"id": "gone"}]))),
    )
    path = tmp_path_factory.mktemp("report") / "report.html"
    path.write_text(render_report(inputs), encoding="utf-8")
    return path


@pytest.fixture
def page(browser, report):
    """The open report, which must raise no error, show no alert and fetch nothing."""
    trouble = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("dialog", lambda dialog: (dialog.type == "alert" and trouble.append(dialog), dialog.accept()))
        page.on("request", lambda request: request.url == report.as_uri() or trouble.append(request.url))
        page.goto(report.as_uri())
        yield page
    assert trouble == []


def mark(page, id, choice, label=None):
    page.locator(f'.card[data-id="{id}"]:visible').get_by_role("button", name=choice).click()
    if label is not None:
        page.get_by_label("New label").fill(label)
        page.keyboard.press("Enter")


def downloaded(page):
    with page.expect_download() as download:
        page.click("#download")
    return download.value.path()


def decisions(path):
    """Those after the two of the earlier round."""
    lines = read_decisions(str(path)).lines
    assert [(line.sample, line.reason) for line in lines[:2]] == [
        ("s30", MARKUP),
        ("missing/today.jpg", "=blurred"),
    ]
    return {line.sample: (line.decision, line.label) for line in lines[2:]}


def test_users_text_stays_text_and_pictures_load(page):
    for place in ("h1", "#notes li", "#duplicate .name", "#duplicate q", "#duplicate em", "#failed code"):
        assert page.locator(place).first.text_content() == MARKUP
    assert page.locator("#decided em").text_content() == MARKUP
    assert MARKUP[:15] in page.locator("#duplicate .column").first.text_content()
    assert page.locator("#lookalike .score").all_inner_texts() == ["0.70"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth === 64)")
    assert page.locator("#changes summary").all_inner_texts() == [
        *("26 added", "2 removed", "1 relabeled"),
        "2 changed values in columns",
    ]


def test_nothing_sticks_out_at_wide_and_phone_widths(page):
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    for width in (1440, 700, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_marks_download_as_the_file_that_the_audit_reads(page):
    mark(page, "s1", "Keep")
    mark(page, "s3", "Keep")
    mark(page, "s3", "Keep")
    mark(page, "s10", "Drop")
    mark(page, "s4", "Relabel")
    page.keyboard.press("Enter")
    mark(page, "s0", "Relabel", "no such class")
    page.get_by_role("button", name="Cancel").click()
    for number, label in enumerate(CLASSES[2:], 5):
        mark(page, f"s{number}", "Relabel", label)
    page.reload()
    path = downloaded(page)
    relabeled = {f"s{number}": ("relabel", label) for number, label in enumerate(CLASSES[1:], 4)}
    assert decisions(path) == {"s1": ("keep", None), "s10": ("drop", None)} | relabeled
    assert "s5,relabel,'=1+1," in path.read_text(encoding="utf-8-sig").splitlines()

    page.click("#clear")
    assert not page.is_visible("#download")
    mark(page, "s1", "Drop")
    page.set_input_files("#earlier", path)
    page.get_by_text("Read 9.").wait_for()
    assert decisions(downloaded(page)) == {"s1": ("drop", None), "s10": ("drop", None)} | relabeled


def test_a_new_class_is_confirmed_and_an_earlier_file_keeps_its_paths_and_reasons(page, tmp_path):
    mark(page, "s4", "Relabel", "eel")
    page.get_by_label("Add this class").check()
    page.locator("dialog").get_by_role("button", name="Relabel").click()
    (tmp_path / "old.csv").write_text('path;decision;reason\n4.jpg;drop;"dark, =blurred"\n')
    page.set_input_files("#earlier", tmp_path / "old.csv")
    page.get_by_text("Read 1.").wait_for()
    assert [line[1:] for line in read_decisions(str(downloaded(page))).lines[2:]] == [
        ("4.jpg", "drop", None, "dark, =blurred"),
        ("s4", "relabel", "eel", None),
    ]


def pressed(page, id):
    return page.locator(f'.card[data-id="{id}"]:visible [aria-pressed=true]').all_inner_texts()


def test_two_tabs_share_their_marks(page):
    other = page.context.new_page()
    other.goto(page.url)
    mark(page, "s1", "Keep")
    other.get_by_text("1 new decision").wait_for()
    mark(other, "s10", "Drop")
    page.get_by_text("2 new decisions").wait_for()
    mark(page, "s3", "Drop")
    assert decisions(downloaded(page)) == {"s1": ("keep", None), "s10": ("drop", None), "s3": ("drop", None)}


def test_the_next_version_shows_what_was_decided_and_an_old_mark_does_not_undo_it(page, report):
    assert pressed(page, "s30") == ["Keep"]
    mark(page, "s1", "Keep")
    mark(page, "s3", "Keep")
    # The first mark was applied, and the second was changed elsewhere. As after `forget`, no file is at hand.
    rows = [{}, {"decision": "keep", "reason": "Kept by a reviewer."}, {}]
    rows += [{"decision": "relabel", "label": "dog", "reason": "It barks."}, {"flags": ["outlier"]}]
    report.with_name("next.html").write_text(
        render_report(report_inputs(sample_table(rows), name=MARKUP)), encoding="utf-8"
    )
    later = page.context.new_page()
    later.goto(report.with_name("next.html").as_uri())
    assert (pressed(later, "s1"), pressed(later, "s3")) == (["Keep"], ["Relabel"])
    assert not later.is_visible("#download")
    mark(later, "s4", "Drop")
    mark(later, "s1", "Drop")
    assert [line[1:] for line in read_decisions(str(downloaded(later))).lines] == [
        ("s3", "relabel", "dog", "It barks."),
        ("s4", "drop", None, None),
        ("s1", "drop", None, None),
    ]


def test_the_map_draws_each_view_and_names_the_point_under_the_pointer(page):
    drawings = set()
    for view in ("class", "status", "split", "pictures"):
        page.click(f"[data-view={view}]")
        drawings.add(page.evaluate("document.querySelector('canvas').toDataURL()"))
    assert len(drawings) == 4
    page.click("[data-view=status]")
    assert page.locator(".legend button").all_inner_texts() == ["kept", "duplicate", "leak", "filtered"]
    x, y = page.evaluate("[data.map.x[3], data.map.y[3]]")
    box = page.locator("canvas").bounding_box()
    at = {"x": 24 + x / 1000 * (box["width"] - 48), "y": 24 + y / 1000 * (box["height"] - 48)}
    page.hover("canvas", position=at)
    assert page.inner_text(".tip") == "3.jpg\ncat · train · leak"
