"""Checks a call on DTensors for which a rank's own shards aren't enough, such as one on a partial gradient.

A collective of ours would hang the program if any rank weren't watched. So each rank only posts its shards, from before
and after the call, to the key-value store of its process group, and goes on. The rank that posts last puts the full
tensors together, and checks the call as if it had been made on those.
"""

import hashlib
import io
import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from opdb.comparison.structure import map_tensors
from opdb.model.findings import Finding
from opdb.model.op import Function, Op
from opdb.ops.spellings import Bound, Spelling, op_named
from opdb.runtime import torch_hooks
from opdb.runtime.errors import Unchecked
from opdb.tensors.spread import WHOLE, Spread
from opdb.watching import shards
from opdb.watching.calls import WatchedCall, before_call, require_apart, shared_flags
from opdb.watching.copies import dense_of, distinct_tensors, mapped, require_data, tensors_in
from opdb.watching.dividing import needing_other_ranks, rows_of
from opdb.watching.parts import SomeItems
from opdb.watching.recorded import POOLED, RecordedCall

LEFT_TO_ANOTHER_RANK = "it needs the other ranks' shards, so the last rank to make the call checks it"
TOO_LARGE = "too large to send to another rank"
_MOST_BYTES = 1 << 20  # of a call's full operands
_MOST_BYTES_OF_ALL_RANKS = 16 * _MOST_BYTES
_MOST_BYTES_IN_A_POST = 6 * _MOST_BYTES  # torch's store drops a connection that sends over 8 MB
_MOST_POSTS_WAITING = 32  # if there are more, then some rank isn't watched

_calls: Counter[str] = Counter()  # how many calls this process has pooled, by what all ranks know them by
_waiting: list[str] = []  # the keys of this process's posts that may still be in the store


def rows_that_fit(rows: Sequence[Sequence[torch.Tensor]], turn: int) -> list[int]:
    """Return the indices of as many rows of tensors as can be pooled. Each `turn` starts at another row."""
    ranks = max(each.device_mesh.size() for row in rows for each in row if torch_hooks.is_sharded(each))  # type: ignore[attr-defined]
    room, chosen = min(_MOST_BYTES, _MOST_BYTES_OF_ALL_RANKS // ranks), []
    for step in range(len(rows)):
        index = (turn * 7919 + step) % len(rows)
        if (size := sum(each.numel() * each.element_size() for each in rows[index])) <= room:
            chosen.append(index)
            room -= size
    if not chosen:
        raise Unchecked(TOO_LARGE)
    return sorted(chosen)


class _Held(NamedTuple):
    """What this rank holds of some tensors at one moment."""

    tensors: list[Any]  # the program's own
    placements: list[tuple[int | str, ...]]
    shares: list[torch.Tensor]  # copies, on the CPU

    @classmethod
    def of(cls, value: Any, mesh: Any) -> "_Held":
        tensors = distinct_tensors(value)
        for tensor in tensors:
            require_data(tensor)
        placements = [shards.placements_on(mesh, each) for each in tensors]
        return cls(tensors, placements, [dense_of(each).detach().to("cpu", copy=True) for each in tensors])

    def spreads(self, shares_by_rank: Sequence[Sequence[torch.Tensor]], mesh: Any) -> dict[int, Spread]:
        """Return what all ranks hold of each tensor, by its id."""
        each_tensor = zip(self.tensors, self.placements, zip(*shares_by_rank, strict=True), strict=True)
        return {id(tensor): Spread(own, tuple(mesh.shape), list(shares)) for tensor, own, shares in each_tensor}


class Joined(NamedTuple):
    """A pooled call as the last rank has put it together."""

    call: WatchedCall
    result: Any
    disagreements: list[Finding]  # one for each tensor that should be the same on several ranks, and isn't


@dataclass
class PooledCall:
    """One rank's share of a call. Make it before the call, and call `join` afterwards."""

    name: Hashable  # tells the call from others, and is the same on every rank
    operands: Any  # nested lists and dicts with the program's tensors. It starts with the call's lists, in their order.
    prepare: Callable[[Any], WatchedCall]  # records the call, given `operands` with full tensors
    results: Callable[[Any], Any]  # given what the program's call returned, returns what `WatchedCall.compare` takes
    positions: Sequence[int] = ()  # where the items of those lists stand in the program's own
    _before: _Held = field(init=False)

    def __post_init__(self) -> None:
        self._mesh = next(each.device_mesh for each in tensors_in(self.operands) if torch_hooks.is_sharded(each))
        self._ranks = self._mesh.mesh.flatten().tolist()
        # The count of collectives tells apart the calls of ranks whose watches began at different times.
        moment = torch_hooks.collectives_so_far(self._mesh), os.environ.get("TORCHELASTIC_RESTART_COUNT")
        known_by = repr((self.name, self._ranks))
        _calls[known_by] += 1
        self._key = "pytest-njt/" + hashlib.sha256(repr((known_by, _calls[known_by], moment)).encode()).hexdigest()
        self._before = _Held.of(self.operands, self._mesh)
        self._numbers = repr(mapped(lambda each: None if torch.is_tensor(each) else each, self.operands))

    def _exchange(self, post: Any) -> list[Any]:
        """Post something. Return every rank's post if this is the last one, and otherwise raise `Unchecked`."""
        torch.save(post, file := io.BytesIO())
        if file.tell() > _MOST_BYTES_IN_A_POST:
            raise Unchecked(TOO_LARGE)
        store, keys = torch_hooks.default_store(), {rank: f"{self._key}/{rank}" for rank in self._ranks}
        try:
            if len(_waiting) >= _MOST_POSTS_WAITING:
                _waiting[:] = [each for each in _waiting if store.check([each])]
            if len(_waiting) >= _MOST_POSTS_WAITING:
                raise Unchecked("it needs the other ranks' shards, and they aren't all watched")
            _waiting.append(keys[torch.distributed.get_rank()])
            store.set(_waiting[-1], file.getvalue())
            if store.add(self._key, 1) != len(keys) or not store.check(list(keys.values())):
                raise Unchecked(LEFT_TO_ANOTHER_RANK)
            posts = list(map(store.get, keys.values()))
            for key in (self._key, *keys.values()):
                store.delete_key(key)
        except RuntimeError as error:  # the rank that keeps the store may have ended
            raise Unchecked("it needs the other ranks' shards, and their store can't be reached") from error
        return [torch.load(io.BytesIO(each), weights_only=True) for each in posts]

    def join(self, result: Any) -> Joined:
        """Post this rank's shards. On the last rank to do so, return the call with full tensors."""
        results, mesh = self.results(result), self._mesh
        held = _Held.of([self.operands, results], mesh)
        numbers, *shares = zip(*self._exchange([self._numbers, self._before.shares, held.shares]), strict=True)
        before, after = self._before.spreads(shares[0], mesh), held.spreads(shares[1], mesh)
        if len(set(numbers)) > 1 or not all(each.has_equal_replicas() for each in before.values()):
            raise Unchecked("no reference where the ranks pass different arguments")

        full = {id(each): before[id(each)].full().to(each.device) for each in self._before.tensors}
        call = self.prepare(mapped(lambda each: full.get(id(each), each), self.operands))
        lists = (each for each in self.operands if isinstance(each, list) and all(map(torch.is_tensor, each)))
        spread = [[before[id(each)] for each in own] for own in lists]
        tags = [POOLED, *["first-is-replicated"] * (WHOLE in spread[0][0].placements)]
        call.recorded = replace(call.recorded.tagged(*tags), spread=spread)
        call.repro, call.positions = None, self.positions
        if any(each.is_summed for each in (*before.values(), *after.values())):
            copies = {key: call.copier.pairs[id(tensor)][1] for key, tensor in full.items()}
            errors = {id(copy): before[key].error() for key, copy in copies.items()}
            call.recorded.further_room = _room_for_sums(call.recorded, errors)

        for tensor in held.tensors:
            now = after[id(tensor)].full().to(tensor.device)
            full.setdefault(id(tensor), now).copy_(now)
        unequal = (each.shares for each in after.values() if not each.has_equal_replicas())
        disagreements = [Finding("wrong-value", _disagreement(each), aspect="ranks") for each in unequal]
        return Joined(call, mapped(lambda each: full.get(id(each), each), results), disagreements)


class Sharing(NamedTuple):
    """What a foreach call on DTensors needs from other ranks."""

    op: Op
    bound: Bound
    rows: list[list[torch.Tensor]]  # the tensors at each position of its lists
    positions: list[int]  # those that need other ranks
    is_local_too: bool  # each rank can check all positions by itself, but not a flag that they all go into

    @property
    def layout(self) -> Hashable:
        """The shapes and placements at those positions, which are the same on every rank."""
        tensors = (each for position in self.positions for each in self.rows[position])
        return tuple((tuple(each.shape), repr(each.placements)) for each in tensors if torch_hooks.is_sharded(each))  # type: ignore[attr-defined]


def sharing_of(spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sharing | None:
    """Return what a foreach or fused call needs from other ranks, or None if it needs nothing."""
    if not any(map(torch_hooks.is_sharded, tensors_in([args, kwargs]))):
        return None
    op, bound = op_named(spelling.op), spelling.bind(*args, **kwargs)
    rows, positions = rows_of(bound), needing_other_ranks(bound)
    assert op is not None
    if shared_flags(op, bound):
        return Sharing(op, bound, rows, list(range(len(rows))), not positions)
    return Sharing(op, bound, rows, positions, False) if positions else None


def pooled_call(
    spelling: Spelling, in_place: bool, function: Function, sharing: Sharing, name: Hashable, turn: int
) -> PooledCall:
    """Return this rank's share of a foreach or fused call, for as many of the positions that need others as fit."""
    op, bound = sharing.op, sharing.bound
    chosen = [sharing.positions[i] for i in rows_that_fit([sharing.rows[each] for each in sharing.positions], turn)]
    if len(chosen) < len(sharing.rows) and (shared_flags(op, bound) or "out" in bound.kwargs):
        raise Unchecked(TOO_LARGE)
    written = [bound.args[position] for position in op.mutates if in_place]
    require_apart(list(tensors_in(written)), list(tensors_in([bound.args, bound.kwargs])))
    part = SomeItems(chosen, len(sharing.rows))

    def prepare(full: list[Any]) -> WatchedCall:
        return before_call(spelling, in_place, function, tuple(full[:-1]), full[-1], turn, None)[0]

    return PooledCall(name, [*map(part.items, bound.args), bound.kwargs], prepare, part.items, chosen)


def _disagreement(shares: Sequence[torch.Tensor]) -> str:
    starts = ", ".join(str(each.flatten()[:4].tolist()) for each in shares[:4])
    return f"the ranks disagree about a tensor that they should share, which on the first of them starts with {starts}"


def _room_for_sums(call: RecordedCall, errors: dict[int, torch.Tensor]) -> Callable[[Any], Any]:
    """Return a `further_room` for partial operands, whose shares may be far larger than their sum, and round so.

    `errors` has that rounding error for each operand, by the id of its copy. The room is how far it moves the result.
    """

    def moved(sign: int) -> Any:
        def shifted(each: Any) -> Any:
            return each + sign * errors[id(each)].to(each) if id(each) in errors else each

        args, kwargs = mapped(shifted, (call.args, call.kwargs))
        return replace(call, args=args, kwargs=kwargs, borrowed=()).reference_result().value

    def room(ref: Any) -> Any:
        def distance(own: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
            return ((up - own).abs() + (down - own).abs()).nan_to_num(torch.inf)

        return map_tensors(distance, ref, moved(1), moved(-1))

    return room
