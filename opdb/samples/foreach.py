"""Sample families for the foreach ops, one per overload."""

import math
from dataclasses import replace
from functools import cache
from itertools import cycle, islice
from typing import Any

import torch

from opdb.model.families import Axis, Family, Picks, aimed, axis, family, fragile, invalid, option, require
from opdb.model.recipes import CONVENTION, ORDINARY, Call, Dense, Same, TensorList, Values
from opdb.runtime.dtypes import INEXACT, INTEGRAL, category, dtype_name, widest
from opdb.samples.lists import (
    LARGE_LAUNCH_FACTOR,
    REDUCED_SIZES,
    RELATIONS,
    WITH_COMPLEX128_SCALAR_LIST,
    list_axes,
    related_list,
    tensor_list,
)
from opdb.samples.numbers import (
    OTHER_DTYPE,
    SCALARS,
    SUMMED_VALUES,
    VALUES,
    Scalar,
    constant,
    is_special,
    other_dtype,
    scaled,
)

ABSENT = option("absent", None)
FACTORS = SCALARS.only("fitting", "int", "negative", "float", "bool", "complex", "zero", "one", "beyond-float16").plus(
    aimed("small", constant(0.01))  # brings a product back into the range of float16
)
ALPHAS = replace(FACTORS, name="alpha", options=(*FACTORS.options, ABSENT))
ASSORTED = fragile("assorted", None)


def _call(p: Picks, overload: str, *args: Any, **kwargs: Any) -> Call:
    """Return the call of an overload, with tags for special scalars and for lists that overfill a launch."""
    scalars = [*args, *kwargs.values(), *(set(args[-1]) if isinstance(args[-1], list) else ())]
    has_special = any(isinstance(each, int | float) and is_special(each) for each in scalars)
    # A kernel for complex128 scalar lists has room for fewer tensors than the others.
    tensors = sum(map(all, p.sizes))
    limits = (limit * factor for limit in WITH_COMPLEX128_SCALAR_LIST.values() for factor in (1, LARGE_LAUNCH_FACTOR))
    beyond = [f"over-{limit}-tensors" for limit in limits if tensors > limit]
    return Call(args, kwargs, overload, (*["special-argument"] * has_special, *beyond))


def _alpha(p: Picks) -> dict[str, Scalar]:
    """Return the `alpha` keyword, if the family has that axis and the pick isn't "absent"."""
    alpha = getattr(p, "alpha", None)
    return {} if alpha is None else {"alpha": alpha(p.dtype)}


def _scalar_list(p: Picks, count: int) -> list[Scalar]:
    """Return one scalar for each of `count` tensors.

    Neighbours differ, so that a kernel which reads the wrong one fails. Numbers repeat after 13, which divides no
    launch limit. The "assorted" pick mixes Python's types instead.
    """
    if p.scalar is None:
        return [(2, -1.5, True, 0.5 + 1j)[index % (4 if p.dtype.is_complex else 3)] for index in range(count)]
    first = p.scalar(p.dtype)
    step = 1 if isinstance(first, int) else 0.125
    period = [first ^ (n % 2 == 1) if isinstance(first, bool) else first + step * n for n in range(13)]
    return list(islice(cycle(period), count))


def _further(p: Picks, first: TensorList, values: Values) -> TensorList | Same:
    """Return a second or third list, which differs from `first` as the `other` pick says."""
    return Same(0) if p.other == "same-list" else related_list(p, first, values)


@cache
def unary(domain: tuple[float, float] | None = None) -> Family:
    """Return the family for an op on one list, whose ordinary values lie in `domain`."""

    @family("list", *list_axes(), VALUES)
    def make(p: Picks) -> Call:
        return Call((tensor_list(p, Values(domain=domain)),))

    return make


@cache
def with_scalar(scalars: Axis = SCALARS, values: Values = Values()) -> Family:
    @family("Scalar", *list_axes(), VALUES, scalars)
    def make(p: Picks) -> Call:
        return _call(p, "Scalar", tensor_list(p, values), p.scalar(p.dtype))

    return make


@cache
def with_scalar_list(scalars: Axis = SCALARS, values: Values = Values()) -> Family:
    @family("ScalarList", *list_axes(scalar_list=True), VALUES, scalars.plus(ASSORTED))
    def make(p: Picks) -> Call:
        return _call(p, "ScalarList", tensor_list(p, values), _scalar_list(p, len(p.sizes)))

    return make


@cache
def with_list(*, alpha: bool = False, values: Values = Values(), other: Values = Values()) -> Family:
    """Return the family for an op on two lists, which hold `values` and `other`."""

    @family("List", *list_axes(2), VALUES, RELATIONS, *[ALPHAS] * alpha)
    def make(p: Picks) -> Call:
        first = tensor_list(p, values)
        return _call(p, "List", first, _further(p, first, scaled(p, other) if _alpha(p) else other), **_alpha(p))

    return make


@cache
def with_tensor(*, alpha: bool = False) -> Family:
    """Return the family for an op on a list and one 0-dim tensor."""

    @family("Tensor", *list_axes(), VALUES, OTHER_DTYPE, axis("where", "device", fragile("cpu")), *[ALPHAS] * alpha)
    def make(p: Picks) -> Call:
        dtype = other_dtype(p.dtype, p.other_dtype)
        scalar = Dense((), dtype, values=Values("ordinary", (1.5, 4)), on_cpu=p.where == "cpu")
        return _call(p, "Tensor", tensor_list(p), scalar, **_alpha(p))

    return make


EXPONENTS = SCALARS.only("fitting", "int", "negative", "float", "bool", "complex", "zero", "one", "nan", "inf").plus(
    # PyTorch has a separate kernel for each of these exponents.
    *(fragile(str(exponent), constant(exponent)) for exponent in (0.5, -0.5, -1, -2, 3.0))
)
BASES = Values(domain=(0.25, 3))


@family("ScalarAndTensor", *list_axes(), VALUES, EXPONENTS, variants=("functional",))
def scalar_first(p: Picks) -> Call:
    return _call(p, "ScalarAndTensor", p.scalar(p.dtype), tensor_list(p, Values(domain=(0, 3))))


# Which of three lists gets the special values. With them in several factors, whether a product overflows would depend
# on the order of its steps.
_SPECIAL_IN = axis("special_in", 0, 1, 2)


def _three_lists(p: Picks, last: Values) -> tuple[Any, ...]:
    """Return the three lists of an op such as `addcmul`. The third holds the values `last`."""
    require(p.special_in == 0 or p.values not in ("ordinary", "ties"))
    special = (0, 1, 2) if p.values == "above-root" else (0, 1) if p.values == "near-max" else (p.special_in,)
    values = [
        each if index in special else replace(each, kind="ordinary")
        for index, each in enumerate([Values(), Values(), last])
    ]
    first = tensor_list(p, values[0])
    related = 1 + len(p.sizes) % 2  # which list the `other` pick applies to, so that both get a turn
    alike = replace(first, first_twice=False)
    return first, *(_further(p, first, values[i]) if i == related else replace(alike, values=values[i]) for i in (1, 2))


def pointwise(*, divides: bool = False) -> tuple[Family, ...]:
    """Return the families for `addcmul`, or with `divides` for `addcdiv`: `self + value * tensor1 (op) tensor2`."""
    last = Values(divisor=divides)
    axes = (VALUES, _SPECIAL_IN, RELATIONS)

    @family("Scalar", *list_axes(3), *axes, FACTORS.plus(ABSENT))
    def scalar(p: Picks) -> Call:
        return _call(p, "Scalar", *_three_lists(p, last), *([] if p.scalar is None else [p.scalar(p.dtype)]))

    @family("ScalarList", *list_axes(3, scalar_list=True), *axes, FACTORS.plus(ASSORTED))
    def scalar_list(p: Picks) -> Call:
        return _call(p, "ScalarList", *_three_lists(p, last), _scalar_list(p, len(p.sizes)))

    @family("Tensor", *list_axes(3, scalar_list=True), *axes, FACTORS.only("fitting", "int", "float", "complex"))
    def tensor(p: Picks) -> Call:
        scalars = _scalar_list(p, len(p.sizes))
        dtype = {bool: "bool", int: "int64", float: "float32", complex: "complex64"}[type(scalars[0])]
        if p.dtype == widest(p.dtype) and category(p.dtype) == type(scalars[0]).__name__:
            dtype = dtype_name(p.dtype)
        packed = Dense((len(scalars),), dtype, values=Values(literal=tuple(scalars)), on_cpu=True, differentiable=False)
        return _call(p, "Tensor", *_three_lists(p, last), packed)

    return scalar, scalar_list, tensor


# The weights of `lerp`. Torch switches formula at 0.5, so that both ends are exact, and these lie on both sides.
_WEIGHTS = axis(
    "scalar",
    *(option(str(weight), constant(weight)) for weight in (0.3, 0.8, -1.5, 2)),
    *(fragile(str(weight), constant(weight)) for weight in (0.5, 0, 1)),
    fragile("complex", constant(0.3 + 0.6j)),
)


def _lerp_ends(p: Picks) -> tuple[TensorList, TensorList | Same]:
    """Return the `start` and `end` lists of a `lerp` whose weights are Python scalars."""
    require(p.special_in < 2)
    start, end = _three_lists(Picks(**{**vars(p), "other": "alike"}), Values())[:2]
    return start, _further(p, start, end.values)


@family("Scalar", *list_axes(2), VALUES, _SPECIAL_IN, RELATIONS, _WEIGHTS)
def lerp_scalar(p: Picks) -> Call:
    return _call(p, "Scalar", *_lerp_ends(p), p.scalar(p.dtype))


@family("ScalarList", *list_axes(2, scalar_list=True), VALUES, _SPECIAL_IN, RELATIONS, _WEIGHTS)
def lerp_scalar_list(p: Picks) -> Call:
    return _call(p, "ScalarList", *_lerp_ends(p), _scalar_list(p, len(p.sizes)))


@family("List", *list_axes(3), VALUES, _SPECIAL_IN, RELATIONS)
def lerp_list(p: Picks) -> Call:
    return _call(p, "List", *_three_lists(p, Values(domain=(-0.5, 1.5))))


_ORDERS = axis(
    "ord",
    option("absent", None),
    *(option(str(order), order) for order in (1, 2, math.inf)),
    *(fragile(str(order), order) for order in (0, 3, 0.5, -1, -math.inf)),
    key=True,
)
_RESULT_DTYPES = axis("result", "absent", fragile("same"), "wider", fragile("float32"), key=True)


def norm(*, finite_orders: bool = False) -> Family:
    """Return the family for a norm of each tensor.

    `finite_orders` keeps only the orders that are finite and positive.
    """
    orders = _ORDERS.without("inf", "-inf", "-1", "0") if finite_orders else _ORDERS

    @family("Scalar", REDUCED_SIZES, *list_axes()[1:], SUMMED_VALUES, orders, _RESULT_DTYPES)
    def make(p: Picks) -> Call:
        require(p.result != "float32" or not p.dtype.is_complex)
        # Whether powers of subnormals underflow depends on the accumulator's width, which is the kernel's choice.
        require(p.values != "subnormal" or p.ord in (0, 1, math.inf, -math.inf))
        dtype = getattr(torch, other_dtype(p.dtype, p.result) or dtype_name(p.dtype), None)
        kwargs = {} if p.result == "absent" else {"dtype": dtype}
        return Call((tensor_list(p), *([] if p.ord is None else [p.ord])), kwargs, "Scalar")

    return make


# The family for a reduction with no further arguments: `unary`, with the list lengths that matter to reductions.
reduced = replace(unary(None), axes=(REDUCED_SIZES, *unary(None).axes[1:]))

_FORMATS = axis(
    "memory_format",
    option("absent", None),
    option("preserve", torch.preserve_format),
    fragile("contiguous", torch.contiguous_format),
    fragile("channels-last", torch.channels_last),
)


@family("list", *list_axes(), VALUES, _FORMATS)
def clone(p: Picks) -> Call:
    tensors = tensor_list(p)
    if p.memory_format == torch.channels_last:
        tensors = replace(tensors, shapes=tuple((*shape, 2, 1, 3, 2)[:4] for shape in tensors.shapes))
    return Call((tensors,), {} if p.memory_format is None else {"memory_format": p.memory_format})


_SOURCE_DTYPES = axis("source", "same", *map(fragile, (*INEXACT, "int64", "uint8", "bool", "assorted")), key=True)
_SOURCES = RELATIONS.without("wider", "narrower", "float32", "int32", "bool").plus(fragile("cpu"))


def _has_dtype_in(p: Picks, tensors: TensorList, dtypes: tuple[str, ...]) -> bool:
    """Return whether any of `tensors` has one of `dtypes`."""
    return any((dtype or dtype_name(p.dtype)) in dtypes for dtype in tensors.dtypes)


@family("List", *list_axes(2), VALUES, _SOURCES, _SOURCE_DTYPES, axis("non_blocking", None, False, True))
def copy(p: Picks) -> Call:
    target = tensor_list(p, ORDINARY)
    source = replace(target, values=Values(), on_cpu=(True,)) if p.other == "cpu" else _further(p, target, Values())
    if p.source != "same":
        require(isinstance(source, TensorList) and "negative" not in source.layouts)
        assert isinstance(source, TensorList)
        source = replace(source, dtypes=("float32", "float16", "float64") if p.source == "assorted" else (p.source,))
    if isinstance(source, TensorList) and _has_dtype_in(p, source, INEXACT) and _has_dtype_in(p, target, INTEGRAL[1:]):
        # C++ leaves the cast of a float undefined where the integer can't hold it.
        source = replace(source, values=Values("ordinary", (0, 100)))
    return Call((target, source, *([] if p.non_blocking is None else [p.non_blocking])))


# Each triple (m, k, n) is the product of an m x k and a k x n matrix.
_PRODUCTS = axis(
    "products",
    option("assorted", ((3, 4, 5), (2, 7, 1), (1, 1, 6), (9, 2, 3))),
    option("equal", ((8, 16, 8),) * 3),
    option("aligned", ((16, 32, 8), (64, 8, 24), (8, 128, 16))),
    option("long-sum", ((2, 1031, 3), (3, 512, 2))),
    option("one", ((4, 4, 4),)),
    option("many", tuple((1 + index % 3, 2 + index % 5, 1 + index % 4) for index in range(70))),
    fragile("empty", ((0, 3, 2), (2, 0, 3), (2, 3, 0), (2, 2, 2))),
)
_MATRIX_LAYOUTS = ("contiguous", "transposed", fragile("strided"), fragile("expanded"), fragile("conjugate"))


@family(
    "List",
    _PRODUCTS,
    axis("left", *_MATRIX_LAYOUTS),
    axis("right", *_MATRIX_LAYOUTS),
    axis("align", 0, 1),
    SUMMED_VALUES.without("large", "big", "offset"),
)
def matrices(p: Picks) -> Call:
    left = TensorList(tuple(each[:2] for each in p.products), layouts=(p.left,), offsets=(p.align,))
    return Call((left, TensorList(tuple(each[1:] for each in p.products), layouts=(p.right,), values=ORDINARY)))


def with_keyword(original: Family, position: int, keyword: str) -> Family:
    """Return the family with its last argument, which is at `position`, passed as `keyword` instead."""

    def make(p: Picks) -> Call:
        made = original.make(p)
        moved = dict(zip([keyword], made.args[position:], strict=False))
        return replace(made, args=made.args[:position], kwargs=moved | made.kwargs)

    return replace(original, make=make)


@cache
def misuse(*forms: str, lists: int = 1) -> Family:
    """Return a family of invalid calls, such as lists of unequal lengths, for each overload in `forms`.

    An overload, such as "Scalar" or "List", is named after its last argument. `lists` tensor lists come before that.
    """
    good = TensorList(((2, 2), (3, 3), (2, 2)))
    odd = {
        "shorter": TensorList(good.shapes[:2]),
        "longer": TensorList((*good.shapes, (2, 2))),
        "last-mismatched": TensorList((*good.shapes[:2], (5, 5))),
        "first-mismatched": TensorList(((4,), *good.shapes[1:])),
    }
    calls = {}
    for form in forms:
        count = lists + (form == "List")
        packed = Dense((3,), "float32", on_cpu=True, values=Values(literal=(1, 2, 3)))
        last = {"Scalar": 2, "ScalarList": [1, 2, 3], "Tensor": packed if lists > 1 else Dense(())}.get(form)
        tail = [] if last is None else [last]
        prefix = form and form + "-"
        calls[f"{prefix}no-tensors"] = Call((*[TensorList(())] * count, *tail), {}, form, (CONVENTION,))
        for position in range(1, count):
            for label, wrong in odd.items():
                operands = [wrong if index == position else good for index in range(count)]
                calls[f"{prefix}list-{position}-{label}"] = Call((*operands, *tail), {}, form)
        wrong_tails: dict[str, Any] = {}
        if form == "ScalarList":
            wrong_tails = {"too-few": [1, 2], "too-many": [1, 2, 3, 4]}
        elif form == "Tensor" and lists > 1:
            wrong_tails = {"too-few": replace(packed, shape=(2,)), "two-dims": replace(packed, shape=(3, 1))}
        elif form == "Tensor":
            wrong_tails = {"not-a-scalar": Dense((7,))}
        calls |= {prefix + label: Call((*[good] * count, wrong), {}, form) for label, wrong in wrong_tails.items()}
    return invalid("invalid", calls)
