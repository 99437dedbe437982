"""Chooses the samples of the `meta` and `compile` checks, which cost too much to cover every option.

Each public function but `first` and `for_each_path` yields the samples of a row of `levels.STEPS`, which says
at which level they run.
"""

from collections.abc import Callable, Hashable, Iterator
from itertools import islice

from opdb.checks.chooser import Chooser, Labels, distinct, holds_data
from opdb.checks.compile_staging import NUMBERS, VIEWS
from opdb.model.families import LARGE, ONCE, SPECIAL, Family, check_labels
from opdb.model.op import EXPORT
from opdb.model.recipes import Jagged, Operand, Same
from opdb.model.sample import Sample
from opdb.tensors.arguments import replaced

Found = Iterator[Sample | None]  # None stands for a sample that the op doesn't have

_GRADIENTS = {"grad": "all"}
_EVEN_SIZES = {"sizes": "2x3x4_38"}  # only a last dim of even size can be viewed as a dtype that is twice as wide


def first(chooser: Chooser, *alternatives: Labels, row: int = 0) -> Sample | None:
    """Return one sample, for the first of `alternatives` that any of the op's families can make, or None.

    Each alternative has picks on the check's axes, such as `{"grad": "all"}`. `row` varies the picks on the family's
    axes, and 0 gives the simplest ones.
    """
    made = (
        chooser.sample(family, check_labels(**picks), chooser.row(family, row))
        for picks in alternatives
        for family in chooser.families
    )
    return next(distinct(made), None)


def _in_every_variant(chooser: Chooser, families: list[Family], **picks: str) -> Found:
    variants = chooser.op.variants
    return (chooser.sample(family, check_labels(variant=each, **picks)) for family in families for each in variants)


def first_family_on_meta(chooser: Chooser) -> Found:
    return _in_every_variant(chooser, chooser.families[:1])


def first_family_on_fake(chooser: Chooser) -> Found:
    return (chooser.sample(family, check_labels(tensors="fake")) for family in chooser.families[:1])


def every_family_without_data(chooser: Chooser) -> Found:
    """Yield each family's simplest call on meta and on fake tensors, and one call on a view with symbolic sizes."""
    yield from _in_every_variant(chooser, chooser.families)
    yield from (chooser.sample(family, check_labels(tensors="fake")) for family in chooser.families)
    for family in chooser.families[:1]:
        views = {each.name: "view" for each in family.axes if each.find("view")}
        yield chooser.sample(family, check_labels(tensors="symbolic"), {**chooser.row(family, 1), **views})


def varied_without_data(chooser: Chooser, **counts: int) -> Found:
    """Yield calls with different options. `meta=10, fake=2` asks for 10 on meta tensors and 2 on fake ones."""
    variants = chooser.op.variants
    for tensors, count in counts.items():
        varied = (
            chooser.sample(
                family,
                {**picks, **check_labels(tensors=tensors)},
                {**preferred, **check_labels(variant=variants[number % len(variants)])},
            )
            for number, (family, picks, preferred) in enumerate(chooser.ways())
        )
        yield from islice(distinct(varied), count)


def _essential_graphs(chooser: Chooser, compiler: str) -> Found:
    """Yield each overload in each variant, a call with gradients, and in-place calls on operands made in the graph."""
    yield from _in_every_variant(chooser, chooser.families, compiler=compiler)
    yield first(chooser, {"grad": "all", "compiler": compiler}, row=1)
    yield first(chooser, {"operands": "from-target", "variant": "inplace", "compiler": compiler})
    yield first(chooser, {"operands": "built", "variant": "inplace", "compiler": compiler})


def _varied_graphs(chooser: Chooser, count: int, turns: list[Labels]) -> Found:
    """Yield `count` calls that each have different options. Their picks on the check's axes cycle through `turns`."""
    varied = (
        chooser.sample(family, {**picks, **check_labels(**turns[number % len(turns)])}, preferred)
        or chooser.sample(family, picks, preferred)
        for number, (family, picks, preferred) in enumerate(chooser.ways())
    )
    return islice(distinct(varied), count)


def _variants(chooser: Chooser) -> list[Labels]:
    return [{"variant": variant} for variant in chooser.op.variants if variant != "out"]


def simplest_graph(chooser: Chooser) -> Found:
    yield first(chooser, {})


def graph_with_gradients(chooser: Chooser) -> Found:
    yield first(chooser, _GRADIENTS, {})


def usual_graphs(chooser: Chooser) -> Found:
    yield from _essential_graphs(chooser, "aot_eager")
    yield from _varied_graphs(chooser, 2, _variants(chooser))


def graphs_that_build_and_write(chooser: Chooser) -> Found:
    """Yield a call whose operands are made inside the graph, and an in-place call with gradients."""
    yield first(chooser, {"operands": "built", **_GRADIENTS}, {"operands": "built"})
    yield first(chooser, {"variant": "inplace", **_GRADIENTS})


def graph_of_each_family(chooser: Chooser) -> Found:
    return (chooser.sample(family, check_labels(variant=chooser.op.variants[-1])) for family in chooser.families)


def few_further_graphs(chooser: Chooser) -> Found:
    yield from _varied_graphs(chooser, 4, [{}, _GRADIENTS])
    yield from (first(chooser, {**picks, "compiler": "inductor"}) for picks in (_GRADIENTS, {}))


def further_graphs(chooser: Chooser) -> Found:
    for family in chooser.families:
        yield chooser.sample(family, check_labels(**_GRADIENTS), chooser.row(family, 1))
    yield from _varied_graphs(chooser, 10, [*_variants(chooser), _GRADIENTS])
    yield from _essential_graphs(chooser, "inductor")


def for_each_path(samples: Callable[[Chooser], Found], part: str | None = None) -> Callable[[Chooser], Found]:
    """Return `samples` for PyTorch's ops alone, and with a `part` only for those that stand for others in it.

    A user's kernel gets none of them, since it would be blamed for the compiler's own faults.
    """

    def limited(chooser: Chooser) -> Found:
        if chooser.op.is_pytorchs and (part is None or part in chooser.op.coverage.stands_for):
            yield from samples(chooser)

    return limited


def exported_graphs(chooser: Chooser) -> Found:
    """Yield the simplest call in both kinds of export, then each overload, gradients and other operands.

    Only a strict export takes a jagged input. For other calls, the further samples use the default, which isn't strict.
    """
    simplest = first(chooser, {"compiler": "export"})
    yield from (simplest, first(chooser, {"compiler": "export-strict"}))
    if simplest is not None and not chooser.op.shares_its_kernel:
        has_jagged = any(isinstance(operand, Jagged) for operand in simplest.call.operands)
        yield from _essential_graphs(chooser, "export-strict" if has_jagged else "export")
        yield first(chooser, {"operands": "built", "compiler": "export"})
    # What export makes of an input that is a view doesn't depend on the op.
    for family in chooser.families[:1] if EXPORT in chooser.op.coverage.stands_for else ():
        if "make" in family.axis_names(()):
            yield chooser.sample(family, {"make": "view", **check_labels(compiler="export-strict")})


def graphs_on_views(chooser: Chooser, compiler: str = "aot_eager") -> Found:
    """Yield a call on each kind of view of tensors that the graph then writes, and an in-place call on two kinds."""
    ways = [{"operands": view} for view in VIEWS]
    ways += [{"operands": view, "variant": "inplace"} for view in ("view", "view-of-narrower")]
    for way in ways:
        labels = check_labels(**way, compiler=compiler)
        yield next(distinct(chooser.sample(family, labels, _EVEN_SIZES) for family in chooser.families), None)


def inductor_graphs(chooser: Chooser) -> Found:
    """Yield each overload under Inductor, in place too. A complex case also gets conjugate views."""
    for family in chooser.families:
        for variant in _variants(chooser):
            yield chooser.sample(family, check_labels(**variant, compiler="inductor"))
        for each in family.axes if chooser.dtype.startswith("complex") else ():
            if each.lists("conjugate"):
                yield chooser.sample(family, {each.name: "conjugate", **check_labels(compiler="inductor")})


def inductor_graphs_and_views(chooser: Chooser) -> Found:
    yield from inductor_graphs(chooser)
    yield from graphs_on_views(chooser, "inductor")


def _spelling(sample: Sample) -> Hashable:
    """Return a key shared by calls that have the same keywords, and numbers of the same types in the same places."""
    call = sample.call
    without_operands = replaced([call.args, call.kwargs], Operand | Same, lambda _: "tensor")
    return repr(replaced(without_operands, int | float | complex, type))


def _spellings(chooser: Chooser, family: Family) -> list[Labels]:
    """Return picks for each `_spelling` that the family's simplest call has, or gets from one other option."""
    arguments = (each for each in family.axes if not each.free and not holds_data(each))
    changes: list[Labels] = [
        {each.name: option.label} for each in arguments for option in each.usable(chooser.dtype, {LARGE, ONCE, SPECIAL})
    ]
    found: dict[Hashable, Labels] = {}
    for picks in [{}, *changes]:
        if (sample := chooser.sample(family, picks)) is not None:
            found.setdefault(_spelling(sample), picks)
    return list(found.values())


def graphs_with_numbers_in_tensors(chooser: Chooser) -> Found:
    """Yield each way to pass a tensor for a number, with each of the op's keywords. The variants take turns."""
    variants = _variants(chooser)
    for family in chooser.families:
        for start, picks in enumerate(_spellings(chooser, family)):
            for turn, numbers in enumerate(NUMBERS, start):
                labels = {**picks, **check_labels(numbers=numbers)}
                yield chooser.sample(family, labels, check_labels(**variants[turn % len(variants)]))
