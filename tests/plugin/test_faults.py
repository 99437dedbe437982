"""Ctrl-C and killed processes: the reports stay valid, and nothing is left running."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from planted import FLOAT32, HANG, THREE_CASES, on_empty

from opdb.model.raised import Raised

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


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_ctrl_c_leaves_a_partial_report_and_no_process(njt, workers):
    process, pids = start_hanging(njt, workers, "-v", "--njt-html=report.html")
    next(line for line in process.stdout if "PASSED" in line)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == pytest.ExitCode.INTERRUPTED
    report = json.loads((njt.path / "report.json").read_text())
    assert report["partial"] is True
    assert [(case["dtype"], case["outcome"]) for case in report["cases"]] == [("int32", "passed")]
    assert (njt.path / "report.html").exists()
    eventually(lambda: not any(map(is_running, pids)))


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
