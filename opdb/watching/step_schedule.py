"""Decides which parameter groups of an optimizer's step are due for a check, and has their operands copied."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from opdb.runtime import torch_hooks
from opdb.runtime.errors import Unchecked
from opdb.watching import facts, steps
from opdb.watching.calls import WatchedCall
from opdb.watching.schedule import Schedule, Step
from opdb.watching.sites import Site
from opdb.watching.step_rules import StepRules, rules_for


def _name_of(optimizer: torch.optim.Optimizer) -> str:
    return f"optim.{type(optimizer).__name__.lower()}"


class Optimizers:
    """What a watch remembers of the program's optimizers from one step to the next. A forked process keeps it."""

    def __init__(self) -> None:
        self._rules: WeakKeyDictionary[Any, StepRules | None] = WeakKeyDictionary()
        # By optimizer: the ids of the parameters whose only steps were skipped.
        self._unstarted: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()

    def before_step(self, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        """Begin a step in `schedule`, with the checks that are due in its `groups`."""
        step, ledger = schedule.begin_step(optimizer), schedule.ledger
        groups = [group for group in optimizer.param_groups if steps.with_gradients(group)]
        if groups and optimizer not in self._rules:
            find = partial(rules_for, optimizer, groups[0]["params"][0])
            self._rules[optimizer] = ledger.attempt(Site(step.place, _name_of(optimizer)), find)
        groups = [group for group in groups if steps.is_watched(self._rules[optimizer], group)]
        for group in groups:
            self._before_group(step, group, schedule)
        if step.groups:
            ledger.attempt(step.groups[0].site, partial(self._note_skipped_start, optimizer))
        step.is_watched = bool(groups)

    def _before_group(self, step: Step, group: dict[str, Any], schedule: Schedule) -> None:
        """Decide whether one parameter group's step is checked, and if so copy what that needs."""
        optimizer, params, ledger = step.optimizer, steps.with_gradients(group), schedule.ledger
        rules = self._rules[optimizer]
        unstarted, is_new = self._unstarted.get(optimizer, set()), bool(ledger.stepping(params))
        checked = {id(each) for each in params if ledger.is_compared(each)}
        has_more_turns = bool(checked) and len(checked) < len(params) and rules is not None and rules.takes_turns
        number = next(index for index, each in enumerate(optimizer.param_groups) if each is group)
        op, own = (rules.op.name, steps.GroupStep(rules, group, unstarted)) if rules else (_name_of(optimizer), None)
        pooled: list[torch.Tensor] = []
        if own is not None and any(map(torch_hooks.is_sharded, params)):
            pooled = ledger.attempt(Site(step.place, op), lambda: own.needing_other_ranks) or []
            if pooled and (shared := schedule.due_on_all_ranks(op, (number, len(pooled)), own.pooled)):
                step.groups.append(shared)
        if len(pooled) == len(params):
            return
        due = schedule.due(
            op,
            [[each.grad for each in params]],
            key=(number, facts.layouts([params])),
            is_forced=is_new or has_more_turns or bool(unstarted),
        )
        if due is None:
            return

        def record() -> list[WatchedCall]:
            if own is None:
                raise Unchecked("no reference for its step as a whole")
            return own.on_this_rank(due.site.visits, checked)

        due.parts, step.is_checked = ledger.attempt(due.site, record) or [], True
        step.groups.append(due)

    def _note_skipped_start(self, optimizer: torch.optim.Optimizer) -> None:
        """If a `GradScaler` is skipping this step, remember the parameters that have not had a real step yet."""
        before = self._unstarted.pop(optimizer, set())
        if steps.is_skipped(optimizer):
            params = (each for group in optimizer.param_groups for each in steps.with_gradients(group))
            self._unstarted[optimizer] = before | {id(each) for each in params if not optimizer.state.get(each)}
