"""The gradients that the program's own backward pass sends through a watched call, held to the reference's.

Hooks on the call's autograd nodes only listen: the graph stays as it is.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import methodcaller
from typing import Any, NamedTuple

import torch

from opdb.checks.answers import WIDE
from opdb.checks.cotangents import Sent
from opdb.checks.gradient_answers import GradientAnswers
from opdb.checks.points import vector
from opdb.comparison.compare import Comparison
from opdb.comparison.structure import components_of, leaves, map_tensors
from opdb.comparison.tolerance import typical_size
from opdb.model.findings import Finding
from opdb.model.recipes import CLEAN_GRADIENT
from opdb.model.types import Result
from opdb.runtime import torch_hooks, torch_private
from opdb.runtime.dtypes import is_inexact
from opdb.runtime.errors import Unchecked
from opdb.tensors.builder import Operands
from opdb.tensors.reference_modes import ReferenceMode
from opdb.watching.copies import Copy, JaggedCopy, Part, dense_of, require_data, tensors_in
from opdb.watching.recorded import AS_CALLED, RecordedCall
from reference_impls.components import Components

_GRADIENT = re.compile(r"gradient\[\d+\]")


class Source(NamedTuple):
    """Where autograd sends an operand's gradient."""

    tensor: torch.Tensor
    node: Any  # None for a leaf
    slot: int

    def is_at(self, node: Any, slot: int) -> bool:
        if self.node is None:
            return getattr(node, "variable", None) is self.tensor
        return node is self.node and slot == self.slot


def sources_of(arguments: Any) -> dict[int, Source]:
    """By the tensor's id. To be read before the call, which may write to an operand."""
    tracked = (each for each in tensors_in(arguments) if each.requires_grad)
    return {id(each): Source(each, each.grad_fn, each.output_nr) for each in tracked}


@dataclass
class Wiring:
    """What passes through one autograd node of the call."""

    outputs: dict[int, int] = field(default_factory=dict)  # which output's gradient it gets, by slot
    operands: dict[int, int] = field(default_factory=dict)  # the id of the operand that it sends to, by slot


def wire(outputs: Sequence[torch.Tensor], sources: dict[int, Source], first_number: int) -> dict[Any, Wiring]:
    """Walks from the outputs to the operands. `first_number` is the least that a node of the call has."""

    def operand_at(node: Any, slot: int) -> int | None:
        found = next((key for key, source in sources.items() if source.is_at(node, slot)), None)
        # Autocast keeps the cast of a parameter for later calls, so what passes through it isn't this call's alone.
        if found is None and node.name() == "ToCopyBackward0" and node not in wiring:
            return next((k for k, s in sources.items() if s.node is None and s.is_at(*node.next_functions[0])), None)
        return found

    wiring: dict[Any, Wiring] = {}
    for index, output in enumerate(outputs):
        if output.grad_fn is not None and torch_hooks.sequence_number(output.grad_fn) >= first_number:
            wiring.setdefault(output.grad_fn, Wiring()).outputs[output.output_nr] = index
    waiting = list(wiring)
    for node in waiting:
        for slot, (following, its_slot) in enumerate(node.next_functions):
            if following is None:
                continue
            if (operand := operand_at(following, its_slot)) is not None:
                wiring[node].operands[slot] = operand
            elif hasattr(following, "variable") or torch_hooks.sequence_number(following) < first_number:
                raise Unchecked("its gradient goes through the base of a view")
            elif following not in wiring:
                wiring[following] = Wiring()
                waiting.append(following)
    return {node: each for node, each in wiring.items() if each.outputs or each.operands}


@dataclass(kw_only=True)
class RecordedGradients(GradientAnswers):
    """The right gradients of a watched call, under the output gradients that the program's backward pass sent it."""

    trial: RecordedCall
    cotangents: dict[int, Any]  # by the number of the output; a jagged one is its components

    def output_gradients(
        self, result: Result, number: int = 0, mode: ReferenceMode | None = None, *, again: bool = False
    ) -> Sent:
        sent = Sent([], [], [])
        for index, output in enumerate(tensors_in(result)):
            recorded = self.cotangents[index] if index in self.cotangents else map_tensors(torch.zeros_like, output)
            for tensor, cotangent in zip(leaves(output), leaves(recorded), strict=True):
                own = (cotangent if mode in (None, AS_CALLED) else mode.convert(cotangent.cpu())).to(tensor.dtype)
                sent.everything.extend([own] * is_inexact(tensor.dtype))
                if tensor.requires_grad and index in self.cotangents:
                    sent.outputs.append(tensor)
                    sent.cotangents.append(own)
        return sent

    @property
    def operands(self) -> list[Copy]:
        return [each for each in self.trial.copies if id(each) in self.trial.tracked]

    def gradients(self, result: Result, operands: Operands, mode: ReferenceMode | None = None) -> Any:
        found: Any = super().gradients(result, operands, mode)
        if mode is not AS_CALLED:
            return found
        # Under autocast, the reference's operands are wider than the program's.
        return [
            map_tensors(methodcaller("to", dense_of(x)), each) for x, each in zip(self.operands, found, strict=True)
        ]

    def coarsest(self, ref: Result) -> torch.dtype:
        return super().coarsest([ref, list(self.cotangents.values()), list(map(dense_of, self.trial.copies))])

    def comparison(self, ref: Result) -> Comparison:
        """Each operand gets its own allowance, since a weight's gradient is far larger than a row's."""
        comparison, cotangents = super().comparison(ref), leaves(list(self.cotangents.values()))
        comparison.items_apart, comparison.nan_is_undefined = True, not self.trial.modelled
        comparison.gradient_scale = typical_size(vector(cotangents))
        # A dense operand's gradient is a sum over all rows.
        comparison.terms = sum(each.numel() // max((1, *each.shape)[-1], 1) for each in cotangents)
        comparison.summed_items = [index for index, each in enumerate(self.operands) if torch.is_tensor(each)]
        return comparison

    def held_to_reference(self, got: list[Any], result: Any) -> list[Finding]:
        """Return how the program's gradients differ from the reference's. A random op needs its `result`."""
        expected = self.run_reference()
        if expected.gradients is None:
            raise Unchecked("no reference for its gradient")
        ref = expected.gradients
        # A parameter's gradient is a long sum, which the dense op may keep in half precision too.
        long_sums = [index for index, each in enumerate(got) if torch.is_tensor(each) and each.element_size() == 2]
        if long_sums and not self.trial.op.pointwise and (true := self.expected(WIDE)):
            ref = [true[index].to(got[index]) if index in long_sums else each for index, each in enumerate(ref)]
        if self.trial.op.judging.replay is not None:
            # An input of 0 hides its choice from the result, but not from the gradient.
            choices = next(tensors_in(result))
            choices = map_tensors(lambda kept, gradient: (kept != 0) | (gradient != 0), choices, got[0])
            result = choices if isinstance(result, Components) else [choices, *result[1:]]
        findings = self.findings(got, expected.result, ref, result)
        return [replace(each, message=_GRADIENT.sub(_of_argument(each), each.message, 1)) for each in findings]


def _of_argument(finding: Finding) -> str:
    return f"the gradient of argument {finding.argument!r}"


@dataclass
class GradientCollector:
    """Collects one call's gradients as a backward pass brings them. It holds none of the program's own tensors."""

    call: RecordedCall
    tracked: dict[int, Copy]  # by the id of the program's tensor
    part: Part | None
    result: Any  # only of a random op, whose choices its gradient has to follow
    cotangents: dict[int, Any] = field(default_factory=dict)  # by the output's number
    gradients: dict[int, Any] = field(default_factory=dict)  # by the id of the operand's copy
    tags: set[str] = field(default_factory=lambda: {CLEAN_GRADIENT})
    has_begun: bool = False
    is_over: bool = False

    def take(self, wiring: Wiring, sent: Sequence[Any], received: Sequence[Any]) -> None:
        for slot, output in wiring.outputs.items():
            if received[slot] is not None:
                self.cotangents[output] = self._copy(received[slot])
                self._note_unused_rows(received[slot])
        for slot, operand in wiring.operands.items():
            if sent[slot] is not None and operand in self.tracked:
                copy = self.tracked[operand]
                own = map_tensors(methodcaller("to", dense_of(copy)), self._copy(sent[slot]))
                earlier = self.gradients.get(id(copy))
                self.gradients[id(copy)] = own if earlier is None else map_tensors(torch.add, earlier, own)

    def _copy(self, gradient: torch.Tensor) -> Any:
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        require_data(gradient)
        value = components_of(gradient, check_cache=False) if torch_private.is_jagged(gradient) else gradient.detach()
        return map_tensors(torch.clone, self.part.of_result(value) if self.part else value)

    def _note_unused_rows(self, cotangent: torch.Tensor) -> None:
        """For the models of the bugs that read them."""
        if not torch_private.is_jagged(cotangent) or self.part is not None:
            return
        copy = JaggedCopy.of(cotangent)
        if any(copy.unused_lengths) and any(each.any() for each in copy.unused(copy.values)):
            self.tags.discard(CLEAN_GRADIENT)
            self.tags.update(["cotangent=expanded"] * (len(copy.values.unique()) == 1))

    def answers(self, call: RecordedCall) -> RecordedGradients:
        return RecordedGradients(trial=call, needs_grad=lambda operand, tensor: True, cotangents=self.cotangents)

    def compare(self, call: RecordedCall) -> list[Finding]:
        """`call` tracks the operands that have got a gradient."""
        answers = self.answers(call)
        got = [self.gradients[id(each)] for each in answers.operands]
        doubtful = [*self.cotangents.values(), *(got if answers.coarsest(None) == torch.float16 else ())]
        if not all(torch_private.flatten_all(leaves(each)).isfinite().all() for each in doubtful):
            raise Unchecked("its gradient has overflowed")
        return answers.held_to_reference(got, self.result)
