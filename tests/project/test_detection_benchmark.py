"""The planted-bug benchmark tells caught from missed from harmless. CI runs the whole of it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="planting needs torch 2.9")

SCRIPT = """
import sys, torch
from benchmarks import detection
from benchmarks.planted.planting import bug

@bug("foreach.max", "_foreach_max", "test", lambda: torch._foreach_max([torch.ones(3)]))
def test_harmless(correct, tensors):
    return correct(tensors)

@bug("foreach.max", "_foreach_max", "test", lambda: torch._foreach_max([torch.ones(12345)]))
def test_unseen(correct, tensors):
    return [result + 1 if tensor.numel() == 12345 else result for tensor, result in zip(tensors, correct(tensors))]

sys.exit(detection.main(["test_*", "vector_tail_is_copied", "--level=quick"]))
"""


def test_the_three_verdicts():
    run = subprocess.run([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert [line.split()[0] for line in run.stdout.splitlines()] == ["caught", "HARMLESS", "MISSED", "caught"]
    assert "caught 1 of 3" in run.stdout
    assert run.returncode == 1
