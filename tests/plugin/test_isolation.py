"""A kernel that crashes or hangs costs its sample, and nothing else."""

import os
import sys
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
    HANG,
    ONE_CASE,
    SAMPLES,
    SEGFAULT,
    THREE_CASES,
    kinds_by_sample,
    known_file,
    on_empty,
)

from opdb.engine import planning
from opdb.engine.selection import samples_of
from opdb.known import load
from opdb.model.results import Case
from opdb.runtime.child import Child
from opdb.runtime.output import KEPT_BYTES

pytestmark = pytest.mark.skipif(os.name != "posix", reason="ops run in pytest's own process")
forks = pytest.mark.skipif(sys.platform != "linux", reason="forks only on Linux")

LOG_PROCESS = "print(os.getpid(), 'second-pytest' * ('--capture=no' in sys.argv), file=open('processes', 'a'))\n"
BY_DTYPE = f"""
if all(t.numel() == 0 for t in args[0]):
    if args[0][0].dtype == torch.int32:
        {SEGFAULT}
    if args[0][0].dtype == torch.float32:
        os.abort()
    if args[0][0].dtype == torch.float64:
        {HANG}
return real(*args, **kwargs)
"""


def processes(njt):
    return list(dict.fromkeys(tuple(line.split()) for line in (njt.path / "processes").read_text().splitlines()))


@forks
@pytest.mark.parametrize(("megabytes", "children"), [(0, 1), (400, 2)])
def test_a_child_that_has_grown_is_replaced_between_cases(njt, megabytes, children):
    """The leak is large, since a fork starts without the pages of torch's libraries: many, in a CUDA build."""
    leak = f"torch.__dict__.setdefault('leaked', {{}}).setdefault(args[0][0].dtype, b'x' * ({megabytes} << 20))\n"
    njt.plant("_foreach_neg", LOG_PROCESS + leak + "return real(*args, **kwargs)")
    cases = "--njt-op=foreach.neg", "--njt-check=forward", "--njt-dtype=int32,int64,float32", "--njt-sample=list"
    njt.run(*cases).assert_outcomes(passed=3)
    assert len(processes(njt)) == children


@pytest.mark.parametrize(
    ("statement", "kind", "words"),
    [
        (SEGFAULT, "crash", ["SIGSEGV", "planted_foreach_neg"]),
        ("os.write(2, b'free(): invalid pointer'); os.abort()", "crash", ["SIGABRT", "free(): invalid pointer"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", "crash", ["SIGKILL"]),
        ("os._exit(0)", "crash", ["exited with status 0"]),
        ("sys.exit(3)", "crash", ["exited with status 3"]),
        ("os.fork() == 0 and time.sleep(10000); os.abort()", "crash", ["SIGABRT"]),
        (HANG, "timeout", ["within 2 s", "planted_foreach_neg"]),
        ("raise torch.OutOfMemoryError('no memory left')", "unexpected-error", ["no memory left"]),
    ],
    ids=["segfault", "abort", "killed", "exit", "sys-exit", "abort-with-a-child", "hang", "out-of-memory"],
)
def test_a_death_is_a_finding_on_its_sample(njt, statement, kind, words):
    njt.plant("_foreach_neg", on_empty(statement, otherwise=DROPPED_TAIL))
    run = njt.run(*THREE_CASES, *(["--njt-timeout=2"] if kind == "timeout" else []))
    run.assert_outcomes(passed=2, failed=1)
    assert kinds_by_sample(run) == {EMPTY: kind, BLOCK: "wrong-value"}
    assert run.cases[FLOAT32]["samples"]["passed"] == len(SAMPLES) - 2
    (message,) = (finding["message"] for finding in run.findings if finding["sample"] == EMPTY)
    assert [word for word in words if word not in message] == []


def test_deaths_under_xdist_give_the_same_report_as_without(njt):
    njt.plant("_foreach_neg", BY_DTYPE)
    args = (*THREE_CASES, "--njt-dtype=int64", "--njt-timeout=2", "--junitxml=junit.xml")
    alone, distributed = njt.run(*args), njt.run(*args, "-n2")
    distributed.assert_outcomes(passed=1, failed=3)
    assert sorted(finding["kind"] for finding in distributed.findings) == ["crash", "crash", "timeout"]
    assert len(list(ElementTree.parse(njt.path / "junit.xml").iter("failure"))) == 3
    for case in (*alone.report["cases"], *distributed.report["cases"]):
        del case["seconds"]
    assert distributed.report == alone.report


def test_fifty_crashes_in_a_row_lose_nothing(njt):
    case = Case("foreach.neg", "forward", "cpu", "float32")
    names = [sample.name for sample in samples_of(case) if "mixed-dtypes" not in sample.tags][:50]
    njt.plant("_foreach_neg", f"if args[0][0].dtype == torch.float32: {SEGFAULT}\nreturn real(*args, **kwargs)")
    run = njt.run(*FORWARD, "--njt-dtype=float32,float64", f"--njt-sample={','.join(names)}")
    run.assert_outcomes(passed=1, failed=1)
    assert kinds_by_sample(run) == dict.fromkeys(names, "crash")
    assert len(names) == 50


def test_scattered_crashes_change_no_other_verdict_and_rerun_each_sample_only_a_few_times(njt):
    njt.plant("_foreach_neg", "print(file=open('calls', 'a'))\n" + DROPPED_TAIL)
    clean = njt.run(*FORWARD, "--njt-dtype=float32")
    calls = len((njt.path / "calls").read_text())
    njt.plant("_foreach_neg", f"if any(t.numel() == 0 for t in args[0]): {SEGFAULT}\nreturn real(*args, **kwargs)")
    run = njt.run(*FORWARD, "--njt-dtype=float32")
    crashes = [finding for finding in run.findings if finding["kind"] == "crash"]
    assert len(crashes) > 5
    assert all("empty-tensor" in finding["tags"] for finding in crashes)
    assert [finding for finding in run.findings if finding not in crashes] == clean.findings != []
    assert sum(run.cases[FLOAT32]["samples"].values()) == sum(clean.cases[FLOAT32]["samples"].values())
    assert len((njt.path / "calls").read_text()) - calls <= 3 * calls


@forks
def test_a_known_crash_is_a_quiet_xfail_and_only_restarts_have_dynamo_imported(njt):
    njt.conftest("import resource as r\nr.setrlimit(r.RLIMIT_CORE, (r.getrlimit(r.RLIMIT_CORE)[1],) * 2)")
    limit = "import resource; assert resource.getrlimit(resource.RLIMIT_CORE)[0] <= 1"
    note = "print('torch._dynamo' in sys.modules, file=open('processes', 'a'))\n"
    njt.plant("_foreach_neg", note + on_empty(f"{limit}; os.write(2, b'last words'); {SEGFAULT}"))
    njt.write("known.toml", known_file(kind="crash", sample=EMPTY))
    run = njt.run(*ONE_CASE, "--njt-known=known.toml", "-s", subprocess=True)
    run.assert_outcomes(xfailed=1)
    assert [noise for noise in ("Fatal Python error", "last words") if noise in run.output] == []
    assert processes(njt) == [("False",), ("True",)]


SLOW_COMPILER_IMPORT = """
import sys, time

class Slow:
    def find_spec(self, name, path, target=None):
        if name == "torch._dynamo.eval_frame":
            open("delayed", "w").close()
            time.sleep(4)

sys.meta_path.insert(0, Slow())
"""


def test_the_first_jagged_sample_is_not_timed_out_by_torchs_imports(njt):
    njt.conftest(SLOW_COMPILER_IMPORT)
    njt.run("njt::jagged.neg::forward[cpu-int64]", "--njt-timeout=3", subprocess=True).assert_outcomes(passed=1)
    assert (njt.path / "delayed").exists()


def test_the_timeout_is_per_sample(njt):
    njt.plant("_foreach_neg", "time.sleep(0.7)\nreturn real(*args, **kwargs)")
    njt.run(*ONE_CASE, "--njt-timeout=2.5").assert_outcomes(passed=1)


def test_what_a_kernel_prints_is_captured_with_its_case(njt):
    noise = "print('from Python'); import logging; logging.getLogger('mine').error('logged'); os.write(2, b'from C')"
    njt.plant("_foreach_neg", on_empty(noise, otherwise=DROPPED_TAIL))
    run = njt.run(*THREE_CASES)
    run.result.stdout.fnmatch_lines(["*stdout call*", "from Python", "*stderr call*", "*logged", "from C*"])


@forks
@pytest.mark.parametrize(
    ("statement", "words"), [("os.abort()", "outside any sample"), ("raise KeyError('oops')", "KeyError: 'oops'")]
)
def test_a_fault_outside_any_sample_fails_that_case_alone(njt, monkeypatch, statement, words):
    real, pytest_process = planning.planned, os.getpid()

    def planned(op, check, dtype, *args):
        if dtype == "float32" and os.getpid() != pytest_process:
            exec(statement)
        return real(op, check, dtype, *args)

    monkeypatch.setattr(planning, "planned", planned)
    run = njt.run(*THREE_CASES, "--njt-update-known=new.toml")
    run.assert_outcomes(passed=2, failed=1)
    assert words in run.cases[FLOAT32]["findings"][0]["message"]
    assert "[[issue]]" not in (njt.path / "new.toml").read_text()


# The float32 case corrupts memory, and the float64 one dies of it at EMPTY.
CORRUPTING = """
if args[0][0].dtype == torch.float32:
    os.environ["HEAP"] = "corrupt"
elif "HEAP" in os.environ and all(t.numel() == 0 for t in args[0]):
    os.abort()
"""
FLOAT64 = FLOAT32.replace("32", "64")


@pytest.mark.parametrize("rest", [DROPPED_TAIL, "return real(*args, **kwargs)"], ids=["seen", "unseen"])
def test_a_crash_that_does_not_repeat_is_a_finding_that_says_so_and_names_the_samples_before_it(njt, rest):
    njt.plant("_foreach_neg", CORRUPTING + rest)
    run = njt.run(*THREE_CASES, "--njt-update-known=known.toml")
    (crash,) = run.cases[FLOAT64]["findings"]
    assert (run.cases[FLOAT64]["outcome"], run.cases[FLOAT64]["samples"]["failed"]) == ("failed", 1)
    assert (crash["kind"], crash["aspect"], crash["sample"]) == ("crash", "unrepeated", EMPTY)
    lines = ["*did not repeat*", "*SIGABRT*", "samples before it*", f"  {BLOCK} in *float64?", "  * in *float32?"]
    lines += ["earlier findings*", f"  {BLOCK} in *float32? (wrong-value)"] if rest is DROPPED_TAIL else []
    pytest.LineMatcher(crash["message"].splitlines()).fnmatch_lines(lines)
    draft = next(issue for issue in load(njt.path / "known.toml").issues if "crash" in issue.id)
    assert [selector.strict for selector in draft.selectors] == [False]


@pytest.mark.parametrize(("key", "outcome"), [("", "failed"), ("corrupts_memory = true", "passed")])
def test_the_child_is_replaced_after_a_known_bug_that_corrupts_memory(njt, key, outcome):
    njt.plant("_foreach_neg", CORRUPTING + DROPPED_TAIL)
    njt.write("known.toml", known_file(kind="wrong-value", sample=BLOCK, more=key))
    run = njt.run(*THREE_CASES, "--njt-known=known.toml")
    assert (run.cases[FLOAT32]["outcome"], run.cases[FLOAT64]["outcome"]) == ("xfailed", outcome)


@pytest.mark.parametrize(("key", "outcome"), [("", "failed"), ("corrupts_memory = true", "xfailed")])
def test_a_known_bug_that_corrupts_memory_explains_a_crash_in_its_case_that_does_not_repeat(njt, key, outcome):
    njt.plant("_foreach_neg", on_empty("os.path.exists('once') or (open('once', 'w'), os.abort())", DROPPED_TAIL))
    njt.write("known.toml", known_file(kind="wrong-value", sample=BLOCK, more=key))
    case = njt.run(*THREE_CASES, "--njt-known=known.toml").cases[FLOAT32]
    assert (case["outcome"], {finding["kind"] for finding in case["findings"]}) == (outcome, {"wrong-value", "crash"})


# BLOCK corrupts memory and only raises, and EMPTY dies of it later in the same case.
RAISES_AND_CORRUPTS = """
if any(t.numel() == 513 for t in args[0]):
    os.environ["HEAP"] = "corrupt"
    raise RuntimeError("stray size")
if all(t.numel() == 0 for t in args[0]):
    if "HEAP" in os.environ:
        os.abort()
    return {alone}
return real(*args, **kwargs)
"""


@pytest.mark.parametrize(
    ("key", "alone", "outcome"),
    [
        ("corrupts_memory = true", "real(*args, **kwargs)", "xfailed"),
        ("corrupts_memory = true", "[t.double() for t in args[0]]", "failed"),
        ("", "real(*args, **kwargs)", "failed"),
    ],
    ids=["sound-alone", "wrong-alone", "harmless-bug"],
)
def test_a_known_bug_that_corrupts_memory_explains_a_later_crash_in_a_fresh_child(njt, key, alone, outcome):
    njt.plant("_foreach_neg", RAISES_AND_CORRUPTS.format(alone=alone))
    njt.write("known.toml", known_file(kind="unexpected-error", sample=BLOCK, more=key))
    run = njt.run(*ONE_CASE, "--njt-known=known.toml")
    assert kinds_by_sample(run) == {BLOCK: "unexpected-error", EMPTY: "crash"}
    assert (run.cases[FLOAT32]["outcome"], run.cases[FLOAT32]["samples"]["failed"]) == (outcome, outcome == "failed")


def test_a_known_bug_that_corrupts_memory_explains_no_crash_that_repeats(njt):
    njt.plant("_foreach_neg", on_empty("os.abort()", DROPPED_TAIL))
    njt.write("known.toml", known_file(kind="wrong-value", sample=BLOCK, more="corrupts_memory = true"))
    njt.run(*THREE_CASES, "--njt-known=known.toml").assert_outcomes(passed=2, failed=1)


@pytest.mark.parametrize(
    ("statement", "key", "outcome"),
    [
        ("os.abort()", "corrupts_memory = true", "xfailed"),
        ("os.abort()", "", "failed"),
        ("return list(args[0])", "corrupts_memory = true", "failed"),
    ],
)
def test_a_known_bug_that_corrupts_memory_may_spare_the_simpler_call(njt, statement, key, outcome):
    njt.plant("_foreach_neg", f"if torch.is_inference_mode_enabled():\n    {statement}\nreturn real(*args, **kwargs)")
    njt.write("known.toml", known_file(kind="crash", sample="list*", more=key))
    case = "njt::foreach.neg::conditions[cpu-float32]"
    run = njt.run(case, "--njt-sample=list:sizes=2x3x4_37:condition=inference-mode", "--njt-known=known.toml")
    assert run.cases[case]["outcome"] == outcome


def test_a_known_crash_need_not_repeat(njt):
    njt.plant("_foreach_neg", on_empty("os.path.exists('once') or (open('once', 'w'), os.abort())"))
    njt.write("known.toml", known_file(kind="crash", sample=EMPTY))
    njt.run(*THREE_CASES, "--njt-known=known.toml").assert_outcomes(passed=2, xfailed=1)


def test_a_child_that_dies_between_cases_is_a_finding_of_the_next_case_as_a_whole(njt):
    njt.plant("_foreach_neg", LOG_PROCESS + "return real(*args, **kwargs)")
    njt.conftest(
        """
        def pytest_runtest_setup(item):
            if "float32" in item.name:
                os.kill(int(open("processes").read().split()[0]), signal.SIGTERM)
        """
    )
    run = njt.run(*THREE_CASES)
    run.assert_outcomes(passed=2, failed=1)
    (crash,) = run.findings
    assert (crash["sample"], crash["aspect"], "SIGTERM" in crash["message"]) == ("", "unrepeated", True)
    assert run.cases[FLOAT32]["samples"]["passed"] == len(SAMPLES)


def test_a_child_that_dies_before_a_case_that_compares_nothing_is_a_finding_all_the_same(njt):
    njt.plant("_foreach_neg", LOG_PROCESS + "return real(*args, **kwargs)")
    njt.conftest(
        """
        def pytest_runtest_setup(item):
            if "bool" in item.name and os.path.exists("processes"):
                os.kill(int(open("processes").read().split()[0]), signal.SIGTERM)
        """
    )
    refused = "njt::foreach.neg::inplace[cpu-bool]"
    njt.run(refused).assert_outcomes(skipped=1)
    run = njt.run(FLOAT32, refused)
    run.assert_outcomes(passed=1, failed=1)
    assert [each["aspect"] for each in run.cases[refused]["findings"]] == ["unrepeated"]


def test_of_a_flood_of_output_the_head_and_the_tail_are_kept_and_nothing_is_stored(njt):
    flood = "print('first'); [os.write(n, b'x' * (1 << 20)) for n in (1, 2) * 20]; print('last')"
    stored = "print('stored', max(os.fstat(n).st_size for n in (1, 2)) >> 20, 'MB')"
    njt.plant("_foreach_neg", on_empty(f"{flood}; {stored}; os.write(2, b'\\nlast words'); os.abort()"))
    run = njt.run(*ONE_CASE)
    run.result.stdout.fnmatch_lines(["first", "?... 20,9*,* bytes left out ...?", "*xlast", "stored 0 MB"])
    assert "stderr: last words" in run.findings[0]["message"]
    assert len(run.output) < 3 * KEPT_BYTES


def test_a_kernel_that_prints_without_end_is_timed_out(njt):
    njt.plant("_foreach_neg", on_empty("while True: print('x' * 1000)"))
    run = njt.run(*FORWARD, "--njt-dtype=float32", f"--njt-sample={EMPTY}", "--njt-timeout=0.5")
    assert kinds_by_sample(run) == {EMPTY: "timeout"}
    assert len(run.output) < 3 * KEPT_BYTES


@forks
def test_one_forked_child_runs_every_case_even_after_a_parallel_op(njt):
    torch.ones(1_000_000).exp()
    njt.plant("_foreach_neg", LOG_PROCESS + "torch.ones(1_000_000).exp()\nreturn real(*args, **kwargs)")
    njt.run(*THREE_CASES).assert_outcomes(passed=3)
    ((pid,),) = processes(njt)
    assert int(pid) != os.getpid()


def test_a_spawned_child_has_the_conftest_and_the_plugins_and_is_replaced(njt):
    njt.plant("_foreach_neg", DROPPED_TAIL, file="my_kernels.py")
    njt.plant("_foreach_neg", LOG_PROCESS + on_empty(SEGFAULT))
    njt.make_bare_checkout()
    njt.conftest("import logging\ndef pytest_runtest_setup(): logging.warning('from the first pytest')")
    args = ("-p", "my_kernels", "--njt-isolation=spawn", "--log-file=log", "--junitxml=junit.xml")
    run = njt.run(*FEW, "--njt-dtype=float32,float64", *args, subprocess=True)
    run.assert_outcomes(passed=1, failed=1)
    assert kinds_by_sample(run) == {EMPTY: "crash", BLOCK: "wrong-value"}
    assert [kind for _, kind in processes(njt)] == ["second-pytest"] * 2
    assert (njt.path / "log").read_text().count("from the first pytest") == 2


POISON_FORKS = """
import os, torch
def refuse(*args, **kwargs):
    raise RuntimeError("Unable to handle autograd's threading in combination with fork-based multiprocessing")
os.register_at_fork(after_in_child=lambda: setattr(torch.autograd, "backward", refuse))
"""


@forks
def test_an_unusable_fork_gives_way_to_a_spawned_child_in_an_xdist_worker_too(njt):
    njt.conftest(POISON_FORKS)
    njt.plant("_foreach_neg", LOG_PROCESS + "return real(*args, **kwargs)")
    njt.run(*THREE_CASES, "-n1", subprocess=True).assert_outcomes(passed=3)
    assert [kind for _, kind in processes(njt)] == ["second-pytest"]


def test_a_child_that_cannot_start_fails_each_case_with_the_cause(njt):
    njt.conftest("import sys\nif '--capture=no' in sys.argv:\n    raise OSError('the licence is in use')")
    run = njt.run(*THREE_CASES, "--njt-isolation=spawn")
    run.assert_outcomes(failed=3)
    assert all("the licence is in use" in finding["message"] for finding in run.findings)


def test_tracing_has_a_child_of_its_own(njt):
    njt.plant("_foreach_neg", LOG_PROCESS + "return real(*args, **kwargs)")
    njt.run(*FORWARD, "--njt-check=meta", "--njt-dtype=float32").assert_outcomes(passed=2)
    assert len(processes(njt)) == 2


@forks
def test_the_trail_holds_the_last_requests_steps_and_no_more():
    child = Child(lambda steps, board: [board.post_and_log(step) for step in steps])
    try:
        child.greeting(60)
        for steps in (["first", "second"], ["third"], []):
            child.ask(steps, 60)
            assert child.read_trail() == steps
    finally:
        child.close()
