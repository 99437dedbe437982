"""Lays operands out in flat buffers, with guard elements around and between their tensors."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, cycle
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from opdb.model.recipes import Dense, Jagged, Shape, TensorList, Values
from opdb.runtime import torch_private
from opdb.runtime.dtypes import as_bits, from_bits
from opdb.tensors.values import draw, filler

GUARD = 16  # elements; a multiple of every vector width, so a tensor is aligned unless its recipe says otherwise
_CACHE_BYTES = 32 << 20
_SLOT_BYTES = 600  # what Python needs to describe one tensor, and to keep a view of it
_MOST_ELEMENTS_KEPT = 2048
_LAZY = ("conjugate", "negative")  # the layouts whose elements differ from what is in memory


class Slot(NamedTuple):
    """One tensor's place in a buffer."""

    shape: Shape
    strides: Shape
    offset: int
    layout: str = "contiguous"

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        shape, strides, offset, layout = self
        tensor = buffer.as_strided(shape, strides, offset)
        if layout == "conjugate":
            return tensor.conj()
        return torch_private.negative_view(tensor) if layout == "negative" else tensor

    def array(self, buffer: NDArray) -> NDArray:
        """NumPy makes and copies small views several times faster than torch."""
        steps = [stride * buffer.itemsize for stride in self.strides]
        return np.ndarray(self.shape, buffer.dtype, buffer, self.offset * buffer.itemsize, steps)

    def once(self) -> "Slot":
        """Without the repeats of an expanded dim, so that it can be written."""
        sizes = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(size if stride else min(size, 1) for size, stride in sizes))

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


@dataclass(slots=True)
class Block:
    """A buffer as it is before the call. Shared between samples, so never written."""

    pristine: torch.Tensor
    bits: NDArray  # the same memory
    slots: Sequence[Slot]
    live: Sequence[Slot]  # the memory that an in-place op may write: a jagged buffer's components, without its holes
    _kept: dict[Hashable, tuple[torch.Tensor, list[torch.Tensor]]] = field(default_factory=dict, init=False)
    _guards: NDArray[np.bool_] | None = field(default=None, init=False)

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """Its tensors in a copy of the buffer."""
        strided = buffer.as_strided
        return [slot.view(buffer) if slot.layout in _LAZY else strided(*slot[:3]) for slot in self.slots]

    def views_in(self, dtype: torch.dtype, *, tracked: bool = False, shared: bool = True) -> list[torch.Tensor]:
        """Its tensors in a dtype. Those that are `shared` serve later samples too, so they may only be read."""
        kept = self._kept.get((dtype, tracked)) if shared else None
        if kept is None or torch_private.version(kept[0]):
            copy = self.pristine.to(dtype=dtype, copy=True).data
            tensors = self.views(copy)
            for index, slot in enumerate(self.slots):
                if slot.layout == "negative":  # negating after the conversion would make -0.0 of an integer's 0
                    tensors[index] = slot.view(self.pristine).resolve_neg().to(dtype)
            kept = copy, [tensor.detach().requires_grad_() for tensor in tensors] if tracked else tensors
            if shared and len(self.bits) <= _MOST_ELEMENTS_KEPT:
                self._kept[dtype, tracked] = kept
        return list(kept[1])

    @property
    def guards(self) -> NDArray[np.bool_]:
        if self._guards is None:
            self._guards = np.ones(len(self.bits), dtype=bool)
            for slot in self.live:
                if 0 not in slot.shape:
                    slot.array(self._guards)[...] = False
        return self._guards

    def regions(self) -> dict[str, NDArray[np.bool_]]:
        """The guards by where they lie: in rows of no component, between a tensor's elements, or outside any tensor."""
        in_buffer, in_span = np.zeros((2, len(self.bits)), dtype=bool)
        for slot in self.slots:
            if 0 not in slot.shape:
                slot.array(in_buffer)[...] = in_span[slot.offset : slot.end] = True
        return {"outside": ~in_span, "gaps": in_span & ~in_buffer, "unused-rows": in_buffer & self.guards}

    @property
    def weight(self) -> int:
        copies = 4 if len(self.bits) <= _MOST_ELEMENTS_KEPT else 1
        return copies * self.bits.nbytes + len(self.bits) + _SLOT_BYTES * (len(self.slots) + 2)


class Draw(NamedTuple):
    """What decides an operand's numbers, besides its recipe."""

    dtype: str
    kind: str
    seed: tuple[int, ...]  # the sample's, the operand's position among those of its call, and that of a part of it

    @property
    def operand(self) -> int:
        return self.seed[1]

    @property
    def torch_dtype(self) -> torch.dtype:
        """Not always one of the twelve: an `out=` argument can be complex32."""
        return getattr(torch, self.dtype)

    def elements(self, values: Values, sizes: Sequence[int]) -> torch.Tensor:
        return draw(values, self.kind, self.torch_dtype, sizes, self.seed)


def _strides(shape: Shape, outermost_first: Sequence[int], step: int = 1) -> Shape:
    strides = [0] * len(shape)
    for dim in reversed(outermost_first):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


@lru_cache(maxsize=1024)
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


@lru_cache(maxsize=256)
def _dense_slots(
    shapes: tuple[Shape, ...], layouts: tuple[str, ...], offsets: tuple[int, ...]
) -> tuple[list[Slot], list[Slot], list[int], int]:
    """The tensors' slots, the same without repeats, how many elements those have, and the length with guards."""
    slots = []
    end = GUARD
    for shape, layout, offset in zip(shapes, cycle(layouts), cycle(offsets), strict=False):
        slots.append(Slot(shape, strides_for(shape, layout), end + offset, layout))
        end = _with_guard(slots[-1].end)
    writable = [slot.once() if slot.layout == "expanded" else slot for slot in slots]
    return slots, writable, [math.prod(slot.shape) for slot in writable], end


def dense_block(operand: Dense | TensorList, how: Draw) -> Block:
    """Tensors of one dtype in one buffer."""
    if isinstance(operand, Dense):
        slots, writable, sizes, length = _dense_slots((operand.shape,), (operand.layout,), (operand.offset,))
    else:
        slots, writable, sizes, length = _dense_slots(operand.shapes, operand.layouts, operand.offsets)
    dtype = how.torch_dtype
    bits = filler(dtype, length, poison=False, operand=how.operand)
    buffer = from_bits(bits, dtype)
    elements = how.elements(operand.values, sizes)
    source, start = as_bits(elements), 0
    for slot, size in zip(writable, sizes, strict=True):
        if slot.layout in _LAZY:
            slot.view(buffer).copy_(elements[start : start + size].view(slot.shape))
        elif slot.strides == (1,):
            bits[slot.offset : slot.offset + size] = source[start : start + size]
        elif size:
            slot.array(bits)[...] = source[start : start + size].reshape(slot.shape)
        start += size
    return Block(buffer, bits, slots, slots)


@lru_cache(maxsize=1024)
def _packed(shapes: tuple[Shape, ...]) -> tuple[list[Slot], list[int]]:
    sizes = [math.prod(shape) for shape in shapes]
    starts = accumulate(sizes, initial=0)
    return [Slot(s, strides_for(s, "contiguous"), start) for s, start in zip(shapes, starts, strict=False)], sizes


def component_block(operand: Jagged, how: Draw) -> Block:
    """A jagged operand's components as dense tensors, end to end: the source that its buffer is filled from."""
    slots, sizes = _packed(operand.shapes)
    elements = how.elements(operand.values, sizes)
    return Block(elements, as_bits(elements), slots, slots)


@lru_cache(maxsize=1024)
def _jagged_slots(
    shapes: tuple[Shape, ...], offsets: tuple[int, ...], shape: Shape, row_dim: int, layout: str
) -> tuple[list[Slot], list[Slot], int]:
    """The buffer's slot, those of its components, and the length with guards."""
    if layout == "transposed":
        order = list(range(len(shape)))
        order[0], order[row_dim] = row_dim, 0
        whole = Slot(shape, _strides(shape, order), GUARD)
    else:
        whole = Slot(shape, strides_for(shape, layout), GUARD)
    step = whole.strides[row_dim]
    live = [Slot(each, whole.strides, GUARD + start * step) for each, start in zip(shapes, offsets, strict=False)]
    return [whole], live, _with_guard(whole.end)


def jagged_block(operand: Jagged, components: Block, *, poison: bool) -> Block:
    offsets, row_dim = operand.ragged.offsets, operand.ragged_dim - 1
    shape = operand.shape_with(offsets[-1])
    slots, live, length = _jagged_slots(operand.shapes, offsets, shape, row_dim, operand.layout)
    dtype, source = components.pristine.dtype, components.bits
    bits = filler(dtype, length, poison=poison)
    whole = slots[0].array(bits)
    if row_dim == 0 and whole.size == source.size:
        whole[...] = source.reshape(shape)
    else:
        before = (slice(None),) * row_dim
        for slot, start in zip(components.slots, offsets, strict=False):
            rows = whole[(*before, slice(start, start + slot.shape[row_dim]))]
            rows[...] = source[slot.offset : slot.offset + rows.size].reshape(slot.shape)
    return Block(from_bits(bits, dtype), bits, slots, live)


def split_block(block: Block) -> list[Block]:
    """The same tensors, each in a buffer of its own."""
    blocks = []
    for slot in block.slots:
        span = slice(slot.offset // GUARD * GUARD - GUARD, _with_guard(slot.end))
        own = [slot._replace(offset=slot.offset - span.start)]
        blocks.append(Block(block.pristine[span], block.bits[span], own, own))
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
        if torch.is_inference_mode_enabled():  # such tensors could not serve later calls outside it
            with torch.inference_mode(False):
                return self.get(key, make)
        blocks = make()
        weight = sum([block.weight for block in blocks])
        if weight <= _CACHE_BYTES // 4:
            self._entries[key] = blocks, weight
            self._bytes += weight
            while self._bytes > _CACHE_BYTES:
                self._bytes -= self._entries.popitem(last=False)[1][1]
        return blocks
