"""dynamo_strict, --njt-dynamo and the two markers that depend on it, on users' own tests."""

import shlex

import pytest
import torch._dynamo

PRELUDE = """
import unittest, pytest, torch

def compiling():
    return torch.compiler.is_compiling()

def broken_backend(graph, inputs):
    raise RuntimeError("planted compiler bug")
"""


@pytest.fixture
def run(njt):
    def run(source, *args):
        njt.write("test_own.py", PRELUDE + source)
        return njt.run("--strict-markers", "-rsx", *args, report=False).result

    return run


def test_strict_raises_what_would_be_suppressed_and_restores_the_setting(run):
    source = """
def use_broken_compiler():
    torch.compile(lambda x: x + 1, backend=broken_backend)(torch.ones(2))

@pytest.mark.dynamo_strict
def test_strict(): use_broken_compiler()

@pytest.mark.dynamo_strict
class TestStrict(unittest.TestCase):
    def test_method(self): use_broken_compiler()

def test_plain(): use_broken_compiler()
"""
    with torch._dynamo.config.patch(suppress_errors=True):
        result = run(source)
    result.assert_outcomes(failed=2, passed=1)
    result.stdout.fnmatch_lines(["*planted compiler bug*", "*to reproduce*", "pytest test_own.py::test_strict"])


def test_strict_on_a_module_resets_dynamo_between_tests(run):
    source = """
pytestmark = pytest.mark.dynamo_strict
graphs = []
function = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)

@pytest.mark.parametrize("n", [1, 2])
def test_compiles_afresh(n):
    function(torch.ones(2))
    assert len(graphs) == n and not compiling()
"""
    run(source).assert_outcomes(passed=2)


BODIES = """
from hypothesis import given, settings, strategies as st

def test_function(tmp_path):
    assert (torch.ones(2) + compiling()).sum() == 4
    with pytest.raises(RuntimeError):
        torch.ones(2) + torch.ones(3)

class TestUnit(unittest.TestCase):
    def test_method(self):
        self.assertEqual((torch.ones(2) + compiling()).sum(), 4)

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.fail()

@settings(max_examples=1, deadline=None, database=None)
@given(st.just(2))
def test_property(n):
    assert (torch.ones(n) + compiling()).sum() == 4

def test_skips():
    pytest.skip("its own reason")
"""


def test_the_option_or_the_variable_compiles_every_kind_of_body(run, monkeypatch):
    run(BODIES).assert_outcomes(failed=3, skipped=1, xfailed=1)
    run(BODIES, "--njt-dynamo").assert_outcomes(passed=3, skipped=1, xfailed=1)
    monkeypatch.setenv("PYTORCH_TEST_WITH_DYNAMO", "1")
    run(BODIES, "-k", "function or method").assert_outcomes(passed=2)


def test_fullgraph_refuses_a_graph_break_and_the_printed_command_repeats_it(run, njt):
    source = """
@pytest.mark.parametrize("n", [pytest.param(1, marks=pytest.mark.dynamo_strict(fullgraph=True), id="a b"), 2])
def test_break(n):
    x = torch.ones(n) + 1
    torch._dynamo.graph_break()
    x + 1
"""
    result = run(source, "--njt-dynamo")
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.no_fnmatch_line("*torch.__trace*")
    command = next(line for line in result.outlines if line.startswith("pytest "))
    njt.run(*shlex.split(command)[1:], report=False).assert_outcomes(failed=1)


def test_a_failed_assert_in_a_strict_body_is_reported_as_itself(run):
    source = """
@pytest.mark.dynamo_strict
def test_sum():
    assert torch.ones(2).sum() == 3
"""
    run(source, "--njt-dynamo").stdout.fnmatch_lines(["E * assert tensor(2.) == 3"])


MARKED = """
@pytest.mark.xfail_if_dynamo("wrong when compiled")
def test_fails_compiled():
    assert (torch.ones(2) + compiling()).sum() == 2

@pytest.mark.xfail_if_dynamo(reason="fixed since")
def test_passes(): pass

class TestUnit(unittest.TestCase):
    @pytest.mark.skip_if_dynamo("too slow")
    def test_skipped(self): pass
"""


def test_xfail_and_skip_apply_only_under_dynamo_and_xfail_is_strict(run):
    run(MARKED).assert_outcomes(passed=3)
    result = run(MARKED, "--njt-dynamo")
    result.assert_outcomes(xfailed=1, failed=1, skipped=1)
    result.stdout.fnmatch_lines(
        ["*XPASS(strict)*fixed since", "to reproduce: pytest test_own.py::test_passes --njt-dynamo*", "SKIP*too slow"]
    )


def test_a_known_issues_file_applies_the_markers_by_id(run, pytester):
    pytester.makefile(
        ".toml",
        known="""
        [[dynamo]]
        tests = "test_own.py::test_n[1]"
        action = "xfail"
        reason = "from the file"
        [[dynamo]]
        tests = ["*::TestSlow"]
        action = "skip"
        reason = "slow"
        """,
    )
    source = """
@pytest.mark.parametrize("n", [1, 11])
def test_n(n): assert n != 1

class TestSlow:
    def test_one(self): pass

class TestSlowly:
    def test_one(self): pass
"""
    run(source, "--njt-known", "known.toml").assert_outcomes(failed=1, passed=3)
    result = run(source, "--njt-dynamo", "--njt-known", "known.toml")
    result.assert_outcomes(xfailed=1, skipped=1, passed=2)
    result.stdout.fnmatch_lines(["XFAIL*from the file"])

    result = run(source, "--njt-dynamo", "--njt-known", "absent.toml")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*absent.toml: no such*"])
