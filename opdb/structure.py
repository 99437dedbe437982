"""Pairs a result's tensors with the expected ones, and checks everything about them but their values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from operator import add, attrgetter, sub
from typing import Any

import torch

from opdb import torch_private
from reference_impls.components import Components


class Malformed(Exception):
    """A result has the wrong type, dtype, shape, device or ragged structure."""


Path = tuple[Any, ...]  # indices and words that lead to a tensor
_SEQUENCES = (list, tuple)
_TYPE, _SHAPE = attrgetter("dtype", "device"), attrgetter("shape")


def describe(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f" {step}" for step in path).strip()


def components_of(tensor: torch.Tensor, path: Path = ("result",)) -> Components:
    """Reads a jagged tensor's buffer directly: `unbind` is itself under test."""
    parts = torch_private.jagged_parts(tensor)
    values, row_dim = parts.values.detach() if parts.values.requires_grad else parts.values, parts.ragged_dim - 1
    if parts.offsets.device != values.device:
        raise Malformed(f"{describe(path)} has values on {values.device} and offsets on {parts.offsets.device}")
    offsets = parts.offsets.tolist()
    lengths = list(map(sub, offsets[1:], offsets)) if parts.lengths is None else parts.lengths.tolist()
    if not lengths:
        return Components([], parts.ragged_dim)
    rows, ends = values.shape[row_dim], list(map(add, offsets, lengths))
    if min(lengths) < 0 or min(offsets[: len(lengths)]) < 0 or max(ends) > rows:
        raise Malformed(f"{describe(path)} has offsets {offsets} and lengths {lengths}, but only {rows} rows")
    for cached, extreme in ((parts.min_length, min), (parts.max_length, max)):
        if cached is not None and cached != extreme(lengths):
            raise Malformed(f"{describe(path)} caches a {extreme.__name__} length of {cached}, but has {lengths}")
    if [0, *ends] == offsets and ends[-1] == rows:
        return Components(values.split_with_sizes(lengths, row_dim), parts.ragged_dim)
    return Components(map(values.narrow, repeat(row_dim), offsets, lengths), parts.ragged_dim)


def to_plain(value: Any, path: Path = ("result",)) -> Any:
    """The same result with every jagged tensor as its components."""
    if torch_private.is_jagged(value):
        return components_of(value, path)
    if isinstance(value, _SEQUENCES) and not isinstance(value, Components):
        return [item if type(item) is torch.Tensor else to_plain(item, (*path, i)) for i, item in enumerate(value)]
    return value


def _all_tensors(items: Sequence[Any]) -> bool:
    """Of no subclass."""
    return list(map(type, items)).count(torch.Tensor) == len(items)


def leaves(value: Any) -> list[torch.Tensor]:
    """The tensors in a result, in order. Python numbers count as tensors without dims."""
    if isinstance(value, _SEQUENCES):
        return list(value) if _all_tensors(value) else [leaf for item in value for leaf in leaves(item)]
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):  # what `Op.observe` found, by name
        return leaves(list(value.values()))
    return [] if value is None else [_number(value)]


def _number(value: bool | int | float | complex) -> torch.Tensor:
    dtypes = {float: torch.float64, complex: torch.complex128}
    return torch.tensor(value, dtype=dtypes.get(type(value)))


def _kind(value: Any) -> str:
    if isinstance(value, Components):
        return f"a jagged tensor of {len(value)} components"
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"a sequence of {len(value)}" if isinstance(value, _SEQUENCES) else repr(value)


@dataclass(slots=True)
class Pairs:
    """A result's tensors beside the expected ones, whose dtypes, devices and shapes they have."""

    got: list[torch.Tensor] = field(default_factory=list)
    expected: list[torch.Tensor] = field(default_factory=list)
    types: list[tuple[torch.dtype, torch.device]] = field(default_factory=list)
    _runs: list[tuple[int, Path, bool]] = field(default_factory=list)  # first index, path, whether that is a list's

    def path(self, index: int) -> Path:
        first, path, is_list = next(run for run in reversed(self._runs) if run[0] <= index)
        return (*path, index - first) if is_list else path

    def add(self, got: Any, expected: Any, path: Path) -> None:
        if isinstance(expected, _SEQUENCES) and isinstance(got, _SEQUENCES) and len(got) == len(expected):
            self._add_items(got, expected, path)
        elif isinstance(expected, torch.Tensor) and isinstance(got, torch.Tensor) and not got.is_nested:
            if not self._add_alike([got], [expected], path, is_list=False):
                name = next(n for n in ("dtype", "shape", "device") if getattr(got, n) != getattr(expected, n))
                raise Malformed(f"{describe(path)} has {name} {getattr(got, name)}, expected {getattr(expected, name)}")
        elif isinstance(expected, dict) and isinstance(got, dict):
            for name in expected:
                self.add(got[name], expected[name], (*path, f"({name})"))
        elif isinstance(expected, bool | int | float | complex) and type(got) is type(expected):
            self.add(_number(got), _number(expected), path)
        elif got is not None or expected is not None:
            raise Malformed(f"{describe(path)} is {_kind(got)}, expected {_kind(expected)}")

    def _add_items(self, got: Sequence[Any], expected: Sequence[Any], path: Path) -> None:
        if isinstance(expected, Components):
            if not isinstance(got, Components):
                raise Malformed(f"{describe(path)} is {_kind(got)}, expected {_kind(expected)}")
            if got.ragged_dim != expected.ragged_dim:
                raise Malformed(f"{describe(path)} is ragged in dim {got.ragged_dim}, expected {expected.ragged_dim}")
        path = (*path, "component") if isinstance(got, Components) else path
        is_dense = _all_tensors(got) and _all_tensors(expected) and not any(each.is_nested for each in got)
        if not (is_dense and self._add_alike(got, expected, path, is_list=True)):
            for index, item in enumerate(got):
                self.add(item, expected[index], (*path, index))

    def _add_alike(self, got: Sequence[Any], expected: Sequence[Any], path: Path, *, is_list: bool) -> bool:
        types = list(map(_TYPE, got))
        if types != list(map(_TYPE, expected)) or list(map(_SHAPE, got)) != list(map(_SHAPE, expected)):
            return False
        self._runs.append((len(self.got), path, is_list))
        self.got += got
        self.expected += expected
        self.types += types
        return True


def pair_up(got: Any, expected: Any, path: Path = ("result",)) -> Pairs:
    """Both are plain. A reference may give a bare list where the op gives a jagged tensor."""
    pairs = Pairs()
    pairs.add(got, expected, path)
    return pairs
