"""One watched call: what is copied before it, and what is compared after it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch

from opdb.comparison.compare import same_bytes
from opdb.comparison.structure import Malformed, to_components
from opdb.model.findings import Finding
from opdb.model.op import Function
from opdb.model.raised import Raised
from opdb.model.recipes import by_argument
from opdb.ops.spellings import Bound, Spelling, op_named
from opdb.runtime import torch_private
from opdb.runtime.errors import Unchecked
from opdb.watching.copies import Copier, JaggedCopy, Part, dense_of, mapped, spans_of, tensors_in
from opdb.watching.recorded import RecordedCall
from opdb.watching.script import Repro

_ELEMENTS = 1 << 20  # of one operand, above which only some components or tensors are checked
_COMPONENTS = 1024
_MOST_ELEMENTS = 1 << 24  # of what can't be divided


def choose(costs: Sequence[int], turn: int) -> tuple[int, ...] | None:
    """Those that fit the budget, or None for all. The ends go first, and the others take turns."""
    count = len(costs)
    if sum(costs) <= _ELEMENTS and count <= _COMPONENTS:
        return None
    start = turn * 7919 % count
    chosen: list[int] = []
    room = _ELEMENTS
    for index in dict.fromkeys([count - 1, 0, *range(start, count), *range(start)]):
        if costs[index] <= room and len(chosen) < _COMPONENTS // 16:
            chosen.append(index)
            room -= costs[index]
    if not any(costs[index] for index in chosen):
        cheapest = min(range(count), key=lambda index: costs[index] or math.inf)
        if costs[cheapest] > _MOST_ELEMENTS:
            raise Unchecked("too large")
        chosen.append(cheapest)
    return tuple(sorted(set(chosen)))


def _part(bound: Bound, spelling: Spelling, turn: int, is_pointwise: bool) -> Part | None:
    jagged = [each for each in tensors_in([bound.args, bound.kwargs]) if torch_private.is_jagged(each)]
    if not bound.divisible and not spelling.quadratic:
        return None
    if not jagged:
        sizes = [each.numel() for each in next(each for each in bound.args if isinstance(each, list))]
        chosen = choose(sizes, turn)
        return None if chosen is None else Part(chosen, len(sizes))
    costs = [0] * jagged[0].size(0)
    for tensor in jagged:
        parts, lengths = torch_private.jagged_parts(tensor), spans_of(tensor)[1]
        if len(lengths) != len(costs):
            return None
        row = parts.values.numel() // max(parts.values.shape[parts.ragged_dim - 1], 1)
        heads = row // max(parts.values.shape[-1], 1) if spelling.quadratic else 0
        costs = [
            max(cost, length * row, length * length * heads // 4) for cost, length in zip(costs, lengths, strict=True)
        ]
    if not bound.divisible:
        if sum(costs) > _MOST_ELEMENTS // 4:
            raise Unchecked("too large")
        return None
    chosen, rank = choose(costs, turn), jagged[0].dim()
    return None if chosen is None else Part(chosen, len(costs), rank if rank > 2 or is_pointwise else -1)


def _span(tensor: torch.Tensor) -> tuple[str, int, int]:
    dense = dense_of(tensor)
    last = sum((size - 1) * step for size, step in zip(dense.shape, dense.stride(), strict=True))
    return str(dense.device), dense.data_ptr(), dense.data_ptr() + (last + 1) * dense.element_size()


def require_apart(targets: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> None:
    """The copies share no memory, so a reference can't say what comes of writing where another operand lies."""
    written = set(map(id, targets))
    tensors = [*targets, *{id(each): each for each in others if id(each) not in written}.values()]
    spans = sorted((*_span(each), id(each) in written) for each in tensors if dense_of(each).numel())
    for (device, _, end, is_written), (next_device, start, _, is_next_written) in pairwise(spans):
        if device == next_device and start < end and (is_written or is_next_written):
            raise Unchecked("no reference where a target shares memory with another operand")


@dataclass
class WatchedCall:
    recorded: RecordedCall
    copier: Copier
    bound: Bound  # with the program's own tensors
    repro: Repro
    targets: Any = None  # what the call writes
    got: Any = field(default=None, init=False)

    @classmethod
    def before(
        cls,
        spelling: Spelling,
        in_place: bool,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        turn: int,
        autocast: torch.dtype | None,
    ) -> "WatchedCall":
        out, given = kwargs.get("out"), {name: value for name, value in kwargs.items() if name != "out"}
        try:
            bound = spelling.bind(*args, **given)
        except TypeError:
            raise Unchecked("no reference for these arguments") from None
        op = op_named(bound.op or spelling.op)
        assert op is not None
        part = _part(bound, spelling, turn, op.pointwise)
        if part is not None:
            bound = replace(bound, args=tuple(map(part.of_lists, bound.args)))
            args, out = tuple(map(part.of_lists, args)), part.of_lists(out)
        tensors = list(tensors_in([bound.args, bound.kwargs]))
        whole = (each for each in tensors if part is None or not torch_private.is_jagged(each))
        if sum(dense_of(each).numel() for each in whole) > _MOST_ELEMENTS * (1 if part is None else 4):
            raise Unchecked("too large")

        written = op.mutates if in_place or kwargs.get("inplace") else ()
        targets = [bound.args[position] for position in written]
        if spelling.lift is not None:
            op = op.having(reference=spelling.lift(function), inplace_reference=spelling.lift(function))
        copier, casts = Copier(part), bool(autocast or out is not None)
        copies = copier.copy(bound.args), copier.copy(bound.kwargs)
        recorded = RecordedCall.of(
            op, *copies, in_place=bool(written), pick=spelling.pick, autocast=autocast, casts=casts
        )
        require_apart(list(tensors_in([targets, out])), tensors)
        script_kwargs = copier.copy(given if out is None else given | {"out": out})
        target = out if not targets else targets[0] if len(targets) == 1 else targets
        return cls(recorded, copier, bound, Repro(function, copier.copy(args), script_kwargs), target)

    @property
    def check(self) -> str:
        return "forward" if self.targets is None else "inplace"

    def outputs(self, result: Any) -> Any:
        """What is held to the reference, as the program has it."""
        part = self.copier.part
        return self.targets if self.targets is not None else part.of_lists(result) if part else result

    def compare(self, result: Any) -> list[Finding]:
        try:
            got = to_components(self.outputs(result), check_cache=False)  # a program may give a bound for a length
        except Malformed as malformed:
            return [malformed.finding]
        self.got = mapped(self.copier.part.of_result, got) if self.copier.part else got
        if self.bound.following is not None:
            self.recorded = replace(self.recorded, kwargs=self.recorded.kwargs | self.bound.following(self.got))
        return self.held_to(self.recorded)

    def held_to(self, recorded: RecordedCall) -> list[Finding]:
        """Return how the result differs from what `recorded` gives, which may be the model of a bug."""
        ref, error = recorded.reference_result()
        if error is not None:
            message = f"gave a result, but the reference raises {Raised.of(error)}"
            return [Finding("missing-error", message, aspect="refusal", expected=str(Raised.of(error)))]
        return [*recorded.findings(self.got, ref), *self.side_effects()]

    def side_effects(self) -> Iterator[Finding]:
        written = set(map(id, tensors_in(self.targets)))
        for argument, value in by_argument(self.bound.args, self.bound.kwargs):
            for tensor in tensors_in(value):
                copy = self.copier.pairs[id(tensor)][1]
                if id(tensor) not in written and self.copier.has_changed(tensor):
                    message = f"changed argument {argument!r}, which it should only read"
                    yield Finding("input-changed", message, aspect="input", argument=argument)
                    break
                if id(tensor) in written and isinstance(copy, JaggedCopy) and _has_written_holes(tensor, copy):
                    message = f"wrote rows of the buffer of argument {argument!r} that belong to no component"
                    yield Finding("out-of-bounds", message, aspect="unused-rows", argument=argument)


def _has_written_holes(tensor: torch.Tensor, copy: JaggedCopy) -> bool:
    """Only where a dense tensor of the program's has those rows."""
    base = torch_private.view_base(tensor)
    if base is None or base.is_nested or not any(count > 0 for count in copy.unused_lengths):
        return False
    now, before = (torch.cat(copy.unused(dense_of(each).detach()), copy.ragged_dim - 1) for each in (tensor, copy))
    return not same_bytes(now, before)
