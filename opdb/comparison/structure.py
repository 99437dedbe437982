"""Pairs a result's tensors with the expected ones, and checks everything about them but their values.

A result is a tensor, a number, None, or lists of those. A path, such as `("result", "component", 2)`, says where in a
result a tensor is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from operator import add, attrgetter, sub
from typing import Any

import numpy as np
import torch

from opdb.model.findings import Fact, Path, wrong_metadata
from opdb.model.types import Result
from opdb.runtime import torch_private
from opdb.runtime.dtypes import is_inexact
from reference_impls.components import Components


class Malformed(Exception):
    """A result has the wrong type, dtype, shape, device or ragged structure."""

    def __init__(
        self, aspect: str, path: Path, problem: str, got: Fact = None, expected: Fact = None, attribute: str = ""
    ) -> None:
        self.finding = replace(wrong_metadata(aspect, path, problem, got, expected), attribute=attribute)
        super().__init__(self.finding.message)


_SEQUENCES = (list, tuple)
_TYPE, _SHAPE = attrgetter("dtype", "device"), attrgetter("shape")


def components_of(tensor: torch.Tensor, path: Path = ("result",), *, check_cache: bool = True) -> Components:
    """Return a jagged tensor's components, as views of its buffer. `unbind` isn't used, since it is under test.

    Raise `Malformed` if the offsets lead outside the buffer or, with `check_cache`, if a cached length is wrong.
    """
    parts = torch_private.jagged_parts(tensor)
    values, row_dim = parts.values.detach() if parts.values.requires_grad else parts.values, parts.ragged_dim - 1
    if parts.offsets.device != values.device:
        raise Malformed("offsets", path, f"has values on {values.device} and offsets on {parts.offsets.device}")
    offsets = parts.offsets.tolist()
    lengths = list(map(sub, offsets[1:], offsets)) if parts.lengths is None else parts.lengths.tolist()
    if not lengths:
        return Components([], parts.ragged_dim)
    rows, ends = values.shape[row_dim], list(map(add, offsets, lengths))
    if min(lengths) < 0 or min(offsets[: len(lengths)]) < 0 or max(ends) > rows:
        raise Malformed("offsets", path, f"has offsets {offsets} and lengths {lengths}, but only {rows} rows")
    for cached, extreme in ((parts.min_length, min), (parts.max_length, max)):
        if check_cache and cached is not None and cached != extreme(lengths):
            problem = f"caches a {extreme.__name__} length of {{got}}, but has {lengths}"
            raise Malformed("cached-length", path, problem, cached, extreme(lengths), extreme.__name__)
    if [0, *ends] == offsets and ends[-1] == rows:
        return Components(values.split_with_sizes(lengths, row_dim), parts.ragged_dim)
    return Components(map(values.narrow, repeat(row_dim), offsets, lengths), parts.ragged_dim)


def to_components(value: Any, path: Path = ("result",), *, check_cache: bool = True) -> Any:
    """Return `value` with every jagged tensor replaced by its components, or raise `Malformed`."""
    if torch_private.is_jagged(value):
        return components_of(value, path, check_cache=check_cache)
    if isinstance(value, _SEQUENCES) and not isinstance(value, Components):
        return [
            item if type(item) is torch.Tensor else to_components(item, (*path, index), check_cache=check_cache)
            for index, item in enumerate(value)
        ]
    return value


def _all_plain_tensors(items: Sequence[Result]) -> bool:
    """Return whether every item is a plain `Tensor`, and so neither a jagged tensor nor another subclass."""
    return list(map(type, items)).count(torch.Tensor) == len(items)


def leaves(value: Any) -> list[torch.Tensor]:
    """Return the tensors in a result, in order. A Python number becomes a 0-dim tensor, and None is left out."""
    if isinstance(value, _SEQUENCES):
        return list(value) if _all_plain_tensors(value) else [leaf for item in value for leaf in leaves(item)]
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):  # what `Op.observe` found, by name
        return leaves(list(value.values()))
    return [] if value is None else [_number(value)]


def _number(value: bool | int | float | complex) -> torch.Tensor:
    dtypes = {float: torch.float64, complex: torch.complex128}
    return torch.tensor(value, dtype=dtypes.get(type(value)))


def _kind(value: Result) -> tuple[str, Any]:
    """Return what sort of result `value` is, and its length or shape, for the message about a wrong type."""
    if isinstance(value, Components):
        return "jagged", len(value)
    if isinstance(value, torch.Tensor):
        return "tensor", tuple(value.shape)
    return ("sequence", len(value)) if isinstance(value, _SEQUENCES) else ("value", repr(value))


_KINDS = {
    "jagged": "a jagged tensor of {} components",
    "tensor": "a tensor of shape {}",
    "sequence": "a sequence of {}",
}


def kind_in_words(kind: str, size: object) -> str:
    return _KINDS.get(kind, "{}").format(size)


def describe_kind(value: Result) -> str:
    return kind_in_words(*_kind(value))


def _wrong_type(path: Path, got: Result, expected: Result) -> Malformed:
    problem = f"is {describe_kind(got)}, expected {describe_kind(expected)}".replace("{", "{{").replace("}", "}}")
    return Malformed("type", path, problem, _kind(got), _kind(expected))


def _wrong_attribute(path: Path, got: torch.Tensor, expected: torch.Tensor) -> Malformed:
    """Return the error for the first of dtype, shape and device in which the two tensors differ."""
    name = next(each for each in ("dtype", "shape", "device") if getattr(got, each) != getattr(expected, each))
    ours, theirs = getattr(got, name), getattr(expected, name)
    as_fact: Callable[[Any], Fact] = tuple if name == "shape" else str
    return Malformed(name, path, f"has {name} {ours}, expected {theirs}", as_fact(ours), as_fact(theirs))


@dataclass(slots=True)
class Pairs:
    """The tensors of a result and of the expected one, as two flat lists that agree in dtype, device and shape."""

    got: list[torch.Tensor] = field(default_factory=list)
    expected: list[torch.Tensor] = field(default_factory=list)
    types: list[tuple[torch.dtype, torch.device]] = field(default_factory=list)
    # For each run of tensors that were added together: the index of its first, its path, and whether it is a list.
    _runs: list[tuple[int, Path, bool]] = field(default_factory=list)

    def path(self, index: int) -> Path:
        """Return where in the result the tensor `got[index]` is."""
        first, path, is_list = next(run for run in reversed(self._runs) if run[0] <= index)
        return (*path, index - first) if is_list else path

    def locate(self, place: int, among: Sequence[int]) -> tuple[Path, tuple[int, ...]]:
        """Return the path and index of element `place`, counting through the tensors whose indices are `among`."""
        for number in among:
            tensor = self.got[number]
            if place < tensor.numel():
                return self.path(number), tuple(map(int, np.unravel_index(place, tensor.shape)))
            place -= tensor.numel()
        raise IndexError(place)

    def add(self, got: Result, expected: Result, path: Path) -> None:
        """Add the tensors of both results, or raise `Malformed` if they differ in anything but their values."""
        if isinstance(expected, _SEQUENCES) and isinstance(got, _SEQUENCES) and len(got) == len(expected):
            self._add_items(got, expected, path)
        elif isinstance(expected, torch.Tensor) and isinstance(got, torch.Tensor) and not got.is_nested:
            if not self._add_if_alike([got], [expected], path, is_list=False):
                raise _wrong_attribute(path, got, expected)
        elif isinstance(expected, dict) and isinstance(got, dict):
            for name in expected:
                self.add(got[name], expected[name], (*path, f"({name})"))
        elif isinstance(expected, bool | int | float | complex) and type(got) is type(expected):
            self.add(_number(got), _number(expected), path)
        elif got is not None or expected is not None:
            raise _wrong_type(path, got, expected)

    def _add_items(self, got: Sequence[Any], expected: Sequence[Result], path: Path) -> None:
        """Add two lists of one length. A list of plain tensors is checked in one step, which is faster."""
        if isinstance(expected, Components):
            if not isinstance(got, Components):
                raise _wrong_type(path, got, expected)
            if got.ragged_dim != expected.ragged_dim:
                problem = "is ragged in dim {got}, expected {expected}"
                raise Malformed("ragged-dim", path, problem, got.ragged_dim, expected.ragged_dim)
        path = (*path, "component") if isinstance(got, Components) else path
        is_dense = _all_plain_tensors(got) and _all_plain_tensors(expected) and not any(each.is_nested for each in got)
        if not (is_dense and self._add_if_alike(got, expected, path, is_list=True)):
            for index, item in enumerate(got):
                self.add(item, expected[index], (*path, index))

    def _add_if_alike(self, got: Sequence[Any], expected: Sequence[Any], path: Path, *, is_list: bool) -> bool:
        """Add the tensors and return True if their dtypes, devices and shapes agree. Otherwise add nothing."""
        types = list(map(_TYPE, got))
        if types != list(map(_TYPE, expected)) or list(map(_SHAPE, got)) != list(map(_SHAPE, expected)):
            return False
        self._runs.append((len(self.got), path, is_list))
        self.got += got
        self.expected += expected
        self.types += types
        return True


def pair_up(got: Result, expected: Result, path: Path = ("result",)) -> Pairs:
    """Return the tensors of `got` beside those of `expected`, or raise `Malformed` if their structures differ.

    Both have their jagged tensors as components. A reference may give a plain list where the op gives a jagged tensor.
    """
    pairs = Pairs()
    pairs.add(got, expected, path)
    return pairs


def each_result(ref: Result) -> list[Any]:
    """Return what a reference gave as a list of results. The components of a jagged tensor are one result."""
    return list(ref) if isinstance(ref, _SEQUENCES) and not isinstance(ref, Components) else [ref]


def map_tensors(function: Callable[..., torch.Tensor], value: Any, *others: Any) -> Any:
    """Return `value` with `function` applied to each tensor and to its counterparts in `others`.

    A part of `value` that lacks a counterpart in any of `others` stays as it is.
    """
    if all(isinstance(each, torch.Tensor) for each in (value, *others)):
        return function(value, *others)
    if all(isinstance(each, _SEQUENCES) and len(each) == len(value) for each in (value, *others)):
        items = [map_tensors(function, *row) for row in zip(value, *others, strict=True)]
        return value.like(items) if isinstance(value, Components) else items
    if all(isinstance(each, dict) for each in (value, *others)):
        return {key: map_tensors(function, own, *(each.get(key) for each in others)) for key, own in value.items()}
    return value


def in_common_dtypes(got: Result, expected: Result) -> tuple[Result, Result]:
    """Return both results with each pair of tensors in one dtype, so that values compare despite a wrong dtype.

    Two floats take the less precise of their dtypes. Any other pair takes the expected dtype.
    """

    def common(ours: torch.Tensor, theirs: torch.Tensor) -> torch.dtype:
        is_alike = is_inexact(ours.dtype) and is_inexact(theirs.dtype) and ours.is_complex() == theirs.is_complex()
        return ours.dtype if is_alike and torch.finfo(ours.dtype).eps > torch.finfo(theirs.dtype).eps else theirs.dtype

    return (
        map_tensors(lambda ours, theirs: ours.to(common(ours, theirs)), got, expected),
        map_tensors(lambda theirs, ours: theirs.to(common(ours, theirs)), expected, got),
    )
