"""The pytest-njt command."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from report_samples import finding, line, program, report, result, watch_report

import opdb
import pytest_njt
from pytest_njt.cli import main
from pytest_njt.reporting import watched
from pytest_njt.reporting.report import read_report, write_report

ROOT = Path(__file__).parents[2]
SELECTION = {"ops": ["foreach.*"], "cases": 3, "digest": "abc"}


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder. Reports among its arguments are saved as 1.json, 2.json..."""
    monkeypatch.chdir(tmp_path)

    def command(*args):
        for number, arg in enumerate(args):
            if isinstance(arg, dict):
                write_report(f"{number}.json", arg)
        capsys.readouterr()
        code = main([f"{number}.json" if isinstance(arg, dict) else str(arg) for number, arg in enumerate(args)])
        return code, "".join(capsys.readouterr())

    return command


def shard(index, *ops, total=3, **fields):
    return report(*map(result, ops or [f"op{index}"]), **{"shard": (index, total), "selection": SELECTION} | fields)


def test_four_shards_merge_to_the_same_result_as_one_run(command, njt):
    njt.plant("_foreach_neg", "return [-t + t.numel() % 2 for t in args[0]]")
    selection = ["--njt-op=foreach.neg,foreach.abs", "--njt-check=forward", "--njt-dtype=float32,int64,int8"]
    selection.append("--njt-level=quick")
    whole = njt.run(*selection).report
    shards = [njt.run(*selection, f"--njt-shard={index}/4").report for index in (3, 1, 4, 2)]
    assert {case["outcome"] for case in whole["cases"]} >= {"passed", "failed"}

    assert command("merge", *shards, "-o", "merged.json", "--html", "merged.html")[0] == 0
    merged = read_report("merged.json")
    for case in merged["cases"] + whole["cases"]:
        del case["seconds"]
    assert merged == whole
    assert "foreach.neg forward: wrong-value" in Path("merged.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("third", "message"),
    [
        ([], "missing shard 3/3"),
        ([shard(3), shard(2)], "shard 2/3 is doubled: both 2.json and 4.json"),
        ([shard(3, partial=True)], "3.json is partial"),
        ([shard(3, shard=None)], "3.json is not a shard"),
        ([shard(3, total=4)], "number of shards is 3 in 1.json, but 4 in 3.json"),
        ([shard(3, seed=1)], "seed is 0 in 1.json, but 1 in 3.json"),
        ([shard(3, torch_version="2.14.1")], 'torch is "2.13.0" in 1.json, but "2.14.1"'),
        ([shard(3, level="quick")], "level is"),
        ([shard(3, backend="mine")], "backend is null"),
        ([shard(3, selection=SELECTION | {"ops": [], "digest": "x"})], "selection (ops) is"),
        ([shard(3, selection=SELECTION | {"digest": "x"})], "selection (digest) is"),
        ([shard(3, "op2")], "njt::op2::forward[cpu-float32] is in 2 of them"),
        ([shard(3) | {"cases": []}], "2 of the 3 selected cases"),
        (["absent.json"], "can't read absent.json"),
    ],
)
def test_merge_refuses_anything_but_each_shard_of_one_run(command, third, message):
    code, output = command("merge", shard(1), shard(2), *third, "-o", "merged.json")
    assert code == 2
    assert message in output
    assert not Path("merged.json").exists()


def test_merge_refuses_shards_that_had_different_known_issues(command):
    code, output = command("merge", shard(1), shard(2, known_digest="a"), shard(3, known_digest="b"), "-o", "all.json")
    assert code == 2 and "2.json and 3.json had different known issues" in output
    assert not Path("all.json").exists()
    # A report of an earlier release has no digest, and then the merged one can't claim any.
    assert command("merge", shard(1, known_digest="a"), shard(2), shard(3, known_digest="a"), "-o", "all.json")[0] == 0
    assert "known_digest" not in read_report("all.json")


def test_shards_are_told_apart_by_what_their_entries_excuse(command, njt):
    def run(index, *more):
        selection = "--njt-op=foreach.neg", "--njt-check=forward", "--njt-dtype=float32,int64", "--njt-sample=list"
        return njt.run(*selection, f"--njt-shard={index}/2", *more).report

    entry = '[[issue]]\nid = "x"\ntitle = "{}"\nops = "{}"\n'
    first = run(1, "--njt-known", njt.write("a.toml", entry.format("one title", "foreach.abs")))
    same = run(2, "--njt-known", njt.write("elsewhere/b.toml", entry.format("another", "foreach.abs")))
    wider = run(2, "--njt-known", njt.write("c.toml", entry.format("one title", "foreach.a*")))
    assert command("merge", first, same)[0] == 0
    for other in (wider, run(2), run(2, "--njt-known=a.toml", "--runxfail")):
        code, output = command("merge", first, other)
        assert code == 2 and "different known issues" in output


def test_shards_that_together_skipped_every_case_are_no_pass(command):
    def part(index, **fields):
        return report(result(f"op{index}", **fields), shard=(index, 2))

    assert command("merge", part(1, skipped="no"), part(2, skipped="no"), "-o", "merged.json")[0] == 5
    assert len(read_report("merged.json")["cases"]) == 2
    assert command("merge", part(1, skipped="no"), part(2))[0] == 0


def test_a_partial_report_is_drawn_but_not_merged(command):
    stopped = shard(3, partial=True, selection=SELECTION | {"cases": 9, "digest": "uncounted"}) | {"cases": []}
    code, output = command("merge", shard(1), shard(2), stopped, "--html", "alone.html")
    assert (code, output) == (0, "partial: 2 passed, 0 xfailed, 0 failed, 0 skipped; wrote alone.html\n")
    assert '"partial":true' in Path("alone.html").read_text(encoding="utf-8")

    code, output = command("merge", shard(1), shard(2), stopped, "--html", "both.html", "-o", "merged.json")
    assert code == 2 and "3.json is partial" in output and "wrote both.html, but not merged.json" in output
    assert Path("both.html").exists() and not Path("merged.json").exists()


def test_merge_carries_each_shards_issues_and_spellings(command):
    def part(index):
        fields = {"issues": {f"bug{index}": {"effect": "silent"}}, "spellings": {f"op{index}": ["alias"]}}
        return report(result(f"op{index}", finding(known=f"bug{index}")), shard=(index, 2), **fields)

    assert command("merge", part(1), part(2), "-o", "merged.json")[0] == 0
    merged = read_report("merged.json")
    assert (list(merged["issues"]), list(merged["spellings"])) == (["bug1", "bug2"], ["op1", "op2"])


HOLES = {"known": "full-reduction-counts-holes", "title": "It counts the holes", "workaround": "unbind first"}


def test_watched_tests_of_several_shards_add_up(command):
    first = program(line("b.py:2", **HOLES), name="b.py", unchecked=["jagged.roll"])
    second = program(line("a.py:1"), name="a.py", unchecked=["jagged.roll"])
    shards = watched.added_to(shard(1), [first]), watched.added_to(shard(2), [second]), shard(3)
    code, output = command("merge", *shards, "-o", "merged.json")
    assert code == 0 and "jagged.roll: no reference (2)" in output
    whole = report(*map(result, ("op1", "op2", "op3")), selection=SELECTION)
    assert read_report("merged.json") == watched.added_to(whole, [first, second])

    assert command("merge", watch_report(first), watch_report(second), "-o", "programs.json")[0] == 0
    [case] = read_report("programs.json")["cases"]
    assert (case["compared"], case["samples"]["failed"]) == (4, 2)
    assert [each["command"] for each in case["findings"]] == ["pytest-njt watch a.py", "pytest-njt watch b.py"]
    code, output = command("merge", "1.json", "./1.json")
    assert code == 2 and "given 2 times" in output


def test_diff_names_a_watched_programs_new_line_and_its_workaround(command):
    new = program(line("m.py:3"), line("m.py:9", **HOLES), unchecked=["jagged.roll"])
    code, output = command("diff", watch_report(program(line("m.py:3"))), watch_report(new))
    assert code == 1 and "m.py:3" not in output
    for words in ("jagged.sum::watch", "m.py:9: wrong-value", "got 1, expected 2", "It counts the holes", "x.unbind()"):
        assert words in output
    assert "rerun: pytest-njt watch train.py" in output
    assert "unchecked calls of jagged.roll (no reference): 0, then 1" in output


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ([line("m.py:3")], [line("m.py:7")], "0 cases broke, 0 fixed"),
        ([line("m.py:3")], [line("n.py:3")], "1 case broke, 1 fixed"),
        ([line("m.py:3")], [line("m.py:7"), line("m.py:8")], "1 case broke, 0 fixed"),
        ([line("m.py:3")], [], "0 cases broke, 1 fixed"),
        ([line("m.py:3", known="x", excused=True)], [line("m.py:3", known="x")], "1 case broke, 0 fixed"),
    ],
)
def test_diff_verdicts_on_a_watched_program(command, old, new, verdict):
    code, output = command("diff", watch_report(program(*old)), watch_report(program(*new)))
    assert (code, output.splitlines()[-1]) == (int(verdict[0]), verdict)


def test_diff_fails_when_cases_have_vanished(command):
    old, new = report(*(result(f"op{n:02}") for n in range(30))), report(result("op00"))
    code, output = command("diff", old, new)
    assert (code, output.splitlines()[-1]) == (1, "0 cases broke, 0 fixed, 29 vanished")
    assert "njt::op01::forward[cpu-float32]  passed -> absent" in output and "and 9 more" in output
    assert "op29" in command("diff", old, new, "--all")[1]
    assert command("diff", new, old)[0] == 0


def test_diff_prints_a_users_text_as_text(command):
    output = command("diff", report(result("a")), report(result("a", finding(message="a\0b\x1b[2J\udc80"))))[1]
    assert r"a\x00b\x1b[2J\udc80" in output


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in list(keys):
        yield value, key
        yield from places(value[key])


def test_a_wrong_type_at_any_depth_gets_a_message_or_does_no_harm(command, monkeypatch):
    monkeypatch.setattr("pytest_njt.reporting.html.write_file", lambda path, text: None)
    monkeypatch.setattr("pytest_njt.cli._parser", functools.cache(pytest_njt.cli._parser))
    issues = {"bug": {"effect": "silent", "repro": "x", "workaround": "y", "upstream": [1], "rules": ["z"]}}
    case = result("a", finding(tags=["t"]), finding(known="bug"), stale=["bug"], routes={"fast": 1}, left_out={"x": 1})
    ops = report(case, shard=(1, 1), selection={"cases": 1}, rerun_args=["-x"], titles={"bug": "t"}, issues=issues)
    ops["cases"][0]["findings"][0]["error"] = {"types": ["E"], "text": "", "traceback": [["f.py", 1, "f"]]}
    ops["cases"][0]["findings"][0] |= {"spans": [["row", 0, 1, 2, 3]], "near": [["bug", "E: x"]]}
    sound = watched.added_to(ops, [program(line("m.py:1", "b", script="s.py"), right=(), unchecked=["c"])])
    write_report("old.json", watched.added_to(report(result("a")), [program(right=("b",))]))
    refused = 0
    for holder, key in places(sound):
        right = holder[key]
        for holder[key] in ([[]], {"a": {}}, None, -1.5, "x"):
            Path("r.json").write_text(json.dumps(sound))
            code, output = command("merge", "r.json", "--html", "r.html")
            refused += code == 2
            if code == 2:
                assert "error: r.json" in output or "error: mismatched" in output, output
                continue
            assert code == 0, output
            # What is accepted has to be read as a report: its new findings are there, unless it is of another run.
            code, output = command("diff", "old.json", "r.json")
            if holder is sound and key == "level":
                assert code == 2 and "different samples: level" in output, output
            else:
                assert code == 1 and "Broke:" in output, (key, output)
        holder[key] = right
    assert refused > 400


def test_merge_does_not_write_over_a_shard(command):
    assert command("merge", shard(1), shard(2), shard(3), "-o", "./2.json")[0] == 2
    assert read_report("2.json") == shard(2)


def test_merge_and_diff_import_no_torch(tmp_path):
    write_report(tmp_path / "r.json", report(result("a", finding())))
    script = """
import sys
from pytest_njt.cli import main
assert main(["merge", sys.argv[1], "--html", sys.argv[1] + ".html"]) == main(["diff", sys.argv[1], sys.argv[1]]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "r.json"], cwd=ROOT, check=True)


def test_the_exit_code_reaches_the_shell(tmp_path):
    write_report(tmp_path / "old.json", report(result("a")))
    write_report(tmp_path / "new.json", report(result("a", finding())))
    arguments = [sys.executable, "-m", "pytest_njt", "diff", tmp_path / "old.json", tmp_path / "new.json"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "1 case broke, 0 fixed")


def test_diff_sees_samples_change_within_a_case_that_keeps_its_outcome(command):
    old = report(result("a", finding("stays", known="bug"), finding("healed", known="bug")))
    new = report(result("a", finding("stays", known="bug"), finding("fresh", known="other")), torch_version="2.14.1")
    code, output = command("diff", old, new)
    broke, fixed = output.split("Fixed:")
    assert code == 1
    assert "2.13.0 -> 2.14.1" in broke and "fresh: wrong-value (known: other)" in broke
    assert "--njt-sample fresh" in broke
    assert "healed" in fixed and "stays" not in output


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (result("a", finding()), result("a", finding()), "0 cases broke, 0 fixed"),
        (result("a", finding()), result("a", finding(known="bug")), "0 cases broke, 0 fixed"),
        (result("a", finding(known="bug")), result("a", finding()), "1 case broke, 0 fixed"),
        (result("a", finding()), result("a", finding(kind="crash")), "1 case broke, 0 fixed"),
        (result("a", finding(known="bug")), result("a", stale=["bug"]), "0 cases broke, 1 fixed"),
        (result("a", finding()), result("a", unsupported=1), "0 cases broke, 1 fixed"),
        (result("a"), result("a", unsupported=2), "1 case broke, 0 fixed"),
        (result("a", unsupported=2), result("a"), "0 cases broke, 1 fixed"),
        (result("a", unsupported=1), result("a", finding()), "1 case broke, 0 fixed"),
        (result("a"), result("a", skipped="torch lacks it"), "1 case broke, 0 fixed"),
        (result("a", compared=8), result("a", unsupported=10, skipped="nothing"), "1 case broke, 0 fixed"),
        (result("a", unsupported=10), result("a", unsupported=10, skipped="nothing"), "0 cases broke, 0 fixed"),
        (result("a", skipped="torch lacks it"), result("a", finding(known="bug")), "0 cases broke, 0 fixed"),
        (result("a", check="fuzz"), result("a", finding(), check="fuzz"), "1 case broke, 0 fixed"),
        (result("a", finding(), check="fuzz"), result("a", check="fuzz"), "0 cases broke, 1 fixed"),
        (result("other"), result("a", finding()), "1 case broke, 0 fixed, 1 vanished"),
        (
            result("a", finding("drawn", known="bug"), check="fuzz"),
            result("a", finding("another", known="bug"), check="fuzz"),
            "0 cases broke, 0 fixed",
        ),
    ],
)
def test_diff_verdicts(command, old, new, verdict):
    code, output = command("diff", report(result("same"), old), report(result("same"), new))
    assert (code, output.splitlines()[-1]) == (int(verdict[0]), verdict)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (report(result("a"), partial=True), "the new report is partial"),
        (report(result("a"), level="quick"), "different samples"),
        (report(result("a"), selection={"samples": ["s1"]}), "different samples"),
        (report(result("a"), selection={"tags": ["holes"]}), "different samples: --njt-tag"),
        (report(result("b")), "no case in common"),
        ("absent.json", "can't read absent.json"),
    ],
)
def test_diff_refuses_what_it_cannot_compare(command, new, message):
    code, output = command("diff", report(result("a")), new)
    assert code == 2
    assert message in output


def test_list_ops(command):
    code, output = command("list", "ops", "foreach.ne*")
    rows = [line.split() for line in output.splitlines()[1:]]
    assert code == 0
    assert [row[0] for row in rows] == ["foreach.neg"]
    assert {"inplace", "forward", "backward"} <= set(rows[0])


def test_a_listed_sample_can_be_run(command, njt):
    _, output = command("list", "samples", "foreach.neg", "--dtype", "long", "--level", "quick")
    name = next(line.split()[1] for line in output.splitlines() if " unaligned" in line)
    run = njt.run("--njt-op=foreach.neg", "--njt-check=forward", "--njt-dtype=int64", f"--njt-sample={name}")
    assert [case["samples"]["passed"] for case in run.report["cases"]] == [1]


def test_list_known(command):
    stored = ROOT / "tests" / "data" / "known-format-1.toml"
    code, output = command("list", "known", "foreach.neg", "--known", stored)
    assert code == 0
    assert "neg-drops-the-tail" in output and "no-complex-softmax" not in output
    assert "### neg-drops-the-tail" in command("list", "known", "--known", stored, "--markdown")[1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["ops", "foreach.ngeg"], "foreach.neg"),
        (["samples", "foreach.neg", "--dtype", "flaot32"], "did you mean 'float32'"),
        (["known", "--known", "absent.toml"], "absent.toml: no such"),
        (["ops", "-p", "absent_module"], "can't import 'absent_module'"),
    ],
)
def test_list_names_the_cause_of_bad_input(command, args, message):
    code, output = command("list", *args)
    assert code == 2
    assert message in output


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"pytest-njt {pytest_njt.__version__}\n"
    assert opdb.__version__ == pytest_njt.__version__
