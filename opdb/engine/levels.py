"""What each level runs, in three tables.

`SCHEDULES` has the dtypes of each check. `DEPTHS` says how thoroughly the eager checks cover the options of an op's
families. `STEPS` lists the samples of the checks that cost too much for that. An op's lead dtype is the one that gets
the most samples, and is float32 for most ops.

docs/levels.md prints these tables. A level runs everything that the level below it runs.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import NamedTuple

from opdb.checks.base import Check
from opdb.checks.chooser import Chooser
from opdb.engine import conditioned, promised, sharded, traced
from opdb.model.families import HUGE, LARGE, RARE
from opdb.model.op import EXPORT, INDUCTOR, NUMBERS_IN_TENSORS, WRITTEN_VIEWS, Op
from opdb.model.results import Settings
from opdb.runtime.dtypes import DTYPES
from opdb.samples.covering import Strength

LEVELS = QUICK, DEFAULT, FULL = "quick", "default", "full"
FUZZ_EXAMPLES = {QUICK: 4, DEFAULT: 10, FULL: 25}
# `quick` leaves out a case that takes this many times as long as a usual one
_TOO_COSTLY_FOR_QUICK = 50


class Kind(Enum):
    """The kinds of op. The more ops share a code path in PyTorch, the fewer samples each of them needs."""

    USERS = "your op or kernel"
    USUAL = "most ops"
    FOREACH = "foreach op"
    LIGHT = "light op"  # it shares most of its code with other ops
    POINTWISE = "pointwise jagged op"  # a light op that is pointwise


def kind_of(op: Op) -> Kind:
    if not op.is_pytorchs:
        return Kind.USERS
    if op.coverage.light:
        return Kind.POINTWISE if op.pointwise else Kind.LIGHT
    return Kind.FOREACH if op.routed else Kind.USUAL


def turn(op: Op, count: int) -> int:
    """Return a number below `count` for the op, so that ops can share out work that is too costly for all to do.

    The number comes from the op's name alone, so adding an op changes no other op's turn.
    """
    return zlib.crc32(op.name.encode()) % count


class Schedule(NamedTuple):
    """The dtypes that a check runs in at each level. Where a row says float32, an op's lead dtype takes its place."""

    quick: Sequence[str]
    default: Sequence[str]
    full: Sequence[str]
    seconds: float  # the rough cost of a case, for balancing shards
    light_ops_from: str = QUICK  # the lowest level that runs the check for light ops
    # Further dtypes for the ops that aren't light. Each op gets one of them at `default`, and all of them at `full`.
    in_turns: Sequence[str] = ()


_ALL = tuple(DTYPES)
_ONE = ("float32",)
_FEW = ("int64", "bfloat16", "float32")
_INEXACT = ("float16", "bfloat16", "float32", "float64", "complex64")
# The CPU has only the slow route through a foreach op. So there, a few samples are enough to show that the `path` check
# sees the route.
_PATH_ON_CPU = "path, on the CPU"

SCHEDULES = {
    "forward": Schedule(_FEW, _ALL, _ALL, 0.011),
    "inplace": Schedule(_FEW, _ALL, _ALL, 0.011),
    "backward": Schedule(_ONE, _INEXACT, _ALL, 0.025),
    "errors": Schedule(_ONE, _FEW, _ALL, 0.005),
    "meta": Schedule(_ONE, _ONE, _FEW, 0.06),
    "compile": Schedule(_ONE, _ONE, _ONE, 0.4, DEFAULT, in_turns=("int64", "bfloat16", "complex64")),
    "path": Schedule(_FEW, _ALL, _ALL, 0.01),
    _PATH_ON_CPU: Schedule(_ONE, _ONE, _ONE, 0.002),
    "conditions": Schedule(_ONE, _ONE, _ONE, 0.05, DEFAULT),
    "sharded": Schedule((), _ONE, _ONE, 0.1),
    "fuzz": Schedule(_ONE, _ONE, _FEW, 0.06, DEFAULT),
}


class Depth(NamedTuple):
    """How thoroughly a case covers the options of its families."""

    strength: Strength
    without: tuple[str, ...] = (HUGE, RARE)  # the traits of the options that it leaves out
    one_in: int = 1  # it keeps only one sample in so many, and different ones in each dtype
    pairs_for_one_op_in: int = 0  # if not 0, one op in so many gets `Strength.PAIRS` in place of `strength`


_EACH, _KEY_PAIRS, _PAIRS, _EVERY_PAIR = Strength
_THIRD = Depth(_EACH, one_in=3)
_SMALL = (HUGE, RARE, LARGE)
_SMALL_THIRD = Depth(_EACH, _SMALL, one_in=3)
_AT_FULL = Depth(_EVERY_PAIR, ()), Depth(_KEY_PAIRS, (HUGE,), pairs_for_one_op_in=6)
_USUAL = (Depth(_EACH), _SMALL_THIRD), (Depth(_PAIRS, (HUGE,)), Depth(_KEY_PAIRS)), _AT_FULL
# A foreach op needs fewer `inplace` and `backward` samples. Its in-place variant runs the kernel that `forward` covers
# in pairs, and its gradients come from the dense op's formulas.
_SAME_KERNEL = (Depth(_EACH, _SMALL), _SMALL_THIRD), (Depth(_KEY_PAIRS, (HUGE,)), Depth(_KEY_PAIRS)), _AT_FULL

# The key is a kind of op and a check. None stands for each check that has no row of its own. A row has a pair for each
# level: the depth in the op's lead dtype, and the depth in its other dtypes.
DEPTHS: Mapping[tuple[Kind, str | None], Sequence[tuple[Depth, Depth]]] = {
    (Kind.USERS, None): [(Depth(_EACH),) * 2, _USUAL[1], (_AT_FULL[0], Depth(_PAIRS, (HUGE,)))],
    (Kind.USUAL, None): _USUAL,
    (Kind.FOREACH, None): _USUAL,
    (Kind.FOREACH, "inplace"): _SAME_KERNEL,
    (Kind.FOREACH, "backward"): _SAME_KERNEL,
    (Kind.FOREACH, _PATH_ON_CPU): [(Depth(_EACH, _SMALL),) * 2] * 3,
    (Kind.LIGHT, None): [_USUAL[0], (Depth(_EACH, (HUGE,)), _THIRD), (Depth(_PAIRS, ()), Depth(_EACH, (HUGE,)))],
    (Kind.POINTWISE, None): [
        (Depth(_EACH, one_in=12), Depth(_EACH, _SMALL, one_in=12)),
        (Depth(_EACH), _THIRD),
        (Depth(_KEY_PAIRS, (), pairs_for_one_op_in=8), Depth(_EACH)),
    ],
}


class Step(NamedTuple):
    """Some samples of a check that costs too much to cover options, and the lowest level that runs them."""

    what: str
    samples: Callable[[Chooser], traced.Found]
    # Each field from here on is the lowest level for one `Kind` of op, or None for never. Users' ops count as usual.
    usual: str | None
    foreach: str | None
    light: str | None
    pointwise: str | None
    dtype: str | None = None  # if set, only the case in this dtype has these samples


def _dynamo_alone_in_turns(chooser: Chooser) -> traced.Found:
    """Yield the simplest call. Only one op in four takes it through AOTAutograd, which treats all of them alike."""
    yield traced.first(chooser, {"compiler": "eager"} if turn(chooser.op, 4) else {})


def _more_shards_in_turns(chooser: Chooser) -> traced.Found:
    yield from sharded.in_turns(chooser) if turn(chooser.op, 2) else ()


def _by_path(
    what: str, samples: Callable[[Chooser], traced.Found], part: str, *others: str | None, dtype: str | None = None
) -> list[Step]:
    """Return a row for the ops that stand for a code path, at `default`, and one with the levels for the `others`."""
    rows = [Step(f"{what}, for one op on each path", traced.for_each_path(samples, part), *[DEFAULT] * 4)]
    if others:
        rows.append(Step(f"{what}, for PyTorch's other ops", traced.for_each_path(samples), *others))
    return [each._replace(dtype=dtype) for each in rows]


_Q, _D, _F = LEVELS
_COMPLEX = "complex64"  # an op that stands for others under Inductor always has a `compile` case in this dtype
STEPS = {
    "meta": [
        Step("the first family, in each variant", traced.first_family_on_meta, _Q, _Q, _Q, _Q),
        Step("the first family, on fake tensors", traced.first_family_on_fake, _D, _D, _D, _D),
        Step("every family, and a view with symbolic sizes", traced.every_family_without_data, _D, _D, _F, _F),
        Step("12 varied calls", partial(traced.varied_without_data, meta=10, fake=2), _D, _D, _F, _F),
        Step(
            "124 varied calls", partial(traced.varied_without_data, meta=100, fake=16, symbolic=8), _F, _F, None, None
        ),
    ],
    "compile": [
        Step("the simplest call, under Dynamo alone for 3 ops in 4", _dynamo_alone_in_turns, None, None, None, _Q),
        Step("the simplest call", traced.simplest_graph, _Q, _Q, None, _F),
        Step("the simplest call with gradients", traced.graph_with_gradients, None, None, _Q, _F),
        Step("every overload and variant, gradients, 2 varied calls", traced.usual_graphs, _D, _D, None, None),
        Step("operands made in the graph, in-place gradients", traced.graphs_that_build_and_write, _D, _F, None, None),
        Step("every overload", traced.graph_of_each_family, None, None, _F, _F),
        Step("4 varied calls, and 2 under inductor", traced.few_further_graphs, None, None, _F, None),
        Step("gradients of every overload, 10 varied calls, inductor", traced.further_graphs, _F, _F, None, None),
        *_by_path("`torch.export`", traced.exported_graphs, EXPORT, _F, _F, _F, _F),
        *_by_path("numbers in tensors", traced.graphs_with_numbers_in_tensors, NUMBERS_IN_TENSORS, _F, _F, _F, _F),
        *_by_path("inductor, in place and on views", traced.inductor_graphs_and_views, INDUCTOR),
        *_by_path("views of what is then written", traced.graphs_on_views, WRITTEN_VIEWS, _F, _F, _F, None),
        *_by_path("inductor, in place too", traced.inductor_graphs, INDUCTOR, None, _F, None, None, dtype=_COMPLEX),
    ],
    "conditions": [
        Step("each condition on the simplest call", conditioned.once_each, _Q, _Q, _Q, _Q),
        Step("on every overload", conditioned.in_every_overload, _D, _D, _D, _F),
        Step("spellings and promises, on the simplest call", promised.on_the_simplest_call, _D, _D, _D, _D),
        Step("spellings and promises, in every form", promised.in_every_form, _D, _D, _D, _F),
        Step("with each argument, and 2 more options", partial(conditioned.varied, count=2), _D, None, None, None),
        Step("with each argument, and 8 more options", partial(conditioned.varied, count=8), _F, _F, _F, _F),
    ],
    "sharded": [
        Step("the simplest call", sharded.simplest, _Q, _Q, _Q, None),
        Step("every overload and variant, sharded and partial", sharded.sharded_and_partial, _D, _D, _D, None),
        Step("every overload in 1 more placement, for 1 op in 2", _more_shards_in_turns, _D, _D, _D, None),
        Step("with each argument that the ranks have to agree on", sharded.with_arguments, _D, _D, _D, None),
        Step("an optimizer with its options on", sharded.with_every_option_on, _D, _D, _D, None),
        Step("every placement, for the main ops", sharded.every_placement_if_thorough, _D, _D, _D, None),
        Step("every placement", sharded.every_placement, _F, _F, _F, None),
    ],
}


def _row_name(check: Check) -> str:
    return _PATH_ON_CPU if check.name == "path" and check.is_on_cpu else check.name


def _reaches(level: str, lowest: str | None) -> bool:
    return lowest is not None and LEVELS.index(level) >= LEVELS.index(lowest)


def schedule(check: Check) -> Schedule:
    return SCHEDULES[_row_name(check)]


def depth(op: Op, check: Check, dtype: str, level: str) -> Depth:
    """Return the cell of `DEPTHS` that applies to a case."""
    kind, is_lead = kind_of(op), dtype == op.coverage.lead_dtype
    found = (DEPTHS.get((kind, _row_name(check))) or DEPTHS[kind, None])[LEVELS.index(level)][not is_lead]
    period = found.pairs_for_one_op_in
    has_turn = period and (turn(op, period) + (0 if is_lead else _ALL.index(dtype))) % period == 0
    return found._replace(strength=_PAIRS) if has_turn else found


def steps(op: Op, check: Check, dtype: str, level: str) -> list[Step]:
    """Return the rows of `STEPS` that a case runs. Outside the lead dtype, `compile` has few but the quick ones."""
    column = "usual" if kind_of(op) is Kind.USERS else kind_of(op).name.lower()
    # A light op takes no turn. It has another dtype only if that is asked for, and then gets all of the level's rows.
    is_in_turn = schedule(check).in_turns and dtype != op.coverage.lead_dtype and not op.coverage.light
    rows = (each for each in STEPS[check.name] if each.dtype in (None, dtype))
    return [each for each in rows if _reaches(QUICK if is_in_turn and not each.dtype else level, getattr(each, column))]


def has_case(op: Op, check: Check, level: str) -> bool:
    """Whether `level` runs the check for the op, without its being asked for by name."""
    coverage = op.coverage
    if not getattr(schedule(check), level):
        return False
    if level == QUICK and coverage.costs.get(check.name, 1) >= _TOO_COSTLY_FOR_QUICK:
        return False
    if coverage.light and not _reaches(level, schedule(check).light_ops_from):
        return False
    return coverage.default_checks is None or check.name in coverage.default_checks


def dtypes(op: Op, check: Check, level: str, possible: Sequence[str]) -> list[str]:
    """Return those of the `possible` dtypes that `level` runs. If that would be none, return the first possible one."""
    row, lead = schedule(check), op.coverage.lead_dtype
    listed, further = list(getattr(row, level)), [each for each in row.in_turns if each in possible]
    if op.coverage.dtype_blind and op.is_pytorchs:
        listed = listed if level == FULL else [each for each in listed if each in _FEW]
        further = [each for each in further if each == "bfloat16"]
    if lead in possible and lead not in listed:
        keeps_float32 = lead == op.coverage.accelerator_dtype  # a GPU has other kernels for float32
        listed = [lead, *(each for each in listed if keeps_float32 or each != "float32")]
    if further and level != QUICK and not op.coverage.light:
        listed += further if level == FULL else [further[turn(op, len(further))]]
        listed += [_COMPLEX] * (op.is_pytorchs and INDUCTOR in op.coverage.stands_for)
    return [each for each in possible if each in listed] or list(possible[:1])


def fuzz_examples(settings: Settings) -> int:
    return FUZZ_EXAMPLES[settings.level] if settings.fuzz is None else settings.fuzz
