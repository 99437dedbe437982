"""What each level runs: which cases, in which dtypes, and on how many samples. Each holds the one below it."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from opdb.checks import BACKWARD, COMPILE, CONDITIONS, ERRORS, FORWARD, FUZZ, INPLACE, META, PATH
from opdb.checks.base import Check
from opdb.checks.chooser import Chooser, Labels, distinct
from opdb.checks.compile_samples import followers
from opdb.checks.conditions import ON_ACCELERATOR, ON_CPU
from opdb.engine import conditioned, corners, traced
from opdb.model.families import HUGE, LARGE, RARE, check_labels
from opdb.model.op import Op
from opdb.model.recipes import Jagged
from opdb.model.results import Settings
from opdb.model.sample import Sample
from opdb.runtime.dtypes import DTYPES
from opdb.samples.covering import Strength

LEVELS = QUICK, DEFAULT, FULL = "quick", "default", "full"

_ALL = tuple(DTYPES)
_ONE = ("float32",)  # stands for the op's lead dtype
_FEW = ("int64", "bfloat16", "float32")
_ALSO_COMPILED = ("int64", "bfloat16", "complex64")
_USUAL_INEXACT = ("float16", "bfloat16", "float32", "float64", "complex64")

_TOO_COSTLY_FOR_QUICK = 50  # times a usual case
_FUZZ_EXAMPLES = {QUICK: 4, DEFAULT: 10, FULL: 25}
_VARIED_WITHOUT_DATA = {DEFAULT: {"meta": 10, "fake": 2}, FULL: {"meta": 100, "fake": 16, "symbolic": 8}}
_GRADIENTS = {"grad": "all"}


def _turn(op: Op, count: int) -> int:
    """For what ops take turns at. It stays the same when others are added."""
    return zlib.crc32(op.name.encode()) % count


def _meta_samples(chooser: Chooser, level: str) -> traced.Found:
    is_brief = level == QUICK or (chooser.op.coverage.light and level != FULL)
    for family in chooser.families[:1] if is_brief else chooser.families:
        yield from traced.in_every_variant(chooser, family)
        if level != QUICK:
            yield chooser.sample(family, check_labels(tensors="fake"))
    if not is_brief:
        yield from (traced.symbolic_view(chooser, family) for family in chooser.families[:1])
        for tensors, count in _VARIED_WITHOUT_DATA[DEFAULT if chooser.op.coverage.light else level].items():
            yield from islice(traced.varied_without_data(chooser, tensors), count)


def _graphs_of_a_light_op(chooser: Chooser, level: str) -> traced.Found:
    op = chooser.op
    # A graph with gradients costs twice as much, and the pointwise fallback has no backward of its own.
    if op.pointwise:  # nor does AOTAutograd tell its ops apart, so a quarter stand for all there
        yield traced.first(chooser, {"compiler": "eager"} if _turn(op, 4) else {})
        if level == FULL:
            yield traced.first(chooser, {})
    if level == FULL or not op.pointwise:
        yield traced.first(chooser, _GRADIENTS, {})
    if level == FULL:
        yield from (chooser.sample(family, check_labels(variant=op.variants[-1])) for family in chooser.families)
    if level == FULL and not op.pointwise:
        yield from islice(traced.varied_graphs(chooser, [{}, _GRADIENTS]), 4)
        yield from (traced.first(chooser, {**picks, "compiler": "inductor"}) for picks in (_GRADIENTS, {}))


def _graphs(chooser: Chooser, level: str) -> traced.Found:
    yield (simplest := traced.first(chooser, {}))
    if level == QUICK or chooser.dtype != chooser.op.coverage.lead_dtype:
        return
    yield from traced.essential_graphs(chooser, "aot_eager")
    variants: list[Labels] = [{"variant": variant} for variant in chooser.op.variants if variant != "out"]
    yield from islice(traced.varied_graphs(chooser, variants), 2)
    # With dense operands these two take well-trodden paths through AOTAutograd.
    if level == FULL or (simplest and any(isinstance(each, Jagged) for each in simplest.call.operands)):
        yield traced.first(chooser, {"operands": "built", **_GRADIENTS}, {"operands": "built"})
        yield traced.first(chooser, {"variant": "inplace", **_GRADIENTS})
    if level == FULL:
        for family in chooser.families:
            yield chooser.sample(family, check_labels(**_GRADIENTS), chooser.row(family, 1))
        yield from islice(traced.varied_graphs(chooser, [*variants, _GRADIENTS]), 10)
        yield from traced.essential_graphs(chooser, "inductor")


def _compile_samples(chooser: Chooser, level: str) -> traced.Found:
    for sample in distinct((_graphs_of_a_light_op if chooser.op.coverage.light else _graphs)(chooser, level)):
        yield from (sample, *followers(chooser, sample))


def _condition_samples(chooser: Chooser, level: str) -> traced.Found:
    op = chooser.op
    yield from conditioned.once_each(chooser)
    if level == FULL or (level == DEFAULT and not op.shares_its_kernel):
        yield from conditioned.in_every_overload(chooser)
        if level == FULL or not (op.coverage.light or op.routed):
            yield from conditioned.varied(chooser, 8 if level == FULL else 2)


def beyond_covering(chooser: Chooser, level: str) -> traced.Found:
    return iter(()) if level == QUICK else corners.in_corners(chooser)


@dataclass(frozen=True)
class Schedule:
    """How much of a check is run."""

    dtypes: Sequence[Sequence[str]]  # for each level. An op that has none of them runs in its first.
    seconds: float  # a rough cost per case, for balancing shards
    strongest: Callable[[Op], Strength] = lambda op: Strength.PAIRS  # below the full level
    strongest_at_full: Strength = Strength.EVERY_PAIR
    choose: Callable[[Chooser, str], traced.Found] | None = None  # where it can't afford to cover the options


def _inplace_strength(op: Op) -> Strength:
    """A foreach op's variants run one kernel, which `forward` gives pairs."""
    return Strength.KEY_PAIRS if op.routed and op.call is not None else Strength.PAIRS


def _backward_strength(op: Op) -> Strength:
    """A foreach op's gradients are the dense formulas, one tensor at a time."""
    return Strength.KEY_PAIRS if op.routed else Strength.PAIRS


# The CPU has only the slow route, so a few samples are enough to show that the route is seen.
_PATH_ON_CPU = replace(PATH, without=PATH.without | {LARGE})
_CONDITIONS_ON_CPU = replace(CONDITIONS, without=frozenset({ON_ACCELERATOR}))
_CONDITIONS_ELSEWHERE = replace(CONDITIONS, without=frozenset({ON_CPU}))

SCHEDULES: Mapping[Check, Schedule] = {
    FORWARD: Schedule((_FEW, _ALL, _ALL), 0.011),
    INPLACE: Schedule((_FEW, _ALL, _ALL), 0.011, _inplace_strength),
    BACKWARD: Schedule((_ONE, _USUAL_INEXACT, _ALL), 0.025, _backward_strength),
    ERRORS: Schedule((_ONE, _FEW, _ALL), 0.005),
    META: Schedule((_ONE, _ONE, _FEW), 0.06, choose=_meta_samples),
    COMPILE: Schedule((_ONE, _ONE, _ONE), 0.4, choose=_compile_samples),
    PATH: Schedule((_FEW, _ALL, _ALL), 0.01),
    _PATH_ON_CPU: Schedule((_ONE, _ONE, _ONE), 0.002, lambda op: Strength.SINGLES, Strength.SINGLES),
    **dict.fromkeys(
        (CONDITIONS, _CONDITIONS_ON_CPU, _CONDITIONS_ELSEWHERE),
        Schedule((_ONE, _ONE, _ONE), 0.05, choose=_condition_samples),
    ),
    FUZZ: Schedule((_ONE, _ONE, _FEW), 0.06),
}


def on_device(check: Check, device: str) -> Check:
    if check is CONDITIONS:
        return _CONDITIONS_ON_CPU if device == "cpu" else _CONDITIONS_ELSEWHERE
    return _PATH_ON_CPU if check is PATH and device == "cpu" else check


def led_on(op: Op, device: str) -> Op:
    """With the dtype that leads on that device. A backend's kernel has no such bent."""
    if device == "cpu" or op.coverage.accelerator_dtype is None or op.backend is not None:
        return op
    return op.having(lead_dtype=op.coverage.accelerator_dtype)


def has_case(op: Op, check: Check, level: str) -> bool:
    """Whether it runs without being asked for by name."""
    if level == QUICK and op.coverage.costs.get(check.name, 1) >= _TOO_COSTLY_FOR_QUICK:
        return False
    if level == QUICK and op.coverage.light and check in (COMPILE, CONDITIONS, FUZZ):
        return False
    return (
        not (check.traces and op.backend)
        if op.coverage.default_checks is None
        else check.name in op.coverage.default_checks
    )


def dtypes(op: Op, check: Check, level: str, possible: Sequence[str]) -> list[str]:
    usual = list(SCHEDULES[check].dtypes[LEVELS.index(level)])
    if op.coverage.dtype_blind and op.backend is None and level != FULL:
        usual = [dtype for dtype in usual if dtype in _FEW]
    if op.coverage.lead_dtype in possible and op.coverage.lead_dtype not in usual:
        is_added = op.coverage.lead_dtype == op.coverage.accelerator_dtype  # float32 has kernels of its own there
        usual = [op.coverage.lead_dtype, *(dtype for dtype in usual if is_added or dtype != "float32")]
    if check is COMPILE and not op.coverage.light and level != QUICK:  # ops take turns at the others
        others = [
            dtype
            for dtype in _ALSO_COMPILED
            if dtype in possible and (dtype == "bfloat16" or not op.coverage.dtype_blind)
        ]
        usual += others if level == FULL or not others else [others[_turn(op, len(others))]]
    return [dtype for dtype in possible if dtype in usual] or list(possible[:1])


def fuzz_examples(settings: Settings) -> int:
    return _FUZZ_EXAMPLES[settings.level] if settings.fuzz is None else settings.fuzz


def strength(op: Op, check: Check, dtype: str, level: str) -> Strength:
    is_lead, schedule = dtype == op.coverage.lead_dtype, SCHEDULES[check]
    if level == FULL and not op.coverage.light:
        has_turn = (_ALL.index(dtype) + _turn(op, 6)) % 6 == 0
        others = Strength.PAIRS if has_turn or op.backend is not None else Strength.KEY_PAIRS
        return min(schedule.strongest_at_full, Strength.EVERY_PAIR if is_lead else others)
    if level == FULL and is_lead:
        has_turn = not op.pointwise or _turn(op, 8) == 0
        return min(schedule.strongest_at_full, Strength.PAIRS if has_turn else Strength.KEY_PAIRS)
    if level == QUICK or op.coverage.light:
        return Strength.SINGLES
    return min(schedule.strongest(op), Strength.PAIRS if is_lead else Strength.KEY_PAIRS)


def left_out(op: Op, dtype: str, level: str) -> set[str]:
    """The traits of the options that it doesn't run."""
    is_lead = dtype == op.coverage.lead_dtype
    if level == FULL:
        return set() if is_lead else {HUGE, RARE} if op.shares_its_kernel else {HUGE}
    return {HUGE} if level == DEFAULT and is_lead and not op.shares_its_kernel else {HUGE, RARE}


def _fits_the_budget(op: Op, sample: Sample) -> bool:
    """The ops share the launcher that the largest tensors are for, so they take turns at those."""
    if HUGE not in sample.traits or op.backend is not None:
        return True
    elements = sample.call.elements
    return elements < 10**7 or (_turn(op, 8) == 0 and (elements < 10**8 or len(sample.call.args) == 1))


def kept(samples: list[Sample], op: Op, check: Check, dtype: str, level: str) -> list[Sample]:
    """Of those that cover the options."""
    traits = left_out(op, dtype, level)
    samples = [each for each in samples if each.traits.isdisjoint(traits)]
    if level == FULL:
        return [each for each in samples if _fits_the_budget(op, each)]
    samples = [each for each in samples if not each.call.stand_ins]
    is_lead = dtype == op.coverage.lead_dtype
    is_brief = level == QUICK and op.backend is None
    if is_brief and not (is_lead and (check is FORWARD or op.call is None)):  # one case has the large samples
        samples = [each for each in samples if LARGE not in each.traits]
    thins_the_lead = is_brief and op.coverage.light and (op.pointwise or check is BACKWARD)
    if check.invalid or not (op.coverage.light or is_brief) or (is_lead and not thins_the_lead):
        return samples
    # Every kind of value, and a third of the rest: another third in each dtype.
    firsts = {(sample.family, sample.values): sample for sample in reversed(samples)}
    turn, period = _ALL.index(dtype), 3
    if is_brief and op.shares_its_kernel:  # less still, which its ops take turns at
        turn, period = turn + 3 * _turn(op, 4), 12
        firsts = {kind: sample for kind, sample in firsts.items() if is_lead or kind[1] == "ordinary"}
    always = set(firsts.values())
    return [sample for index, sample in enumerate(samples) if sample in always or (index + turn) % period == 0]
