"""One sample of one op on one device: everything that a check needs to call the op and its reference."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from opdb.checks.answers import Answers, Outcome
from opdb.model.op import Function, PerSample
from opdb.model.recipes import Dense, Jagged, shapes_of
from opdb.model.types import Result
from opdb.model.verdicts import Verdict
from opdb.runtime import devices, emulation
from opdb.tensors.builder import Builder, NeedsGrad, Operands, Shift
from opdb.tensors.reference_modes import ReferenceMode


@dataclass
class Trial(Answers):
    """Builds a sample's operands from its recipe, for the op and for the reference, and calls the op."""

    level: str = "default"
    debug: bool = False  # raise at the first finding, for a debugger
    routes: dict[str, int] = field(default_factory=dict)  # the case's tally of the routes that were seen
    stray_reads: list[emulation.StrayRead] = field(default_factory=list)  # those of the op's calls so far

    # The conditions that the op is under, and its reference is not.
    building: Callable[[], AbstractContextManager[object]] = nullcontext  # its operands are made in this context
    around: Callable[[Callable[[], Result], Operands], Result] | None = None  # is given the call, and makes it
    gradients: Function | None = None  # takes the place of `torch.autograd.grad`
    elsewhere: str = "cpu"  # the other device, for a list that mixes devices

    @property
    def function(self) -> Function:
        function = self.op.function(self.variant, self.sample.call.overload)
        return function.for_sample(self.sample) if isinstance(function, PerSample) else function

    def calling(self, function: Function) -> "Trial":
        """Return a copy of the trial that calls `function` in place of the op's own."""
        changed: dict[str, Any] = {"call" if self.variant == "functional" else self.variant: function}
        return replace(self, op=self.op.having(**changed))

    def builder(
        self, *, needs_grad: NeedsGrad | None = None, separate: bool = False, shift: Shift | None = None
    ) -> Builder:
        """Return a builder of operands for the op under test."""
        options: dict[str, Any] = {"needs_grad": needs_grad, "separate": separate, "shift": shift}
        # PyTorch's eager ops aren't kept from reading guard elements, because some copy a tensor's whole storage.
        options["confined"] = not self.op.is_pytorchs or self.sample.check_picks.get("compiler") == "inductor"
        return Builder(self.sample, self.device, written=self.may_change, elsewhere=self.elsewhere, **options)

    def reference_operands(
        self, mode: ReferenceMode, *, needs_grad: NeedsGrad | None = None, shift: Shift | None = None
    ) -> Operands:
        convert = None if mode.is_unconverted else mode.convert
        builder = Builder(self.sample, mode.device, True, self.may_change, convert=convert, needs_grad=needs_grad)
        builder.shift, builder.stored = shift, self.modelled and mode.loop is None
        builder.elsewhere = "cpu" if mode.device == "cpu" else self.elsewhere
        # The database's references are known to leave their arguments alone, so they can share tensors.
        only_reads = self.variant != "inplace" and self.op.original.is_pytorchs and not self.modelled
        if only_reads and mode.device == "cpu" and (needs_grad is None or convert is None):
            builder.read_as = lambda dtype: dtype
        operands = builder.build()
        if mode.wide:
            operands.args = [mode.argument(value) for value in operands.args]
            operands.kwargs = {name: mode.argument(value) for name, value in operands.kwargs.items()}
        return operands

    def numpy_operands(self, convert: Callable[[torch.dtype], torch.dtype]) -> Operands:
        builder = Builder(self.sample, for_reference=True, read_as=convert, shared=self.op.original.is_pytorchs)
        builder.joined = self._is_elementwise_on_buffers  # which takes one call in place of one for each component
        return builder.build()

    @property
    def _is_elementwise_on_buffers(self) -> bool:
        """Whether the call is pointwise on jagged tensors of one shape, and on scalars."""
        if not self.op.pointwise or self.op.judging.observe is not None:
            return False
        shaped = [each for each in self.sample.call.operands if not (isinstance(each, Dense) and each.shape == ())]
        return all(isinstance(each, Jagged) for each in shaped) and len({shapes_of(each) for each in shaped}) == 1

    def call_reference(self, operands: Operands, mode: ReferenceMode) -> Any:
        if not mode.wide:
            return super().call_reference(operands, mode)
        with devices.default_dtype(torch.float64):  # which is what integers promote to
            return super().call_reference(operands, mode)

    def call(self, operands: Operands) -> Any:
        """Call the op under test, and return its result or what it has written."""
        call = partial(self.function, *operands.args, **operands.kwargs)
        result = call() if self.around is None else self.around(call, operands)
        return self.targets(operands) if self.written else self.with_updates(result, operands)

    def attempt(self, action: Callable[[], Any], catch: Any = Exception) -> Outcome:
        """Run `action`, which calls the op under test. Whatever that raises is the op's answer."""
        emulation.take_stray_reads(self.device)  # the earlier ones are not the op's
        outcome = self.outcome_of(action, catch)
        self.stray_reads += emulation.take_stray_reads(self.device)
        return outcome

    def report(self, verdict: Verdict, cause: Exception | None = None) -> Verdict:
        """Return `verdict`. Checks pass theirs through here, so that a debugger stops where the tensors are."""
        if verdict.findings and self.debug:
            first = verdict.findings[0]
            raise AssertionError(f"{self.sample.name}: {first.kind}: {first.message}") from cause
        return verdict
