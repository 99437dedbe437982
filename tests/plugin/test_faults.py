"""Ctrl-C, SIGTERM, killed processes and odd text: the reports stay valid, and nothing is left running."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from planted import DROPPED_TAIL, FLOAT32, HANG, ONE_CASE, THREE_CASES, on_empty

from opdb.model.raised import Raised
from opdb.runtime.child import Child
from pytest_njt.plugin import termination

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and process groups")

# Starts a process of its own, as inductor does, and says who is involved.
ANNOUNCE = (
    "import subprocess; helper = subprocess.Popen(['sleep', '10000']); "
    "print(os.getppid(), os.getpid(), helper.pid, file=open('pids.new', 'w'), flush=True); "
    "os.rename('pids.new', 'pids')"
)


def eventually(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def announced(njt):
    """The pytest process that runs the case, its child, and the child's own."""
    eventually((njt.path / "pids").exists)
    return [int(pid) for pid in (njt.path / "pids").read_text().split()]


def is_running(pid):
    """A zombie doesn't count: in a container, an orphan may stay one."""
    try:
        os.kill(pid, 0)
        return sys.platform != "linux" or Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False


def start_hanging(njt, *args):
    njt.plant("_foreach_neg", on_empty(f"{ANNOUNCE}; {HANG}"))
    process = njt.start(*THREE_CASES, "--njt-report=report.json", "--njt-timeout=0", *args)
    pids = announced(njt)
    assert all(map(is_running, pids))
    return process, pids


@pytest.mark.parametrize(
    ("workers", "send", "number"),
    [
        ("-n0", "killpg", signal.SIGINT),
        ("-n1", "killpg", signal.SIGINT),
        ("-n0", "kill", signal.SIGTERM),
        ("-n1", "killpg", signal.SIGTERM),
    ],
)
def test_ctrl_c_or_sigterm_leaves_a_partial_report_and_no_process(njt, workers, send, number):
    njt.write("report.json", "the last run's")
    process, pids = start_hanging(njt, workers, "-v", "--njt-html=report.html")
    next(line for line in process.stdout if "PASSED" in line)
    getattr(os, send)(process.pid, number)
    assert process.wait() == pytest.ExitCode.INTERRUPTED
    report = json.loads((njt.path / "report.json").read_text())
    assert report["partial"] is True
    assert [(case["dtype"], case["outcome"]) for case in report["cases"]] == [("int32", "passed")]
    assert (njt.path / "report.html").exists()
    eventually(lambda: not any(map(is_running, pids)))


def test_sigterm_is_ours_only_for_the_run_and_its_echo_is_no_second_interrupt(njt, monkeypatch):
    monkeypatch.setattr(termination, "_ECHO_SECONDS", 1e9)
    njt.write(
        "test_mine.py",
        """
        import os, signal, pytest

        def test_a_fork_dies_of_it():
            if (pid := os.fork()) == 0:
                os._exit(signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL)
            assert os.waitpid(pid, 0)[1] == 0

        def test_twice():
            assert callable(signal.getsignal(signal.SIGTERM))
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
        """,
    )
    njt.run(*ONE_CASE, "test_mine.py").assert_outcomes(passed=3)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_an_interrupt_during_the_scripts_leaves_every_report_and_no_process(njt):
    interrupt = f"{ANNOUNCE}; os.kill(os.getppid(), signal.SIGTERM); {HANG}"
    njt.plant("_foreach_neg", f"if os.path.exists('njt-report.json'):\n    {interrupt}\n{DROPPED_TAIL}")
    njt.conftest("def pytest_sessionstart(): assert callable(signal.getsignal(signal.SIGTERM))")  # or it would end us
    run = njt.run(*ONE_CASE, "--njt-scripts=scripts", "--junitxml=junit.xml")
    assert (run.ret, run.report["partial"]) == (pytest.ExitCode.INTERRUPTED, False)
    assert "Interrupted while writing" in run.output
    assert len(list(ElementTree.parse(njt.path / "junit.xml").iter("failure"))) == 1
    eventually(lambda: not any(map(is_running, announced(njt)[1:])))


def test_an_interrupt_while_the_report_is_written_waits_for_it(njt, monkeypatch):
    njt.conftest("import signal\ndef pytest_sessionstart(): assert callable(signal.getsignal(signal.SIGTERM))")
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGTERM))
    run = njt.run(*ONE_CASE)
    assert (run.ret, list(run.cases)) == (pytest.ExitCode.INTERRUPTED, [FLOAT32])


@pytest.mark.parametrize("call", ["fork", "kill"])
def test_an_interrupt_as_a_child_starts_or_ends_leaves_no_process(monkeypatch, call):
    real = getattr(os, call)

    def interrupted(*args):
        result = real(*args)
        if result != 0:  # not in the fork
            pids.append(result or args[0])
            signal.raise_signal(signal.SIGINT)
        return result

    pids = []
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, call, interrupted)
            Child(lambda request, board: None).close()
    finally:
        signal.signal(signal.SIGINT, before)
    with pytest.raises(ChildProcessError):  # it has been ended, and waited for
        os.waitpid(pids[0], os.WNOHANG)


ODD = rb"a\x00b \xff\x1b[31m encoding: none".decode()


@pytest.mark.parametrize(
    ("statement", "workers", "shown"),
    [
        (f"raise RuntimeError(os.fsdecode(b'{ODD}'))", "-n1", r"a\x00b \udcff\x1b[31m"),
        (f"os.write(2, b'{ODD}'); os.abort()", "-q", "a\\x00b \ufffd\\x1b[31m"),
    ],
    ids=["raised", "printed"],
)
def test_any_error_text_stays_text_in_the_reports_and_scripts(njt, statement, workers, shown):
    njt.plant("_foreach_neg", on_empty(statement))
    files = "--njt-scripts=scripts", "--junitxml=junit.xml", "--njt-update-known=known.toml"
    run = njt.run(*ONE_CASE, *files, workers)
    run.assert_outcomes(failed=1)
    assert shown in run.findings[0]["message"]
    (failure,) = ElementTree.parse(njt.path / "junit.xml").iter("failure")
    assert shown in failure.text
    (script,) = (njt.path / "scripts").iterdir()
    assert "torch" in compile(script.read_bytes(), script, "exec").co_names
    njt.run(*ONE_CASE, "--njt-known=known.toml").assert_outcomes(xfailed=1)


def test_a_killed_xdist_worker_loses_no_other_case_and_leaves_no_process(njt):
    process, pids = start_hanging(njt, "-n1")
    os.kill(pids[0], signal.SIGKILL)
    output, _ = process.communicate()
    assert process.returncode == pytest.ExitCode.TESTS_FAILED, output
    report = json.loads((njt.path / "report.json").read_text())
    assert report["partial"] is False
    assert [case["id"] for case in report["cases"] if case["outcome"] != "passed"] == [FLOAT32]
    assert len(report["cases"]) == 3
    eventually(lambda: not any(map(is_running, pids)))


def test_a_run_that_ends_well_leaves_no_process(njt):
    njt.plant("_foreach_neg", on_empty(f"os.path.exists('pids') or exec({ANNOUNCE!r})"))
    njt.run(*THREE_CASES).assert_outcomes(passed=3)
    _, child, grandchild = announced(njt)
    assert not is_running(child)
    eventually(lambda: not is_running(grandchild))


def test_a_keyboard_interrupt_in_the_child_stops_the_run(njt):
    njt.plant("_foreach_neg", on_empty("raise KeyboardInterrupt"))
    run = njt.run(*THREE_CASES)
    assert (run.ret, run.report["partial"], len(run.cases)) == (pytest.ExitCode.INTERRUPTED, True, 1)


def test_the_order_of_cases_does_not_change_the_report(njt):
    njt.plant("_foreach_neg", "return [t + 1 for t in real(*args, **kwargs)]")
    in_order = njt.run(*THREE_CASES).report
    njt.conftest("def pytest_collection_modifyitems(items): items.reverse()")
    backwards = njt.run(*THREE_CASES).report
    for case in in_order["cases"] + backwards["cases"]:
        assert case["findings"]
        del case["seconds"]
    assert backwards == in_order


def test_messages_do_not_depend_on_what_ran_before(njt):
    njt.plant("sin", "raise RuntimeError(f'{args[0].shape} is not {args[0].shape}, says {object()}')")
    case = "--njt-check=forward", "--njt-dtype=float32", "--njt-sample=unary,unary:shape=4d"
    alone, later = njt.run("--njt-op=jagged.sin", *case), njt.run("--njt-op=jagged.abs,jagged.sin", *case)
    assert later.findings == alone.findings
    assert "[5, j1, 3, 4]) is not torch.Size([5, j1, 3, 4]), says <object object at 0x...>" in alone.output


def test_messages_do_not_depend_on_the_order_in_which_torch_lists_its_symbols():
    early = Raised.of(RuntimeError("symbols {u8, u9} are not in 12*u8"))
    assert early == Raised.of(RuntimeError("symbols {u41, u40} are not in 12*u40"))
