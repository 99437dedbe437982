"""Which calls the `compile` check can trace, and which further samples then run through the same graph."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import zip_longest

from opdb.checks.backward import BACKWARD
from opdb.checks.base import variant_axis
from opdb.checks.call import is_writable
from opdb.checks.chooser import Chooser, Labels, distinct
from opdb.checks.compile_staging import NUMBERS, VIEWS, numbers_axis, staging_of, view_options
from opdb.checks.differentiation import gradient_plan
from opdb.model.families import SPECIAL, Axis, Family, aimed, axis
from opdb.model.op import Op
from opdb.model.recipes import MAY_REFUSE, Dense, Jagged, TensorList, Values
from opdb.model.sample import Sample
from opdb.runtime.dtypes import INEXACT

_VALUES = ("ties", "negative", "nan", "inf")
EXPORTERS = {"export": False, "export-strict": True}  # the options of `compiler` that export, and their `strict`
# The tags of operands that the graph can't view, or whose bases it can't write and have exactly restored.
_NOT_VIEWED = {"aliased", "nonfinite", "unused-rows", "complex"} | {
    prefix + layout for prefix in ("", "dense-") for layout in ("expanded", "conjugate", "negative")
}


def axes(op: Op) -> tuple[Axis, ...]:
    """Return the axes that the `compile` check adds to those of the op's families."""
    return (
        variant_axis(op, "functional", "inplace", "out"),
        axis("grad", "none", *["all"] * BACKWARD.suits(op)),
        # built: each operand is made inside the graph, as a view of a dense input.
        # from-target: a later operand is the in-place target, reversed inside the graph.
        axis("operands", "inputs", "built", "from-target", *view_options(op)),
        axis("compiler", "aot_eager", "inductor", *map(aimed, ("eager", *EXPORTERS))),
        numbers_axis(op),
    )


def like_the_target(sample: Sample) -> int | None:
    """Return the position of the first later argument that the reversed in-place target could replace, or None."""
    first, *others = sample.call.args or [None]
    if not isinstance(first, Dense | TensorList | Jagged) or sample.dtype not in INEXACT:
        return None
    if isinstance(first, Jagged) and not (first.ragged_dim == 1 and first.regular):
        return None
    return next(
        (position for position, other in enumerate(others, 1) if _specialized_on(other) == _specialized_on(first)), None
    )


def accepts(sample: Sample) -> bool:
    """Whether the sample's picks go together in a compiled call. For example, `out=` takes no gradients."""
    variant, operands, has_grad = (
        sample.check_picks["variant"],
        sample.check_picks["operands"],
        sample.check_picks["grad"] == "all",
    )
    if has_grad and (variant == "out" or SPECIAL in sample.traits or gradient_plan(sample) is None):
        return False
    if operands == "from-target" and (variant != "inplace" or like_the_target(sample) is None):
        return False
    if operands == "built" and (
        "aliased" in sample.tags or "view" in sample.tags or (has_grad and variant == "inplace")
    ):
        return False
    if operands in VIEWS and (
        has_grad or variant == "out" or SPECIAL in sample.traits or not sample.tags.isdisjoint(_NOT_VIEWED)
    ):
        return False
    if sample.check_picks["numbers"] in NUMBERS and operands != "inputs":
        return False
    return is_writable(sample) and MAY_REFUSE not in sample.tags


def _specialized_on(argument: object, *, exact_extremes: bool = False, exact_rows: bool = False) -> Hashable:
    """Return the argument with only what Dynamo may specialize a graph on.

    Values and ragged lengths are dropped, except for whether a size is 0 or 1. With `exact_extremes`, the cached
    shortest and longest lengths are kept as they are, and with `exact_rows` so is the buffer's number of rows.
    """
    if isinstance(argument, list | tuple):
        return tuple(_specialized_on(item, exact_extremes=exact_extremes, exact_rows=exact_rows) for item in argument)
    if isinstance(argument, Dense | TensorList):
        return replace(argument, values=Values())
    if not isinstance(argument, Jagged):
        return repr(argument)
    ragged = argument.ragged
    cached = [extreme(ragged.lengths) for extreme in (min, max) if ragged.cache in ("both", extreme.__name__)]
    rows = ragged.offsets[-1] if exact_rows else min(ragged.offsets[-1], 2)
    sizes = (rows, *(length if exact_extremes else min(length, 2) for length in cached))
    structure = replace(ragged, lengths=(len(ragged.lengths), *sizes), gaps=ragged.gaps and (), start=0)
    return replace(argument, ragged=structure, values=Values())


def signature(sample: Sample) -> Hashable:
    """Return a key shared by samples that differ only in values and ragged lengths. One graph must serve them."""
    call, picks = sample.call, sample.check_picks
    is_built = picks["operands"] == "built"  # the cached lengths are then Python ints
    # An exported program is for fixed sizes, and which view a buffer allows depends on its size too.
    is_fixed = picks["compiler"] in EXPORTERS or picks["operands"] in VIEWS
    arguments = [call.args, list(call.kwargs.items())]
    specialized = _specialized_on(arguments, exact_extremes=is_built or is_fixed, exact_rows=is_fixed)
    return call.overload, specialized, *picks.values()


def _other_lengths(lengths: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return other lengths for a batch with the same number of components.

    Most of them keep lengths of 0 and 1, since Dynamo specializes on whether a cached length is one of those.
    """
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


def _with_other_lengths(chooser: Chooser, family: Family, sample: Sample) -> Iterator[Labels]:
    """Yield the sample's picks with other ragged lengths, where the same graph should serve those."""
    free = [(each.name, each.find(sample.picks[each.name])) for each in family.axes if each.free == "ints"]
    for name, pick in free[:1]:
        assert pick is not None
        for lengths in _other_lengths(pick.value):
            labels = {**sample.picks, name: "_".join(map(str, lengths))}
            other = chooser.exactly(family, labels)
            if lengths != pick.value and other is not None and signature(other) == signature(sample):
                yield labels


def followers(chooser: Chooser, sample: Sample) -> list[Sample]:
    """Return further samples to run through the graph of `sample`, which must not make it recompile.

    They have other lengths, and other kinds of values. The plain compiled call has had those, so an exported one gets
    only one, and a sample with a `Staging` gets none.
    """
    if staging_of(sample) is not None:
        return []
    family = next(each for each in chooser.families if each.name == sample.family)
    batches = list(_with_other_lengths(chooser, family, sample))
    found = []
    for batch, kind in zip_longest(batches, _VALUES):
        labels = batch or sample.picks
        other = kind and chooser.exactly(family, {**labels, "values": kind})
        found.append(other if other and signature(other) == signature(sample) else chooser.exactly(family, labels))
    others = [other for other in distinct(found) if other != sample]
    return others[:1] if sample.check_picks["compiler"] in EXPORTERS else others
