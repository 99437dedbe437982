"""What tells the author of a kernel how to begin, what went wrong, and that a run is alive."""

import contextlib
import os
import re
import subprocess
import sys

import pytest
from kernels import kinds, own_registry, run  # noqa: F401

import opdb
from pytest_njt import cli
from pytest_njt.command.describing import description

SEGMENT_SUM = """
    import torch, opdb

    def total(rows):
        return rows[0] + rows[1:].sum(0)

    @opdb.implements("jagged.sum", backend="mine", packed=True, tags="dim=ragged", max_elements=500, {options})
    def segment_sum(values, offsets, dim):
        return torch.stack([total(rows) for rows in values.split(offsets.diff().tolist())])
"""
SELECTION = ("--njt-backend=mine", "--njt-device=cpu", "--njt-check=forward", "--njt-dtype=float32,float64")


def run_segment_sum(njt, options=""):
    opdb.engine.registry._added.clear()
    njt.write("conftest.py", SEGMENT_SUM.format(options=options))
    return njt.run(*SELECTION)


def test_an_exception_shows_the_authors_lines_once_and_the_printed_argument_leaves_its_samples_out(njt):
    failed = run_segment_sum(njt)
    assert re.search(r'conftest.py", line 9, in segment_sum', failed.output)
    assert "in total\n      return rows[0]" in failed.output and "opdb/backends" not in failed.output
    [cause] = re.findall(r"^  jagged.sum forward: .*", failed.output, re.MULTILINE)
    assert "in 2 cases; float32, float64; all are empty-component, reduces-nothing)" in cause
    [argument] = re.findall(r'leave them out: (without="empty-component")', failed.output)
    assert 'conventions={"empty": 0}' in failed.output

    passed = run_segment_sum(njt, argument)
    assert passed.ret == 0
    [left_out] = re.findall(r"^Left out.*", passed.output, re.MULTILINE)
    assert re.search(r"without \d", left_out) and re.search(r"max_elements \d", left_out)


@pytest.mark.parametrize("name", ["foreach.add", "fused.adam", "jagged.softmax", "jagged.add", "varlen.attention"])
def test_the_stub_that_show_prints_gets_samples(name, capsys):
    assert cli.main(["show", name]) == 0
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("variants:", "dtypes:", "tags:", "known issues"))
    stub = shown[shown.index("import opdb") :]
    plain, _, packed = stub.partition("# Or, on buffers:")
    for source in filter(None, (plain, packed.replace("# ", ""))):
        opdb.engine.registry._added.clear()
        exec(source.replace("raise NotImplementedError", "return []"), {"opdb": opdb})
        assert opdb.list_samples(opdb.get(name, "mine"))


def test_show_has_the_packed_call_and_the_known_issues():
    shown = description("jagged.softmax")
    assert "with packed=True: kernel(x, x_offsets, dim, dtype=None)" in shown
    assert "softmax-backward-uses-wrong-dim" in shown and "empty-component" in shown


def test_list_known_goes_by_dtype_and_device(capsys):
    def is_listed(*options):
        assert cli.main(["list", "known", *options]) == 0
        return "\ncuda-complex128-scalar-list-overflows-launch " in capsys.readouterr().out

    assert is_listed() and is_listed("--dtype=complex128", "--device=cuda")
    assert not is_listed("--dtype=float32") and not is_listed("--device=cpu")


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
def test_a_slow_case_shows_its_progress_on_a_terminal(njt):
    njt.conftest("""
        import time, opdb, pytest_njt.plugin.progress

        pytest_njt.plugin.progress._QUIET_SECONDS = pytest_njt.plugin.progress._PERIOD = 0

        @opdb.implements("foreach.neg", backend="mine", max_elements=100, tags="sizes=small")
        def neg(tensors):
            time.sleep(0.1)
            return [-t for t in tensors]
    """)
    options = [*SELECTION[:3], "--njt-dtype=float32", "--njt-level=quick"]
    ours, theirs = os.openpty()
    with subprocess.Popen([sys.executable, "-m", "pytest", *options], cwd=njt.path, stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end is closed
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert len(set(re.findall(rb"foreach.neg::forward\[cpu-float32\]: sample (\d+) of \d+", shown))) > 1
    assert b"1 passed" in shown
