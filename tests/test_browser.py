"""report.html's script and policy, in headless Chromium."""

import shutil

import pytest
from reports import HOSTILE, faulty, hostile, large

from bisect_trt.report.page import write_page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")


@pytest.fixture
def browse():
    """Opens a report's page. Any error, dialog, broken policy or request beyond the file fails the test."""
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page()
        problems = []
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda item: problems.append(item))
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

        def show(report):
            write_page(report)
            page.goto((report.directory / "report.html").as_uri())
            return page

        yield show
        assert problems == []


def names(page):
    return page.locator("#rows tbody td:nth-child(2)").all_text_contents()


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
    assert page.text_content("tr[aria-current] td:nth-child(2)") == "pool"


def test_a_large_table_opens_at_the_cause_and_follows_the_plot(browse, tmp_path):
    page = browse(large(tmp_path, 1000, 700))
    assert page.text_content("#range") == "601\u2013800 of 1,000"
    page.click("#next")
    assert (page.text_content("#range"), page.is_disabled("#next")) == ("801\u20131,000 of 1,000", True)
    page.click("#plot")
    assert abs(int(page.text_content("tr[aria-current] td")) - 478) <= 2
    page.click("th:has-text('local')")
    assert page.get_attribute("#rows tbody tr", "class") == "cause"


def test_names_run_no_script_and_load_nothing(browse, tmp_path):
    for text in HOSTILE:
        page = browse(hostile(tmp_path, text))
        assert (page.locator("script").count(), page.locator("img, iframe").count()) == (1, 0)
        assert page.text_content("#range").startswith("1")
