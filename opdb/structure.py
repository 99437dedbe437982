"""Pairs a result's tensors with the expected ones, and checks everything about them but their values."""

from typing import Any, NamedTuple

import torch

from opdb import torch_private
from reference_impls.components import Components


class Malformed(Exception):
    """A result has the wrong type, dtype, shape, device or ragged structure."""


class Pair(NamedTuple):
    path: tuple[Any, ...]  # indices and words that lead to it
    got: torch.Tensor
    expected: torch.Tensor


def describe(path: tuple[Any, ...]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f" {step}" for step in path).strip()


def components_of(tensor: torch.Tensor, path: tuple[Any, ...] = ("result",)) -> Components:
    """Reads a jagged tensor's buffer directly: `unbind` is itself under test."""
    parts = torch_private.jagged_parts(tensor)
    values, row_dim = parts.values.detach(), parts.ragged_dim - 1
    if parts.offsets.device != values.device:
        raise Malformed(f"{describe(path)} has values on {values.device} and offsets on {parts.offsets.device}")
    offsets = parts.offsets.tolist()
    if parts.lengths is None:
        lengths = [end - start for start, end in zip(offsets, offsets[1:], strict=False)]  # noqa: RUF007
    else:
        lengths = parts.lengths.tolist()
    rows = values.shape[row_dim]
    spans = list(zip(offsets, lengths, strict=False))
    if any(start < 0 or length < 0 or start + length > rows for start, length in spans):
        raise Malformed(f"{describe(path)} has offsets {offsets} and lengths {lengths}, but only {rows} rows")
    for cached, extreme in ((parts.min_length, min), (parts.max_length, max)):
        if cached is not None and lengths and cached != extreme(lengths):
            raise Malformed(f"{describe(path)} caches a {extreme.__name__} length of {cached}, but has {lengths}")
    return Components([values.narrow(row_dim, start, length) for start, length in spans], parts.ragged_dim)


def to_plain(value: Any, path: tuple[Any, ...] = ("result",)) -> Any:
    """The same result with every jagged tensor as its components."""
    if torch_private.is_jagged(value):
        return components_of(value, path)
    if isinstance(value, list | tuple) and not isinstance(value, Components):
        return [item if type(item) is torch.Tensor else to_plain(item, (*path, i)) for i, item in enumerate(value)]
    return value


def leaves(value: Any) -> list[torch.Tensor]:
    """The tensors in a result, in order. Python numbers count as tensors without dims."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):  # what `Op.observe` found, by name
        return leaves(list(value.values()))
    if isinstance(value, list | tuple):
        if all(type(item) is torch.Tensor for item in value):
            return list(value)
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [_number(value)]


def _number(value: bool | int | float | complex) -> torch.Tensor:
    dtypes = {float: torch.float64, complex: torch.complex128}
    return torch.tensor(value, dtype=dtypes.get(type(value)))


def _kind(value: Any) -> str:
    if isinstance(value, Components):
        return f"a jagged tensor of {len(value)} components"
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"a sequence of {len(value)}" if isinstance(value, list | tuple) else repr(value)


def pair_up(got: Any, expected: Any, path: tuple[Any, ...] = ("result",)) -> list[Pair]:
    """Both are plain. A reference may give a bare list where the op gives a jagged tensor."""
    if isinstance(expected, torch.Tensor) and isinstance(got, torch.Tensor) and not got.is_nested:
        if got.dtype != expected.dtype or got.shape != expected.shape or got.device != expected.device:
            name = next(n for n in ("dtype", "shape", "device") if getattr(got, n) != getattr(expected, n))
            raise Malformed(f"{describe(path)} has {name} {getattr(got, name)}, expected {getattr(expected, name)}")
        return [Pair(path, got, expected)]
    if isinstance(expected, list | tuple) and isinstance(got, list | tuple) and len(got) == len(expected):
        if isinstance(expected, Components):
            if not isinstance(got, Components):
                raise Malformed(f"{describe(path)} is {_kind(got)}, expected {_kind(expected)}")
            if got.ragged_dim != expected.ragged_dim:
                raise Malformed(f"{describe(path)} is ragged in dim {got.ragged_dim}, expected {expected.ragged_dim}")
        word = ("component",) if isinstance(got, Components) else ()
        items = enumerate(zip(got, expected, strict=True))
        return [pair for index, both in items for pair in pair_up(*both, (*path, *word, index))]
    if isinstance(expected, dict) and isinstance(got, dict):
        return [pair for name in expected for pair in pair_up(got[name], expected[name], (*path, f"({name})"))]
    if got is None and expected is None:
        return []
    if isinstance(expected, bool | int | float | complex) and type(got) is type(expected):
        return [Pair(path, _number(got), _number(expected))]
    raise Malformed(f"{describe(path)} is {_kind(got)}, expected {_kind(expected)}")
