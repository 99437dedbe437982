"""Every shipped `bug` is PyTorch's: its few lines of plain torch fail on just the releases that it lists."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from repros import outcome

import opdb
from opdb import known
from opdb.checks.sharded import OLDEST_RELEASE
from opdb.known.markdown import render_markdown
from opdb.known.model import measured_as
from opdb.runtime import devices, emulation
from opdb.runtime.devices import torch_release
from opdb.watching.graphs import COMPILED

ISSUES = known.load().issues
BUGS = [issue for issue in ISSUES if issue.type == "bug" and issue.backend is None]


def is_described(seen, selectors):
    """Whether the lines failed as the entry says: with its exception, a signal, or an assertion of their own."""
    kinds = {kind for selector in selectors for kind in selector.kinds}
    if seen == "crash" or not seen:
        return bool(seen) and "crash" in kinds
    if seen[0].frames[-1][0] == "<repro>" and seen[0].type == "AssertionError":
        return bool(kinds - {"unexpected-error", "crash"})
    if seen[0].type == "GradcheckError":
        return "wrong-value" in kinds
    return any(pin.matches(error) for selector in selectors for pin in selector.raises for error in seen)


def skip_if_about_unchecked_dtensors(selectors):
    if torch_release() < OLDEST_RELEASE and all(selector.checks == ("sharded",) for selector in selectors):
        pytest.skip("DTensors are not checked on this release")


def assert_reads_outside(bug):
    if not emulation.is_emulated("cuda"):
        pytest.skip("only the emulator sees a stray read")
    command = [sys.executable, "-m", "pytest_njt", "emulate", "--strict-reads", "python", "-c", bug.repro]
    done = subprocess.run(command, capture_output=True, text=True)
    kernels = {aspect.partition(":")[2] for selector in bug.selectors for aspect in selector.aspects}
    assert done.returncode == 1 and any(kernel in done.stderr for kernel in kernels), done.stderr


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.id)
def test_plain_torch_shows_the_bug(bug):
    imports = [node for node in ast.walk(ast.parse(bug.repro)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert not any(word in ast.unparse(node) for node in imports for word in ("opdb", "reference_impls", "pytest"))

    measured = [name for name in devices.available() if torch_release() in bug.measured.get(measured_as(name), ())]
    if 'device="cuda"' in bug.repro:  # a bug in CPU code may need a GPU to be present
        measured = [name for name in measured if name != "cpu"]
    here = [s for s in bug.selectors if measured and (not s.devices or set(s.devices) & set(measured))]
    if not here:
        pytest.skip("not measured on this release, or on a device that is present")
    skip_if_about_unchecked_dtensors(here)
    listed = [selector for selector in here if not selector.versions or torch_release() in selector.versions]
    if bug.effect == "stray-read":
        return assert_reads_outside(bug)
    seen = outcome(bug.repro)
    assert is_described(seen, listed) if listed else not is_described(seen, here), seen


@pytest.mark.parametrize(
    ("bug", "right", "typo"),
    [
        ("unbind-with-offset-start", ".unbind()", ".unbnd()"),
        ("unbind-with-offset-start", "torch.ones(5)", "torch.ones(-5)"),
        ("unbind-with-offset-start", "import torch", "import torch; assert 0"),
        ("full-reduction-counts-holes", "x.sum() ==", "x.sum(7) =="),
        ("full-reduction-counts-holes", "import torch", "import os; os.abort()"),
        ("equal-raises", "torch.equal", "torch.eqaul"),
    ],
)
def test_a_repro_with_a_typo_does_not_pass_for_the_bug(bug, right, typo):
    [issue] = [each for each in BUGS if each.id == bug]
    assert right in issue.repro
    assert not is_described(outcome(issue.repro.replace(right, typo)), issue.selectors)


def test_no_repro_ends_in_a_bare_assertion_error():
    def is_bare(node):
        return isinstance(node, ast.Assert) and node.msg is None

    assert [bug.id for bug in BUGS if any(map(is_bare, ast.walk(ast.parse(bug.repro))))] == []


NEED_A_WORKAROUND = [bug for bug in BUGS if bug.effect in ("silent", "crash") and not bug.duplicate_of]


@pytest.mark.parametrize("bug", NEED_A_WORKAROUND, ids=lambda bug: bug.id)
def test_the_workaround_works(bug):
    assert isinstance(ast.parse(bug.workaround).body[-1], ast.Assert)
    skip_if_about_unchecked_dtensors(bug.selectors)
    assert outcome(bug.workaround) == []


@pytest.mark.parametrize("issue", ISSUES, ids=lambda issue: issue.id)
def test_an_entry_names_ops_that_exist_and_a_bug_is_narrow(issue):
    for selector in issue.selectors:
        for glob in selector.ops:
            ops = [*opdb.list_ops(), *[COMPILED] * ("watched" in selector.tags)]
            assert any(selector.__class__(ops=(glob,)).selects_op(op.name) for op in ops), glob
        assert selector.ops
        if issue.type == "bug":
            assert selector.kinds
            assert selector.checks
            assert issue.effect


@pytest.mark.parametrize("issue", ISSUES, ids=lambda issue: issue.id)
def test_an_entry_says_how_its_bug_shows(issue):
    assert issue.duplicate_of in (None, *(bug.id for bug in BUGS if not bug.duplicate_of))
    for selector in issue.selectors:
        kinds = set(selector.kinds or ["unexpected-error"]) - {"crash"}
        if issue.id == "cuda-complex128-scalar-list-overflows-launch":
            continue  # corrupt memory shows in any way
        assert selector.raises or "unexpected-error" not in kinds
        assert selector.aspects or selector.behaves_like or kinds <= {"unexpected-error"}
        if "wrong-value" in kinds and not selector.behaves_like:
            entry = Path(issue.source).read_text(encoding="utf-8").partition(f'id = "{issue.id}"')[2]
            assert "# No model: " in entry.partition("[[issue]]")[0]


def test_the_page_of_bugs_is_current():
    page = Path(__file__).parents[2] / "docs" / "pytorch-bugs.md"
    assert page.read_text(encoding="utf-8") == render_markdown(ISSUES), "run: pytest-njt list known --markdown"


def test_the_readme_counts_the_silent_bugs_that_were_seen():
    seen = [bug for bug in BUGS if bug.effect == "silent" and not bug.duplicate_of]
    assert f"**{len(seen)} ways in which" in (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")


def test_unbinds_bug_is_known_where_pad_sequence_keeps_the_graph(njt):
    """Only the `full` level has this sample."""
    sample = (
        "pad:shape=4d:cache=both:given=jagged:batch_first=True:padding=zero:padding_side=left:grad=all"
        ":condition=graph-kept"
    )
    case = "njt::jagged.pad_sequence::conditions[cpu-float32]"
    njt.run(case, "--njt-level=full", "--njt-sample", sample).assert_outcomes(xfailed=1)
