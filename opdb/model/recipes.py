"""Recipes: descriptions of one call that hold no tensor."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, cycle
from operator import add
from typing import Any

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Values:
    """What an operand is filled with."""

    kind: str | None = None  # one of values.KINDS; None follows the sample
    domain: tuple[float, float] | None = None  # the range of its ordinary values, both ends included
    divisor: bool = False  # keep out the integers that trap in a division: 0, and -1 under the smallest integer
    literal: tuple[Any, ...] | None = None  # these very elements, flat, repeated as often as needed
    segments: tuple[int, ...] | None = None  # the elements of each sequence, in a tensor that holds several
    every_third: int | None = None  # an integer for every third element from the second on, such as an ignored index


ORDINARY = Values("ordinary")


@dataclass(frozen=True)
class Dense:
    """A strided tensor."""

    shape: Shape
    dtype: str | None = None  # None follows the sample
    layout: str = "contiguous"  # or transposed, strided, expanded, channels-last, conjugate, negative
    offset: int = 0  # elements past an aligned address
    values: Values = Values()
    on_cpu: bool = False  # whatever the case's device
    differentiable: bool = True


@dataclass(frozen=True)
class TensorList:
    """A list of strided tensors. The tuples after `shapes` repeat along the list."""

    shapes: tuple[Shape, ...]
    dtypes: tuple[str | None, ...] = (None,)
    layouts: tuple[str, ...] = ("contiguous",)
    offsets: tuple[int, ...] = (0,)
    values: Values = Values()
    on_cpu: tuple[bool, ...] = (False,)
    differentiable: bool = True
    first_twice: bool = False  # the last element is the first one again

    def __iter__(self) -> Iterator[Dense]:
        repeating = cycle(self.dtypes), cycle(self.layouts), cycle(self.offsets), cycle(self.on_cpu)
        for shape, dtype, layout, offset, on_cpu in zip(self.shapes, *repeating, strict=False):
            yield Dense(shape, dtype, layout, offset, self.values, on_cpu, self.differentiable)


@dataclass(frozen=True)
class Ragged:
    """Where the components lie in a buffer. Operands of one call with equal structures share their index tensors."""

    lengths: tuple[int, ...]
    gaps: tuple[int, ...] | None = None  # unused rows after each component; not None means a `lengths` tensor
    start: int = 0  # unused rows before the first component
    index_dtype: str = "int64"
    cache: str = "none"  # which extreme lengths are cached: none, both, min or max
    twin: int = 0  # tells apart structures that are equal but must not share tensors

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        rows = self.lengths if self.gaps is None else map(add, self.lengths, self.gaps)
        return tuple(accumulate(rows, initial=self.start))


@dataclass(frozen=True)
class Jagged:
    """A jagged nested tensor."""

    ragged: Ragged
    regular: Shape = ()  # the sizes of the dims that are neither batch nor ragged
    ragged_dim: int = 1
    layout: str = "contiguous"  # of the buffer; or transposed (the ragged dim is outermost in memory), strided
    dtype: str | None = None
    values: Values = Values()
    view: bool = False  # made by the public constructor, as a view of its buffer
    differentiable: bool = True

    @property
    def ndim(self) -> int:
        return len(self.regular) + 2

    def shape_with(self, length: int) -> Shape:
        """The shape of a component, or of the buffer, with so many rows."""
        split = self.ragged_dim - 1
        return (*self.regular[:split], length, *self.regular[split:])

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return _shapes(self.ragged.lengths, self.regular, self.ragged_dim - 1)


@lru_cache(maxsize=1024)
def _shapes(lengths: tuple[int, ...], regular: Shape, split: int) -> tuple[Shape, ...]:
    return tuple([(*regular[:split], length, *regular[split:]) for length in lengths])


@dataclass(frozen=True)
class Same:
    """The very object that an earlier positional argument is."""

    position: int


Operand = Dense | TensorList | Jagged


def operands_in(argument: object) -> list[Operand]:
    if isinstance(argument, Operand):
        return [argument]
    return [each for item in argument for each in operands_in(item)] if isinstance(argument, list | tuple) else []


def shapes_of(operand: Operand) -> tuple[Shape, ...]:
    return (operand.shape,) if isinstance(operand, Dense) else operand.shapes


@dataclass(frozen=True)
class OneSequence:
    """Where one sequence of a batch lies. Each range is along dim 0, so in a jagged tensor it counts components."""

    results: tuple[range, ...]  # in each of the op's results
    arguments: Mapping[int | str, range]  # by position or keyword; all sequences share the other arguments


@dataclass(frozen=True)
class Packing:
    """Which dense tensors hold a batch's sequences end to end, and how many rows of dim 0 each sequence has in them."""

    results: tuple[tuple[int, ...] | None, ...]  # for each of the op's results; None for one of the whole batch
    arguments: Mapping[int | str, tuple[int, ...]]  # by position or keyword


@dataclass(frozen=True)
class Writes:
    """The arguments that a call writes besides returning its results, each by position or keyword.

    If any are `compared`, the checks take the call's result to be a list: its own results, and then those arguments.
    """

    compared: tuple[int | str, ...]
    constants: int  # so many of the last of those get no gradient, and none flows back from their new values
    scratch: tuple[int | str, ...]  # these may hold anything afterwards
    results: int  # how many tensors the call returns
    returns_list: bool


@dataclass(frozen=True)
class Call:
    """Arguments: recipes, Python values, and lists or tuples of both."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    overload: str = ""  # ATen's name for it, where the call has to spell it out
    labels: tuple[str, ...] = ()  # tags that can't be read off the operands
    # Where it needs much memory, it runs only at the full level. Every level runs it with each of these picks changed.
    stand_ins: tuple[dict[str, str], ...] = ()
    joined: int = 0  # so many of the first arguments are views of one tensor, side by side in its dim 1
    # Under `cotangent=infinite`: the only sequence whose output gradient is infinite. Without it, scattered ones are.
    overflowing: OneSequence | None = None
    packing: Packing | None = None  # lets a finding say in which sequences the wrong elements lie
    writes: Writes | None = None
    names: Mapping[int | str, str] = field(default_factory=dict)  # what its author calls each argument, for findings
    # How many times larger than the output gradient the terms of a gradient are. They round even where they cancel.
    gradient_scale: float = 1.0

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        """Every tensor operand, in the order in which they are built."""
        return tuple(operands_in([*self.args, *self.kwargs.values()]))

    @property
    def elements(self) -> int:
        return sum(math.prod(shape) for operand in self.operands for shape in shapes_of(operand))


def by_argument(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[int | str, Any]]:
    """With each one's position or keyword."""
    return [*enumerate(args), *kwargs.items()]


def call(*args: Any, **kwargs: Any) -> Call:
    return Call(args, kwargs)


# Labels that the checks act on.
MAY_REFUSE = "may-refuse"  # part of the result is undefined, so raising is as right as answering
CLEAN_GRADIENT = "clean-gradient"  # its output gradient has zeros, not poison, in the rows of no component
CONVENTION = "convention"  # PyTorch refuses it by choice: another implementation may answer
