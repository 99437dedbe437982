"""The time and memory of whole runs, beside those of `import torch`: `python -m benchmarks.footprint`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

_SHARDS = 8
_ONE_JAGGED_OP = "import torch; -torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged); print('negated')"


class Usage(NamedTuple):
    seconds: float
    megabytes: float  # the most that any one of its processes had resident
    cpu_seconds: float  # of all its processes


def measure(*args: str) -> Usage:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *args], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"python {' '.join(args)} ended with status {process.returncode}")
    return Usage(time.perf_counter() - started, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def seconds_until(word: str, *args: str) -> float:
    """From starting Python until it prints the word. It may cache bytecode, as it would for a user."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-u", *args], stdout=subprocess.PIPE, text=True, env=environment) as process:
        times = [time.perf_counter() for line in process.stdout or () if word in line]
    if not times:
        sys.exit(f"python {' '.join(args)} never printed {word}")
    return times[0] - started


def in_imports(word: str, *args: str) -> float:
    """How long until Python prints the word, in times of `import torch`."""
    bare = "-c", "import torch; print('imported')"
    return statistics.median(seconds_until(word, *args) / seconds_until("imported", *bare) for _ in range(15))


def first_result(op: str) -> float:
    # -v gives a line to wait for. It would also have Hypothesis imported, for a header that plain runs don't print.
    options = "-v", "--no-header", "-p", "no:cacheprovider"
    return in_imports("PASSED", "-m", "pytest", *options, f"njt::{op}::forward[cpu-int64]")


def run_cases(*options: str) -> tuple[Usage, list[dict[str, Any]]]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        usage = measure("-m", "pytest", "-p", "no:cacheprovider", f"--njt-report={report}", *options)
        return usage, json.loads(report.read_text(encoding="utf-8"))["cases"]


def count_samples(records: list[dict[str, Any]]) -> int:
    return sum(sum(record["samples"].values()) for record in records)


def shard_seconds(level: str) -> list[float]:
    """The CPU seconds of each shard as a pytest of its own, when they are dealt out by the built-in estimate.

    They all run at once: a shared machine's speed drifts by more than the shards differ.
    """

    def run(index: int) -> float:
        return run_cases(f"--njt-level={level}", f"--njt-shard={index}/{_SHARDS}")[0].cpu_seconds

    with ThreadPoolExecutor(_SHARDS) as pool:
        return list(pool.map(run, range(1, _SHARDS + 1)))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--level", action="append", help="a level to run whole; repeats")
    parser.add_argument("-n", type=int, default=2, help="xdist workers for the whole runs")
    options = parser.parse_args(argv)

    bare = min(measure("-c", "import torch") for _ in range(3))
    print(f"import torch: {bare.seconds:.1f} s, {bare.megabytes:.0f} MB")
    for op in ("foreach.neg", "jagged.neg"):
        print(f"first result of {op}: {first_result(op):.1f}x the time of that import")
    print(f"one jagged op in plain torch: {in_imports('negated', '-c', _ONE_JAGGED_OP):.1f}x")

    fuzzed = [run_cases("njt::foreach.add::fuzz", f"--njt-fuzz={count}") for count in (300, 3000)]
    (few, few_records), (many, many_records) = fuzzed
    print(
        f"{count_samples(many_records) / count_samples(few_records):.1f}x the fuzzed samples:"
        f" {many_records[0]['seconds'] / few_records[0]['seconds']:.1f}x the case's time,"
        f" {many.megabytes - few.megabytes:+.0f} MB",
        flush=True,
    )
    for level in options.level or ("quick", "default"):
        usage, records = run_cases(f"--njt-level={level}", f"-n{options.n}")
        print(
            f"{level}: {len(records)} cases, {count_samples(records)} samples, {usage.seconds:.0f} s,"
            f" {usage.megabytes - bare.megabytes:+.0f} MB",
            flush=True,
        )
        seconds = shard_seconds(level)
        fastest, slowest = min(seconds), max(seconds)
        print(
            f"  {_SHARDS} shards: {fastest:.0f} to {slowest:.0f} CPU s, {slowest / fastest - 1:.0%} apart", flush=True
        )


if __name__ == "__main__":
    main()
