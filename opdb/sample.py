"""A sample, and the tags that derive from its recipe."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from opdb.dtypes import INEXACT
from opdb.recipes import Call, Dense, Jagged, Operand, Same, TensorList, operands_in

if TYPE_CHECKING:
    from opdb.builder import Operands

VECTOR_WIDTH = 4
CHUNK = 65_536
FEWEST_TENSORS_PER_LAUNCH = 30


@dataclass(frozen=True, eq=False)
class Sample:
    """The recipe for one call. Its name says every choice that differs from the family's plainest."""

    name: str
    family: str
    call: Call
    dtype: str
    picks: dict[str, str]  # axis -> the label of the option picked; a check's own axes too
    traits: frozenset[str] = frozenset()
    seed: int = 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sample) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Sample({self.name!r}, {self.dtype})"

    def build(self, device: Any = "cpu") -> "Operands":
        """Fresh arguments for one call: `op(*built.args, **built.kwargs)`."""
        from opdb.builder import build  # which imports this module

        return build(self, device)

    @property
    def _identity(self) -> tuple[str, str, int]:
        return self.name, self.dtype, self.seed

    @property
    def values(self) -> str:
        return self.picks.get("values", "ordinary")

    @cached_property
    def differentiated(self) -> tuple[int, ...]:
        """Which of the call's operands need a gradient, by the `grad` pick: all, only-N or not-N of those that can."""
        able = [index for index, operand in enumerate(self.call.operands) if self._is_differentiable(operand)]
        mode, _, position = self.picks.get("grad", "all").partition("-")
        if not position:
            return tuple(able)
        if len(able) < max(int(position) + 1, 2 if mode == "only" else 3):  # it would repeat another pick
            return ()
        return tuple(index for index in able if (index == able[int(position)]) == (mode == "only"))

    def _is_differentiable(self, operand: Operand) -> bool:
        dtypes = operand.dtypes if isinstance(operand, TensorList) else (operand.dtype,)
        return operand.differentiable and all((dtype or self.dtype) in INEXACT for dtype in dtypes)

    @property
    def _involves_complex(self) -> bool:
        names = [self.dtype, *(operand.dtype for operand in self.call.operands if not isinstance(operand, TensorList))]
        arguments = (*self.call.args, *self.call.kwargs.values())
        return any("complex" in (name or "") for name in names) or any(isinstance(each, complex) for each in arguments)

    def _gradient_tags(self) -> Iterator[str]:
        chosen = [self.call.operands[index] for index in self.differentiated]
        for key, argument in (*enumerate(self.call.args), *self.call.kwargs.items()):
            recipe = self.call.args[argument.position] if isinstance(argument, Same) else argument
            if any(operand is each for operand in operands_in(recipe) for each in chosen):
                yield f"needs-grad={key}"
        if any(isinstance(operand, Dense) for operand in chosen):
            yield "dense-needs-grad"

    @cached_property
    def tags(self) -> frozenset[str]:
        tags = {f"family={self.family}", *self.call.labels, *(f"{axis}={label}" for axis, label in self.picks.items())}
        if self.values in ("nan", "inf"):
            tags.add("nonfinite")
        if any(isinstance(argument, Same) for argument in self.call.args):
            tags.add("aliased")
        for operand in self.call.operands:
            if isinstance(operand, Jagged):
                tags.update(_jagged_tags(operand))
            elif isinstance(operand, TensorList):
                tags.update(_list_tags(operand))
            else:
                tags.update(_dense_tags(operand))
        if "grad" in self.picks:
            tags.update(self._gradient_tags())
        if self._involves_complex:
            tags.add("complex")
        first = next((operand for operand in self.call.operands if isinstance(operand, Jagged)), None)
        if first is not None:
            tags.add(f"ndim={first.ndim}")
        return frozenset(tags)


def _jagged_tags(operand: Jagged) -> Iterator[str]:
    ragged = operand.ragged
    conditions = {
        "has-lengths": ragged.gaps is not None,
        "holes": ragged.gaps is not None and (any(ragged.gaps) or ragged.start > 0),
        "offset-start": ragged.gaps is None and ragged.start > 0,
        "unused-rows": any(ragged.gaps or ()) or ragged.start > 0,
        "transposed": operand.ragged_dim != 1,
        "ragged-last": operand.ragged_dim == operand.ndim - 1,
        "longest-exceeds-dim-1": operand.ragged_dim != 1 and max(ragged.lengths, default=0) > operand.regular[0],
        "strided": operand.layout == "strided",
        "empty-component": 0 in ragged.lengths,
        "all-empty": not any(ragged.lengths),
        "equal-lengths": len(set(ragged.lengths)) == 1,
        "batch-1": len(ragged.lengths) == 1,
        "unit-dim": 1 in operand.regular,
        "cached-max": ragged.cache in ("both", "max"),
        "cached-min": ragged.cache in ("both", "min"),
        "int32-offsets": ragged.index_dtype == "int32",
        "view": operand.view,
    }
    return (tag for tag, holds in conditions.items() if holds)


def _list_tags(operand: TensorList) -> Iterator[str]:
    sizes = [math.prod(shape) for shape in operand.shapes]
    used = slice(len(sizes))
    conditions = {
        "empty-tensor": 0 in sizes,
        "all-empty": bool(sizes) and not any(sizes),
        "zero-dim": () in operand.shapes,
        "vector-tail": any(size % VECTOR_WIDTH for size in sizes),
        "chunk-boundary": any(size >= CHUNK - 1 for size in sizes),
        "launch-boundary": len(sizes) >= FEWEST_TENSORS_PER_LAUNCH - 1,
        "unaligned": any(operand.offsets[used]),
        "mixed-dtypes": len(set(operand.dtypes[used])) > 1,
        "mixed-devices": any(operand.on_cpu[used]),
        "aliased": operand.first_twice,
    }
    yield from (tag for tag, holds in conditions.items() if holds)
    yield from set(operand.layouts[used]) - {"contiguous"}


def _dense_tags(operand: Dense) -> Iterator[str]:
    if operand.layout != "contiguous":
        yield f"dense-{operand.layout}"
    if operand.on_cpu:
        yield "cpu-operand"
