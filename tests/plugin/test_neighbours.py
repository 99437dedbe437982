"""The op cases beside other plugins, PyTorch's test utilities, and a machine that is short of room."""

import errno
import io
import os
import tempfile
from types import SimpleNamespace

import pytest
import torch
from planted import BLOCK, DROPPED_TAIL, EMPTY, FLOAT32, HANG, ONE_CASE, THREE_CASES, kinds_by_sample, on_empty

import opdb
from opdb.engine.runner import run_case
from opdb.runtime import devices, shared_memory

needs_a_child = pytest.mark.skipif(os.name != "posix", reason="ops run in pytest's own process")
ONLY_ONCE = "if os.path.exists('once'):\n    return real(*args, **kwargs)\n"


def test_a_conftest_may_import_pytorchs_test_utilities(njt):
    pytest.importorskip("expecttest")
    njt.conftest(
        """
        import torch.testing._internal.common_utils

        def pytest_runtest_teardown():
            assert torch.backends.flags_frozen()
        """
    )
    njt.run(*THREE_CASES, "--njt-isolation=none", subprocess=True).assert_outcomes(passed=3)


def test_a_hook_may_read_an_items_fixtures(njt):
    njt.conftest(
        """
        def pytest_collection_modifyitems(items):
            assert not any("database" in item.fixturenames or item.funcargs for item in items)
        """
    )
    njt.run(*ONE_CASE).assert_outcomes(passed=1)


def test_a_rerun_does_not_erase_a_finding_that_came_once(njt):
    pytest.importorskip("pytest_rerunfailures")
    njt.plant("_foreach_neg", ONLY_ONCE + DROPPED_TAIL)
    njt.conftest("def pytest_runtest_teardown():\n    open('once', 'w').close()")
    run = njt.run(*ONE_CASE, "--reruns=2")
    assert (run.ret, kinds_by_sample(run)) == (1, {BLOCK: "wrong-value"})
    assert f"--njt-sample {BLOCK}" in run.output


def test_a_rerun_does_not_erase_a_crash_that_killed_its_worker_once(njt):
    pytest.importorskip("pytest_rerunfailures")
    njt.plant("_foreach_neg", ONLY_ONCE + "open('once', 'w').close(); os._exit(1)")
    run = njt.run(*ONE_CASE, "--reruns=1", "--njt-isolation=none", "-n1")
    assert (run.ret, kinds_by_sample(run)) == (1, {"": "crash"})


@needs_a_child
def test_pytest_timeouts_thread_method_fails_the_case_and_leaves_the_report(njt):
    pytest.importorskip("pytest_timeout")
    njt.plant("_foreach_neg", on_empty(HANG))
    njt.conftest(
        """
        import pytest

        def pytest_collection_modifyitems(items):
            items[1].add_marker(pytest.mark.timeout(0.5, method="thread"))
        """
    )
    run = njt.run(*THREE_CASES, "--njt-timeout=0", subprocess=True)
    run.assert_outcomes(passed=2, failed=1)
    (finding,) = run.cases[FLOAT32]["findings"]
    assert finding["kind"] == "timeout" and "0.5 s that pytest-timeout allows" in finding["message"]


def test_dist_loadfile_takes_each_op_for_a_file_and_keeps_a_users_file_together(njt):
    njt.write("test_mine.py", "def test_a(): pass\nclass TestB:\n    def test_b(self): pass")
    run = njt.run(*ONE_CASE, "--njt-op=foreach.abs", "-n2", "--dist=loadfile", "-v", "test_mine.py")
    run.assert_outcomes(passed=4)

    def workers(word):
        return {line.split()[0] for line in run.result.outlines if "PASSED" in line and word in line}

    assert (len(workers("njt::")), len(workers("test_mine.py"))) == (2, 1)


@needs_a_child
def test_a_full_folder_for_temporary_files_is_named_as_the_cause(njt, monkeypatch):
    class OnFullDisk(io.FileIO):
        """As there, it can be given a size, but nothing can be written."""

        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def temporary_file(mode):
        return OnFullDisk(tempfile.mkstemp(dir=njt.path)[0], mode)

    full = SimpleNamespace(TemporaryFile=temporary_file, gettempdir=tempfile.gettempdir)
    monkeypatch.setattr("opdb.runtime.channel.tempfile", full)
    run = njt.run(*THREE_CASES, f"--njt-sample={EMPTY}")
    run.assert_outcomes(failed=3)
    assert all("TMPDIR" in each["message"] and "No space" in each["message"] for each in run.findings)


def test_an_op_that_needs_shared_memory_is_skipped_where_that_is_full(monkeypatch, tmp_path):
    monkeypatch.setattr(shared_memory, "FOLDER", str(tmp_path))
    assert opdb.get("jagged.shared_memory").missing() is None
    monkeypatch.setattr(shared_memory, "shutil", SimpleNamespace(disk_usage=lambda path: SimpleNamespace(free=0)))
    assert f"{tmp_path} is full" in run_case(opdb.Case("jagged.shared_memory", "forward")).skipped
    assert opdb.get("jagged.pickle").missing() is None


def test_a_generator_that_has_only_functions_as_on_mps_is_seeded_and_put_back(monkeypatch):
    own = torch.Generator().manual_seed(1)
    like_mps = SimpleNamespace(
        manual_seed=own.manual_seed,
        get_rng_state=lambda device: own.get_state(),
        set_rng_state=lambda state, device: own.set_state(state),
    )
    monkeypatch.setattr(torch, "meta", like_mps, raising=False)
    monkeypatch.setattr(devices, "generators", devices.generators.__wrapped__)  # without the cache
    with devices.comparable("meta"):
        for generator in devices.generators("meta"):
            generator.manual_seed(2)
        assert own.initial_seed() == 2
    assert own.initial_seed() == 1
