"""What `pytest-njt watch` costs on real training, and that it changes no loss: `python -m benchmarks.watching`.

`jagged` trains a transformer of 21 million parameters on jagged batches. `fine-tune` needs transformers and accelerate,
and downloads distilgpt2. It has to end green with fused AdamW, and red at its own line with fused SGD in bfloat16.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

EXAMPLES = Path(__file__).parents[1] / "examples"
FINE_TUNE = EXAMPLES / "watched_fine_tune" / "train.py"
PROGRAMS = {
    "jagged": [str(EXAMPLES / "watched_training" / "train.py"), "--width=512", "--layers=4", "--words=16000"],
    "fine-tune": [str(FINE_TUNE)],
}


class Run(NamedTuple):
    code: int
    losses: str
    errors: str
    seconds: float  # of CPU time, in all of its processes
    megabytes: float  # the program's peak, and that of the supervisor if there is one


def _peak_megabytes(process: int) -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), 0.0)


def run(program: list[str], *, watched: bool) -> Run:
    command = [sys.executable, *["-m", "pytest_njt", "watch"] * watched, *program]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(command, stdout=output, stderr=errors, env=os.environ | {"OMP_NUM_THREADS": "1"})
        supervisor = 0.0
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            supervisor = max(supervisor, _peak_megabytes(child.pid) * watched)
            time.sleep(0.5)
        child.returncode, usage = os.waitstatus_to_exitcode(ended[1]), ended[2]
        output.seek(0), errors.seek(0)
        losses = "".join(line for line in output if line.startswith("loss"))
        seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024 + supervisor
        return Run(child.returncode, losses, errors.read(), seconds, megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PROGRAMS)
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else PROGRAMS:
        alone, watched = (run([*PROGRAMS[name], f"--steps={arguments.steps}"], watched=each) for each in (False, True))
        assert (alone.code, watched.code) == (0, 0), alone.errors + watched.errors
        assert alone.losses and watched.losses == alone.losses, "watching changed the program"
        print(f"{name}: {alone.seconds:.0f} CPU seconds and {alone.megabytes:.0f} MB unwatched")
        print(
            f"  watched: {watched.seconds / alone.seconds:.2f} and {watched.megabytes / alone.megabytes:.2f} times that"
        )
        print("  " + watched.errors.rpartition("pytest-njt watch: ")[2].strip().replace("\n", "\n  "), flush=True)
        assert watched.errors.endswith("parameters (100%)\n"), "a parameter went unchecked"
    if arguments.only != "jagged":
        wrong = run([str(FINE_TUNE), "--steps=2", "--sgd"], watched=True)
        print("fused SGD in bfloat16:\n" + wrong.errors.partition("pytest-njt watch: ")[2])
        line = FINE_TUNE.read_text().splitlines().index("    trainer.train()") + 1
        assert wrong.code == 1 and f"train.py:{line}" in wrong.errors, "the wrong step wasn't named"


if __name__ == "__main__":
    main()
