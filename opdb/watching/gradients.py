"""The gradients that the program's own backward pass sends through a watched call, held to the reference's.

Hooks on the call's autograd nodes only listen: the graph stays as it is.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch

from opdb.checks.differentiation import differentiate
from opdb.checks.points import Point, vector
from opdb.checks.ties import with_fair_shares_settled
from opdb.checks.trial import REFUSALS
from opdb.comparison.compare import Comparison
from opdb.comparison.structure import components_of, leaves, map_tensors
from opdb.comparison.tolerance import typical_size
from opdb.model.findings import Finding
from opdb.model.op import Accuracy
from opdb.model.recipes import CLEAN_GRADIENT, by_argument
from opdb.runtime import torch_hooks, torch_private
from opdb.runtime.dtypes import is_inexact
from opdb.runtime.errors import Unchecked
from opdb.tensors.builder import Shift
from opdb.tensors.reference_modes import ReferenceMode
from opdb.watching.answers import AS_CALLED, Answers
from opdb.watching.copies import Copy, JaggedCopy, Part, dense_of, require_data, tensors_in
from reference_impls.components import Components

_WIDE = ReferenceMode(wide=True)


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


@dataclass
class WatchedGradients:
    """One call's, as a backward pass brings them. It holds no tensor of the program's, since the graph holds it."""

    answers: Answers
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

    @property
    def operands(self) -> list[Copy]:
        """Those that have got a gradient."""
        return [each for each in self.answers.copies if id(each) in self.gradients]

    def expected(self, answers: Answers, mode: ReferenceMode, shift: Shift | None = None) -> list[Any]:
        operands = answers.operands(mode, self.gradients.keys(), shift)
        outputs = list(tensors_in(answers.run(operands)))
        pairs = [
            (output, (cotangent if mode is AS_CALLED else mode.convert(cotangent.cpu())).to(output.dtype))
            for index, cotangents in self.cotangents.items()
            for output, cotangent in zip(leaves(outputs[index]), leaves(cotangents), strict=True)
            if output.requires_grad
        ]
        if not pairs:
            raise Unchecked("no reference for its gradient")
        inputs = [operands.leaves[id(each)] for each in self.operands]
        return differentiate([output for output, _ in pairs], [cotangent for _, cotangent in pairs], inputs)

    def compare(self, answers: Answers) -> list[Finding]:
        got = [self.gradients[id(each)] for each in self.operands]
        if answers.op.judging.replay is not None:
            choices = next(tensors_in(self.result))
            choices = map_tensors(lambda result, gradient: (result != 0) | (gradient != 0), choices, got[0])
            chosen = choices if isinstance(self.result, Components) else [choices, *self.result[1:]]
            answers = replace(
                answers, reference=partial(answers.op.judging.replay, chosen), stores=bool(answers.written)
            )
        self._require_finite(got, answers)
        runs: dict[ReferenceMode, list[Any] | None] = {}

        def run(mode: ReferenceMode, shift: Shift | None = None) -> list[Any] | None:
            try:
                return self.expected(answers, mode, shift)
            except REFUSALS:
                return None

        def own(index: int, mode: ReferenceMode) -> list[Any] | None:
            whole = runs[mode] = runs[mode] if mode in runs else run(mode)
            return None if whole is None else whole[index : index + 1]

        if (ref := run(AS_CALLED)) is None:
            raise Unchecked("no reference for its gradient")
        ref = map_tensors(lambda theirs, ours: theirs.to(ours.dtype), ref, got)
        findings = list(self._findings(answers, got, ref, own))
        if findings and answers.op.judging.ties and all(each.aspect == "gradient" for each in findings):
            operands = answers.operands(ReferenceMode())
            point = Point([operands.of(each) for each in self.operands])
            settled = with_fair_shares_settled(got, ref, point, partial(run, _WIDE), self._coarsest(answers))
            return list(self._findings(answers, settled, ref, own))
        return findings

    def _coarsest(self, answers: Answers) -> torch.dtype:
        dtypes = [each.dtype for each in leaves(list(self.cotangents.values()))]
        dtypes += [dense_of(each).dtype for each in answers.copies] + list(filter(None, [answers.coarsest]))
        return max(filter(is_inexact, dtypes), key=lambda dtype: torch.finfo(dtype).eps)

    def _require_finite(self, got: list[Any], answers: Answers) -> None:
        """A loss scaler raises its scale until something overflows, and then skips the step."""
        doubtful = [*self.cotangents.values(), *(got if self._coarsest(answers) == torch.float16 else ())]
        if not all(torch_private.flatten_all(leaves(each)).isfinite().all() for each in doubtful):
            raise Unchecked("its gradient has overflowed")

    def _findings(
        self, answers: Answers, got: Any, ref: Any, own: Callable[[int, ReferenceMode], Any]
    ) -> Iterator[Finding]:
        """Each operand apart: a weight's gradient is far larger than a row's."""
        cotangents = vector(list(self.cotangents.values()))
        rows = sum(each.numel() // max((1, *each.shape)[-1], 1) for each in leaves(list(self.cotangents.values())))
        for index, copy in enumerate(self.operands):
            argument = next(
                key
                for key, value in by_argument(answers.args, answers.kwargs)
                if any(each is copy for each in tensors_in(value))
            )
            comparison = Comparison(partial(own, index), Accuracy.MATMUL, "gradient", is_gradient=True)
            comparison.arguments, comparison.gradient_scale = [argument], typical_size(cotangents)
            comparison.coarsest, comparison.is_modelled = self._coarsest(answers), answers.is_modelled
            comparison.nan_is_undefined = not answers.is_modelled
            theirs = ref[index : index + 1]
            if not isinstance(copy, JaggedCopy):
                comparison.terms = rows
                # A parameter's gradient is a long sum, which the dense op may also keep in half precision.
                if copy.element_size() == 2 and not answers.op.pointwise and (true := own(index, _WIDE)):
                    theirs = [true[0].to(copy)]
            for finding in comparison.findings(got[index : index + 1], theirs):
                message = finding.message.replace("gradient[0]", f"the gradient of argument {argument!r}", 1)
                yield replace(finding, message=message, argument=argument, path=("gradient", index, *finding.path[2:]))
