"""What watching costs the example's training loop: `python -m benchmarks.watching [--steps N] [--repeats N]`."""

import argparse
import runpy
import statistics
import time
from pathlib import Path

import torch

import opdb

EXAMPLE = Path(__file__).parents[1] / "examples" / "watched_training" / "train.py"


def _resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    train = runpy.run_path(str(EXAMPLE))["train"]
    with opdb.watch():  # both sides start with everything imported
        train(1)
    ratios = []
    for _ in range(arguments.repeats):
        start = time.perf_counter()
        loss = train(arguments.steps)
        middle = time.perf_counter()
        with opdb.watch() as watched:
            assert train(arguments.steps) == loss, "watching changed the program"
        ratios.append((time.perf_counter() - middle) / (middle - start))
        print(f"unwatched {middle - start:.1f} s, watched {ratios[-1]:.2f} times that")
    print(
        f"median {statistics.median(ratios):.2f}; {watched.compared} calls and {watched.gradients_compared} gradients"
    )
    with opdb.watch():
        sizes = []
        for _ in range(3):
            train(arguments.steps)
            sizes.append(f"{_resident_megabytes():.0f}")
    print(f"memory after each further {arguments.steps} steps of one watch: {', '.join(sizes)} MB")


if __name__ == "__main__":
    main()
