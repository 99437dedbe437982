"""The HTML report, in a real browser."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from report_samples import finding, line, program, report, result, watch_report

from opdb.known.model import EFFECTS
from opdb.model.findings import Span
from opdb.model.raised import Raised
from opdb.model.results import CHECKS
from opdb.runtime.dtypes import DTYPES
from pytest_njt.reporting.context import spellings
from pytest_njt.reporting.html import write_html
from pytest_njt.reporting.report import read_report, rerun_command, write_report

SMALL = report(
    result("foreach.neg", finding("tail", message="element 4: got 0", tags=["unaligned"]), finding("x", known="old")),
    result("foreach.neg", dtype="int64", compared=10),
    result("foreach.neg", check="backward", compared=10),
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


@pytest.fixture(scope="module")
def tab(browser):
    """A page, with the errors that it has raised and the addresses that it has asked for."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(120_000)
    page, errors, requests = context.new_page(), [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
    return page, errors, requests


@pytest.fixture
def open_page(tab, tmp_path):
    """Opens a report. The page may raise no error and request nothing but itself."""
    page, errors, requests = tab
    path = tmp_path / "report.html"
    errors.clear()
    requests.clear()

    def open_page(report, fragment="", width=1280, height=720):
        write_html(path, report)
        page.set_viewport_size({"width": width, "height": height})
        page.goto(path.as_uri() + fragment)
        return page

    yield open_page
    assert (errors, requests) == ([], {path.as_uri()})


def cells(page):
    return page.locator(".cell").evaluate_all("buttons => buttons.map((button) => button.title.split(';')[0])")


def marks(page):
    """By op: the cell's colours, its mark, and how many samples it says were compared."""
    shown = page.locator(".cell").evaluate_all("all => all.map((c) => [c.value, c.className, c.textContent])")
    return {cell.partition("[")[0]: " ".join([*look.split()[1:], *text.split()]) for cell, look, text in shown}


def causes(page):
    return page.locator(".cause > summary b").all_inner_texts()


def focused(page):
    return page.evaluate("document.activeElement.value")


def test_the_matrix_follows_the_filters(open_page):
    page = open_page(SMALL)
    assert page.locator("#outcomes b").all_inner_texts() == ["2", "1", "2", "1"]
    assert page.locator("#partial").is_hidden()
    page.select_option("#device", "cpu")
    assert cells(page) == [
        "foreach.neg int64: passed",
        "foreach.neg float32: failed",
        "jagged.sum int64: nothing compared",
        "jagged.sum float32: known bug",
    ]
    page.click("#checks >> text=backward")
    assert cells(page) == ["foreach.neg float32: passed"]
    page.click("#checks >> text=forward")
    page.fill("#q", "JAG*sum")
    page.select_option("#dtype", "float32")
    assert cells(page) == ["jagged.sum float32: known bug"]
    assert page.locator(".cause summary b").all_inner_texts() == ["sum counts the holes"]
    page.click("#outcomes .failed")
    assert "No case matches" in page.inner_text("#matrices")


def test_findings_are_grouped_and_their_commands_copy(open_page):
    page = open_page(SMALL)
    new, known = page.locator(".cause > summary").all_inner_texts()
    assert "foreach.neg forward: wrong-value" in new and "all tagged unaligned" in new
    assert "sum counts the holes" in known and "2 findings in 2 cases" in known
    assert "neg was slow" in page.inner_text(".stale")
    assert page.inner_text(".finding pre") == "element 4: got 0"

    page.click(".finding >> text=Copy")
    page.wait_for_selector("text=Copied")
    record = next(record for record in SMALL["cases"] if record["id"] == "njt::foreach.neg::forward[cpu-float32]")
    command = rerun_command(record, record["findings"][0], seed=7, backend=None, extra_args=SMALL["rerun_args"])
    assert page.evaluate("navigator.clipboard.readText()") == command

    page.click("[value='jagged.sum[cpu-int64]']")
    assert "this torch lacks it" in page.inner_text(".case")
    page.click("#back")
    assert page.locator(".cause").count() == 2


def test_a_cell_never_looks_better_than_its_cases(open_page):
    page = open_page(
        report(
            result("agreed", compared=10),
            result("borrowed", compared=10),
            result("borrowed", finding(known="bug"), check="backward", compared=9),
            result("half", compared=10),
            result("half", check="backward", unsupported=10, skipped="nothing was compared"),
            result("invalid", check="errors"),
            result("mixed", compared=10),
            result("mixed", finding(check="backward"), check="backward", compared=10),
            result("refused", unsupported=10, skipped="nothing was compared"),
            result("refused", check="errors"),
            result("stale", stale=["bug"], compared=10),
            result("thin", compared=1),
        )
    )
    worst = {
        "agreed": "passed ✓ 10",
        "borrowed": "xfailed !1 19",
        "half": "passed part (✓) 10",
        "invalid": "skipped ok 0",
        "mixed": "failed ✗1 20",
        "refused": "skipped \u2013 0",
        "stale": "failed ✗ 10",
        "thin": "passed part (✓) 1",
    }
    assert marks(page) == worst
    page.click("#outcomes .passed")
    assert marks(page) == {op: mark for op, mark in worst.items() if op != "stale"}
    page.click(".cell.failed")
    assert causes(page) == ["mixed backward: wrong-value"]
    page.click("#checks >> text=forward")
    assert (marks(page)["borrowed"], marks(page)["mixed"]) == ("xfailed !1 10", "passed ✓ 10")


def test_a_known_bug_has_its_facts_and_the_silent_ones_come_first(open_page):
    issues = {effect: {"effect": effect} for effect in EFFECTS}
    issues["silent"] |= {"repro": "bad()\n", "workaround": "good()\n", "upstream": [123], "rules": ["only with holes"]}
    results = [result(f"op.{effect}", finding(known=effect), finding(kind="crash", known=effect)) for effect in EFFECTS]
    results[0].findings.pop()
    page = open_page(report(*results, result("op.mine", finding(known="mine")), issues=issues))
    assert causes(page) == [*EFFECTS, "mine"]
    assert page.inner_text(".cause .badge") == "known: silent"
    assert "nothing warns" in page.inner_text(".cause .effect")
    page.click("#effects summary")
    meanings = dict(each.split(": ", 1) for each in page.locator("#effects li").all_inner_texts())
    assert list(meanings) == ["new", *EFFECTS, "unsorted"] and "Only the emulator" in meanings["stray-read"]
    assert [page.inner_text(f".{each} code") for each in ("repro", "workaround")] == ["bad()", "good()"]
    assert page.inner_text(".rules li") == "only with holes"
    assert page.get_attribute(".upstream a", "href") == "https://github.com/pytorch/pytorch/issues/123"
    assert page.inner_text(".command code").endswith("--njt-sample s1 --runxfail")
    page.select_option("#kind", "crash")
    assert causes(page) == list(EFFECTS[1:])
    page.select_option("#effect", "metadata")
    assert (causes(page), marks(page)) == (["metadata"], {"op.metadata": "xfailed !2 0"})


def test_a_silent_bug_shows_where_it_applies_and_not_only_where_it_was_met(open_page, tmp_path):
    made = report(
        result("optim.adam", compared=10),
        result("optim.adamw", dtype="bfloat16", compared=10),
        result("optim.adamw", finding(known="strides"), compared=9),
        result("optim.sgd", compared=10),
    )
    made["cases"][1]["unmet"], made["cases"][3]["unmet"] = ["strides"], ["never-met"]
    made["issues"] = {"strides": {"effect": "silent"}, "never-met": {"effect": "silent", "repro": "bad()"}}
    write_report(tmp_path / "report.json", made)
    page = open_page(read_report(tmp_path / "report.json"))
    assert marks(page)["optim.adam"] == "passed ✓ 10" and marks(page)["optim.sgd"] == "xfailed part (!) 10"
    assert causes(page) == ["strides", "never-met"]
    page.select_option("#effect", "silent")
    page.select_option("#dtype", "bfloat16")
    assert cells(page) == ["optim.adamw bfloat16: passed, but a known silent bug applies"]
    assert causes(page) == ["strides"] and "applies to 1 case where no sample met it" in page.inner_text(".cause")
    page.click("#clear")
    page.fill("#q", "never-met")
    page.click(".cell")
    assert (list(marks(page)), page.inner_text(".repro code")) == (["optim.sgd"], "bad()")


@pytest.mark.parametrize(
    ("fields", "reason"), [({"partial": True}, "the run stopped early"), ({"shard": (1, 2)}, "this is only shard 1/2")]
)
def test_what_did_not_run_does_not_look_clean(open_page, fields, reason):
    results = result("jagged.sum", compared=10), result("jagged.cat", skipped="this torch lacks it")
    page = open_page(report(*results, selection={"ops": ["jagged.*"]}, **fields))
    assert marks(page)["jagged.sum"] == "passed part (✓) 10"
    assert page.inner_text("#incomplete") == f"This list is incomplete: {reason}."
    assert "only ops jagged.*" in page.inner_text("#run")
    for query, words in ("softmax", "didn't run"), ("cat", "were skipped"), ("sum", "No findings in 1 case"):
        page.fill("#q", query)
        assert words in page.inner_text("#totals")


def test_no_filter_changes_the_runs_totals_and_the_counts_agree_with_the_list(open_page):
    met_elsewhere = result("jagged.sum", finding(known="old"), check="backward")
    page = open_page(
        report(result("foreach.neg", finding()), result("jagged.sum", finding(known="old")), met_elsewhere)
    )
    assert page.inner_text("#totals") == "3 findings in 3 cases · 2 causes"
    page.click("#checks >> text=forward")
    page.fill("#q", "sum")
    assert page.locator("#outcomes b").all_inner_texts() == ["1", "2", "0", "0"]
    assert page.locator("#outcomes small").all_inner_texts() == ["0 shown", "2 shown", "0 shown", "0 shown"]
    assert page.inner_text("#totals") == "2 findings in 2 cases · 1 cause"


def test_escape_in_the_search_box_clears_the_filter_too(open_page):
    page = open_page(SMALL)
    everything = cells(page)
    page.fill("#q", "jagged")
    page.click(".cell.xfailed")
    page.press("#q", "Escape")
    assert (page.input_value("#q"), cells(page), page.url.partition("#")[2]) == ("", everything, "")


def test_the_url_keeps_the_bug_that_was_opened(open_page):
    page = open_page(SMALL)
    page.click("text=sum counts the holes")
    assert page.url.endswith("#bug=old")
    page.reload()
    assert page.locator(".cause[open] > summary b").all_inner_texts() == ["sum counts the holes"]
    page.click("text=sum counts the holes")
    assert "bug=" not in page.url


def test_a_new_exception_has_its_traceback(open_page):
    error = Raised(("KeyError",), "'x'", (("kernel.py", 3, "launch"), ("<b>tile</b>.py", 41, "load")))
    page = open_page(report(result("foreach.neg", replace(finding(kind="unexpected-error"), error=error))))
    lines = ['File "kernel.py", line 3, in launch', 'File "<b>tile</b>.py", line 41, in load']
    assert page.inner_text(".traceback pre").splitlines() == lines


def test_a_new_finding_and_its_cause_say_where_the_wrong_elements_lie(open_page):
    wrong = [replace(finding(f"s{n}"), spans=(Span("sequence", n, n, 9 - n, 9),)) for n in (3, 5)]
    page = open_page(report(result("foreach.neg", *wrong)))
    assert "wrong elements: from sequence 3 on" in page.inner_text(".cause > summary")
    assert page.inner_text(".finding .place") == "Wrong elements: only in sequence 3"
    assert page.locator(".near").count() == 0


def test_a_new_error_names_the_known_issues_that_it_is_near(open_page):
    near = (("old", "RuntimeError: no <holes>"), ("untitled", "ValueError: x"))
    failed = result("foreach.neg", replace(finding(kind="unexpected-error"), near=near))
    page = open_page(report(failed, titles={"old": "sum refuses holes"}))
    page.wait_for_selector(".finding")
    assert page.locator(".near li").all_inner_texts() == [
        "Near the known issue old (sum refuses holes), which expects RuntimeError: no <holes>",
        "Near the known issue untitled, which expects ValueError: x",
    ]
    assert page.locator(".place").count() == 0


@pytest.mark.parametrize("devices", [0, 1])
def test_the_header_says_if_cuda_was_the_emulator(open_page, devices):
    page = open_page(report(result(device="cuda", emulated_devices=devices)))
    assert ("CUDA on the emulator, not a GPU" in page.inner_text("#run")) == bool(devices)


def test_the_url_keeps_the_filters_and_the_open_cell(open_page):
    page = open_page(SMALL, "#dtype=float8&check=forward")  # a dtype of another report's
    everything = cells(page)
    assert len(everything) == 5
    page.locator("#q").press_sequentially("jag")
    page.click(".cell.xfailed")
    assert page.url.endswith("#q=jag&check=forward&cell=jagged.sum%5Bcpu-float32%5D")
    page.reload()
    assert (page.input_value("#q"), len(cells(page)), page.locator(".case").count()) == ("jag", 2, 1)
    assert page.get_attribute(".cell[aria-pressed]", "value") == "jagged.sum[cpu-float32]"
    page.go_back()
    assert (len(cells(page)), page.locator(".case").count()) == (2, 0)
    page.go_back()
    assert (page.input_value("#q"), cells(page)) == ("", everything)


def test_search_finds_bugs_and_torchs_spellings(open_page):
    ops = "foreach.add foreach.addcmul jagged.add jagged.abs jagged.softmax jagged.log_softmax jagged.layer_norm"
    results = [*map(result, ops.split()), result("optim.adam"), result("jagged.sum", finding(known="counts-holes"))]
    bug = {"titles": {"counts-holes": "Stray rows"}, "issues": {"counts-holes": {"upstream": [196085]}}}
    page = open_page(report(*results, **bug, spellings=spellings()))
    expected = {
        "_foreach_add_": ["foreach.add"],
        "torch._foreach_add(xs, 1)": ["foreach.add"],
        "aten._foreach_add_.Scalar": ["foreach.add"],
        "foreach.add": ["foreach.add", "foreach.addcmul"],
        "foreach.softmax": [],
        "torch.add": ["jagged.add"],
        "aten::add.Tensor": ["jagged.add"],
        "torch.ops.aten.add": ["jagged.add"],
        "F.softmax": ["jagged.softmax"],
        "torch.nn.functional.softmax": ["jagged.softmax"],
        "softmax": ["jagged.log_softmax", "jagged.softmax"],
        "x.absolute_()": ["jagged.abs"],
        "nn.LayerNorm": ["jagged.layer_norm"],
        "torch.optim.Adam": ["optim.adam"],
        "njt::jagged.abs::forward[cpu-float32]": ["jagged.abs"],
        "layer norm": ["jagged.layer_norm"],
        "float32 adam": ["optim.adam"],
        "adam bfloat16": [],
        "rows  sum stray": ["jagged.sum"],
        "softmax holes": [],
        "196085": ["jagged.sum"],
        "pytorch#196085": ["jagged.sum"],
        "https://github.com/pytorch/pytorch/issues/196085": ["jagged.sum"],
        "#19608": [],
        "stray": ["jagged.sum"],
        "counts-holes": ["jagged.sum"],
    }
    found = {}
    for query in expected:
        page.fill("#q", query)
        found[query] = list(marks(page))
    assert found == expected
    assert causes(page) == ["Stray rows"]


def test_the_matrices_are_one_tab_stop_with_arrow_keys(open_page):
    page = open_page(SMALL)
    page.focus("#kind")
    for key, cell in [
        ("Tab", "foreach.neg[cpu-int64]"),
        ("ArrowLeft", "foreach.neg[cpu-int64]"),
        ("ArrowRight", "foreach.neg[cpu-float32]"),
        ("ArrowDown", "jagged.sum[cpu-float32]"),
        ("ArrowDown", "foreach.neg[cuda-float32]"),
        ("Control+Home", "foreach.neg[cpu-int64]"),
        ("End", "foreach.neg[cpu-float32]"),
        ("Enter", "foreach.neg[cpu-float32]"),
    ]:
        page.keyboard.press(key)
        assert focused(page) == cell, key
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "back"
    page.keyboard.press("Escape")
    assert (focused(page), page.locator(".case").count()) == ("foreach.neg[cpu-float32]", 0)


@pytest.mark.parametrize(("width", "height"), [(320, 640), (1280, 720)])
def test_the_page_fits_the_window(open_page, width, height):
    def is_in_sight(selector):
        box = page.locator(selector).first.bounding_box()
        return 0 <= box["x"] <= width - box["width"] and -1 <= box["y"] <= height - box["height"]

    wide = finding("s" * 300, message="m" * 300)
    results = [result(f"jagged.{'long_' * 9}{n}", wide, dtype=dtype) for n in range(30) for dtype in DTYPES]
    page = open_page(report(*results), width=width, height=height)
    assert is_in_sight("#legend")
    page.click(".cell >> nth=11")
    assert is_in_sight("#back") and is_in_sight(".cause > summary")
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_watched_program_shows_its_lines_and_what_went_unchecked(open_page):
    known = {"known": "full-reduction-counts-holes", "title": "It counts the holes"}
    ours = {"known": "ours", "title": "We know", "excused": True}
    first = program(line("model.py:41", count=3, script="a.py", **known), line("loss.py:2", "jagged.mean", **ours))
    second = program(line("data.py:7", **known), name="b.py", right=["jagged.sin"], unchecked=["jagged.sin", "x.y"])
    page = open_page(watch_report(first, second, partial=True))
    assert marks(page) == {
        "jagged.mean": "xfailed !1 1",
        "jagged.sin": "passed part (✓) 1",
        "jagged.sum": "failed ✗2 3",
    }
    assert "5 calls compared" in page.inner_text("#watched") and "seed" not in page.inner_text("#run")
    assert "the program failed or stopped" in page.inner_text("#partial")
    assert "x.y: no reference" in page.inner_text("#unchecked")
    assert page.locator(".cause.failed .workaround").inner_text().count("x.unbind()") == 1
    assert page.locator(".command code").all_inner_texts() == ["pytest-njt watch b.py", "pytest-njt watch train.py"]
    page.fill("#q", "model.py")
    assert causes(page) == ["It counts the holes"]
    for words in ("model.py:41", "jagged.sum", "3 times", "got 1, expected 2", "a.py"):
        assert words in page.inner_text(".finding")


def test_an_op_whose_watched_calls_mostly_went_unchecked_gets_no_tick(open_page):
    page = open_page(watch_report(program(right=["jagged.sin", "jagged.cos"], unchecked=["jagged.sin"] * 2)))
    assert marks(page) == {"jagged.cos": "passed ✓ 1", "jagged.sin": "skipped ? 1"}


def test_a_report_of_the_first_release_draws_and_claims_no_count(open_page):
    page = open_page(read_report(Path(__file__).parents[1] / "data" / "report-format-1.json"), "#q=_foreach_neg_")
    assert marks(page) == {"foreach.neg": "failed ✗1 ?"}
    page.click("#checks >> text=path")
    assert marks(page) == {"foreach.neg": "skipped ok ?"}
    page.click("#clear")
    assert causes(page) == ["foreach.neg forward: wrong-value", "A full reduction counts the holes"]


def test_users_text_stays_text(open_page):
    text = "</script><!--<script><b id=planted>$data ${x} &amp; \"'\u2028 \U0001f600 \0\udc80"
    hostile = result(text, finding(text, text, message=text, tags=[text], known=text), device=text, stale=[text])
    issue = {"effect": text, "repro": text, "workaround": text, "rules": [text]}
    fields = {"titles": {text: text}, "issues": {text: issue}, "backend": text, "torch_version": text}
    page = open_page(report(hostile, **fields, partial=True, selection={"cases": 5}))
    page.click(".cell")
    page.reload()
    shown = "tbody th", ".cause b", ".finding pre", ".finding code", ".stale b", ".repro code", ".rules li"
    for selector in shown:
        assert page.locator(selector).first.text_content() == text[:-2] + r"\x00\udc80"
    assert (page.locator("#planted").count(), page.locator(".case").count()) == (0, 1)
    assert "It has 1 of 5 cases" in page.inner_text("#partial") and page.locator("#partial").is_visible()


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
    assert "15,000 findings" in page.inner_text(".cause > summary")
    page.click(".more")
    assert page.locator(".finding").count() == 21
    assert page.locator("body *").count() < 5000
