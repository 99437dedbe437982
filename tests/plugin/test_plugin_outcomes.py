"""What a finding becomes: the outcome, the failure's text, the summary and the reports."""

from xml.etree import ElementTree

import pytest
import torch
from planted import (
    BLOCK,
    DROPPED_TAIL,
    EMPTY,
    FEW,
    FLOAT32,
    FORWARD,
    ONE_CASE,
    SEGFAULT,
    THREE_CASES,
    kinds_by_sample,
    known_file,
    on_empty,
)

WHOLE_CASE = (*FORWARD, "--njt-dtype=float32")


def test_a_failure_names_the_sample_and_its_command_reruns_just_that(njt_either_way):
    njt_either_way.plant("_foreach_neg", DROPPED_TAIL)
    run = njt_either_way.run(*THREE_CASES, "--njt-seed=5")
    run.assert_outcomes(passed=2, failed=1)
    run.result.stdout.fnmatch_lines(
        [
            f"wrong-value in sample {BLOCK}",
            "*12345*",
            "New findings, by cause:",
            "  foreach.neg forward: wrong-value (1 finding in 1 case; float32)",
            "12 samples in 3 cases: 11 passed, 0 known, 0 unsupported, 1 failed",
        ]
    )
    (command,) = run.rerun_commands
    again = njt_either_way.run(*command)
    assert again.findings == run.findings
    assert [sum(case["samples"].values()) for case in again.cases.values()] == [1]


def test_the_command_brings_along_the_plugin_that_holds_the_kernel(njt):
    njt.plant("_foreach_neg", DROPPED_TAIL, file="my_kernels.py")
    njt.pytester.syspathinsert()
    (command,) = njt.run(*ONE_CASE, "-p", "my_kernels").rerun_commands
    njt.run(*command).assert_outcomes(failed=1)


def test_the_command_brings_along_the_conftest_of_a_path_but_not_its_tests(njt):
    njt.plant("_foreach_neg", DROPPED_TAIL, file="kernels/conftest.py")
    njt.write("kernels/test_mine.py", "def test_it(): pass")
    (command,) = njt.run(*ONE_CASE, "kernels").rerun_commands
    njt.run(*command).assert_outcomes(failed=1)


def test_a_case_shows_a_few_findings_and_with_v_all(njt):
    njt.plant("_foreach_neg", "return [t + 1 for t in real(*args, **kwargs)]")
    run = njt.run(*WHOLE_CASE, "-rN")
    assert len(run.rerun_commands) == 3 < len(run.findings)
    assert f"... and {len(run.findings) - 3} more" in run.output
    assert len(njt.run(*WHOLE_CASE, "-rN", "-v").rerun_commands) == len(run.findings)


def test_a_known_bug_is_an_xfail_until_runxfail(njt):
    njt.plant("_foreach_neg", DROPPED_TAIL)
    njt.write("known.toml", known_file(kind="wrong-value", sample=BLOCK))
    run = njt.run(*ONE_CASE, "--njt-known=known.toml", "-rx")
    run.assert_outcomes(xfailed=1)
    assert (run.ret, run.cases[FLOAT32]["outcome"], run.findings[0]["known"]) == (0, "xfailed", "planted")
    run.result.stdout.fnmatch_lines(["Known bugs: 1 unsorted (planted). -v lists them*", "XFAIL *planted*"])
    run = njt.run(*ONE_CASE, "--njt-known=known.toml", "-v")
    run.result.stdout.fnmatch_lines(["  planted: the planted bug (1 finding in 1 case)"])

    run = njt.run(*ONE_CASE, "--njt-known=known.toml", "--runxfail")
    run.assert_outcomes(failed=1)
    njt.run(*run.rerun_commands[0]).assert_outcomes(failed=1)


def test_a_green_run_ends_in_a_few_lines_however_many_bugs_are_known(njt):
    run = njt.run("--njt-op=jagged.sum,jagged.softmax,jagged.cat", "--njt-check=forward,backward", "--njt-level=quick")
    summary = run.output.partition("njt summary")[2].splitlines()[1:-1]
    assert run.ret == 0 and len(summary) <= 7 and len({each["known"] for each in run.findings}) > 3
    pytest.LineMatcher(summary).fnmatch_lines(["Compared with *", "Known bugs: ? silent, *. -v lists them*"])


def test_a_known_bug_does_not_hide_a_new_one(njt):
    njt.plant("_foreach_neg", on_empty("raise RuntimeError('new')", otherwise=DROPPED_TAIL))
    njt.write("known.toml", known_file(kind="wrong-value", sample=BLOCK))
    run = njt.run(*ONE_CASE, "--njt-known=known.toml")
    run.assert_outcomes(failed=1)
    assert [EMPTY in command for command in run.rerun_commands] == [True]


def test_a_stale_entry_fails_its_case(njt):
    njt.write("known.toml", known_file(kind="wrong-value", sample="list"))
    run = njt.run(*WHOLE_CASE, "--njt-known=known.toml")
    run.assert_outcomes(failed=1)
    run.result.stdout.fnmatch_lines(["*XPASS(strict)* known issue planted *", "*remove it in *known.toml"])


def test_an_entry_for_another_release_that_does_not_show_is_a_notice(njt):
    entry = known_file(kind="wrong-value", sample="list", more='versions = ["2.0"]\n[measured]\ncpu = ["2.0"]')
    njt.write("known.toml", entry)
    run = njt.run(*WHOLE_CASE, "--njt-known=known.toml")
    run.assert_outcomes(passed=1)
    run.result.stdout.fnmatch_lines(["Notice: *seem fixed*", "  planted: the planted bug (1 case)"])


def test_update_known_makes_the_next_run_green(njt):
    njt.plant("_foreach_neg", DROPPED_TAIL)
    njt.run(*ONE_CASE, "--njt-known=new.toml", "--njt-update-known=new.toml").assert_outcomes(failed=1)
    drafted = (njt.path / "new.toml").read_text()
    njt.run(*ONE_CASE, "--njt-update-known=new.toml").assert_outcomes(xfailed=1)
    assert (njt.path / "new.toml").read_text() == drafted


def test_the_summary_counts_routes(njt):
    run = njt.run("njt::foreach.neg::path[cpu-float32]", "--njt-level=quick")
    slow = run.cases["njt::foreach.neg::path[cpu-float32]"]["routes"]["slow"]
    assert slow > 0
    assert f"Routes: 0 samples took the fast route, {slow} the slow one" in run.output


def test_last_failed_and_failed_first(njt):
    njt.plant("_foreach_neg", DROPPED_TAIL)
    njt.run(*THREE_CASES).assert_outcomes(passed=2, failed=1)
    assert list(njt.run(*THREE_CASES, "--lf").cases) == [FLOAT32]
    njt.run(*THREE_CASES, "--ff", "-x").assert_outcomes(failed=1)


def test_x_leaves_a_partial_report(njt):
    njt.plant("_foreach_neg", DROPPED_TAIL)
    run = njt.run(*THREE_CASES, "-x")
    run.assert_outcomes(passed=1, failed=1)
    assert (run.report["partial"], len(run.cases), run.report["selection"]["cases"]) == (True, 2, 3)
    assert njt.run(*THREE_CASES).report["partial"] is False


def test_junitxml(njt):
    njt.plant("_foreach_neg", DROPPED_TAIL)
    njt.run(*THREE_CASES, "--junitxml=junit.xml")
    cases = {case.get("name"): case for case in ElementTree.parse(njt.path / "junit.xml").iter("testcase")}
    assert [case.get("classname") for case in cases.values()] == ["njt.foreach.neg"] * 3
    assert BLOCK in cases["forward[cpu-float32]"].find("failure").text


def test_a_case_that_another_plugin_skips_is_in_the_report(njt):
    njt.conftest(
        """
        import pytest
        def pytest_collection_modifyitems(items):
            for item in items:
                if item.get_closest_marker("float32"):
                    item.add_marker(pytest.mark.skip("not today"))
        """
    )
    run = njt.run(*THREE_CASES)
    run.assert_outcomes(passed=2, skipped=1)
    assert (run.cases[FLOAT32]["skipped"], run.report["partial"]) == ("not today", False)


@pytest.mark.parametrize(
    ("more", "code"),
    [
        (["--njt-dtype=float32"], 5),
        (["--njt-dtype=float32", "--njt-shard=1/1"], 5),
        (["--njt-dtype=float32", "test_mine.py"], 5),
        (["--njt-dtype=float32", "--njt-shard=1/2"], 0),
        (["--njt-dtype=float32,int32"], 0),
    ],
)
def test_a_run_in_which_every_case_was_skipped_is_no_pass(njt, more, code):
    njt.write("test_mine.py", "def test_it(): pass")
    njt.plant("_foreach_neg", "if args[0][0].is_floating_point():\n    raise ValueError\nreturn real(*args, **kwargs)")
    njt.write("known.toml", '[[issue]]\nid = "x"\ntitle = "x"\ntype = "unsupported"\nops = "foreach.neg"')
    run = njt.run(*FEW, "--njt-known=known.toml", *more)
    assert (run.ret, run.cases[FLOAT32]["outcome"]) == (code, "skipped")
    assert ("Every case was skipped" in run.output) == (code == 5)


def test_pdb_stops_where_the_tensors_are_and_reruns_no_crash(njt):
    njt.plant("_foreach_neg", on_empty(SEGFAULT, otherwise=DROPPED_TAIL))
    njt.write(
        "looker.py",
        """
        import pdb
        class Looker(pdb.Pdb):
            def interaction(self, frame, traceback):
                traceback = getattr(traceback, "__traceback__", traceback)
                while traceback:
                    shown = [repr(value) for value in traceback.tb_frame.f_locals.values()]
                    if any("tensor(" in text and "1.2345e+04" in text for text in shown):
                        print("the debugger sees the wrong tensor")
                    traceback = traceback.tb_next
        """,
    )
    run = njt.run(*ONE_CASE, "--pdb", "--pdbcls=looker:Looker", subprocess=True)
    run.assert_outcomes(failed=1)
    assert "the debugger sees the wrong tensor" in run.result.outlines
    assert kinds_by_sample(run) == {EMPTY: "crash", BLOCK: "wrong-value"}


@pytest.mark.parametrize("isolation", ["auto", "none"])
def test_the_users_torch_state_is_left_alone(njt, isolation):
    def state():
        flags = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.allow_tf32, torch.is_grad_enabled()
        return torch.get_rng_state().tolist(), torch.get_default_dtype(), torch.get_num_threads(), flags

    threads = torch.get_num_threads()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(3)
    try:
        before = state()
        njt.run(*ONE_CASE, f"--njt-isolation={isolation}").assert_outcomes(passed=1)
        assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(threads)


def test_strict_settings_few_plugins_and_a_folder_that_stays_untouched(njt, monkeypatch):
    njt.plant("_foreach_neg", "import warnings\nwarnings.warn('deprecated')\n" + on_empty(SEGFAULT), file="kernel.py")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    before = sorted(njt.path.rglob("*"))
    plugins = ("-p", "no:cacheprovider", "-p", "no:xdist", "-p", "no:faulthandler", "-p", "kernel")
    njt.path.chmod(0o555)
    try:
        process = njt.start(*THREE_CASES, "-W", "error", "--strict-markers", "--strict-config", *plugins)
        output, _ = process.communicate()
    finally:
        njt.path.chmod(0o755)
    assert "12 samples in 3 cases: 11 passed" in output
    assert "1 failed, 2 passed in" in output
    assert sorted(njt.path.rglob("*")) == before


def test_a_report_that_fails_to_be_written_fails_the_run_but_not_the_other_report(njt):
    njt.plant("_foreach_neg", on_empty("open('out', 'w').close()"))
    run = njt.run(*ONE_CASE, "--njt-html=out/report.html")
    assert (run.ret, list(run.cases)) == (pytest.ExitCode.INTERNAL_ERROR, [FLOAT32])
    run.result.stdout.fnmatch_lines(["ERROR: can't write *report.html*"])
