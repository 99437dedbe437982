"""Asking for op cases: options, ini keys, ids, markers and usage errors."""

import os
import re
from pathlib import Path

import pytest
from planted import BLOCK, DROPPED_TAIL, EMPTY, ONE_CASE, known_file

NEG = ("--njt-op=foreach.neg", "--njt-check=forward", "--njt-device=cpu", "--njt-dtype=float32", "--njt-level=quick")
NEG_ID = "njt::foreach.neg::forward[cpu-float32]"
FOUR = ("--njt-op=foreach.neg,foreach.abs", "--njt-check=forward", "--njt-device=cpu", "--njt-dtype=float32,int64")


def collected(njt, *args):
    run = njt.run("--collect-only", "-q", *args, report=False)
    assert run.ret == 0, run.output
    return sorted(line for line in run.result.outlines if re.fullmatch(r"\S+::\S+", line))


def test_an_idle_plugin_imports_neither_torch_nor_opdb(njt_either_way):
    njt_either_way.write("pytest.ini", "[pytest]\nnjt_level = quick\naddopts = --njt-seed=3")
    njt_either_way.write("test_mine.py", "import sys\ndef test_it(): assert not {'torch', 'opdb'} & set(sys.modules)")
    njt_either_way.run(subprocess=True, report=False).assert_outcomes(passed=1)


def test_with_no_path_only_the_op_cases_run(njt_either_way):
    njt_either_way.write("pytest.ini", "[pytest]\ntestpaths = checks")
    njt_either_way.write("checks/test_mine.py", "raise RuntimeError('not even collected')")
    run = njt_either_way.run("--njt-ops", *NEG)
    run.assert_outcomes(passed=1)
    assert list(run.cases) == [NEG_ID]
    assert run.cases[NEG_ID]["samples"]["passed"] > 0


def test_neighbouring_ops_take_turns_so_that_they_share_their_operands(njt):
    listed = njt.run("--collect-only", "-q", *FOUR, report=False).result.outlines[:4]
    turns = [(op, dtype) for dtype in ("int64", "float32") for op in ("abs", "neg")]
    assert listed == [f"njt::foreach.{op}::forward[cpu-{dtype}]" for op, dtype in turns]


def test_with_a_path_both_run(njt):
    njt.write("checks/test_mine.py", "def test_it(): pass")
    run = njt.run("--njt-ops", "checks", *NEG)
    run.assert_outcomes(passed=2)
    assert list(run.cases) == [NEG_ID]


@pytest.mark.parametrize("how", [NEG, [NEG_ID, "--njt-level=quick"]], ids=["selectors", "id"])
@pytest.mark.parametrize("folder", [".", "elsewhere"])
def test_the_conftest_of_the_testpaths_is_in_effect(njt, monkeypatch, how, folder):
    njt.write("pytest.ini", "[pytest]\ntestpaths = src/checks")
    njt.plant("_foreach_neg", "return [t.clone() for t in args[0]]", file="src/checks/conftest.py")
    (njt.path / folder).mkdir(exist_ok=True)
    monkeypatch.chdir(njt.path / folder)
    njt.run(*how).assert_outcomes(failed=1)


def test_only_the_conftests_that_pytest_would_start_with_are_loaded_and_a_broken_one_is_named(njt):
    njt.write("pytest.ini", "[pytest]\ntestpaths = src/checks")
    njt.write("src/checks/test_slow/conftest.py", "raise OSError('not for the op cases')")
    assert collected(njt, NEG_ID) == [NEG_ID]
    njt.write("src/conftest.py", "raise OSError('no licence')")
    run = njt.run(NEG_ID)
    assert (run.ret, "no licence" in run.output) == (pytest.ExitCode.USAGE_ERROR, True)


def test_selectors_repeat_and_take_commas(njt):
    repeated = ["--njt-op", "foreach.ne[g]", "--njt-op", "foreach.abs", "--njt-dtype", "FP32", "--njt-dtype", "int64"]
    ids = collected(njt, *FOUR)
    assert len(ids) == 4
    assert collected(njt, *repeated, "--njt-check=forward", "--njt-device=cpu") == ids


def test_ini_keys_are_defaults_that_options_replace(njt):
    njt.write(
        "pyproject.toml",
        """
        [tool.pytest.ini_options]
        njt_op = ["foreach.neg"]
        njt_check = "forward"
        njt_device = "cpu"
        njt_dtype = "int64, int32"
        njt_level = "quick"
        njt_seed = 7
        njt_timeout = 90
        njt_html = "out/report.html"
        """,
    )
    run = njt.run("--njt-ops", "--njt-dtype=float32")
    assert list(run.cases) == [NEG_ID]
    assert (run.report["seed"], run.report["level"]) == (7, "quick")
    assert "foreach.neg" in (njt.path / "out/report.html").read_text()


def test_the_njt_ops_ini_key_keeps_the_users_tests(njt):
    ini = "[pytest]\nnjt_ops = true\nnjt_op = foreach.neg\nnjt_check = forward\nnjt_device = cpu\nnjt_dtype = float32"
    njt.write("pytest.ini", ini)
    njt.write("test_mine.py", "def test_it(): pass")
    assert collected(njt) == [NEG_ID, "test_mine.py::test_it"]


@pytest.mark.parametrize(
    "args",
    [
        ["-k", "neg and float32"],
        ["-k", NEG_ID],
        ["-m", "njt and foreach and forward and cpu and float32", "-k", "neg", "--strict-markers"],
        ["--deselect", "njt::foreach.abs", "--deselect", "njt::foreach.neg::forward[cpu-int64]"],
        [NEG_ID],
        [f"../{NEG_ID}", NEG_ID],
    ],
)
def test_pytests_own_selection(njt, args):
    assert collected(njt, *FOUR, *args) == [NEG_ID]


def test_the_beginning_of_an_id_selects_all_under_it(njt):
    assert collected(njt, "njt::foreach.neg::forward") == collected(njt, "--njt-op=foreach.neg", "--njt-check=forward")


def samples_run(njt, *args):
    """Those of each case of foreach.neg, which has to be wrong in all of them."""
    cases = njt.run(*args).cases
    return {name: {finding["sample"] for finding in case["findings"]} for name, case in cases.items()}


def test_ids_combine_with_samples_and_each_sample_has_to_be_in_one_of_their_cases(njt):
    njt.plant("_foreach_neg", "raise KeyError")
    ids = NEG_ID, "njt::jagged.neg::forward[cpu-float32]"
    assert samples_run(njt, *ids, f"--njt-sample={BLOCK},{EMPTY}") == {NEG_ID: {BLOCK, EMPTY}}
    assert collected(njt, *ids, f"--njt-sample={BLOCK},unary") == list(ids)
    run = njt.run(NEG_ID, f"--njt-sample={BLOCK},unary")
    assert (run.ret, "unknown sample 'unary'" in run.output) == (pytest.ExitCode.USAGE_ERROR, True)


def test_tags_select_the_samples_that_have_them_all(njt):
    njt.plant("_foreach_neg", "raise KeyError")
    either = "--njt-tag=sizes=block|sizes=all-empty"
    assert samples_run(njt, *ONE_CASE, either) == {NEG_ID: {BLOCK, EMPTY}}
    assert samples_run(njt, *ONE_CASE, either, "--njt-tag=empty-tensor") == {NEG_ID: {EMPTY}}
    findings = njt.run(NEG_ID, "--njt-tag=empty-tensor").findings
    assert len(findings) > 1 and all("empty-tensor" in finding["tags"] for finding in findings)


def test_sizes_that_fit_one_by_one_can_be_too_large_together(njt):
    run = njt.run("njt::jagged.neg::forward[cpu-float32]", "--njt-sample=unary:lengths=500000000:shape=very-wide")
    assert (run.ret, "too large" in run.output) == (pytest.ExitCode.USAGE_ERROR, True)


@pytest.mark.parametrize(
    ("ini", "args"),
    [
        ("", ["--njt-update-known=known.toml"]),
        ("njt_known = known.toml", ["--njt-update-known=known.toml"]),
        ("njt_update_known = known.toml", []),
        ("addopts = --njt-update-known=known.toml", []),
    ],
)
def test_the_rerun_command_fails_although_the_run_drafted_an_excuse(njt, ini, args):
    njt.plant("_foreach_neg", DROPPED_TAIL)
    njt.write("pytest.ini", f"[pytest]\n{ini}")
    njt.write("known.toml", "format = 1\n")
    (command,) = njt.run(*ONE_CASE, *args).rerun_commands
    drafted = (njt.path / "known.toml").read_text()
    njt.run(*command).assert_outcomes(failed=1)
    assert BLOCK in drafted == (njt.path / "known.toml").read_text()


def test_the_rerun_command_keeps_the_isolation(njt):
    njt.plant("_foreach_neg", f"if os.getpid() != {os.getpid()}: return real(*args, **kwargs)\n{DROPPED_TAIL}")
    (command,) = njt.run(*ONE_CASE, "--njt-isolation=none").rerun_commands
    njt.run(*command).assert_outcomes(failed=1)


def test_only_compile_cases_are_dynamo_strict(njt):
    ids = collected(
        njt, "--njt-op=foreach.neg", "--njt-check=forward,compile", "-m", "dynamo_strict", "--strict-markers"
    )
    assert ids == collected(njt, "--njt-op=foreach.neg", "--njt-check=compile")


def test_verbose_output_shows_ids_as_they_are(njt):
    njt.run(*NEG, "-vv").result.stdout.re_match_lines([re.escape(NEG_ID) + " PASSED"])


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--njt-op=foreach.negg", ["foreach.negg", "'foreach.neg'"]),
        ("--njt-op=", ["--njt-op"]),
        ("--njt-check=forwrd", ["forwrd", "'forward'"]),
        ("--njt-dtype=flaot32", ["flaot32", "'float32'"]),
        ("--njt-device=cuda:99", ["cuda"]),
        ("--njt-level=quik", ["quik", "'quick'"]),
        ("--njt-backend=nobody", ["nobody"]),
        ("--njt-sample=no-such-sample*", ["no-such-sample"]),
        (f"--njt-sample=list,{BLOCK}k", [f"{BLOCK}k", "did you mean"]),
        ("--njt-sample=list,lsit*", ["lsit*"]),
        ("--njt-sample=list:sizes=1000000x1000000x1000", ["1000000x1000000x1000", "too large", "memory"]),
        (f"--njt-sample=list:sizes=0x{10**30}", ["too large"]),
        ("--njt-tag=empty-tensr", ["empty-tensr", "'empty-tensor'"]),
        ("--njt-tag=sizes=block,sizes=all-empty", ["no sample has all of the tags"]),
        ("--njt-shard=0/2", ["--njt-shard", "0/2"]),
        ("--njt-shard=3/2", ["--njt-shard", "3/2"]),
        ("--njt-shard=two", ["--njt-shard", "two"]),
        ("--njt-seed=1.5", ["--njt-seed", "1.5"]),
        ("--njt-fuzz=many", ["--njt-fuzz", "many"]),
        ("--njt-timeout=nan", ["--njt-timeout", "nan"]),
        ("--njt-isolation=thread", ["thread", "spawn"]),
        ("--njt-known=absent.toml", ["absent.toml"]),
        ("--njt-known=broken.toml", ["broken.toml"]),
        ("--njt-update-known=broken.toml", ["broken.toml"]),
        ("--njt-durations=broken.toml", ["broken.toml"]),
        ("--njt-html=broken.toml/report.html", ["--njt-html", "not a folder"]),
        ("--njt-html=njt-report.json", ["--njt-html", "--njt-report"]),
        ("--njt-scripts=broken.toml", ["--njt-scripts", "not a folder"]),
        ("njt::foreach.negg::forward[cpu-float32]", ["'foreach.neg'"]),
        ("njt::foreach.neg::forward[cpu]", ["not a case id"]),
    ],
)
def test_bad_input_is_a_usage_error(njt, argument, words):
    njt.write("broken.toml", "format = [")
    run = njt.run(*NEG, argument) if argument != "--njt-op=" else njt.run(argument)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert [word for word in words if word not in run.result.stderr.str()] == []
    assert run.report is None


def test_a_known_issue_with_an_empty_list_excuses_nothing_and_the_run_says_so(njt):
    njt.plant("_foreach_neg", DROPPED_TAIL)
    njt.write("known.toml", known_file(kind="wrong-value", sample=BLOCK).replace(f'"{BLOCK}"', ""))
    run = njt.run(*ONE_CASE, "--njt-known=known.toml", "-Werror::opdb.known.loader.KnownIssueWarning")
    run.assert_outcomes(failed=1)
    assert run.output.count("selects nothing") == 1
    assert "known.toml: issue 'planted': samples = [] selects nothing" in run.output


def test_a_path_that_makes_pytest_miss_the_ini_file_is_refused(njt, tmp_path):
    njt.write("pytest.ini", "[pytest]\nnjt_seed = 7")
    (outside := tmp_path / "report.html").touch()
    run = njt.run(*NEG, "--njt-html", outside)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert f"write --njt-html={outside}" in run.output
    assert njt.run(*NEG, f"--njt-html={outside}").report["seed"] == 7


def test_a_usage_error_under_xdist_is_said_once(njt):
    run = njt.run("--njt-op=foreach.negg", "-n1", subprocess=True)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert run.output.count("did you mean 'foreach.neg'") == 1
    assert "Traceback" not in run.output


def test_every_option_and_ini_key_is_documented(njt):
    manual = (Path(__file__).parents[2] / "docs/options.md").read_text()
    names = set(re.findall(r"^  (--njt-[a-z-]+|njt_[a-z_]+)", njt.run("--help", report=False).output, re.MULTILINE))
    assert len(names) > 30
    assert [name for name in names if f"`{name}" not in manual] == []
