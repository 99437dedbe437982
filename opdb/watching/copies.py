"""Helpers that inspect and copy a watched program's tensors. A jagged one is held as a buffer with offsets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from operator import add, sub
from typing import Any

import torch

from opdb.model.recipes import Jagged, Ragged
from opdb.runtime import torch_hooks, torch_private
from opdb.runtime.dtypes import DTYPES, is_float8
from opdb.runtime.errors import Unchecked
from opdb.tensors.arguments import found_in
from opdb.tensors.builder import Stored
from reference_impls.components import Components


def tensors_in(value: Any) -> Iterator[Any]:
    """Return the tensors in nested lists, tuples and dicts. A `JaggedCopy` or `Components` counts as one."""
    return iter(found_in(value, (torch.Tensor, JaggedCopy, Components)))


def distinct_tensors(value: Any) -> list[Any]:
    """Return what `tensors_in` finds, with a tensor that occurs several times only once."""
    return list({id(each): each for each in tensors_in(value)}.values())


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Return the same nesting of lists, tuples and dicts, with the function applied to what they hold."""
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, Components):
        items = [mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def dense_of(tensor: Any) -> torch.Tensor:
    """Return the tensor that holds the elements: a jagged tensor's buffer, a DTensor's local shard, or else itself."""
    if isinstance(tensor, JaggedCopy):
        return tensor.values
    return torch_private.jagged_parts(tensor).values if torch_private.is_jagged(tensor) else torch_hooks.local(tensor)


def dtype_of(tensor: Any) -> str:
    return str(dense_of(tensor).dtype).removeprefix("torch.")


def lack_of_data(tensor: torch.Tensor) -> str | None:
    """Return why a tensor's elements can't be read and compared, or None if they can."""
    dense = dense_of(tensor)
    if type(dense) not in (torch.Tensor, torch.nn.Parameter) or dense.is_nested or dense.layout != torch.strided:
        return "no reference for a sparse tensor or a subclass"
    if dense.is_meta or torch_hooks.is_transformed(dense) or (dense.numel() and not dense.untyped_storage().nbytes()):
        return "a tensor has no data, or is inside torch.func"
    return None if dtype_of(dense) in DTYPES or is_float8(dense.dtype) else f"no reference for {dtype_of(dense)}"


def require_data(tensor: torch.Tensor) -> None:
    if lack := lack_of_data(tensor):
        raise Unchecked(lack)


def spans_of(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """Return a jagged tensor's offsets and lengths."""
    parts = torch_private.jagged_parts(tensor)
    offsets = parts.offsets.tolist()
    return offsets, list(map(sub, offsets[1:], offsets)) if parts.lengths is None else parts.lengths.tolist()


def strided_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy that also has the gaps between the elements, if they are few, since some bugs read them."""
    tensor = tensor.detach()
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and tensor.numel() < span <= 4 * tensor.numel() and not tensor.is_conj() and not tensor.is_neg():
        return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
    return tensor.clone()


@dataclass(eq=False)
class JaggedCopy:
    """A jagged tensor as a dense buffer and plain lists, so that reading it runs none of the jagged ops under test."""

    values: torch.Tensor
    offsets: list[int]
    lengths: list[int]
    ragged_dim: int
    has_lengths: bool
    cached: tuple[int | None, int | None]  # the shortest and the longest length, where the tensor has cached them
    is_view: bool
    bit: str | None = None  # "conjugate" or "negative", if the program's buffer has that bit, which a copy loses

    @classmethod
    def viewing(cls, tensor: torch.Tensor) -> "JaggedCopy":
        """Return a `JaggedCopy` of `tensor` that shares its buffer, and so copies no element yet."""
        parts, (offsets, lengths) = torch_private.jagged_parts(tensor), spans_of(tensor)
        if not lengths:
            raise Unchecked("no reference for a batch of no components")
        cached, is_view = (parts.min_length, parts.max_length), torch_private.view_base(tensor) is not None
        has_lengths = parts.lengths is not None
        bit = "conjugate" if parts.values.is_conj() else "negative" if parts.values.is_neg() else None
        return cls(parts.values.detach(), offsets, lengths, parts.ragged_dim, has_lengths, cached, is_view, bit)

    def only(self, chosen: Sequence[int]) -> "JaggedCopy":
        """Return a copy of some components. Each keeps the unused rows after it, since some bugs read those."""
        rows, unused = self.ragged_dim - 1, [max(count, 0) for count in self.unused_lengths]
        sizes = [self.lengths[index] + unused[index + 1] for index in chosen]
        pieces = [self.values.narrow(rows, self.offsets[i], size) for i, size in zip(chosen, sizes, strict=True)]
        values = torch.cat([self.values.narrow(rows, 0, unused[0]), *pieces], rows)
        offsets, lengths = list(accumulate(sizes, initial=unused[0])), [self.lengths[index] for index in chosen]
        return replace(self, values=values, offsets=offsets, lengths=lengths)

    def pieces(self, values: torch.Tensor) -> list[torch.Tensor]:
        """Split `values`, which is laid out like this tensor's buffer, into the components."""
        rows = self.ragged_dim - 1
        if not any(self.unused_lengths):
            return list(values.split_with_sizes(self.lengths, rows))
        return [values.narrow(rows, *span) for span in zip(self.offsets, self.lengths, strict=False)]

    @cached_property
    def unused_lengths(self) -> list[int]:
        """How many rows lie before each component, and after the last. One is negative where components overlap."""
        starts = [*self.offsets[: len(self.lengths)], self.values.shape[self.ragged_dim - 1]]
        return list(map(sub, starts, [0, *map(add, self.offsets, self.lengths)]))

    def unused(self, values: torch.Tensor) -> list[torch.Tensor]:
        """Return the rows of `values` that belong to no component: those before each one, and after the last."""
        rows = self.ragged_dim - 1
        if not any(self.unused_lengths):
            return [values.narrow(rows, 0, 0)] * len(self.unused_lengths)
        ends = [0, *map(add, self.offsets, self.lengths)]
        return [values.narrow(rows, end, max(count, 0)) for end, count in zip(ends, self.unused_lengths, strict=True)]

    @cached_property
    def recipe(self) -> Jagged:
        """The tensor as a sample would describe it, which gives it a sample's tags."""
        shortest, longest = (each is not None for each in self.cached)
        cache = "both" if shortest and longest else "min" if shortest else "max" if longest else "none"
        gaps = tuple(self.unused_lengths[1:]) if self.has_lengths or self.unused_lengths[-1] else None
        regular = tuple(size for dim, size in enumerate(self.values.shape, 1) if dim != self.ragged_dim)
        is_dense = self.values.is_contiguous() or self.values.movedim(self.ragged_dim - 1, 0).is_contiguous()
        ragged = Ragged(tuple(self.lengths), gaps, self.offsets[0], cache=cache)
        layout = "contiguous" if is_dense else "strided"
        return Jagged(ragged, regular, self.ragged_dim, layout, dtype_of(self), view=self.is_view)

    def stored(self, components: Sequence[torch.Tensor], values: torch.Tensor) -> Stored:
        """Wrap the components of the buffer `values` for a reference, with the unused rows that some bugs read."""
        stored = Stored(components, self.ragged_dim)
        stored.recipe, stored.unused = self.recipe, self.unused(values)
        return stored


Copy = torch.Tensor | JaggedCopy
