"""Checks the shapes, sizes and options that are given to `opdb.define`, and holds them as `Shapes`.

A "set of lengths" is a ragged dim, such as "*" or "*q". All operands that start with it have the same lengths.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opdb.backends.dims import dims_of, is_ragged, names_in, size_of
from opdb.backends.operands import Declared
from opdb.backends.size_axes import size_axes
from opdb.model.families import Axis, Option, axis, label_of
from opdb.runtime.errors import UsageError, unknown_name

BATCH = "B"
Dims = tuple[str, ...]

# The names of the built-in axes. The axis of a size or an option with such a name gets a prefix.
_TAKEN = ("lengths", "layout", "cache", "make", "values", "dtype", "family", "sizes", "shape", "cotangent")


def _label(value: object) -> str:
    text = getattr(value, "__name__", None) or label_of(value).removeprefix("torch.")
    return re.sub(r"[^\w.+-]+", "_", text).strip("_")[:24] or "blank"


def option_axes(options: Mapping[str, Iterable[Any]] | None, taken: Iterable[str]) -> dict[str, Axis]:
    """Return an axis for each option, by keyword. It has the keyword's name, with "option_" first if that is taken."""
    axes = {}
    for name, values in _mapping("options", options).items():
        if not isinstance(values, list | tuple | range) or not values:
            raise UsageError(f"the option {name!r} takes a list of the values to try, not {values!r}")
        labels = list(map(_label, values))
        labels = [label if labels.count(label) == 1 else f"{label}.{index}" for index, label in enumerate(labels)]
        axes[name] = axis(f"option_{name}" if name in taken else name, *map(Option, labels, values), key=True)
    return axes


def _mapping(what: str, given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping | None) or not all(str(key).isidentifier() for key in given or ()):
        raise UsageError(f"{what} takes a dict by name, not {given!r}")
    return dict(given or {})


def ragged_dim(dims: Dims) -> str | None:
    """Return the set of lengths that a shape starts with, such as "*" or "*q", if it has one."""
    return dims[0] if dims and is_ragged(dims[0]) else None


def lengths_axis_name(ragged: str) -> str:
    """Return the name of the axis of a set of lengths other than the first: "lengths_k" for "*k"."""
    return f"lengths_{ragged[1:] or 'other'}"


class Shapes:
    """What an author has declared. Making one raises `UsageError` if the parts don't fit together.

    Attributes:
        operands: Each operand's declaration, by name.
        dims: Each operand's dims, by name.
        ragged: The sets of lengths, such as "*q" and "*k", in the order in which the operands name them.
        per_sequence: Whether the reference is called once for each sequence, and not once for the whole call.
        results: The dims of each of the kernel's results.
        derived: The dims that are arithmetic on sizes, such as "D/2".
        sizes: The axis of each named size.
        options: The axis of each option.
        presence: For each optional operand, the axis that says whether it is given.
    """

    def __init__(
        self, operands: object, result: object, sizes: object, options: Any, *, packed: bool, whole_batch: bool
    ) -> None:
        given, fixed = _mapping("operands", operands), _mapping("sizes", sizes)
        if not given:
            raise UsageError('operands is empty; give the shape of each tensor, as in {"x": "* C"}')
        self.operands = {name: each if isinstance(each, Declared) else Declared(each) for name, each in given.items()}
        self.dims = {name: dims_of(f"operand {name!r}", each.shape) for name, each in self.operands.items()}
        self.ragged = list(dict.fromkeys(filter(None, map(ragged_dim, self.dims.values()))))
        self.packed, self.whole_batch = packed and bool(self.ragged), whole_batch
        self._has_batch = BATCH not in fixed and (bool(self.ragged) or (BATCH,) in self._first_dims())
        self.per_sequence = self._has_batch and not whole_batch
        self.written = [name for name, each in self.operands.items() if each.written]
        self.is_several = isinstance(result, list | tuple)
        self.results = self._results(result)
        self._check_sequences()

        bounds = [each.high for each in self.operands.values() if isinstance(each.high, str)]
        inner = [dim for dims in self.dims.values() for dim in self.inner(dims)]
        in_results = [dim for dims in self.results for dim in self.inner(dims)]
        self._check_names(names_in(inner), names_in(in_results), names_in(bounds), list(fixed))
        self.derived = [
            dim for dim in dict.fromkeys([*inner, *in_results, *bounds]) if not (dim.isidentifier() or dim.isdecimal())
        ]
        # With no lengths to count, the number of sequences is a size like the others.
        names = [*names_in(inner), *fixed, *[BATCH] * (self._has_batch and not self.ragged)]
        taken = [*_TAKEN, *map(lengths_axis_name, self.ragged[1:])]
        self.sizes = size_axes(list(dict.fromkeys(names)), fixed, self.derived, taken)
        self.options = option_axes(options, [*taken, *self.sizes])
        if twice := sorted(self.options.keys() & given.keys()):
            raise UsageError(f"{twice[0]!r} is both an operand and an option")
        self.presence = {
            name: axis(
                f"operand_{name}" if name in (*taken, *self.sizes) else name,
                *(Option("given", True), Option("None", False)),
                key=True,
            )
            for name, each in self.operands.items()
            if each.optional
        }
        listed = (*map(self.sizes.__getitem__, fixed), *self.options.values(), *self.presence.values())
        self.listed = tuple(each.name for each in listed)  # the axes whose options the author listed

    def _first_dims(self, *, always_given: bool = False) -> set[Dims]:
        return {dims[:1] for name, dims in self.dims.items() if not (always_given and self.operands[name].optional)}

    def _results(self, result: object) -> list[Dims]:
        if result is None and any(not self.operands[name].optional for name in self.written):
            return []
        shapes = result if isinstance(result, list | tuple) and result else [result]
        results = [dims_of("the result", each) for each in shapes]
        # The results of the calls for each sequence are stacked, so "C" stands for "B C".
        return [dims if self.has_sequences(dims) or not self.per_sequence else (BATCH, *dims) for dims in results]

    def _check_sequences(self) -> None:
        for ragged in filter(None, map(ragged_dim, self.results)):
            if ragged not in self.ragged:
                raise unknown_name("set of lengths in the result:", ragged, self.ragged)
        for first in self.ragged or [BATCH] * self._has_batch:
            if (first,) not in self._first_dims(always_given=True):
                raise UsageError(f'every operand that starts with "{first}" is optional, but one has to be there')
        if all(each.optional for each in self.operands.values()):
            raise UsageError("every operand is optional, but one has to be there")

    def _check_names(self, used: list[str], in_results: list[str], bounds: list[str], fixed: list[str]) -> None:
        if self._has_batch and BATCH in used:
            raise UsageError(
                f'"{BATCH}" is the number of sequences, so it comes first; for a size of that name, give sizes'
            )
        for what, names, valid in (
            ("size in the result:", in_results, {*used, *fixed}),
            ("size to stay below:", bounds, {*used, *fixed}),
            ("name in sizes:", fixed, {*used, *bounds, *in_results}),
        ):
            if (unknown := next((name for name in names if name not in valid), None)) is not None:
                raise unknown_name(what, unknown, valid)

    def is_batched(self, dims: Dims) -> bool:
        """Whether a tensor of this shape has one row for each sequence."""
        return self._has_batch and dims[:1] == (BATCH,)

    def has_sequences(self, dims: Dims) -> bool:
        """Whether each sequence has its own part of a tensor of this shape, so that they don't share it."""
        return self.is_batched(dims) or ragged_dim(dims) is not None

    def inner(self, dims: Dims) -> Dims:
        """Return the dims after the one that runs over the sequences."""
        return dims[self.has_sequences(dims) :]

    def shape(self, dims: Dims, sizes: Mapping[str, int], lengths: Mapping[str, Sequence[int]]) -> tuple[Any, ...]:
        """Return a tensor's shape, with the rows of all sequences in dim 0. A size that isn't whole is None."""
        inner = tuple(size_of(dim, sizes) for dim in self.inner(dims))
        if (ragged := ragged_dim(dims)) is not None:
            return sum(lengths[ragged]), *inner
        if self.is_batched(dims):
            return len(lengths[self.ragged[0]]) if self.ragged else sizes[BATCH], *inner
        return inner
