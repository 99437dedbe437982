"""The HTML report, in a real browser."""

import shutil

import pytest
from report_samples import finding, report, result

from opdb.model.results import CHECKS
from opdb.runtime.dtypes import DTYPES
from pytest_njt.reporting.html import write_html
from pytest_njt.reporting.report import rerun_command

SMALL = report(
    result("foreach.neg", finding("tail", message="element 4: got 0", tags=["unaligned"]), finding("x", known="old")),
    result("foreach.neg", dtype="int64"),
    result("foreach.neg", check="backward"),
    result("foreach.neg", device="cuda", stale=["gone"]),
    result("jagged.sum", finding("holes", known="old")),
    result("jagged.sum", dtype="int64", skipped="this torch lacks it"),
    titles={"old": "sum counts the holes", "gone": "neg was slow"},
    seed=7,
    rerun_args=["--njt-known=my  known.toml"],
)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, timeout=120_000)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a report. The page may raise no error and request nothing but itself."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(120_000)
    page, path = context.new_page(), tmp_path / "report.html"
    errors, requests = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(report):
        write_html(path, report)
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert (errors, requests) == ([], [path.as_uri()])


def cells(page):
    return page.locator("td button").evaluate_all("buttons => buttons.map((button) => button.title)")


def test_the_matrix_follows_the_filters(open_page):
    page = open_page(SMALL)
    assert page.locator("#outcomes b").all_inner_texts() == ["2", "1", "2", "1"]
    assert page.locator("#partial").is_hidden()
    page.select_option("#device", "cpu")
    assert cells(page) == [
        "foreach.neg int64: passed",
        "foreach.neg float32: failed",
        "jagged.sum int64: skipped",
        "jagged.sum float32: xfailed",
    ]
    page.click("#checks >> text=backward")
    assert cells(page) == ["foreach.neg float32: passed"]
    page.click("#checks >> text=forward")
    page.fill("#op", "JAG*sum")
    page.select_option("#dtype", "float32")
    assert cells(page) == ["jagged.sum float32: xfailed"]
    assert page.locator(".cause summary b").all_inner_texts() == ["sum counts the holes"]
    page.click("#outcomes .failed")
    assert "No case matches" in page.inner_text("#matrices")


def test_findings_are_grouped_and_their_commands_copy(open_page):
    page = open_page(SMALL)
    new, known = page.locator(".cause summary").all_inner_texts()
    assert "foreach.neg forward: wrong-value" in new and "all tagged unaligned" in new
    assert "sum counts the holes" in known and "2 findings in 2 cases" in known
    assert "neg was slow" in page.inner_text(".stale")
    assert page.inner_text(".finding pre") == "element 4: got 0"

    page.click(".finding >> text=Copy")
    page.wait_for_selector("text=Copied")
    record = next(record for record in SMALL["cases"] if record["id"] == "njt::foreach.neg::forward[cpu-float32]")
    command = rerun_command(record, record["findings"][0], seed=7, backend=None, extra_args=SMALL["rerun_args"])
    assert page.evaluate("navigator.clipboard.readText()") == command

    page.click("[title='jagged.sum int64: skipped']")
    assert "this torch lacks it" in page.inner_text(".case")
    page.click("#back")
    assert page.locator(".cause").count() == 2


def test_users_text_stays_text(open_page):
    text = "</script><!--<script><b id=planted>$data ${x} &amp; \"'\u2028 \U0001f600"
    hostile = result(text, finding(text, text, message=text, tags=[text], known=text), device=text, stale=[text])
    page = open_page(report(hostile, titles={text: text}, backend=text, torch_version=text, partial=True))
    page.click("td button")
    page.wait_for_selector(".finding")
    for selector in ("tbody th", ".cause summary b", ".finding pre", ".finding code", ".stale b"):
        assert page.locator(selector).first.text_content() == text
    assert page.locator("#planted").count() == 0
    assert page.locator("#partial").is_visible()


def test_a_large_report_draws_only_what_is_on_show(open_page, tmp_path):
    findings = [finding(f"sample-{n}", message=f"element {n}: " + "x" * 200, known=f"bug-{n % 2}") for n in range(20)]
    results = [
        result(f"jagged.op{n}", *(findings if check == "forward" else ()), check=check, dtype=dtype)
        for n in range(125)
        for check in CHECKS[:8]
        for dtype in DTYPES
    ]
    page = open_page(report(*results))
    assert "in 12,000 cases" in page.inner_text("#run")
    assert (tmp_path / "report.html").stat().st_size < 6_000_000
    assert "15,000 findings" in page.inner_text(".cause summary")
    page.click(".more")
    assert page.locator(".finding").count() == 21
    assert page.locator("body *").count() < 5000
