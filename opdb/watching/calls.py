"""Checks one call of a watched program: copies its operands before the call, and compares its result afterwards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch

from opdb.comparison.compare import same_bytes
from opdb.comparison.structure import Malformed, to_components
from opdb.model.findings import Finding, Path, describe
from opdb.model.op import Function, Op
from opdb.model.raised import Raised
from opdb.model.recipes import by_argument
from opdb.ops.spellings import Bound, Spelling, op_named
from opdb.runtime import torch_hooks, torch_private
from opdb.runtime.errors import Unchecked
from opdb.watching import shards
from opdb.watching.copies import JaggedCopy, dense_of, mapped, require_data, tensors_in
from opdb.watching.dividing import parts_of
from opdb.watching.frames import Line
from opdb.watching.parts import Copier, Part, SomeItems
from opdb.watching.recorded import RecordedCall
from opdb.watching.script import Repro


def _span(tensor: torch.Tensor) -> tuple[str, int, int]:
    """Return the tensor's device, and the addresses at which its elements start and end."""
    dense = dense_of(tensor)
    last = sum((size - 1) * step for size, step in zip(dense.shape, dense.stride(), strict=True))
    return str(dense.device), dense.data_ptr(), dense.data_ptr() + (last + 1) * dense.element_size()


def require_apart(targets: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> None:
    """Raise `Unchecked` if a tensor that the call writes overlaps another operand in memory.

    The reference works on copies, which don't overlap, so it can't say what such a call should give.
    """
    written = set(map(id, targets))
    tensors = [*targets, *{id(each): each for each in others if id(each) not in written}.values()]
    spans = sorted((*_span(each), id(each) in written) for each in tensors if dense_of(each).numel())
    for (device, _, end, is_written), (next_device, start, _, is_next_written) in pairwise(spans):
        if device == next_device and start < end and (is_written or is_next_written):
            raise Unchecked("no reference where a target shares memory with another operand")


def at(value: Any, path: Path) -> Any:
    """Return the tensor of a result that a finding's path leads to, or None if the result has no such tensor."""
    try:
        for step in (each for each in path[1:] if each != "component"):
            value = value[step if isinstance(step, int) else step[1:-1]]
    except (LookupError, TypeError):
        return None
    return value


def located(finding: Finding, part: Part, cut: Any) -> Finding:
    """Return the finding with its index translated from the checked part to the program's whole tensor.

    `cut` is the tensor of the part that has the wrong element.
    """
    if finding.index is None or finding.kind != "wrong-value" or cut is None:
        return finding
    path, index = part.locate(finding.path, finding.index, cut)
    message = finding.message.replace(
        f"{describe(finding.path)} at index {finding.index}", f"{describe(path)} at index {index}"
    )
    if type(part) is not Part:
        message = message.replace("elements are wrong", "checked elements are wrong")
    return replace(finding, path=path, index=index, message=message)


@dataclass
class WatchedCall:
    """A call that is being checked, or one part of a large call.

    It holds the program's own tensors, so it must not outlive the call. `recorded` has the copies, which may.
    """

    recorded: RecordedCall
    copier: Copier
    bound: Bound  # with the program's own tensors
    repro: Repro | None
    targets: Any = None  # what the call writes
    is_for_gradients: bool = False  # only this part's gradients are compared, and not its result
    flags: Sequence[torch.Tensor] = ()  # see `shared_flags`
    positions: Sequence[int] = field(default=(), init=False)  # of a pooled call's items, in the program's lists
    got: Any = field(default=None, init=False)  # the part of the result, with jagged tensors as components
    changed: torch.Tensor | None = field(default=None, init=False)  # an operand that it should only have read

    @property
    def check(self) -> str:
        """The name of the check that its findings are reported under."""
        return "forward" if self.targets is None else "inplace"

    @property
    def updated(self) -> list[torch.Tensor]:
        """The tensors that the call writes, of which some may be parameters."""
        return list(tensors_in([self.targets, self.bound.written]))

    @property
    def shares_parameters(self) -> bool:
        """Whether other processes may be training its operands, as they do in Hogwild."""
        tensors = (tensor for tensor, _ in self.copier.pairs.values())
        return any(isinstance(each, torch.nn.Parameter) and each.is_cpu and each.is_shared() for each in tensors)

    def outputs(self, result: Any) -> Any:
        """Return the program's tensors that are to be compared: the call's result, or what it has written."""
        if self.bound.written is not None:
            return [result, *self.bound.written]
        return self.targets if self.targets is not None else self.copier.part.items(shards.local(result))

    def compare(self, result: Any) -> list[Finding]:
        """Compare the call's result with the reference's, and return the findings."""
        outputs = self.outputs(result)
        for tensor in tensors_in(outputs):
            require_data(tensor)
        try:
            # The cached lengths aren't checked, because a program may pass an upper bound as `max_seqlen`.
            got = to_components(outputs, check_cache=False)
        except Malformed as malformed:
            return [malformed.finding]
        self.got = mapped(self.copier.part.result, got)
        for flag in self.flags:  # another rank may have raised it, so the reference starts from a raised one too
            dense_of(self.copier.pairs[id(flag)][1]).masked_fill_(flag == 1, 1)
        if self.bound.following is not None:
            self.recorded = replace(self.recorded, kwargs=self.recorded.kwargs | self.bound.following(self.got))
        return self.held_to(self.recorded)

    def held_to(self, recorded: RecordedCall) -> list[Finding]:
        """Return how the result differs from that of `recorded`, whose reference may be the model of a known bug."""
        ref, error = recorded.reference_result()
        if error is not None:
            message = f"gave a result, but the reference raises {Raised.of(error)}"
            return [Finding("missing-error", message, aspect="refusal", expected=str(Raised.of(error)))]
        if self.bound.written is not None and ref[0] is None:  # a user's kernel with no declared result
            self.got[0] = None
        changes = list(self.side_effects())
        if changes and recorded.borrowed:  # the reference may have read the changed operand, which wasn't copied
            return changes
        return [*recorded.findings(self.got, ref), *changes]

    def side_effects(self) -> Iterator[Finding]:
        """Yield a finding for each argument that the call changed though it shouldn't, or wrote outside of."""
        written = set(map(id, tensors_in([self.targets, self.bound.written, self.bound.scratch])))
        for argument, value in by_argument(self.bound.args, self.bound.kwargs):
            for tensor in tensors_in(value):
                copy = self.copier.pairs[id(tensor)][1]
                if id(tensor) not in written and self.copier.has_changed(tensor):
                    self.changed, message = tensor, f"changed argument {argument!r}, which it should only read"
                    yield Finding("input-changed", message, aspect="input", argument=argument)
                    break
                if id(tensor) in written and isinstance(copy, JaggedCopy) and self._has_written_holes(tensor, copy):
                    message = f"wrote rows of the buffer of argument {argument!r} that belong to no component"
                    yield Finding("out-of-bounds", message, aspect="unused-rows", argument=argument)

    def _has_written_holes(self, tensor: torch.Tensor, before: JaggedCopy) -> bool:
        """Whether the call changed the rows between a jagged tensor's components.

        That only matters if the jagged tensor is a view of a dense one, through which the program can see those rows.
        """
        base = torch_private.view_base(tensor)
        if base is None or base.is_nested or not any(count > 0 for count in before.unused_lengths):
            return False
        now = dense_of(self.copier.part.operand(id(tensor), JaggedCopy.viewing(tensor)))
        return not same_bytes(*(torch.cat(before.unused(each), before.ragged_dim - 1) for each in (now, before.values)))

    def for_user(self, finding: Finding) -> Finding:
        """Return the finding with its index in the program's whole tensor, and not in the checked part."""
        part = SomeItems(self.positions, 0) if self.positions else self.copier.part
        return located(finding, part, at(self.got, finding.path))

    def concerns(self, finding: Finding) -> list[torch.Tensor]:
        """Return the program's tensors that a finding is about. One of them may be a parameter, and have a name."""
        if finding.kind == "input-changed":
            return list(tensors_in(self.changed))
        item = finding.path[-1] if finding.path[1:] else None
        lists = [each for each in self.bound.args if isinstance(each, list) and isinstance(item, int) and each[item:]]
        return list(tensors_in([each[item] for each in lists]))  # type: ignore[index]

    def lines(self, finding: Finding) -> list[Line] | None:
        """Return the lines to file a finding under, if they aren't those of the call."""
        return None


def shared_flags(op: Op, bound: Bound) -> list[torch.Tensor]:
    """Return the plain tensors that a call on DTensors writes from the shards of all ranks, such as `found_inf`."""
    lone = [each for key, each in enumerate(bound.args) if key in op.mutates and type(each) is torch.Tensor]
    return lone if lone and any(map(torch_hooks.is_sharded, tensors_in(bound.args))) else []


def before_call(
    spelling: Spelling,
    in_place: bool,
    function: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    turn: int,
    autocast: torch.dtype | None,
) -> list[WatchedCall]:
    """Copy what is needed to check a call that is about to be made, and return one `WatchedCall` for each part.

    `turn` counts the calls from the same site. It moves the checked part of a large call, so that repeats cover more.
    """
    out, given = kwargs.get("out"), {name: value for name, value in kwargs.items() if name != "out"}
    for tensor in tensors_in([args, kwargs]):
        require_data(tensor)
    try:
        bound = spelling.bind(*args, **given)
    except TypeError:
        raise Unchecked("no reference for these arguments") from None
    op = bound.op if isinstance(bound.op, Op) else op_named(bound.op or spelling.op)
    assert op is not None
    if spelling.lift is not None:
        op = op.having(reference=spelling.lift(function), inplace_reference=spelling.lift(function))
    written = op.mutates if in_place or kwargs.get("inplace") else ()
    parts = parts_of(op, bound, spelling, turn)
    flags = shared_flags(op, bound)
    bound = replace(bound, args=shards.local(bound.args), kwargs=shards.local(bound.kwargs))
    args, given, out = shards.local((args, given, out))
    targets = list(tensors_in([[bound.args[position] for position in written], out, bound.written]))
    require_apart(targets, list(tensors_in([bound.args, bound.kwargs])))

    def watched(part: Part, is_for_gradients: bool) -> WatchedCall:
        own, own_out = replace(bound, args=tuple(map(part.items, bound.args))), part.items(out)
        copier = Copier(part, set(map(id, targets)) if op.is_pytorchs else None)
        copies = copier.copy(own.args), copier.copy(own.kwargs)
        fields: dict[str, Any] = {
            "tags": bound.tags,
            "pick": spelling.pick,
            "autocast": autocast,
            "casts": bool(autocast or out is not None),
        }
        recorded = RecordedCall.of(op, *copies, in_place=bool(written), borrowed=set(copier.borrowed), **fields)
        keywords = given if out is None else given | {"out": own_out}
        repro = Repro(function, copier.copy(tuple(map(part.items, args))), copier.copy(keywords))
        lists = [own.args[position] for position in written]
        target = own_out if not lists else lists[0] if len(lists) == 1 else lists
        return WatchedCall(recorded, copier, own, repro, target, is_for_gradients, flags)

    return [watched(*each) for each in parts]
