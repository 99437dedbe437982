"""Compared samples per CPU second, ours and PyTorch's on the same ops: `python -m benchmarks.speed`."""

import argparse
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from opdb import known
from opdb.checks import CHECKS
from opdb.checks.trial import Trial
from opdb.engine import registry, runner, selection
from opdb.model.families import LARGE
from opdb.model.results import Case
from opdb.model.verdicts import Compared
from opdb.runtime import devices, torch_private

_FOREACH = "abs neg exp sqrt sigmoid round add sub mul div clamp_min maximum addcmul addcdiv"
_JAGGED = "sin exp relu sigmoid add mul div amax argmax linear unsqueeze chunk clone"


class Job(NamedTuple):
    check: str
    ops: list[str]


def _named(family: str, names: str, *without: str) -> list[str]:
    return [f"{family}.{name}" for name in names.split() if name not in without]


JOBS = {
    "foreach forward": Job("forward", _named("foreach", _FOREACH)),
    "jagged forward": Job("forward", _named("jagged", _JAGGED)),
    "jagged backward": Job("backward", _named("jagged", _JAGGED, "argmax")),
    "compile": Job("compile", _named("jagged", "sin relu add mul amax linear unsqueeze")),
}


class Rate(NamedTuple):
    count: int  # type: ignore[assignment]
    seconds: float

    @property
    def per_second(self) -> float:
        return self.count / self.seconds


class Survey(NamedTuple):
    """What is found out about a job's samples beforehand, so that it costs the timed runs nothing."""

    small: dict[str, list[str]]  # by op, the samples that had a result, and the right one
    large: dict[str, dict[str, int]]  # the same for the boundary samples, with their elements
    limit: Rate  # the op, its reference and their backward passes alone


@contextmanager
def _clocking(*targets: tuple[Any, str]) -> Iterator[list[float]]:
    """Collects the CPU seconds of every call of these functions."""
    laps: list[float] = []

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.process_time()
            try:
                return function(*args, **kwargs)
            finally:
                laps.append(time.process_time() - started)

        return call

    with ExitStack() as stack:
        for owner, name in targets:
            stack.enter_context(mock.patch.object(owner, name, clocked(getattr(owner, name))))
        yield laps


def survey(name: str) -> Survey:
    job = JOBS[name]
    small: dict[str, list[str]] = {op: [] for op in job.ops}
    large: dict[str, dict[str, int]] = {op: {} for op in job.ops}
    seconds = 0.0
    unavoidable = (Trial, "call"), (Trial, "call_reference"), (torch_private, "gradients")
    with devices.comparable("cpu"), _clocking(*unavoidable) as laps:
        for op in job.ops:
            for sample in selection.samples_of(Case(op, job.check)):
                laps.clear()
                trial = Trial(registry.get(op), sample)
                if (verdict := CHECKS[job.check].run(trial)).findings or not isinstance(verdict, Compared):
                    continue
                if LARGE in sample.traits:
                    large[op][sample.name] = sample.call.elements
                else:
                    small[op].append(sample.name)
                    seconds += sum(laps)
    return Survey(small, large, Rate(sum(map(len, small.values())), seconds))


def _timed(case: Case) -> tuple[int, Counter[str]]:
    """How many samples passed, and the CPU seconds by step. Planning the samples is the step with no name."""
    seconds: Counter[str] = Counter()
    step, since = "", time.process_time()

    def on_step(key: str) -> None:
        nonlocal step, since
        now = time.process_time()
        seconds[step] += now - since  # type: ignore[assignment]
        step, since = key.partition(" ")[2], now

    result = runner.run_case(case, known=known.load(), on_step=on_step)
    on_step("")
    return result.samples["passed"], seconds


def ours(name: str, op: str, surveyed: Survey | None) -> tuple[Rate, Rate]:
    """The rate in samples, and the large samples' own in elements."""
    passed, seconds = _timed(Case(op, JOBS[name].check))
    if surveyed is None:  # compiled in batches, so all of the time counts, that of refused samples too
        return Rate(passed, sum(seconds.values())), Rate(0, 0)
    small, large = surveyed.small[op], surveyed.large[op]
    return (
        Rate(len(small), sum(seconds[step] for step in ("", *small))),
        Rate(sum(large.values()), sum(seconds[step] for step in large)),
    )


def _cpu_seconds_of_pytest(*arguments: str) -> float:
    """Runs op cases from this checkout, and returns the CPU time of pytest and of its children."""
    checkout = Path(__file__).resolve().parent.parent
    environment = os.environ | {"PYTHONPATH": str(checkout), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "--njt-ops", "--njt-device=cpu", "-q", *arguments]
    before = os.times()
    subprocess.run(command, cwd=checkout, env=environment, stdout=subprocess.DEVNULL, check=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def end_to_end(name: str) -> Rate:
    """A user's whole run: starting pytest and torch, the child process, refusals and the large samples."""
    job = JOBS[name]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        options = f"--njt-op={','.join(job.ops)}", f"--njt-check={job.check}", "--njt-dtype=float32"
        seconds = _cpu_seconds_of_pytest(*options, f"--njt-report={report}")
        return Rate(sum(case["compared"] for case in json.loads(report.read_text())["cases"]), seconds)


def _load_baseline() -> None:
    import_module("benchmarks.baseline")
    gc.freeze()  # its test modules are start-up cost too


def theirs(name: str, op: str) -> Rate:
    from benchmarks import baseline

    return Rate(*baseline.measure(name, [op]))


def _warm_up() -> None:
    """Neither side pays for what torch imports at first use, or for collecting garbage among its modules."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    known.load()
    for function in (torch.neg, torch.compile(torch.neg, backend="aot_eager")):
        x = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged, requires_grad=True)
        function(x + x).backward(x.detach())
    gc.freeze()


def _child(initializer: Callable[[], None] | None = None) -> Pool:
    """With cold caches, and without the flags that PyTorch's test modules freeze."""
    return multiprocessing.get_context("fork").Pool(1, initializer)


def side_by_side(name: str, surveyed: Survey | None) -> list[Rate]:
    """PyTorch's rate, ours and that of our large samples. The sides take turns op by op, since machines drift."""
    with _child(_load_baseline) as their_side, _child() as our_side:
        rates = [
            (their_side.apply(theirs, (name, op)), *our_side.apply(ours, (name, op, surveyed))) for op in JOBS[name].ops
        ]
    return [Rate(sum(r.count for r in side), sum(r.seconds for r in side)) for side in zip(*rates, strict=True)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"of: {', '.join(JOBS)}")
    parser.add_argument("--repeats", type=int, default=3, help="runs of both sides; the median ratio counts")
    options = parser.parse_args(argv)
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"unknown job {unknown.pop()!r}")
    _warm_up()

    print(f"torch {torch.__version__}, float32, compared samples per CPU second")
    print(
        f"{'':16} {'PyTorch':>8} {'ours':>8} {'end to end':>11} {'range':>10} {'engine':>7} {'limit':>6}  large samples"
    )
    for name in options.jobs:
        with _child() as child:
            surveyed = None if JOBS[name].check == "compile" else child.apply(survey, (name,))
        runs = [[*side_by_side(name, surveyed), end_to_end(name)] for _ in range(options.repeats)]
        runs.sort(key=lambda run: run[-1].per_second / run[0].per_second)
        ratios = [run[-1].per_second / run[0].per_second for run in runs]
        baseline, engine, large, whole = runs[len(runs) // 2]
        spread = f"{ratios[0]:.1f}-{ratios[-1]:.1f}"
        most = f"{surveyed.limit.per_second / baseline.per_second:.0f}x" if surveyed else ""
        print(
            f"{name:16} {baseline.per_second:8.1f} {whole.per_second:8.1f} {ratios[len(runs) // 2]:10.1f}x"
            f" {spread:>10} {engine.per_second / baseline.per_second:6.1f}x {most:>6}"
            f"  {f'{1e9 / large.per_second:.0f} ns per element' if large.count else ''}",
            flush=True,
        )


if __name__ == "__main__":
    main()
