"""`pytest-njt watch` and `pytest --njt-watch`, as their users run them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_njt.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "watched_training"
HOLEY = "torch.nested.nested_tensor_from_jagged(torch.arange(6.0), torch.tensor([0, 3, 6]), torch.tensor([2, 1]))"
EXCUSE = '[[issue]]\nid = "ours"\ntitle = "The holes are zeros"\nops = ["jagged.sum"]\nsamples = ["*{}"]\n'


def watch(*args):
    return subprocess.run([sys.executable, "-m", "pytest_njt", "watch", *args], capture_output=True, text=True)


def test_a_known_bug_is_named_and_fails_the_run_until_the_user_excuses_it(njt):
    njt.write("helper.py", f"import torch\ndef total():\n    return {HOLEY}.sum()\n")
    njt.write("train.py", "import os, sys, helper\nos.chdir('..')\nprint(__name__, sys.argv, helper.total())\n")
    done = watch("--report=r.json", "--html=r.html", "--scripts=repros", "train.py", "--all", "-m", "x")
    assert (done.returncode, done.stdout) == (1, "__main__ ['train.py', '--all', '-m', 'x'] tensor(15.)\n")
    for words in ("helper.py:3: jagged.sum: wrong-value", "got 15.0, expected 4.0", "counts-holes", "workaround:"):
        assert words in done.stderr
    report = json.loads((njt.path / "r.json").read_text())
    [case] = [each for each in report["cases"] if each["outcome"] == "failed"]
    assert (case["findings"][0]["where"], report["watch"]["compared"]) == ("helper.py:3", 2)
    assert "helper.py:3" in (njt.path / "r.html").read_text()
    assert len(list((njt.path / "repros").glob("*.py"))) == 1

    njt.write("known.toml", EXCUSE.format("helper.py:3"))
    done = watch("--known", "known.toml", "-m", "train", "-x")
    assert (done.returncode, done.stdout.endswith("'-x'] tensor(15.)\n")) == (0, True)
    assert "No finding; 1 excused" in done.stderr


def test_the_programs_own_failure_keeps_its_traceback_and_gets_a_note(njt):
    njt.write("train.py", f"import torch\nx = {HOLEY}\ntorch.nn.functional.linear(x[..., None], torch.ones(1, 1))\n")
    alone, done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True), watch("train.py")
    assert (alone.returncode, done.returncode) == (1, 1)
    assert alone.stderr.partition("Traceback")[2] + "pytest-njt: this is " in done.stderr


def test_an_exit_code_is_kept_and_nothing_to_check_is_said(njt):
    njt.write("train.py", "import sys, torch\ntorch.ones(2).sum()\nsys.exit(7)\n")
    done = watch("train.py")
    assert done.returncode == 7 and "Nothing to check" in done.stderr and "No finding" not in done.stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "name a program"),
        (["missing.py"], "missing.py: no such file"),
        (["-m", "missing"], "no module named missing"),
        (["--known", "missing.toml", "train.py"], "missing.toml"),
        (["--report", ".", "train.py"], "it is a folder"),
    ],
)
def test_a_mistake_is_told_before_the_program_runs(njt, capsys, monkeypatch, args, cause):
    monkeypatch.setattr(sys, "argv", [])
    njt.write("train.py", "raise SystemExit(9)")
    assert main(["watch", *args]) == 2
    assert cause in capsys.readouterr().err


def test_the_example_meets_the_bug_that_it_promises():
    done = watch(str(EXAMPLE / "train.py"), "--steps", "1", "--gate-dim", "2")
    assert done.returncode == 1 and "softmax-backward-uses-wrong-dim" in done.stderr and "Unchecked" not in done.stderr


TESTS = f"""
import pytest, torch

@pytest.fixture
def total():
    return {HOLEY}.sum()

def test_right():
    {HOLEY}.sin()

def test_wrong():
    {HOLEY}.sum()

def test_wrong_fixture(total):
    pass

def test_fails_by_itself():
    assert {HOLEY}.sum() == 4

@pytest.mark.xfail(strict=True)
def test_expected():
    {HOLEY}.sum()
"""


@pytest.mark.parametrize("workers", [[], ["-n1"]])
def test_the_test_that_made_a_wrong_call_fails(njt, workers):
    njt.write("test_model.py", TESTS)
    done = njt.run("--njt-watch", *workers)
    done.assert_outcomes(passed=1, failed=3, xfailed=1)
    for words in (
        "test_model.py:12: jagged.sum: wrong-value",
        "test_model.py:6: jagged.sum",
        "assert tensor(15.) == 4",
    ):
        assert words in done.output
    assert {case["check"] for case in done.report["cases"]} == {"watch"}
    assert done.cases["njt::jagged.sum::watch[cpu-float32]"]["samples"]["failed"] == 4


def test_an_excused_test_passes_beside_the_op_cases(njt):
    njt.write("test_model.py", TESTS)
    njt.write("known.toml", EXCUSE.format("test_model.py:12"))
    ops = ("--njt-op=foreach.neg", "--njt-check=errors", "--njt-dtype=float32")
    done = njt.run("--njt-watch", "--njt-known=known.toml", "-k", "errors or test_wrong and not fixture", *ops)
    done.assert_outcomes(passed=2)
    assert done.cases["njt::jagged.sum::watch[cpu-float32]"]["outcome"] == "xfailed"
    assert "njt::foreach.neg::errors[cpu-float32]" in done.cases
