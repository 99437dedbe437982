"""Plants bugs in PyTorch's own CUDA kernels, by changing their PTX as it is loaded, and prints which the suite catches.

pytest-njt emulate python -m benchmarks.ptx_detection [--jobs N] [OP_GLOB...]
"""

import argparse
import ctypes
import multiprocessing
import os
import random
import re
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from benchmarks.planted.kernels import TARGETS, Target
from njt_toolchain import digest
from opdb import known
from opdb.comparison.structure import leaves
from opdb.engine import runner, selection
from opdb.model.findings import STRAY_READ
from opdb.model.results import Settings
from opdb.runtime import emulation
from opdb.runtime.errors import DeviceLost

SECONDS_UNTIL_HUNG = 20
_SWAPPED_BOUNDS = {"lt": "le", "le": "lt", "gt": "ge", "ge": "gt"}
# A constant that is added to a register or an address, or that an index is multiplied by to give an address.
_OFFSET = r"((?:add\.s\d+|m(?:ul|ad)\.wide\.\w+)\s+%\w+, %\w+, |(?:global|shared)[^;]*\[%\w+\+)([1-9]\d*)"

# Each kind of bug: where it can go, and what is put there.
KINDS: dict[str, tuple[str, Callable[[re.Match[str]], str]]] = {
    "bound": (r"setp\.(lt|le|gt|ge)(?=\.[su]\d)", lambda found: f"setp.{_SWAPPED_BOUNDS[found[1]]}"),
    "offset": (_OFFSET, lambda found: f"{found[1]}{2 * int(found[2])}"),
    "dropped store": (r"(@!?%?\w+\s+)?st\.(global|shared)[^;]*;", lambda found: ""),
}

_Rewriter = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
_kept_alive: list[object] = []


class Bug(NamedTuple):
    target: int  # its place in TARGETS, whose functions can't be sent to a worker
    kernel: str  # its mangled name
    kind: str
    line: int
    source: str  # the kernel's text with the bug


def rewrite_kernels(rewrite: Callable[[str, str], str | None]) -> None:
    """From now on the emulator runs `rewrite(name, source)` in place of each kernel, where that is not None."""

    def callback(name: bytes, source: bytes) -> int | None:
        if (text := rewrite(name.decode(), source.decode())) is None:
            return None
        _kept_alive.append(buffer := ctypes.create_string_buffer(text.encode()))
        return ctypes.addressof(buffer)

    _kept_alive.append(function := _Rewriter(callback))
    ctypes.CDLL(None).njt_set_rewriter(function)


def in_a_process(function: Callable[..., Any], *args: Any) -> Any:
    """What `function` returns in a fork, which can fault without harm. "hang" or "crash" if it doesn't return."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(function(*args)))
    process.start()
    while process.is_alive() and not receiver.poll(0.05):
        pass
    result = receiver.recv() if receiver.poll() else None
    process.join()
    if process.exitcode == 1:
        raise RuntimeError(f"{function.__name__} failed")
    return result if process.exitcode == 0 else "hang" if process.exitcode == -signal.SIGPROF else "crash"


def _restart_clock(step: str = "") -> None:
    signal.setitimer(signal.ITIMER_PROF, SECONDS_UNTIL_HUNG)


def witnessed(target: Target) -> str:
    """A digest of all that the target's plain torch gives, or what went wrong with it."""
    _restart_clock()
    torch.manual_seed(0)
    try:
        tensors = [each.cpu().flatten() for each in leaves(list(target.witness())) if each is not None]
    except torch.AcceleratorError:
        return "fault"
    strays = {each.kernel for each in emulation.take_stray_reads("cuda")}
    return digest([repr(sorted(strays)).encode(), *(each.view(torch.uint8).numpy().tobytes() for each in tensors)])


def _sound_kernel(target: Target) -> tuple[str, str, str]:
    """The kernel's name and text, and what its witness gives."""
    sources: dict[str, str] = {}
    rewrite_kernels(lambda name, source: sources.update({name: source}))
    outcome = witnessed(target)
    return *next(each for each in sources.items() if re.search(target.kernel, each[0])), outcome


def bugs_in(target: int, kernel: str, source: str, each: int) -> Iterator[Bug]:
    """Up to `each` bugs of each kind, in places that are drawn at random."""
    for kind, (pattern, replacement) in KINDS.items():
        places = list(re.finditer(pattern, source))
        for found in random.Random(0).sample(places, min(each, len(places))):
            changed = source[: found.start()] + replacement(found) + source[found.end() :]
            yield Bug(target, kernel, kind, source.count("\n", 0, found.start()) + 1, changed)


def _plant(bug: Bug) -> None:
    rewrite_kernels(lambda name, source: bug.source if name == bug.kernel else None)


def first_finding(bug: Bug) -> str | None:
    """The kind of the first new finding in the op's eager cases, at the default level."""
    _plant(bug)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # torch warns of each `out=` that it resizes
    settings, checks, target = Settings(), ("forward", "inplace"), TARGETS[bug.target]
    cases = selection.select_cases(settings, ops=[target.op], checks=checks, devices=["cuda"], dtypes=[target.dtype])
    for case in cases:
        try:
            findings = runner.run_case(case, settings, known.load(), on_step=_restart_clock).new_findings
        except DeviceLost:
            return "fault"
        if findings:
            return next((each.kind for each in findings if each.aspect != STRAY_READ), STRAY_READ)
    return None


def _witnessed_with(bug: Bug) -> str:
    _plant(bug)
    return witnessed(TARGETS[bug.target])


def verdict(bug: Bug, sound: str) -> tuple[str, str]:
    """Caught, MISSED or harmless, and how it was caught."""
    if found := in_a_process(first_finding, bug):
        return "caught", found
    return "harmless" if in_a_process(_witnessed_with, bug) == sound else "MISSED", ""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=["*"], help="globs over the ops' names")
    parser.add_argument("--each", type=int, default=3, help="bugs of each kind in each kernel")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args(argv)
    if not emulation.is_emulated("cuda"):
        parser.error("run it under `pytest-njt emulate`")

    import torch._dynamo  # jagged tensors import it, which each child would otherwise do again

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    known.load()
    tally: Counter[str] = Counter()
    for number, target in enumerate(TARGETS):
        if not any(fnmatchcase(target.op, glob) for glob in options.ops):
            continue
        kernel, source, sound = in_a_process(_sound_kernel, target)
        if unplanted := in_a_process(first_finding, Bug(number, kernel, "", 0, source)):
            sys.exit(f"{target.op} has a finding with no bug planted: {unplanted}")
        bugs = list(bugs_in(number, kernel, source, options.each))
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
            for bug, (word, how) in zip(bugs, pool.map(verdict, bugs, [sound] * len(bugs)), strict=True):
                tally.update([word, how])
                print(f"{word:8} {target.op:36} {target.dtype:9} {bug.kind:14} line {bug.line:<6} {how}", flush=True)
    print(f"caught {tally['caught']} of {tally['caught'] + tally['MISSED']}, {tally[STRAY_READ]} by a stray read alone")
    print(f"{tally['harmless']} further changes made no difference to the suite or to the witness")
    return int(tally["MISSED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
