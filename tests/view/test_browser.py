import re
import shutil

import numpy as np
import pytest

from shardmill.audit import read_decisions
from support.versions import sample_id
from support.viewing import viewing

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def path(tmp_path):
    return tmp_path / "decisions.csv"


@pytest.fixture
def tab(browser, pets, path):
    """Opens a view in a new tab, which must raise no error, show no alert and ask no other server."""
    trouble = []
    with (
        viewing(pets, path) as client,
        browser.new_context(viewport={"width": 1000, "height": 600}) as context,
    ):
        link = str(client.base_url)
        context.set_default_timeout(120_000)
        context.on("weberror", lambda error: trouble.append(error.error))
        context.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        context.on("request", lambda request: request.url.startswith(link) or trouble.append(request.url))

        def open_tab(view=""):
            page = context.new_page()
            page.goto(f"{link}#{view}")
            page.wait_for_selector(".card")
            return page

        yield open_tab
    assert trouble == []


def card(page, row):
    return page.locator(f'#grid [data-id="{sample_id(row)}"]')


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def saved(page, path):
    expect(page.locator("#said")).to_have_text(re.compile("Saved|Undid"))
    rows = {sample_id(row): row for row in range(60)}
    return {rows[line.sample]: line.label or line.decision for line in read_decisions(str(path)).lines}


def test_keys_decide_on_one_sample_or_all_that_match_and_two_tabs_lose_nothing(tab, path):
    page, other = tab(), tab("flag=mislabeled")
    press(page, "d", "k", "r")
    page.keyboard.type("ee")
    press(page, "Enter")
    expect(card(page, 2).locator(".mark")).to_have_text("→ eel")
    assert saved(page, path) == {0: "drop", 1: "keep", 2: "eel"}
    press(other, "a", "s")
    before = {0: "drop", 1: "keep", 2: "eel", 3: "dog", 4: "eel"}
    assert saved(other, path) == before
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(card(page, 3).locator(".mark")).to_have_text("→ dog")

    press(page, "a", "d")
    assert saved(page, path) == {row: "drop" for row in range(60) if row != 6}
    page.reload()
    page.wait_for_selector(".card")
    press(page, "z")
    assert saved(page, path) == before
    page.get_by_role("button", name="5 decisions · 5 to apply").click()
    expect(page.locator("#apply pre")).to_have_text(f"shardmill run RECIPE --set audit.decisions={path}")

    path.write_text("id,decision\n0.jpg,kep\n")
    press(other, "d")
    expect(other.locator("#problem")).to_contain_text("Not saved")
    expect(card(other, 4).locator(".mark")).to_have_text("→ eel")


def test_the_address_holds_the_view_and_counts_and_the_map_lead_into_it(tab):
    page = tab()
    page.locator('[data-value="dropped"] a').click()
    expect(page.locator("#total")).to_have_text("3 samples")
    card(page, 1).click()
    expect(page.locator(".stage .places rect")).to_have_count(2)
    page.reload()
    expect(page.locator("#reason")).to_have_text("Resembles another.")
    expect(page.locator(".stage .shapes text")).to_have_text("dog")
    press(page, "ArrowRight")
    expect(page.locator("#reason")).to_have_text("is missing")
    page.go_back()
    expect(page.locator("#detail")).to_be_hidden()

    page.get_by_label("Where").fill("prize > 1")
    press(page, "Enter")
    expect(page.locator("#refusal")).to_contain_text("'prize'")
    page.get_by_role("button", name="Overview").click()
    page.get_by_role("link", name="2 flagged and kept").click()
    expect(page.locator("#grid .card").first).to_have_attribute("data-id", sample_id(4))
    page.go_back()
    (canvas := page.locator("#map canvas")).scroll_into_view_if_needed()
    box = canvas.bounding_box()
    corner = {"x": box["width"] - 4, "y": box["height"] - 4}
    canvas.drag_to(canvas, source_position={"x": 4, "y": 4}, target_position=corner)
    expect(page.locator("#total")).to_have_text("59 samples")


def test_users_text_stays_text_and_masks_are_drawn_as_coco_reads_them(tab, markup):
    page = tab(f"open={sample_id(2)}")
    for place in ("#stages b", "#reason", "#captions q"):
        expect(page.locator(place)).to_have_text(markup)
    expect(page.locator("#facts dl").get_by_text(markup)).to_have_count(2)
    page.get_by_role("button", name="Overview").click()
    expect(page.locator("#remarks li")).to_have_text(markup)
    page.wait_for_selector("#map")
    assert page.locator("img[src=x]").count() == 0

    coco = pytest.importorskip("pycocotools.mask")
    mask = np.random.default_rng(0).random((9, 20)) < 0.6
    mask[:, 4:10] = True
    drawn = page.evaluate(
        """async (rle) => {
          const shape = (await import("./shapes.js")).drawObject({ rle }, 9).firstChild;
          const pen = new OffscreenCanvas(20, 9).getContext("2d");
          pen.fill(new Path2D(shape.getAttribute("d")));
          return [...pen.getImageData(0, 0, 20, 9).data];
        }""",
        coco.encode(np.asfortranarray(mask, np.uint8))["counts"].decode(),
    )
    assert (np.reshape(drawn, (9, 20, 4))[..., 3] == 255 * mask).all()
