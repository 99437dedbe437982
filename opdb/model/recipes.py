"""Recipes, which describe the operands of one call without holding any tensor.

For example, `call(Jagged(Ragged((3, 0, 5)), (4,)), dim=1)` describes a jagged tensor with components of 3, 0 and 5 rows
of 4 elements, and a keyword. `opdb.tensors.builder` makes the tensors, for the op and for its reference.
"""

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

    kind: str | None = None  # one of `opdb.tensors.values.KINDS`; None means the sample's kind
    domain: tuple[float, float] | None = None  # the range of its ordinary values, both ends included
    divisor: bool = False  # keep out the integers that trap in a division: 0, and -1 under the smallest integer
    literal: tuple[Any, ...] | None = None  # the exact elements to use, flat, repeated as often as needed
    segments: tuple[int, ...] | None = None  # if the tensor holds several sequences, how many elements each has
    every_third: int | None = None  # an integer to put at elements 1, 4, 7 and so on, such as an ignored index


ORDINARY = Values("ordinary")


@dataclass(frozen=True)
class Dense:
    """A strided tensor."""

    shape: Shape
    dtype: str | None = None  # the name of a dtype; None means the sample's
    layout: str = "contiguous"  # or transposed, strided, expanded, channels-last, conjugate, negative
    offset: int = 0  # how many elements past an aligned address it starts
    values: Values = Values()
    on_cpu: bool = False  # it stays on the CPU, whatever the case's device is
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
    first_twice: bool = False  # the list's last item is the same tensor as its first

    def __iter__(self) -> Iterator[Dense]:
        repeating = cycle(self.dtypes), cycle(self.layouts), cycle(self.offsets), cycle(self.on_cpu)
        for shape, dtype, layout, offset, on_cpu in zip(self.shapes, *repeating, strict=False):
            yield Dense(shape, dtype, layout, offset, self.values, on_cpu, self.differentiable)


@dataclass(frozen=True)
class Ragged:
    """Where the components of a jagged tensor lie in its buffer.

    Operands of one call with equal `Ragged`s share their offsets and lengths tensors, and so their ragged size.
    """

    lengths: tuple[int, ...]
    # The number of unused rows after each component. Unless it is None, the tensor gets a `lengths` tensor.
    gaps: tuple[int, ...] | None = None
    start: int = 0  # unused rows before the first component
    index_dtype: str = "int64"
    cache: str = "none"  # which of the shortest and the longest length are cached: none, both, min or max
    twin: int = 0  # different numbers keep structures that are otherwise equal from sharing their tensors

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
        """Return the shape of a component, or of the buffer, that has `length` rows."""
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
    """An argument that is the same object as an earlier positional one, as in `add(x, x)`."""

    position: int


Operand = Dense | TensorList | Jagged


def operands_in(argument: object) -> list[Operand]:
    """Return the tensor recipes in an argument, which may be nested in lists and tuples."""
    if isinstance(argument, Operand):
        return [argument]
    return [each for item in argument for each in operands_in(item)] if isinstance(argument, list | tuple) else []


def shapes_of(operand: Operand) -> tuple[Shape, ...]:
    """Return the shape of a dense tensor, or those of a list's tensors or a jagged tensor's components."""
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
    # This many of the last `compared` arguments are constants. They get no gradient, and none flows back from their new
    # values.
    constants: int
    scratch: tuple[int | str, ...]  # these may hold anything afterwards
    results: int  # how many tensors the call returns
    returns_list: bool


@dataclass(frozen=True)
class Call:
    """The arguments of one call. Each is a recipe, a Python value, or a list or tuple of those."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    overload: str = ""  # the name of the ATen overload, if the call has to spell it out
    labels: tuple[str, ...] = ()  # tags that can't be read off the operands
    # For a call that needs so much memory that it runs only at the full level. Each dict has picks to change, such as
    # `{"cache": "both"}`, and gives a lighter sample that runs without that limit.
    stand_ins: tuple[dict[str, str], ...] = ()
    joined: int = 0  # this many of the first arguments are slices of one tensor, side by side in its dim 1
    # With `cotangent=infinite`, only this sequence gets an infinite output gradient. If None, scattered elements do.
    overflowing: OneSequence | None = None
    packing: Packing | None = None  # lets a finding say in which sequences the wrong elements lie
    writes: Writes | None = None
    names: Mapping[int | str, str] = field(default_factory=dict)  # what its author calls each argument, for findings
    # How many times larger than the output gradient the terms of a gradient are. The tolerance grows with this, since
    # the terms have rounding errors even where they cancel.
    gradient_scale: float = 1.0

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        """Every tensor operand, in the order in which they are built."""
        return tuple(operands_in([*self.args, *self.kwargs.values()]))

    @property
    def elements(self) -> int:
        return sum(math.prod(shape) for operand in self.operands for shape in shapes_of(operand))


def by_argument(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[int | str, Any]]:
    """Return a pair for each argument: its position or keyword, and its value."""
    return [*enumerate(args), *kwargs.items()]


def call(*args: Any, **kwargs: Any) -> Call:
    """Return the `Call` with these arguments, as in `call(Dense((2, 3)), dim=1)`."""
    return Call(args, kwargs)


# Labels that the checks act on.
MAY_REFUSE = "may-refuse"  # part of the result is undefined, so raising is as right as answering
NOT_RANDOM = "not-random"  # a random op has only one possible result here, as dropout has when it drops nothing
# The output gradient has zeros, and not poison such as NaN, in the rows that belong to no component.
CLEAN_GRADIENT = "clean-gradient"
# The output gradient is positive, so that nothing cancels in a long sum, which may then be taken in any order.
POSITIVE_GRADIENT = "positive-gradient"
# PyTorch chooses to refuse the call, but another implementation may answer it
CONVENTION = "convention"
