"""Sample families for pointwise ops on jagged tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import dropwhile
from typing import Any

from opdb.model.families import Axis, Family, Option, Picks, axis, family, fragile, invalid, once, option, require
from opdb.model.recipes import ORDINARY, Call, Dense, Jagged, Same, Values, call
from opdb.samples.jagged import jagged, jagged_axes, small_jagged
from opdb.samples.numbers import OTHER_DTYPE, SCALARS, VALUES, Scalar, fitting_scalar, is_special, other_dtype, scaled

Domain = tuple[float, float] | None


def arguments(**alternatives: Call) -> Axis:
    """Return an axis of the arguments that follow the operands, as in `arguments(none=call(), two=call(alpha=2))`."""
    return axis("args", *(Option(label.replace("_", "-"), rest) for label, rest in alternatives.items()))


NO_ARGUMENTS = arguments(none=call())


def _broadcast_labels(operands: Sequence[Any]) -> Iterator[str]:
    """Yield tags for how the operands' shapes line up with the first jagged one, which picks PyTorch's code path."""
    first = next(operand for operand in operands if isinstance(operand, Jagged))
    for other in operands:
        if isinstance(other, Jagged) and other.regular != first.regular:
            before = first.ragged_dim - 1
            yield "broadcast-before-ragged" if other.regular[:before] != first.regular[:before] else "broadcast"
        elif isinstance(other, Dense):
            significant = len(list(dropwhile(lambda size: size == 1, other.shape)))
            if significant > first.ndim - 2:
                yield "dense-full-rank" if len(other.shape) == first.ndim else "dense-component-rank"
            else:
                yield "dense-all-ones" if other.shape and not significant else "dense-trailing"
    if sum(isinstance(operand, Jagged | Dense | Same) for operand in operands) > 2:
        yield "three-tensors"


def _call_with(rest: Call, *operands: Any) -> Call:
    """Return the call with `operands` followed by the arguments of `rest`, tagged by how they broadcast."""
    labels = tuple(_broadcast_labels([*operands, *rest.kwargs.values()]))
    return Call((*operands, *rest.args), rest.kwargs, labels=labels)


_unary_families: dict[tuple[Domain, int], Family] = {}


def unary(domain: Domain = None, rest: Axis = NO_ARGUMENTS) -> Family:
    """Return the family for an op on one jagged tensor with values in `domain`, followed by the arguments `rest`."""

    def make(p: Picks) -> Call:
        return _call_with(p.args, jagged(p, values=Values(domain=domain)))

    # Ops that share a family share its samples and their cached operands.
    return _unary_families.setdefault((domain, id(rest)), Family("unary", (*jagged_axes(), VALUES, rest), make))


_JAGGED_OTHERS = ("jagged", fragile("itself"), fragile("jagged-unit-dim"), fragile("jagged-other-strides"))
_DENSE_OTHERS = (
    "zero-dim",
    "cpu-zero-dim",
    "trailing",  # as large as the dims after the ragged one
    "last-dim",
    "leading-ones",  # as "trailing", with leading 1s up to the jagged tensor's rank
    "all-ones",
    "component",  # a whole component's shape, with 1 for the ragged size
    "per-batch",  # as "component", with a batch dim in front
    "batch-only",
)
OTHERS = axis("other", *_JAGGED_OTHERS, *map(fragile, _DENSE_OTHERS), key=True)
_ON_EITHER_SIDE = OTHERS.plus(*(fragile(f"left-{kind}") for kind in ("trailing", "zero-dim", "per-batch")))


def other_operand(first: Jagged, kind: str, values: Values = Values(), dtype: str | None = None) -> Any:
    """Return a second operand that broadcasts with `first`. `kind` is a label of `OTHERS`."""
    if kind == "itself":
        require(dtype is None and not values.divisor)
        return Same(0)
    if kind.startswith("jagged"):
        other = replace(first, values=values, dtype=dtype)
        if kind == "jagged-unit-dim":
            require(first.regular)
            return replace(other, regular=(*first.regular[:-1], 1))
        if kind == "jagged-other-strides":
            return replace(other, layout="contiguous" if first.layout == "strided" else "strided")
        return other
    batch, component = len(first.ragged.lengths), first.shape_with(1)
    trailing = component[first.ragged_dim :]
    require(trailing or kind not in ("trailing", "last-dim", "leading-ones"))
    shape = {
        "trailing": trailing,
        "last-dim": trailing[-1:],
        "leading-ones": (*[1] * (first.ragged_dim + 1), *trailing),
        "all-ones": (1,) * first.ndim,
        "component": component,
        "per-batch": (batch, *component),
        "batch-only": (batch, *[1] * len(component)),
    }.get(kind, ())
    return Dense(shape, dtype, values=values, on_cpu=kind == "cpu-zero-dim")


def _with_scalar_label(made: Call, scalar: Scalar) -> Call:
    return replace(made, labels=("special-argument",) * is_special(scalar))


_binary_families: dict[tuple[Any, ...], tuple[Family, ...]] = {}


def binary(
    left: Values = Values(), right: Values = Values(), rest: Axis = NO_ARGUMENTS, scalars: Axis | None = SCALARS
) -> tuple[Family, ...]:
    """Return the families of a binary op: one with a second tensor on either side, and one with a Python scalar.

    `left` and `right` are the operands' values. With `scalars=None` there is no family with a scalar.
    """

    @family("binary", *jagged_axes(), replace(VALUES, key=False), _ON_EITHER_SIDE, replace(OTHER_DTYPE, key=True), rest)
    def with_tensor(p: Picks) -> Call:
        dtype = other_dtype(p.dtype, p.other_dtype)
        require(dtype is not None or p.other_dtype == "same")
        require(p.other_dtype == "same" or p.values == "ordinary")  # a kind of value is made for one dtype
        second_values = scaled(p, right) if "alpha" in p.args.kwargs else right
        if not p.other.startswith("left-"):
            first = jagged(p, values=left)
            return _call_with(p.args, first, other_operand(first, p.other, second_values, dtype))
        second = jagged(p, values=second_values)
        return _call_with(p.args, other_operand(second, p.other.removeprefix("left-"), left, dtype), second)

    @family("scalar", *jagged_axes(), VALUES, scalars or SCALARS, rest)
    def with_scalar(p: Picks) -> Call:
        scalar = p.scalar(p.dtype)
        return _with_scalar_label(_call_with(p.args, jagged(p, values=left), scalar), scalar)

    families = (with_tensor, with_scalar) if scalars else (with_tensor,)
    return _binary_families.setdefault((left, right, id(rest), scalars), families)


@cache
def scalar_first(values: Values, scalars: Axis) -> Family:
    """Return the family for an op that has an overload with a Python scalar on the left."""

    @family("scalar-first", *jagged_axes(), VALUES, scalars, variants=("functional",))
    def make(p: Picks) -> Call:
        return _with_scalar_label(call(p.scalar(p.dtype), jagged(p, values=values)), p.scalar(p.dtype))

    return make


def _mismatches() -> dict[str, Call]:
    first = small_jagged()
    return {
        "other-lengths": call(first, small_jagged(lengths=(1, 2, 3))),  # as many rows in all
        "other-batch": call(first, small_jagged(lengths=(3, 3))),
        "other-width": call(first, small_jagged((5,))),
        "other-ragged-dim": call(small_jagged((6,)), small_jagged((6,), ragged_dim=2)),
        "dense-other-width": call(first, Dense((5,))),
        "dense-other-batch": call(first, Dense((2, 1, 4))),
        "dense-like-the-buffer": call(first, Dense((6, 4))),
    }


MISMATCHED = invalid("invalid", _mismatches())

# The kinds of `clamp`'s bounds, as "min+max". Torch takes two scalars or two tensors, but not one of each.
_BOUNDS = axis(
    "bounds",
    "scalar+scalar",
    "scalar+absent",
    "absent+scalar",
    *(fragile(f"{kind}+absent") for kind in ("jagged", "trailing", "zero-dim")),
    *map(once, ("absent+jagged", "absent+trailing", "jagged+jagged", "trailing+zero-dim")),
)


def _bound(p: Picks, first: Jagged, kind: str, scalar: float) -> Any:
    """Return one bound of `clamp`: None, a number near `scalar` that suits the dtype, or a tensor."""
    if kind in ("scalar", "absent"):
        return None if kind == "absent" else scalar if p.dtype.is_floating_point else abs(int(scalar))
    return other_operand(first, kind)


@family("clamp", *jagged_axes(), VALUES, _BOUNDS)
def clamp(p: Picks) -> Call:
    first, (lower, upper) = jagged(p), p.bounds.split("+")
    bounds = {"min": _bound(p, first, lower, -1.5), "max": _bound(p, first, upper, 2.5)}
    return _call_with(call(**{name: bound for name, bound in bounds.items() if bound is not None}), first)


_FURTHER = ("jagged", fragile("trailing"), fragile("zero-dim"), fragile("per-batch"))


@cache
def ternary(last: Values = ORDINARY, *, keyword: str | None = None) -> Family:
    """Return the family for an op on three operands, the third of which holds the values `last`.

    `keyword` names an optional scalar, such as the `value` of `addcmul`. Without one, the third operand can be a
    scalar, as the weight of `lerp` can.
    """
    third = axis("third", *_FURTHER) if keyword else axis("third", "scalar", *map(fragile, ("jagged", "trailing")))

    @family("ternary", *jagged_axes(), VALUES, axis("other", *_FURTHER), third, axis("factor", False, True))
    def make(p: Picks) -> Call:
        first = jagged(p)
        operands = [first, other_operand(first, p.other, ORDINARY)]
        operands.append((0.8 if p.factor else 0.3) if p.third == "scalar" else other_operand(first, p.third, last))
        return _call_with(call(**({keyword: fitting_scalar(p.dtype)} if keyword and p.factor else {})), *operands)

    return make


_FILLS = axis("fill", "scalar", fragile("zero-dim"), option("zero"), fragile("neg-inf", dtypes=("float16", "float32")))


@family("mask", *jagged_axes(), VALUES, replace(OTHERS.without("itself", "cpu-zero-dim"), key=False), _FILLS)
def masked_fill(p: Picks) -> Call:
    first = jagged(p)
    fill = {"scalar": fitting_scalar(p.dtype), "zero-dim": Dense(()), "zero": 0, "neg-inf": float("-inf")}[p.fill]
    return _call_with(call(), first, other_operand(first, p.other, ORDINARY, "bool"), fill)
