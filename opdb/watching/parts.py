"""The parts in which a call is checked when it is too large to check whole, and the copying of their operands.

A part is some tensors of a list, some elements, some sequences or some output features. `dividing` chooses among them.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from opdb.comparison.compare import same_bytes
from opdb.comparison.windows import BLOCK, windows
from opdb.model.findings import Path
from opdb.runtime import torch_private
from opdb.runtime.errors import Unchecked
from opdb.watching.copies import Copy, JaggedCopy, dense_of, mapped, require_data, strided_copy
from opdb.watching.facts import are_finite
from reference_impls.components import Components

ELEMENTS = 1 << 18  # about so many elements of each operand are checked at a time
_MOST_COMPONENTS = 64  # sequences in a part; a small batch with up to 16 times as many is checked whole
_FEWEST_FEATURES = 8
# Operands whose strides differ are copied whole up to this size, because some bugs depend on those strides.
_MOST_WITH_ITS_STRIDES = 1 << 24  # elements

Index = tuple[int, ...]


@dataclass
class Part:
    """The whole of a call, and the base class of its parts, which cut themselves out of operands and results."""

    # The ids of the program's tensors whose gradients this part is for; None is all.
    differentiated: Collection[int] | None = field(default=None, kw_only=True)

    def items(self, value: Any) -> Any:
        """Return the part's items of an argument or a result that is a list."""
        return value

    def operand(self, key: int, whole: Copy) -> Copy:
        """Return a copy of the part of the operand whose id is `key`, or `whole` itself if the part needs all of it."""
        return whole

    def result(self, value: Any) -> Any:
        """Return the part of one result or of its gradient, which is a dense tensor or `Components`."""
        return value

    def gradient(self, key: int, value: Any) -> Any:
        """Return the part of the gradient of the operand whose id is `key`."""
        return self.result(value)

    def locate(self, path: Path, index: Index, cut: Any) -> tuple[Path, Index]:
        """Return where an element lies in the program's own tensors. `cut` is the part's tensor that holds it."""
        return path, index


@dataclass
class SomeItems(Part):
    """Some tensors of a foreach call's lists."""

    chosen: Sequence[int]
    count: int  # of all

    def items(self, value: Any) -> Any:
        is_list = isinstance(value, list | tuple) and len(value) == self.count
        return [value[index] for index in self.chosen] if is_list else value

    def locate(self, path: Path, index: Index, cut: Any) -> tuple[Path, Index]:
        return (*path[:-1], self.chosen[int(path[-1])]) if path[0] != "gradient" and path[1:] else path, index


def batches_of(sizes: Sequence[int], most: int) -> Iterator[list[int]]:
    """Yield runs of the indices of `sizes` that add up to at most `most`, or that are a single larger one."""
    batch: list[int] = []
    total = 0
    for index, size in enumerate(sizes):
        if batch and total + size > most:
            yield batch
            batch, total = [], 0
        batch.append(index)
        total += size
    yield batch


@dataclass
class Windows(Part):
    """Some runs of elements in every large tensor, for an op that treats each element by itself."""

    positions: Mapping[torch.Size, torch.Tensor]  # by a tensor's shape: the row-major indices to check
    _shapes: dict[int, tuple[torch.Tensor, torch.Size]] = field(default_factory=dict)  # by the id of a cut

    @classmethod
    def of(cls, rows: Sequence[Sequence[torch.Tensor]], turn: int, elements: int = ELEMENTS) -> Part:
        """Choose windows with about so many `elements`, or return a whole `Part` if the call is small.

        Each of the `rows` has the tensors that are combined element by element, such as a parameter and its gradient.
        The windows include the first NaN or infinity of each tensor.
        """
        if sum(row[0].numel() for row in rows) <= elements:
            return Part()
        most = max(elements // len(rows), 8 * BLOCK)
        large = [each for row in rows for each in row if each.numel() > most]
        including: dict[torch.Size, list[int]] = {each.shape: [] for each in large}
        for tensor, is_finite in zip(large, are_finite(large), strict=True):
            including[tensor.shape] += [] if is_finite else [int(tensor.isfinite().flatten().byte().argmin())]
        for row in rows:
            # Tensors that broadcast are checked whole, since their windows wouldn't line up. So are those with
            # different strides, which the model of a bug that mixes up strides needs.
            shapes, strides = ({key(each) for each in row if each.dim()} for key in (torch.Tensor.size, _strides))
            if len(shapes) > 1 or (len(strides) > 1 and row[0].numel() <= _MOST_WITH_ITS_STRIDES):
                including = {shape: own for shape, own in including.items() if shape not in shapes}
        chosen = {shape: windows(shape.numel(), most, turn, own) for shape, own in including.items()}
        return cls({shape: torch.from_numpy(each) for shape, each in chosen.items()}) if chosen else Part()

    def operand(self, key: int, whole: Copy) -> Copy:
        return self.result(whole)

    def result(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.shape not in self.positions:
            return value
        positions = self.positions[value.shape].to(value.device)
        # Indexing, since `take` is refused under deterministic algorithms and on some devices.
        where = (positions,) if value.is_contiguous() else torch.unravel_index(positions, value.shape)
        cut = (value.detach().view(-1) if value.is_contiguous() else value.detach())[where]
        self._shapes[id(cut)] = cut, value.shape
        return cut

    def locate(self, path: Path, index: Index, cut: Any) -> tuple[Path, Index]:
        if id(cut) not in self._shapes:
            return path, index
        shape = self._shapes[id(cut)][1]
        return path, tuple(map(int, np.unravel_index(int(self.positions[shape][index]), shape)))


def _strides(tensor: torch.Tensor) -> Index:
    return tuple(step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


@dataclass
class SomeComponents(Part):
    """Some sequences of a batch, for an op that treats each by itself."""

    chosen: Sequence[int]
    count: int  # of all
    batched_rank: int  # the number of dims of a dense operand that has a row for each sequence, or -1

    def is_batched(self, operand: Any) -> bool:
        """Whether each sequence has its own share of this operand, as it doesn't of a weight."""
        if isinstance(operand, JaggedCopy) or torch_private.is_jagged(operand):
            return True
        return operand.dim() == self.batched_rank and len(operand) == self.count

    def operand(self, key: int, whole: Copy) -> Copy:
        if isinstance(whole, JaggedCopy):
            return whole.only(self.chosen)
        return whole[list(self.chosen)] if self.is_batched(whole) else whole

    def result(self, value: Any) -> Any:
        if not isinstance(value, Components | torch.Tensor):
            return value
        if len(value) != self.count:
            raise Unchecked("no reference for a part of its result")
        if isinstance(value, Components):
            return value.like(value[index] for index in self.chosen)
        return value[list(self.chosen)]

    def locate(self, path: Path, index: Index, cut: Any) -> tuple[Path, Index]:
        if "component" in path:
            return (*path[:-1], self.chosen[int(path[-1])]), index
        return path, (self.chosen[index[0]], *index[1:]) if index and len(cut) == len(self.chosen) else index


def choose_components(costs: Sequence[int], turn: int, unusual: Iterable[int]) -> list[int] | None:
    """Return the indices of the components to check, or None for all. `costs` has the elements of each.

    The `unusual` ones are always chosen, and the first and last if they fit. The rest change with each `turn`.
    """
    count = len(costs)
    if sum(costs) <= ELEMENTS and count <= 16 * _MOST_COMPONENTS:
        return None
    chosen = set(unusual)
    room, start = ELEMENTS, turn * 7919 % count
    for index in dict.fromkeys([count - 1, 0, *range(start, count), *range(start)]):
        if costs[index] <= room and len(chosen) < _MOST_COMPONENTS:
            chosen.add(index)
            room -= costs[index]
    if not any(costs[index] for index in chosen):  # each is larger than a part
        chosen.add(next((index for index in (*range(start, count), *range(start)) if costs[index]), 0))
    return sorted(chosen)


@dataclass
class SomeFeatures(Part):
    """Some of the last dim of a result, in every sequence, such as a few of a linear layer's output features.

    A weight's gradient is a sum over all sequences, so no part of the batch can show whether it is right.
    """

    chosen: torch.Tensor
    dims: Mapping[int, int]  # by an operand's id: its dim that matches the result's last

    @classmethod
    def of(cls, operands: Sequence[tuple[torch.Tensor, int]], rows: int, turn: int) -> "SomeFeatures":
        """Choose evenly spaced features. `operands` pairs each tensor with its feature dim; `rows` is the result's."""
        count = max(dense_of(tensor).shape[dim] for tensor, dim in operands)
        largest = max(rows, *(dense_of(tensor).numel() // max(count, 1) for tensor, _ in operands), 1)
        step = max(math.ceil(count / max(ELEMENTS // largest, _FEWEST_FEATURES)), 1)
        chosen = sorted({0, count - 1, *range(turn % step, count, step)}) if count else []
        return cls(torch.tensor(chosen, dtype=torch.int64), {id(tensor): dim for tensor, dim in operands})

    def _cut(self, value: Any, dim: int) -> Any:
        if isinstance(value, Components):
            return value.like(self._cut(each, dim) for each in value)
        return value.index_select(dim, self.chosen.to(value.device))

    def operand(self, key: int, whole: Copy) -> Copy:
        if key not in self.dims:
            return whole
        cut = self._cut(dense_of(whole), self.dims[key])
        return replace(whole, values=cut) if isinstance(whole, JaggedCopy) else cut

    def result(self, value: Any) -> Any:
        return self._cut(value, -1)

    def gradient(self, key: int, value: Any) -> Any:
        return self._cut(value, self.dims[key])

    def locate(self, path: Path, index: Index, cut: Any) -> tuple[Path, Index]:
        dims = [dim for dim in self.dims.values() if path[0] == "gradient" and -len(index) <= dim < len(index)]
        dim = next((each for each in dims if dense_of(cut).shape[each] == len(self.chosen)), -1) % len(index)
        return path, (*index[:dim], int(self.chosen[index[dim]]), *index[dim + 1 :])


def _fingerprint(dense: torch.Tensor) -> torch.Tensor:
    """Return a copy of a few elements of a large tensor, by which a later change can probably be noticed."""
    positions = torch.from_numpy(windows(dense.numel(), ELEMENTS // 16))
    return Windows({dense.shape: positions}).result(dense)


@dataclass
class Copier:
    """Copies the part of each of a call's tensors once, however often the tensor is passed.

    A large tensor that the call only reads, such as an embedding table, is borrowed and not copied.
    """

    part: Part
    written: Collection[int] | None = None  # the ids of the tensors that the call writes; None if that isn't known
    pairs: dict[int, tuple[torch.Tensor, Copy]] = field(default_factory=dict)  # by the id of the program's tensor
    borrowed: dict[int, torch.Tensor] = field(default_factory=dict)  # by the id of the `Copy`: its fingerprint

    def copy(self, value: Any) -> Any:
        return mapped(self._one, value)

    def _viewed(self, tensor: torch.Tensor) -> tuple[Copy, Copy]:
        whole = JaggedCopy.viewing(tensor) if torch_private.is_jagged(tensor) else tensor.detach()
        return whole, self.part.operand(id(tensor), whole)

    def _one(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self.pairs:
            require_data(value)
            whole, copy = self._viewed(value)
            is_only_read = self.written is not None and id(value) not in self.written
            if copy is whole and is_only_read and dense_of(whole).numel() > ELEMENTS:
                self.borrowed[id(copy)] = _fingerprint(dense_of(copy))
            elif copy is whole:
                dense = strided_copy(dense_of(whole))
                copy = replace(whole, values=dense) if isinstance(whole, JaggedCopy) else dense
            self.pairs[id(value)] = value, copy
        return self.pairs[id(value)][1]

    def has_changed(self, tensor: torch.Tensor) -> bool:
        """Whether the checked part of one of the program's tensors differs from what it was before the call."""
        copy = self.pairs[id(tensor)][1]
        if id(copy) in self.borrowed:
            return not is_intact(copy, self.borrowed[id(copy)])
        now, before = dense_of(self._viewed(tensor)[1]), dense_of(copy)
        return now.shape != before.shape or not same_bytes(now, before)


def is_intact(borrowed: Copy, fingerprint: torch.Tensor) -> bool:
    """Whether a borrowed tensor still has its memory, and some of its elements are still what they were."""
    dense = dense_of(borrowed)
    return dense.untyped_storage().nbytes() > 0 and same_bytes(_fingerprint(dense), fingerprint)
