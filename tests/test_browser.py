"""report.html's script and policy, in headless Chromium."""

import shutil

import pytest
from reports import HOSTILE, faulty, hostile, large, planned, widespread

from bisect_trt.report.page import write_page
from bisect_trt.report.rows import RowIndex

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def browse(browser):
    """Opens a report's page. Any error, dialog, broken policy or request beyond the file fails the test."""
    page, problems = browser.new_page(has_touch=True), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda item: problems.append(item))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

    def show(report, fragment=""):
        write_page(report)
        page.goto((report.directory / "report.html").as_uri() + fragment)
        return page

    yield show
    page.close()
    assert problems == []


def names(page):
    cells = page.locator("#rows tbody td:nth-child(2)")
    return cells.evaluate_all("cells => cells.map(cell => (cell.querySelector('summary') ?? cell).textContent)")


def test_the_table_sorts_and_filters(browse, tmp_path):
    report = faulty(tmp_path)
    page = browse(report)
    page.click("th:has-text('node')")
    assert names(page) == sorted(row.name for row in report.rows)
    page.click("th:has-text('node')")
    assert names(page) == sorted((row.name for row in report.rows), reverse=True)
    page.fill("#filter", "maxpool")
    assert (names(page), page.text_content("#range")) == (["pool"], "1\u20131 of 1")
    page.fill("#filter", "")
    page.check("#suspects")
    assert set(names(page)) == {"pad", "pool", "log"}
    page.fill("#filter", "nothing like it")
    page.click(".finding a[href^='#row-']")
    assert page.text_content("tr[aria-current] summary") == "pool"


def test_a_large_table_opens_at_the_cause_and_follows_the_plot(browse, tmp_path):
    page = browse(large(tmp_path, 1000, 700))
    assert page.text_content("#range") == "601\u2013800 of 1,000"
    page.click("#next")
    assert (page.text_content("#range"), page.is_disabled("#next")) == ("801\u20131,000 of 1,000", True)
    page.click("#plot")
    assert abs(int(page.text_content("tr[aria-current] td")) - 500) <= 2
    page.click("th:has-text('local')")
    assert page.get_attribute("#rows tbody tr", "class") == "cause"


def test_names_run_no_script_and_load_nothing(browse, tmp_path):
    for text in HOSTILE:
        page = browse(hostile(tmp_path, text))
        assert (page.locator("script").count(), page.locator("img, iframe").count()) == (1, 0)
        assert page.text_content("#range").startswith("1")


def test_the_filter_takes_the_viewers_queries(browse, tmp_path):
    report = faulty(tmp_path)
    report.rows[0].module, report.rows[1].kept = "stem.conv", "overflow: it is large"
    page, index = browse(report), RowIndex(report.rows)
    words = "op:pad op:p status:inh status:kept module:stem finding:1 local>1e-3 accum<1e-3 zeros>3% nan>0 net.py:41"
    for query in (*words.split(), "accum>1e-3 local<1e-3", "local>1e", "(.*"):
        page.fill("#filter", query)
        assert names(page) == [report.rows[at].name for at in index.matching(query, range(7))], query


def test_touch_and_keyboard_open_a_rows_details(browse, tmp_path):
    page = browse(faulty(tmp_path), "#row-4")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.is_visible("#row-4 .source")
    page.tap("#row-4 summary")
    assert not page.is_visible("#row-4 .source")


def test_an_address_goes_to_its_row_and_back_returns_there(browse, tmp_path):
    page = browse(widespread(tmp_path), "#row-900")
    in_sight = "row => { const box = row.getBoundingClientRect(); return box.top > 0 && box.bottom <= innerHeight }"
    assert page.locator("#row-900[aria-current]").evaluate(in_sight)
    page.click("#finding-2 a[href^='#filter']")
    assert names(page) == ["node_700", "node_701", "node_702"]
    page.go_back()
    page.wait_for_selector("#row-900")
    assert page.input_value("#filter") == ""


def test_the_filter_that_back_restores_is_applied(browse, tmp_path):
    page = browse(faulty(tmp_path))
    page.fill("#filter", "status:cause")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("#row-1", state="detached")
    assert (page.input_value("#filter"), names(page)) == ("status:cause", ["pool"])


def test_the_precision_page_reaches_sorts_and_links_its_nodes(browse, tmp_path):
    page = browse(planned(tmp_path))
    focused = []
    for _ in range(12):
        page.keyboard.press("Tab")
        focused.append(page.evaluate("document.activeElement.id"))
    assert "filter" in focused
    page.click("th:has-text('local')")
    assert page.get_attribute("#rows tbody tr", "id") == "row-251"
    page.click("#precision a[href^='#filter']")
    assert page.locator("#rows tbody td:nth-child(9)").all_text_contents() == ["unchecked, kept"] * 2
    page.click("#precision summary")
    page.click("#precision li a >> nth=1")
    assert page.text_content("tr[aria-current] td") == "252"


@pytest.mark.parametrize("make", [planned, widespread])
def test_a_phone_shows_whole_numbers_and_labels_that_can_be_read(browse, tmp_path, make):
    page = browse(make(tmp_path))
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    boxes = "all => all.map(one => one.getBoundingClientRect().toJSON())"
    labels = page.locator(".plot text:visible").evaluate_all(boxes)
    assert labels and all(box["height"] >= 10 and 0 <= box["left"] < box["right"] <= 390 for box in labels)
    count_lines = """all => all.map(one => {
        const range = new Range();
        range.selectNodeContents(one.firstChild ?? one);
        return range.getClientRects().length;
    })"""
    assert max(page.locator(".whole, .figures td, #row-4 td + td + td").evaluate_all(count_lines)) == 1
