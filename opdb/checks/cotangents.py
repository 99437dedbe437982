"""Makes the random output gradients (cotangents) for a backward pass.

The op and its reference get the same numbers, in the memory layout that the sample picks.
"""

from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from opdb.model.recipes import CLEAN_GRADIENT, POSITIVE_GRADIENT, Shape, Values
from opdb.model.sample import Sample
from opdb.runtime import torch_private
from opdb.runtime.dtypes import as_bits, carries_gradients, from_bits
from opdb.tensors.memory import GUARD, Slot, strides_for
from opdb.tensors.reference_modes import ReferenceMode
from opdb.tensors.values import draw, filler

# Output gradients repeat a pool of this many random numbers. It is a prime, so that no tile size lines up with it.
_POOL = 8191
_DOMAINS = {"positive": (0.5, 2), "ones": (1, 1)}  # by the sample's `cotangent` pick


class Sent(NamedTuple):
    """The outputs and output gradients to give to one backward pass."""

    outputs: list[Any]  # the outputs that require a gradient
    cotangents: list[Any]  # the output gradient of each of those
    everything: list[Any]  # the output gradients of all float and complex outputs, whether they require one or not


@cache
def _pool(dtype: torch.dtype, seed: int, domain: tuple[float, float]) -> NDArray:
    return as_bits(draw(Values(domain=domain), "ordinary", dtype, [_POOL], (seed % 2**64, _POOL)))


def _swap_ends(sizes: Shape) -> Shape:
    return (sizes[-1], *sizes[1:-1], sizes[0]) if len(sizes) > 1 else sizes


@lru_cache(maxsize=1024)
def _lay_out(shapes: tuple[Shape, ...], layout: str, start: int) -> tuple[list[Slot], int]:
    """Return where tensors of these shapes lie in one buffer, from `start` on, and how long the buffer has to be."""
    if layout == "expanded":  # what `sum().backward()` sends
        return [Slot(shape, (0,) * len(shape), start) for shape in shapes], start + 1
    slots = []
    for shape in shapes:
        if layout == "transposed":
            slots.append(Slot(shape, _swap_ends(strides_for(_swap_ends(shape), "contiguous")), start))
        else:
            slots.append(Slot(shape, strides_for(shape, layout), start))
        start = -(-slots[-1].end // GUARD) * GUARD
    return slots, start


@dataclass(slots=True)
class Cotangents:
    """The output gradients of one backward pass. There is one for each dense tensor in the reference's result."""

    sample: Sample
    layout: str
    dtypes: list[torch.dtype]
    slots: list[Slot]  # where each of them lies in the buffer
    length: int  # of that buffer, in elements
    # If only one sequence is to get an infinite output gradient: for each slot, a mask of that sequence's elements.
    infinite: list[torch.Tensor] | None = None
    _sent: list[tuple[torch.Tensor, bytes]] = field(default_factory=list)  # the op's buffers, and what they held

    @classmethod
    def like(cls, outputs: list[torch.Tensor], sample: Sample, number: int) -> "Cotangents":
        """Return output gradients for the reference's `outputs`. Each pass has its own `number` and values."""
        usual = "positive" if POSITIVE_GRADIENT in sample.call.labels else "contiguous"
        layout = sample.check_picks.get("cotangent", usual)
        slots, length = _lay_out(tuple([output.shape for output in outputs]), layout, 7 * GUARD * number)
        return cls(sample, layout, [output.dtype for output in outputs], slots, length)

    def _numbers(self, dtype: torch.dtype) -> NDArray:
        """Return a new buffer that holds the values of all slots."""
        pool = _pool(dtype, self.sample.seed, _DOMAINS.get(self.layout, (-2, 2)))
        numbers = pool[: self.length].copy() if self.length <= _POOL else np.resize(pool, self.length)
        if self.infinite is not None:
            for slot, mask in zip(self.slots, self.infinite, strict=True):
                slot.view(from_bits(numbers, dtype)).masked_fill_(mask.cpu(), torch.inf)
        elif self.layout == "infinite":  # only some are, so that it shows if they spread to other gradients
            from_bits(numbers, dtype)[: self.length // 3 + 1 : 5] = torch.inf
        return numbers

    def _buffer(self, bits: NDArray, dtype: torch.dtype, device: torch.device, *, watched: bool) -> torch.Tensor:
        buffer = from_bits(bits, dtype).to(device)
        if watched:
            self._sent.append((buffer, bits.tobytes()))
        return buffer

    def were_changed(self) -> bool:
        """Whether the op's backward pass has written to its output gradients, which it should only read."""
        return any(as_bits(buffer.cpu()).tobytes() != before for buffer, before in self._sent)

    def _jagged(self, output: torch.Tensor, components: list[Slot], *, tracked: bool) -> torch.Tensor:
        """Return a jagged output gradient with the structure of `output`, and the values of the slots `components`.

        Rows that belong to no component are usually filled with poison, so that it shows if the backward pass reads
        them.
        """
        parts = torch_private.jagged_parts(output)
        like, row_dim = parts.values, parts.ragged_dim - 1
        numbers = self._numbers(like.dtype)
        if self.layout == "expanded":
            whole, bits = Slot(like.shape, components[0].strides, components[0].offset), numbers
        else:
            [whole], length = _lay_out((like.shape,), self.layout, 0)
            is_clean = CLEAN_GRADIENT in self.sample.call.labels
            bits = np.zeros(length, numbers.dtype) if is_clean else filler(like.dtype, length, poison=True)
            for start, slot in zip(parts.offsets.tolist(), components, strict=False):
                if 0 not in slot.shape:
                    rows = Slot(slot.shape, whole.strides, start * whole.strides[row_dim])
                    rows.array(bits)[...] = slot.array(numbers)
        values = whole.view(self._buffer(bits, like.dtype, like.device, watched=True))
        cotangent = torch_private.with_values(output, values, requires_grad=tracked)
        if torch_private.jagged_shape(cotangent) != torch_private.jagged_shape(output):
            raise RuntimeError("the result's shape is not that of its own buffer and offsets")
        return cotangent

    def send(self, outputs: list[torch.Tensor], mode: ReferenceMode | None = None, *, tracked: bool = False) -> Sent:
        """Return the output gradients for `outputs`, as tensors on their devices.

        `mode` is None for the op's outputs, and otherwise says which run of the reference gave them. With `tracked`,
        the output gradients require gradients themselves, for a second derivative.
        """
        sent, start = Sent([], [], []), 0
        buffers: dict[tuple[torch.dtype, torch.device], torch.Tensor] = {}
        with torch_private.without_torch_function():
            attributes = [(output.requires_grad, output.device) for output in outputs]
        for output, (is_needed, device) in zip(outputs, attributes, strict=True):
            is_jagged = torch_private.is_jagged(output)
            first, start = start, start + (torch_private.jagged_shape(output)[0] if is_jagged else 1)
            if first == start or not carries_gradients(self.dtypes[first]):
                continue
            if is_jagged:
                cotangent = self._jagged(output, self.slots[first:start], tracked=tracked)
            else:
                key = dtype, _ = self.dtypes[first], device
                if key not in buffers:
                    buffers[key] = self._buffer(self._numbers(dtype), dtype, device, watched=mode is None)
                cotangent = self.slots[first].view(buffers[key])
                if mode is not None and mode.wide:
                    cotangent = mode.convert(cotangent)
                if tracked:
                    cotangent = cotangent.data.requires_grad_()
            sent.everything.append(cotangent)
            if is_needed:
                sent.outputs.append(output)
                sent.cotangents.append(cotangent)
        return sent
