"""Checked samples per CPU second, ours and PyTorch's on the same ops: `python -m benchmarks.speed`."""

import argparse
import multiprocessing
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opdb import devices, known, registry, runner, selection
from opdb.checks import CHECKS
from opdb.families import LARGE
from opdb.renderings import Rendering
from opdb.results import Case
from opdb.sample import Sample
from opdb.trial import Trial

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


def _passed(case: Case) -> list[Sample]:
    """The samples that had a result, and the right one."""
    op, check = registry.get(case.op), CHECKS[case.check]
    with devices.comparable(case.device):
        trials = [Trial(op, sample) for sample in selection.samples_of(case)]
        return [trial.sample for trial in trials if not check.run(trial) and not trial.refused]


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


def ours(name: str) -> tuple[Rate, Rate | None]:
    """The rate in samples, and the large samples' own in elements."""
    cases = [Case(op, JOBS[name].check) for op in JOBS[name].ops]
    runs = [_timed(case) for case in cases]
    if name == "compile":  # its steps are batches, so all of their time counts, that of refused samples too
        return Rate(sum(passed for passed, _ in runs), sum(sum(seconds.values()) for _, seconds in runs)), None
    small, large = [0, 0.0], [0, 0.0]
    for case, (_, seconds) in zip(cases, runs, strict=True):
        small[1] += seconds[""]
        for sample in _passed(case):
            tally = large if LARGE in sample.traits else small
            tally[0] += sample.call.elements if tally is large else 1
            tally[1] += seconds[sample.name]
    return Rate(int(small[0]), small[1]), Rate(int(large[0]), large[1]) if large[0] else None


def limit(name: str) -> Rate:
    """The op and its reference alone, on operands that are ready."""
    count, seconds = 0, 0.0
    for case in (Case(op, "forward") for op in JOBS[name].ops):
        for sample in (sample for sample in _passed(case) if LARGE not in sample.traits):
            trial = Trial(registry.get(case.op), sample)
            operands, plain = trial.builder().build(), trial.plain(Rendering())
            started = time.process_time()
            trial.attempt(lambda: (trial.call(operands), trial.call_reference(plain, Rendering())))  # noqa: B023
            count, seconds = count + 1, seconds + time.process_time() - started
    return Rate(count, seconds)


def theirs(name: str) -> Rate:
    from benchmarks import baseline

    return Rate(*baseline.measure(name, JOBS[name].ops))


def _in_child(function: Callable[[str], Any], name: str) -> Any:
    """With cold caches, and without the flags that PyTorch's test modules freeze."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, (name,))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"of: {', '.join(JOBS)}")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each side, taken in turn; the median counts")
    options = parser.parse_args(argv)
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"unknown job {unknown.pop()!r}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    known.load()
    torch.compile(torch.neg, backend="aot_eager")(torch.ones(1))  # neither side pays for importing the compiler

    print(f"torch {torch.__version__}, float32, checked samples per CPU second")
    print(f"{'':16} {'PyTorch':>8} {'ours':>8} {'ratio':>6} {'limit':>6}  large samples")
    for name in options.jobs:
        runs = [(_in_child(theirs, name), *_in_child(ours, name)) for _ in range(options.repeats)]
        baseline, rate = (statistics.median(run[side].per_second for run in runs) for side in (0, 1))
        most = f"{_in_child(limit, name).per_second / baseline:5.1f}x" if JOBS[name].check == "forward" else ""
        large = f"{statistics.median(1e9 / run[2].per_second for run in runs):.0f} ns per element" if runs[0][2] else ""
        print(f"{name:16} {baseline:8.1f} {rate:8.1f} {rate / baseline:5.1f}x {most:>6}  {large}", flush=True)


if __name__ == "__main__":
    main()
