"""Counts a program's calls by their site, and decides which of them are due for a check."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opdb.ops.spellings import op_named
from opdb.runtime.errors import Unchecked
from opdb.watching import facts, frames
from opdb.watching.calls import WatchedCall
from opdb.watching.copies import dense_of, tensors_in
from opdb.watching.ledger import Ledger
from opdb.watching.pooling import PooledCall
from opdb.watching.sites import Site


@dataclass
class Due:
    """A call that is going to be checked."""

    site: Site
    facts: Hashable
    steps_elsewhere: int | None  # what `Schedule.steps_elsewhere` gave before the call
    parts: list[WatchedCall] = field(default_factory=list)
    pooled: PooledCall | None = None  # in place of `parts`, if the call needs the shards of other ranks


@dataclass
class Step:
    """An optimizer's step that is under way. Its own foreach calls are checked if it is."""

    optimizer: torch.optim.Optimizer
    place: frames.Place
    wrong_calls_before: int
    is_watched: bool = False  # it has a group that is fused or foreach, or that has a reference
    is_checked: bool = False
    groups: list[Due] = field(default_factory=list)


def require_no_capture() -> None:
    """Raise `Unchecked` while a CUDA graph is being captured, which reading a tensor would spoil."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise Unchecked("inside a CUDA graph")


class Schedule:
    """The sites of one process's calls, and the step that each of its threads is in. Paths are relative to `folder`."""

    def __init__(self, ledger: Ledger, *, check_all: bool, folder: str) -> None:
        self.ledger, self._check_all, self._folder, self._process = ledger, check_all, folder, os.getpid()
        self._sites: dict[Hashable, Site] = {}
        self._steps: dict[int, Step] = {}  # by thread
        self._steps_begun: Counter[int] = Counter()  # by thread

    def place(self, lines: Sequence[frames.Line] | None = None) -> frames.Place:
        """Return the place in the program of these lines, or else of those that this thread is at."""
        return frames.place_of(frames.current_lines() if lines is None else lines, self._folder)

    def site(self, op: str, operands: Sequence[Any], place: frames.Place, key: Hashable = None) -> Site:
        """Return the site of the calls that have this place, op, layouts and modes. Create it if it is new."""
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled()
        key = place, op, key, facts.layouts(operands), modes
        if (site := self._sites.get(key)) is None:
            devices = {str(dense_of(each).device) for each in tensors_in(operands)} - {"cpu", "meta"}
            site = self._sites[key] = Site(place, op, devices)
        return site

    def due(self, op: str, operands: Sequence[Any], *, key: Hashable = None, is_forced: bool = False) -> Due | None:
        """Count a call. Return a `Due` if it is to be checked, and otherwise None."""

        def decide() -> Due | None:
            place, step = self.place(), self.this_step
            in_step = step is not None and step.is_watched and step.place == place
            if in_step and step is not None and not step.is_checked:
                self.ledger.watched.repeats += 1
                return None
            site, known_op = self.site(op, operands, place, key), op_named(op)
            if site.devices:
                require_no_capture()
            data = facts.of_data(operands, reads_values=known_op is None or known_op.judging.aliasing == "fresh")
            if self.ledger.visit(site, data) or in_step or is_forced or self._check_all:
                site.unchecked = None
                return Due(site, data, self.steps_elsewhere())
            self.ledger.skipped(site)
            return None

        # A forked process is only checked once it has a schedule of its own. Otherwise its findings would be lost.
        is_heard = os.getpid() == self._process
        return self.ledger.attempt(Site(frames.Place(""), op), decide, apart=False) if is_heard else None

    def due_on_all_ranks(self, op: str, key: Hashable, pool: Callable[[Hashable, int], PooledCall]) -> Due | None:
        """Count a call that needs other ranks' shards. It is due by its count alone, so that all ranks agree on that.

        `key` is the same on every rank. `pool` copies this rank's share, given the call's name and that count.
        """
        place = self.place()
        site = self.site(op, [], place, ("pooled", key))
        if not (self.ledger.visit(site, None) or self._check_all):
            self.ledger.skipped(site)
            return None

        def share() -> PooledCall:
            require_no_capture()
            return pool((place.where, op, key), site.visits)

        site.unchecked = None
        pooled = self.ledger.attempt(site, share, apart=False)
        return None if pooled is None else Due(site, None, self.steps_elsewhere(), pooled=pooled)

    @property
    def this_step(self) -> Step | None:
        return self._steps.get(threading.get_ident())

    def begin_step(self, optimizer: torch.optim.Optimizer) -> Step:
        """Note that this thread begins a step.

        It replaces any step that is still under way here, which has raised or is that of a wrapping optimizer.
        """
        thread = threading.get_ident()
        self._steps_begun[thread] += 1
        step = self._steps[thread] = Step(optimizer, self.place(), self.ledger.wrong_calls)
        return step

    def end_step(self) -> None:
        del self._steps[threading.get_ident()]

    def steps_elsewhere(self) -> int | None:
        """Return how many optimizer steps the other threads have begun, or None if one is under way.

        If the number changes during a call, another thread may have written its operands, so a difference proves
        nothing.
        """
        own = threading.get_ident()
        if self._steps.keys() - {own}:
            return None
        return sum(count for thread, count in list(self._steps_begun.items()) if thread != own)
