"""Lays operands out in flat buffers, with guard elements around and between their tensors."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from opdb import torch_private
from opdb.dtypes import DTYPES
from opdb.recipes import Dense, Jagged, Shape, Values
from opdb.values import draw, filler

GUARD = 16  # elements; a multiple of every vector width, so a tensor is aligned unless its recipe says otherwise
_CACHE_BYTES = 32 << 20
_SLOT_BYTES = 600  # what Python needs to describe one tensor, and to lend it
_MOST_ELEMENTS_LENT = 2048


class Slot(NamedTuple):
    """One tensor's place in a buffer."""

    shape: Shape
    strides: Shape
    offset: int
    layout: str = "contiguous"

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        tensor = buffer.as_strided(self.shape, self.strides, self.offset)
        if self.layout == "conjugate":
            return tensor.conj()
        return torch_private.negative_view(tensor) if self.layout == "negative" else tensor

    def once(self) -> "Slot":
        """Without the repeats of an expanded dim, so that it can be written."""
        sizes = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(size if stride else min(size, 1) for size, stride in sizes))

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


@dataclass
class Block:
    """A buffer as it is before the call. Shared between samples, so never written."""

    pristine: torch.Tensor
    slots: list[Slot]
    live: list[Slot]  # the memory that an in-place op may write: a jagged buffer's components, without its holes
    _lent: dict[torch.dtype, tuple[torch.Tensor, list[torch.Tensor]]] = field(default_factory=dict, init=False)

    def lend(self, dtype: torch.dtype) -> list[torch.Tensor]:
        """Its tensors in a dtype, for a reference to read. They are made anew if a borrower wrote to them."""
        copy, tensors = self._lent.get(dtype, (None, []))
        if copy is None or torch_private.version(copy):
            copy = self.pristine.to(dtype, copy=True).data
            # Negating after the conversion would make -0.0 of an integer's 0.
            tensors = [
                slot.view(self.pristine).resolve_neg().to(dtype) if slot.layout == "negative" else slot.view(copy)
                for slot in self.slots
            ]
            if self._is_small:
                self._lent[dtype] = copy, tensors
        return list(tensors)

    @property
    def _is_small(self) -> bool:
        return len(self.pristine) <= _MOST_ELEMENTS_LENT

    @cached_property
    def guards(self) -> torch.Tensor:
        mask = torch.ones(len(self.pristine), dtype=torch.bool)
        for slot in self.live:
            mask.as_strided(slot.once().shape, slot.strides, slot.offset).fill_(False)
        return mask

    @property
    def weight(self) -> int:
        copies = 4 if self._is_small else 1
        return copies * self.pristine.nbytes + len(self.pristine) + _SLOT_BYTES * len(self.live)


class Draw(NamedTuple):
    """What decides an operand's numbers, besides its recipe."""

    dtype: str
    kind: str
    seed: tuple[int, ...]

    def elements(self, values: Values, shapes: Sequence[Shape]) -> tuple[torch.Tensor, ...]:
        sizes = [math.prod(shape) for shape in shapes]
        return draw(values, self.kind, DTYPES[self.dtype], sizes, self.seed).split(sizes) if sizes else ()


def _strides(shape: Shape, outermost_first: Sequence[int], step: int = 1) -> Shape:
    strides = [0] * len(shape)
    for dim in reversed(outermost_first):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def strides_for(shape: Shape, layout: str) -> Shape:
    dims = list(range(len(shape)))
    if layout == "transposed":
        return _strides(shape, dims[::-1])
    if layout == "channels-last" and len(shape) >= 3:
        return _strides(shape, [0, *dims[2:], 1])
    if layout == "expanded" and shape:
        return (0, *_strides(shape[1:], dims[:-1]))
    return _strides(shape, dims, 2 if layout == "strided" else 1)


def _with_guard(end: int) -> int:
    return -(-end // GUARD) * GUARD + GUARD


def dense_block(items: Sequence[Dense], how: Draw) -> Block:
    """Tensors of one dtype in one buffer."""
    slots = []
    end = GUARD
    for item in items:
        slots.append(Slot(item.shape, strides_for(item.shape, item.layout), end + item.offset, item.layout))
        end = _with_guard(slots[-1].end)
    buffer = filler(DTYPES[how.dtype], end, poison=False)
    writable = [slot.once() if slot.layout == "expanded" else slot for slot in slots]
    values = items[0].values if items else Values()
    for slot, elements in zip(writable, how.elements(values, [slot.shape for slot in writable]), strict=True):
        slot.view(buffer).copy_(elements.view(slot.shape))
    return Block(buffer, slots, slots)


def component_block(operand: Jagged, how: Draw) -> Block:
    """A jagged operand's components as plain tensors: the source that its buffer is filled from."""
    return dense_block([Dense(shape, values=operand.values) for shape in operand.shapes], how)


def jagged_block(operand: Jagged, components: Block, *, poison: bool) -> Block:
    offsets, row_dim = operand.ragged.offsets, operand.ragged_dim - 1
    shape = operand.shape_with(offsets[-1])
    if operand.layout == "transposed":
        order = list(range(len(shape)))
        order[0], order[row_dim] = row_dim, 0
        whole = Slot(shape, _strides(shape, order), GUARD)
    else:
        whole = Slot(shape, strides_for(shape, operand.layout), GUARD)
    buffer = filler(components.pristine.dtype, _with_guard(whole.end), poison=poison)
    live = [
        Slot(source.shape, whole.strides, GUARD + start * whole.strides[row_dim])
        for source, start in zip(components.slots, offsets, strict=False)
    ]
    for slot, source in zip(live, components.slots, strict=True):
        slot.view(buffer).copy_(source.view(components.pristine))
    return Block(buffer, [whole], live)


def split_block(block: Block) -> list[Block]:
    """The same tensors, each in a buffer of its own."""
    blocks = []
    for slot in block.slots:
        start = slot.offset // GUARD * GUARD - GUARD
        own = [slot._replace(offset=slot.offset - start)]
        blocks.append(replace(block, pristine=block.pristine[start : _with_guard(slot.end)], slots=own, live=own))
    return blocks


class BlockCache:
    """The most recently used blocks, up to a size. Ops of one family draw the same operands."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[list[Block], int]] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable, make: Callable[[], list[Block]]) -> list[Block]:
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
            return entry[0]
        with torch.inference_mode(False):
            blocks = make()
        weight = sum(block.weight + 2 * _SLOT_BYTES for block in blocks)
        if weight <= _CACHE_BYTES // 4:
            self._entries[key] = blocks, weight
            self._bytes += weight
            while self._bytes > _CACHE_BYTES:
                self._bytes -= self._entries.popitem(last=False)[1][1]
        return blocks
