"""Every shipped `bug` is PyTorch's: its few lines of plain torch fail on just the releases that it lists."""

import ast
import faulthandler
import multiprocessing
import os
import warnings
from pathlib import Path

import pytest
import torch

import opdb
from opdb import devices, known, torch_private
from opdb.devices import torch_release
from opdb.known.markdown import render_markdown

ISSUES = known.load().issues
BUGS = [issue for issue in ISSUES if issue.type == "bug"]
# A mistake in the lines themselves would fail too.
TYPOS = (NameError, SyntaxError, ImportError)


def _run(source, sender):
    faulthandler.disable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        exec(compile(source, "<repro>", "exec"), {"__name__": "__main__"})
    except TYPOS as error:
        sender.send(f"typo: {error!r}")
    except Exception:
        sender.send("fails")
    else:
        sender.send("passes")


def outcome(source):
    """In a process of its own, since some crash."""
    torch_private.import_compiler()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(source, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return "fails"
    finally:
        process.join()


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.id)
def test_plain_torch_shows_the_bug(bug, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # torch dumps a graph that it cannot partition into the current folder
    imports = [node for node in ast.walk(ast.parse(bug.repro)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert not any(word in ast.unparse(node) for node in imports for word in ("opdb", "reference_impls", "pytest"))

    measured = [name for name in devices.available() if torch_release() in bug.measured.get(name, ())]
    here = [s for s in bug.selectors if measured and (not s.devices or set(s.devices) & set(measured))]
    if not here:
        pytest.skip("not measured on this release, or on a device that is present")
    is_listed = any(not selector.versions or torch_release() in selector.versions for selector in here)
    assert outcome(bug.repro) == ("fails" if is_listed else "passes")


def test_the_outcome_of_a_repro_is_told_apart():
    sources = ["assert 1", "assert 0", "import os; os.abort()", "tocrh"]
    assert [outcome(source).partition(":")[0] for source in sources] == ["passes", "fails", "fails", "typo"]


@pytest.mark.parametrize("issue", ISSUES, ids=lambda issue: issue.id)
def test_an_entry_names_ops_that_exist_and_a_bug_is_narrow(issue):
    for selector in issue.selectors:
        for glob in selector.ops:
            assert any(selector.__class__(ops=(glob,)).selects_op(op.name) for op in opdb.list_ops()), glob
        assert selector.ops
        if issue.type == "bug":
            assert selector.kinds
            assert selector.checks


def test_the_page_of_bugs_is_current():
    page = Path(__file__).parent.parent / "docs" / "pytorch-bugs.md"
    assert page.read_text(encoding="utf-8") == render_markdown(ISSUES), "run: pytest-njt list known --markdown"
