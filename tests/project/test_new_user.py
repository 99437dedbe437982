"""A new user's first hour, in an empty project with pytest-njt installed from a wheel or from a git URL."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")

CONFTEST = """
import torch
import opdb

VECTOR = 4


@opdb.implements("foreach.neg", backend="mine")
def neg(tensors):
    return [-t for t in tensors]


@opdb.implements("foreach.abs", backend="mine", dtypes=[torch.float32], checks="forward")
def dropped_tail(tensors):
    results = [torch.zeros(t.shape, device=t.device) for t in tensors]
    for t, result in zip(tensors, results):
        count = t.numel() // VECTOR * VECTOR
        result.view(-1)[:count] = t.flatten()[:count].abs()
    return results
"""
SELECTION = (
    "--njt-backend=mine",
    "--njt-level=quick",
    "--njt-device=cpu",
    "--njt-dtype=int64,bfloat16,float32",
    "--njt-check=forward,errors",
)
# Four runs of pytest that pay for one import of torch.
SHARDS = """
import os, sys, pytest, torch
for shard in "1234":
    if os.fork() == 0:
        os._exit(pytest.main([*sys.argv[1:], f"--njt-shard={shard}/4", f"--njt-report=shard{shard}.json"]))
    os.wait()
"""


def call(*command, folder, site=None, expect=0):
    dropped = ("PYTHONPATH", "PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment["OMP_NUM_THREADS"] = "1"
    environment |= {} if site is None else {"PYTHONPATH": str(site)}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == expect, done.stdout + done.stderr
    return done.stdout + done.stderr


def from_wheel(source):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir=dist", ".", folder=source)
    return next(source.glob("dist/*.whl"))


def from_git_url(source):
    if shutil.which("git") is None:
        pytest.skip("git is not installed")
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message=Copy"]):
        call("git", *arguments, folder=source)
    return f"git+{source.as_uri()}"


def verdicts(path):
    cases = json.loads(path.read_text())["cases"]
    return {case["id"]: (case["outcome"], case["samples"], case["findings"]) for case in cases}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the shards are run in forks")
@pytest.mark.parametrize("package", [from_wheel, from_git_url])
def test_first_hour(package, tmp_path):
    for needed in ("pip", "setuptools"):
        if importlib.util.find_spec(needed) is None:
            pytest.skip(f"{needed} is not installed")
    source, site, project = tmp_path / "source", tmp_path / "site", tmp_path / "project"
    for name in ("pytest_njt", "opdb", "reference_impls"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (ROOT / "pyproject.toml", ROOT / ".gitignore", *ROOT.glob("README*"), *ROOT.glob("LICENSE*")):
        shutil.copy(file, source)
    call(*PIP, "install", *OFFLINE, "--no-compile", f"--target={site}", package(source), folder=tmp_path)
    assert all((site / name / "py.typed").exists() for name in ("pytest_njt", "opdb", "reference_impls"))
    project.mkdir()
    (project / "conftest.py").write_text(f"{CONFTEST}\nassert opdb.__file__.startswith({str(site)!r})\n")
    here = {"folder": project, "site": site}

    call(sys.executable, "-m", "pytest", *SELECTION, "--njt-report=whole.json", "--njt-scripts=bugs", **here, expect=1)
    whole = verdicts(project / "whole.json")
    failed = "njt::foreach.abs::forward[cpu-float32]"
    assert whole[failed][0] == "failed"
    assert {verdict[0] for case, verdict in whole.items() if case != failed} == {"passed"}

    [script] = (project / "bugs").iterdir()
    assert "opdb" not in script.read_text()
    assert "AssertionError: expected" in call(sys.executable, script, folder=tmp_path, expect=1)

    call(sys.executable, "-c", SHARDS, *SELECTION, **here)
    shards = sorted(project.glob("shard*.json"))
    assert len(shards) == 4 and all(0 < len(verdicts(shard)) < len(whole) for shard in shards)
    call(sys.executable, site / "bin" / "pytest-njt", "merge", *shards, "--output=merged.json", **here)
    assert verdicts(project / "merged.json") == whole
