"""CPU seconds of a whole level, beside those of an earlier commit: `python -m benchmarks.cost [--level L] [COMMIT]`."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIRST_RELEASE = "7d44aac575ad8737774a33bc00f19b7e4f9cfd86"


def start_pytest(checkout: Path, *arguments: str) -> int:
    """From that checkout, whichever is installed. Returns the process's id."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "--njt-ops", "--njt-device=cpu", "-q", *arguments]
    return subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.DEVNULL).pid


def cpu_seconds(process: int, name: str = "a run") -> float:
    """Waits for it. Its children count too."""
    _, status, usage = os.wait4(process, 0)
    if status:
        print(f"{name} ended with status {os.waitstatus_to_exitcode(status)}", file=sys.stderr)
    return usage.ru_utime + usage.ru_stime


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default=FIRST_RELEASE)
    parser.add_argument("--level", default="default")
    parser.add_argument("--report", type=Path, help="where this checkout's run writes its JSON report")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "clone", "-q", str(ROOT), folder], check=True)
        subprocess.run(["git", "-C", folder, "checkout", "-q", options.commit], check=True)
        reports = Path(folder, "then.json"), (options.report or Path(folder, "now.json")).resolve()
        # Both at once, since a machine's speed drifts.
        started = [
            start_pytest(checkout, f"--njt-level={options.level}", f"--njt-report={report}")
            for checkout, report in zip((Path(folder), ROOT), reports, strict=True)
        ]
        then, now = map(cpu_seconds, started, (options.commit[:7], "this checkout"))
    print(f"{options.level}: {now:.0f} CPU seconds, {now / then:.2f} times the {then:.0f} of {options.commit[:7]}")


if __name__ == "__main__":
    main()
