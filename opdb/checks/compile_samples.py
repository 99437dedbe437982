"""Which calls the `compile` check traces, and which further samples then run through the same graph."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

from opdb.checks.backward import BACKWARD
from opdb.checks.base import variant_axis
from opdb.checks.call import is_writable
from opdb.checks.differentiation import gradient_plan
from opdb.checks.sparing import Chooser, Labels, distinct
from opdb.dtypes import INEXACT
from opdb.families import SPECIAL, Axis, Family, axis
from opdb.op import Op
from opdb.recipes import MAY_REFUSE, Dense, Jagged, TensorList, Values
from opdb.sample import Sample

_FURTHER_CALLS = {"default": 2, "full": 10, "light": 4}  # per op, besides those of `_essential`
_VALUES = ("ties", "negative", "nan", "inf")


def axes(op: Op) -> tuple[Axis, ...]:
    return (
        variant_axis(op, "functional", "inplace", "out"),
        axis("grad", "none", *["all"] * BACKWARD.suits(op)),
        # built: each operand is made inside the graph, as a view of a plain input.
        # from-target: a later operand is the in-place target, reversed inside the graph.
        axis("operands", "inputs", "built", "from-target"),
        axis("compiler", "aot_eager", "inductor"),
    )


def like_the_target(sample: Sample) -> int | None:
    """The first position after the target's where the target, reversed along its last dim, could stand."""
    first, *others = sample.call.args or [None]
    if not isinstance(first, Dense | TensorList | Jagged) or sample.dtype not in INEXACT:
        return None
    if isinstance(first, Jagged) and not (first.ragged_dim == 1 and first.regular):
        return None
    return next((position for position, other in enumerate(others, 1) if _outline(other) == _outline(first)), None)


def accepts(sample: Sample) -> bool:
    variant, operands, has_grad = sample.picks["variant"], sample.picks["operands"], sample.picks["grad"] == "all"
    if has_grad and (variant == "out" or SPECIAL in sample.traits or gradient_plan(sample) is None):
        return False
    if operands == "from-target" and (variant != "inplace" or like_the_target(sample) is None):
        return False
    if operands == "built" and (
        "aliased" in sample.tags or "view" in sample.tags or (has_grad and variant == "inplace")
    ):
        return False
    return is_writable(sample) and MAY_REFUSE not in sample.tags


def _outline(argument: Any, *, exact_extremes: bool = False) -> Hashable:
    """What Dynamo may specialize on. That includes whether a size is 0 or 1."""
    if isinstance(argument, list | tuple):
        return tuple(_outline(item, exact_extremes=exact_extremes) for item in argument)
    if isinstance(argument, Dense | TensorList):
        return replace(argument, values=Values())
    if not isinstance(argument, Jagged):
        return repr(argument)
    ragged = argument.ragged
    cached = [extreme(ragged.lengths) for extreme in (min, max) if ragged.cache in ("both", extreme.__name__)]
    sizes = (min(ragged.offsets[-1], 2), *(length if exact_extremes else min(length, 2) for length in cached))
    structure = replace(ragged, lengths=(len(ragged.lengths), *sizes), gaps=ragged.gaps and (), start=0)
    return replace(argument, ragged=structure, values=Values())


def signature(sample: Sample) -> Hashable:
    """Samples that agree on this differ only in data and in ragged lengths, so one graph has to serve them all."""
    call, picks = sample.call, sample.picks
    is_built = picks["operands"] == "built"  # the cached lengths are then Python ints
    arguments = _outline([call.args, list(call.kwargs.items())], exact_extremes=is_built)
    return call.overload, arguments, *(picks[name] for name in ("variant", "grad", "operands", "compiler"))


def _other_lengths(lengths: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Other batches of the same size. Lengths of 0 and 1 stay what they are in most, as a cached one must."""
    rotated = (*lengths[1:], *lengths[:1])
    return [
        tuple(length if length < 2 else 2 * length + 1 for length in rotated),
        (*lengths[:1], 0, *lengths[2:]),
        rotated,  # as many rows, so it also suits a graph that takes the buffer as a dense tensor
        tuple(length if length < 2 else 13 * length for length in reversed(lengths)),
        (0, *lengths[1:]),
        (*lengths[:-1], 0),
        (4,) * len(lengths),
        tuple(min(length, 2) for length in lengths),
    ]


def _relengthened(chooser: Chooser, family: Family, sample: Sample) -> Iterator[Labels]:
    free = [(each.name, each.find(sample.picks[each.name])) for each in family.axes if each.free == "ints"]
    for name, pick in free[:1]:
        assert pick is not None
        for lengths in _other_lengths(pick.value):
            labels = {**sample.picks, name: "_".join(map(str, lengths))}
            other = chooser.exactly(family, labels)
            if lengths != pick.value and other is not None and signature(other) == signature(sample):
                yield labels


def followers(chooser: Chooser, sample: Sample) -> list[Sample]:
    """Samples with other lengths and other kinds of values, which must not need another graph."""
    family = next(each for each in chooser.families if each.name == sample.family)
    batches = list(_relengthened(chooser, family, sample))
    found = []
    for batch, kind in zip_longest(batches, _VALUES):
        labels = batch or sample.picks
        other = kind and chooser.exactly(family, {**labels, "values": kind})
        found.append(other if other and signature(other) == signature(sample) else chooser.exactly(family, labels))
    return [other for other in distinct(found) if other != sample]


def _first(chooser: Chooser, compiler: str, *alternatives: Labels, row: int = 0) -> Sample | None:
    """From the first family that can make one of them."""
    made = (
        chooser.sample(family, {**labels, "compiler": compiler}, chooser.row(family, row))
        for labels in alternatives
        for family in chooser.families
    )
    return next(distinct(made), None)


def _essential(chooser: Chooser, compiler: str) -> Iterator[Sample | None]:
    """Every overload in every variant, gradients, and an operand that depends on the target."""
    for family in chooser.families:
        yield from (chooser.sample(family, {"variant": each, "compiler": compiler}) for each in chooser.op.variants)
    yield _first(chooser, compiler, {"grad": "all"}, row=1)
    yield _first(chooser, compiler, {"operands": "from-target", "variant": "inplace"})
    yield _first(chooser, compiler, {"operands": "built", "variant": "inplace"})


def _further(chooser: Chooser, own: list[Labels]) -> Iterator[Sample]:
    return distinct(
        chooser.sample(family, {**picks, **own[number % len(own)]}, wishes) or chooser.sample(family, picks, wishes)
        for number, (family, picks, wishes) in enumerate(chooser.ways())
    )


def _traced(chooser: Chooser, level: str) -> Iterator[Sample | None]:
    op, families = chooser.op, chooser.families
    if op.light:
        # A graph with gradients costs twice as much, and the pointwise fallback has no backward of its own.
        if op.pointwise:
            yield _first(chooser, "aot_eager", {})
        if level == "full" or not op.pointwise:
            yield _first(chooser, "aot_eager", {"grad": "all"}, {})
        if level == "full":
            yield from (chooser.sample(family, {"variant": op.variants[-1]}) for family in families)
        if level == "full" and not op.pointwise:
            yield from islice(_further(chooser, [{}, {"grad": "all"}]), _FURTHER_CALLS["light"])
            yield _first(chooser, "inductor", {"grad": "all"}, {})
        return
    plainest = _first(chooser, "aot_eager", {})
    yield plainest
    if level == "quick":
        return
    yield from _essential(chooser, "aot_eager")
    variants: list[Labels] = [{"variant": variant} for variant in op.variants if variant != "out"]
    yield from islice(_further(chooser, variants), _FURTHER_CALLS["default"])
    # With dense operands these two take well-trodden paths through AOTAutograd.
    if level == "full" or (plainest and any(isinstance(each, Jagged) for each in plainest.call.operands)):
        yield _first(chooser, "aot_eager", {"operands": "built", "grad": "all"}, {"operands": "built"})
        yield _first(chooser, "aot_eager", {"variant": "inplace", "grad": "all"})
    if level == "full":
        yield from (chooser.sample(family, {"grad": "all"}, chooser.row(family, 1)) for family in families)
        yield from islice(_further(chooser, [*variants, {"grad": "all"}]), _FURTHER_CALLS["full"])
        yield from _essential(chooser, "inductor")


def choose(chooser: Chooser, level: str) -> list[Sample]:
    traced = distinct(_traced(chooser, level))
    return list(distinct(each for sample in traced for each in (sample, *followers(chooser, sample))))
