"""Runs pytest on the simulated device. A device stays in a process for good, so it is a subprocess."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

TESTS = Path(__file__).resolve().parent


class Run(NamedTuple):
    status: int
    output: str
    cases: dict

    def case(self, op, check="forward", dtype="float32"):
        return self.cases[case_id(op, check, dtype)]

    def new_findings(self, op, check="forward", dtype="float32"):
        return [finding for finding in self.case(op, check, dtype)["findings"] if finding["known"] is None]


def case_id(op, check="forward", dtype="float32"):
    return f"njt::{op}::{check}[simulated-{dtype}]"


def run_pytest(tmp_path_factory, *args, device="simulated", imports=TESTS):
    folder = tmp_path_factory.mktemp("simulated")
    command = [sys.executable, "-m", "pytest", "-p", "pytest_njt.plugin", "-p", "simulated_device"]
    command += ["--njt-ops", f"--njt-device={device}", "--njt-report=report.json", *args]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {
        "PYTHONPATH": os.pathsep.join(map(str, [imports, TESTS, TESTS.parent])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    output = done.stdout + done.stderr
    assert (folder / "report.json").exists(), output
    cases = json.loads((folder / "report.json").read_text())["cases"]
    return Run(done.returncode, output, {case["id"]: case for case in cases})
