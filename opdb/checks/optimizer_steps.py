"""Compares the run of a user's optimizer with its reference's: the state after each step, the end, and `.grad`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from opdb.checks.trial import Trial
from opdb.comparison.compare import Comparison
from opdb.comparison.optimizer_runs import ARITHMETIC_ERROR, ObservedRun
from opdb.comparison.state import like_parameter
from opdb.model.findings import Finding
from opdb.model.op import DeclaredOptimizer
from opdb.model.types import Result
from opdb.tensors.reference_modes import ReferenceMode

Run = dict[str, Any]  # what `run_tested` or `run_reference` of `backends/training_loop.py` returns
Observed = tuple[Run, ObservedRun]

_QUANTISED = "; if the optimizer quantises its state, give define_optimizer a state_error, and a read_state if need be"


def _is_count(name: str, value: object) -> bool:
    return isinstance(value, int) or (name == "step" and torch.as_tensor(value).numel() == 1)


@dataclass
class _Runs:
    """The tested optimizer's run, and the reference's in each mode that the comparison asks for."""

    trial: Trial
    declared: DeclaredOptimizer
    got: Run
    _observed: dict[tuple[ReferenceMode, float], Observed | None] = field(default_factory=dict)

    @property
    def plan(self) -> dict[str, Any]:
        return self.trial.sample.call.args[2]

    def observed(self, mode: ReferenceMode, scale: float = 1.0) -> Observed | None:
        """Return the reference's run and what was seen of it, or None if it has no answer in this mode."""
        if (mode, scale) in self._observed:
            return self._observed[mode, scale]
        observer = ObservedRun(self.got["after_step"], self.declared.state_error, bool(self.plan["warm_up"]), scale)
        op = self.trial.op

        def reference(initial: Any, gradients: Any, plan: dict[str, Any], /, **options: Any) -> Result:
            assert op.reference is not None
            observer.start(initial)
            return op.reference(initial, gradients, plan | {"observer": observer}, **options)

        run: Any = replace(self.trial, op=replace(op, reference=reference)).expected(mode)
        found = None if run is None else (run, observer)
        if not mode.nudge:  # the nudged runs are many, and each is used once
            self._observed[mode, scale] = found
        return found

    @property
    def truest(self) -> Observed | None:
        return self.observed(ReferenceMode(wide=True)) or self.observed(self.trial.reference_mode)

    def comparison(
        self, ref: Result, evaluate: Callable[[ReferenceMode], Result], room: Callable[[], Result]
    ) -> Comparison:
        comparison = self.trial.comparison(ref, is_by_name=True)
        comparison.evaluate, comparison.further_room = evaluate, room
        comparison.opinions.clear()
        return comparison

    def after_each_step(self, plain: ObservedRun) -> list[Finding]:
        """Compare the entries that the reference has followed."""
        tested, is_quantised = self.got["after_step"], self.declared.state_error is not None

        def cut(steps: Any, dtype: torch.dtype | None = None) -> Result:
            def entry(step: int, index: int, name: str) -> torch.Tensor:
                stored = tested[step][index][name]
                usual = stored.dtype if stored.element_size() == 2 else torch.float32  # NumPy has no float8
                return steps[step][index][name].cpu().to(dtype or usual)

            return {
                "after_step": [
                    [{name: entry(step, index, name) for name in names} for index, names in enumerate(states)]
                    for step, states in enumerate(plain.expected)
                ]
            }

        def evaluate(mode: ReferenceMode) -> Result:
            found = self.observed(mode)
            return None if found is None else cut(found[1].expected, torch.float64)

        ref = cut(plain.expected)
        comparison = self.comparison(ref, evaluate, lambda: cut((self.truest or (None, plain))[1].room, torch.float64))
        comparison.coarsest = torch.bfloat16
        sizes = {each.element_size() for states in tested for state in states for each in state.values()}
        if is_quantised or 1 in sizes:  # small numbers all become 0 there, which is no bias of the optimizer's
            comparison.rounding = None
        return comparison.findings(cut(tested), ref)

    def at_the_end(self, ref: Run, plain: ObservedRun | None) -> list[Finding]:
        """Compare the parameters, and the state that both keep and the reference hasn't followed."""
        got, steps = self.got, self.plan["steps"]
        followed = set() if plain is None else plain.followed
        names = [
            sorted((ours.keys() & theirs.keys()) - (set() if plain is None else plain.paths[index].stored.keys()))
            for index, (ours, theirs) in enumerate(zip(got["state"], ref["state"], strict=True))
        ]
        counts = [{name for name in own if _is_count(name, ref["state"][i][name])} for i, own in enumerate(names)]

        def entry(run: Run, index: int, name: str) -> torch.Tensor:
            value = run["state"][index][name]
            if name in counts[index] and torch.as_tensor(value).numel() == 1:
                return torch.tensor(float(value), dtype=torch.float64)
            return like_parameter(run["parameters"][index], value)

        def cut(run: Run) -> Run:
            state = [{name: entry(run, index, name) for name in own} for index, own in enumerate(names)]
            return {"parameters": list(run["parameters"]), "state": state}

        def evaluate(mode: ReferenceMode) -> Result:
            if mode.nudge and not followed:
                run: Any = self.trial.expected(mode)
                return None if run is None else cut(run)
            # Moving the followed state either way shows where its rounding can flip the sign of an update.
            found = self.observed(mode, 1 + ARITHMETIC_ERROR * (-1) ** mode.trial if mode.nudge else 1.0)
            return None if found is None else cut(found[0])

        def room() -> Result:
            assert self.truest is not None
            true, observer = cut(self.truest[0]), self.truest[1]
            unfollowed = max((eps for name, eps in got["narrow_state"].items() if name not in followed), default=0.0)
            rooms: Run = {"parameters": [], "state": []}
            for index, (param, state) in enumerate(zip(ref["parameters"], true["state"], strict=True)):
                own = observer.parameter_room(index, param.dtype, steps, unfollowed)
                if self.plan["warm_up"] and param.numel():
                    # Half-precision state stalls in a long run, and in other elements for each order of operations.
                    own = own + 4 * (param.to(own.device) - true["parameters"][index]).abs().nan_to_num(0, 0).max()
                rooms["parameters"].append(own)
                rooms["state"].append({n: observer.state_room(each, param.dtype, steps) for n, each in state.items()})
            return rooms

        ours, theirs = cut(got), cut(ref)
        for index, path in enumerate(() if plain is None else plain.paths):
            excuse = partial(_where, path.overflowed)
            ours["parameters"][index] = excuse(theirs["parameters"][index], ours["parameters"][index])
            ours["state"][index] = {
                n: excuse(theirs["state"][index][n], each) for n, each in ours["state"][index].items()
            }
        comparison = self.comparison(theirs, evaluate, room)
        comparison.exact = [theirs["state"][index][name] for index, own in enumerate(counts) for name in own]
        return comparison.findings(ours, theirs)


def _where(overflowed: torch.Tensor, theirs: torch.Tensor, ours: torch.Tensor) -> torch.Tensor:
    """Return `ours`, but with the reference's elements where the state has overflowed."""
    is_alike = overflowed.shape == ours.shape == theirs.shape and ours.dtype == theirs.dtype
    return torch.where(overflowed, theirs, ours) if is_alike and overflowed.any() else ours


def _changed_gradients(got: Run) -> Iterator[Finding]:
    for index, count in enumerate(got["changed_gradients"]):
        if count:
            message = f"step() changed the .grad of parameter {index}, in {count} of the steps"
            message += "; if it is meant to, give define_optimizer overwrites_grad=True"
            path = ("result", "(changed_gradients)", index)
            yield Finding("input-changed", message, aspect="input", path=path, index=(), got=count, expected=0)
            return


def compared_steps(trial: Trial, declared: DeclaredOptimizer, got: Any, ref: Any) -> list[Finding]:
    """Return what is wrong with the tested optimizer's run `got`, given the reference's run `ref`."""
    runs, plain, findings = _Runs(trial, declared, got), None, []
    has_rounded_state = any(state for states in got["after_step"] for state in states)
    if has_rounded_state and (following := runs.observed(trial.reference_mode)) is not None:
        ref, plain = following
        findings = runs.after_each_step(plain)
    findings = findings or runs.at_the_end(ref, plain)
    if got["looks_quantised"] and (plain is None or not plain.followed):
        findings = [replace(each, message=each.message + _QUANTISED) for each in findings]
    return findings + ([] if declared.overwrites_grad else list(_changed_gradients(got)))
