"""Private copies of a program's operands, whole or in part, and a reference's operands made from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from operator import add, sub
from typing import Any

import torch

from opdb.comparison.compare import same_bytes
from opdb.model.recipes import Jagged, Ragged
from opdb.runtime import torch_hooks, torch_private
from opdb.runtime.errors import Unchecked
from opdb.tensors.builder import Stored
from reference_impls.components import Components

Convert = Callable[[torch.Tensor], torch.Tensor]


def tensors_in(value: Any) -> Iterator[Any]:
    """Also copies of jagged ones, and `Components`, each as one."""
    if isinstance(value, torch.Tensor | JaggedCopy | Components):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """The same nesting of lists, tuples and dicts, with the function applied to what they hold."""
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, Components):
        items = [mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def dense_of(tensor: Any) -> torch.Tensor:
    """Itself, or its buffer."""
    if isinstance(tensor, JaggedCopy):
        return tensor.values
    return torch_private.jagged_parts(tensor).values if torch_private.is_jagged(tensor) else tensor


def require_data(tensor: torch.Tensor) -> None:
    dense = dense_of(tensor)
    if type(dense) not in (torch.Tensor, torch.nn.Parameter) or dense.is_nested or dense.layout != torch.strided:
        raise Unchecked("no reference for a sparse tensor or a subclass")
    if dense.is_meta or torch_hooks.is_transformed(dense):
        raise Unchecked("a tensor has no data, or is inside torch.func")


def spans_of(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """A jagged tensor's offsets and lengths."""
    parts = torch_private.jagged_parts(tensor)
    offsets = parts.offsets.tolist()
    return offsets, list(map(sub, offsets[1:], offsets)) if parts.lengths is None else parts.lengths.tolist()


def strided_copy(tensor: torch.Tensor) -> torch.Tensor:
    """It keeps the gaps between elements, if they are few: some bugs read them."""
    tensor = tensor.detach()
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and tensor.numel() < span <= 4 * tensor.numel() and not tensor.is_conj() and not tensor.is_neg():
        return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
    return tensor.clone()


@dataclass(eq=False)
class JaggedCopy:
    values: torch.Tensor
    offsets: list[int]
    lengths: list[int]
    ragged_dim: int
    has_lengths: bool
    cached: tuple[int | None, int | None]  # the shortest and the longest length
    is_view: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, chosen: Sequence[int] | None = None) -> "JaggedCopy":
        parts, (offsets, lengths) = torch_private.jagged_parts(tensor), spans_of(tensor)
        if not lengths:
            raise Unchecked("no reference for a batch of no components")
        values, rows = parts.values.detach(), parts.ragged_dim - 1
        if chosen is None:
            values = strided_copy(values)
        else:
            values = torch.cat([values.narrow(rows, offsets[index], lengths[index]) for index in chosen], rows)
            lengths = [lengths[index] for index in chosen]
            offsets = list(accumulate(lengths, initial=0))
        cached, is_view = (parts.min_length, parts.max_length), torch_private.view_base(tensor) is not None
        return cls(values, offsets, lengths, parts.ragged_dim, parts.lengths is not None, cached, is_view)

    def pieces(self, values: torch.Tensor) -> list[torch.Tensor]:
        """The components of a buffer like its own."""
        rows = self.ragged_dim - 1
        if not any(self.unused_lengths):
            return list(values.split_with_sizes(self.lengths, rows))
        return [values.narrow(rows, *span) for span in zip(self.offsets, self.lengths, strict=False)]

    @cached_property
    def unused_lengths(self) -> list[int]:
        """Of the rows before each component, and after the last. One is negative where components overlap."""
        starts = [*self.offsets[: len(self.lengths)], self.values.shape[self.ragged_dim - 1]]
        return list(map(sub, starts, [0, *map(add, self.offsets, self.lengths)]))

    def unused(self, values: torch.Tensor) -> list[torch.Tensor]:
        rows = self.ragged_dim - 1
        if not any(self.unused_lengths):
            return [values.narrow(rows, 0, 0)] * len(self.unused_lengths)
        ends = [0, *map(add, self.offsets, self.lengths)]
        return [values.narrow(rows, end, max(count, 0)) for end, count in zip(ends, self.unused_lengths, strict=True)]

    @cached_property
    def recipe(self) -> Jagged:
        shortest, longest = (each is not None for each in self.cached)
        cache = "both" if shortest and longest else "min" if shortest else "max" if longest else "none"
        gaps = tuple(self.unused_lengths[1:]) if self.has_lengths or self.unused_lengths[-1] else None
        regular = tuple(size for dim, size in enumerate(self.values.shape, 1) if dim != self.ragged_dim)
        is_dense = self.values.movedim(self.ragged_dim - 1, 0).is_contiguous() or self.values.is_contiguous()
        ragged = Ragged(tuple(self.lengths), gaps, self.offsets[0], cache=cache)
        layout = "contiguous" if is_dense else "strided"
        return Jagged(ragged, regular, self.ragged_dim, layout, dtype_of(self), view=self.is_view)

    def stored(self, components: Sequence[torch.Tensor], values: torch.Tensor) -> Stored:
        stored = Stored(components, self.ragged_dim)
        stored.recipe, stored.unused = self.recipe, self.unused(values)
        return stored


Copy = torch.Tensor | JaggedCopy


def dtype_of(tensor: Any) -> str:
    return str(dense_of(tensor).dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Part:
    """Some of a call's components, or some items of its lists."""

    chosen: tuple[int, ...]
    count: int  # of all
    batched_rank: int | None = None  # of the dense operands that have a row for each component; None for lists

    def of_lists(self, value: Any) -> Any:
        if self.batched_rank is not None or not isinstance(value, list | tuple) or len(value) != self.count:
            return value
        return [value[index] for index in self.chosen]

    def is_batched(self, dense: torch.Tensor) -> bool:
        return dense.dim() == self.batched_rank and len(dense) == self.count

    def of_result(self, value: Any) -> Any:
        """Of a result or a gradient, whose jagged tensors are components."""
        if self.batched_rank is None or not isinstance(value, Components | torch.Tensor):
            return value
        if len(value) != self.count:
            raise Unchecked("too large")
        if isinstance(value, Components):
            return value.like(value[index] for index in self.chosen)
        return value[list(self.chosen)]


@dataclass
class Copier:
    """Copies each of a call's tensors once, however often it is passed."""

    part: Part | None = None
    pairs: dict[int, tuple[torch.Tensor, Copy]] = field(default_factory=dict)  # by the id of the program's tensor

    def copy(self, value: Any) -> Any:
        return mapped(self._one, value)

    def _one(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self.pairs:
            require_data(value)
            self.pairs[id(value)] = value, self._fresh(value)
        return self.pairs[id(value)][1]

    def _fresh(self, tensor: torch.Tensor) -> Copy:
        part = self.part
        if torch_private.is_jagged(tensor):
            return JaggedCopy.of(tensor, part.chosen if part else None)
        return part.of_result(tensor.detach()) if part and part.is_batched(tensor) else strided_copy(tensor)

    def has_changed(self, tensor: torch.Tensor) -> bool:
        before = dense_of(self.pairs[id(tensor)][1])
        now = dense_of(tensor if self.part is None else self._fresh(tensor))
        return now.shape != before.shape or not same_bytes(now, before)
