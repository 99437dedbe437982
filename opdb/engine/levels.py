"""What each level runs: which cases, in which dtypes, and on how many samples. Each holds the one below it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from opdb.checks import BACKWARD, COMPILE, CONDITIONS, ERRORS, FORWARD, FUZZ, INPLACE, META, PATH
from opdb.checks.base import Check
from opdb.checks.chooser import Chooser, Labels, distinct
from opdb.checks.compile_samples import followers
from opdb.checks.conditions import PLACES, TWO_DEVICES
from opdb.engine import traced
from opdb.model.families import HUGE, LARGE, RARE, check_labels
from opdb.model.op import Op, Scheduling
from opdb.model.recipes import Jagged
from opdb.model.results import Settings
from opdb.model.sample import Sample
from opdb.runtime.dtypes import DTYPES
from opdb.samples.covering import Strength

LEVELS = QUICK, DEFAULT, FULL = "quick", "default", "full"

_ALL = tuple(DTYPES)
_ONE = ("float32",)  # stands for the op's lead dtype
_FEW = ("int64", "bfloat16", "float32")
_USUAL_INEXACT = ("float16", "bfloat16", "float32", "float64", "complex64")

_FUZZ_EXAMPLES = {QUICK: 4, DEFAULT: 10, FULL: 50}
_VARIED_WITHOUT_DATA = {DEFAULT: {"meta": 10, "fake": 2}, FULL: {"meta": 100, "fake": 16, "symbolic": 8}}
_GRADIENTS = {"grad": "all"}


def _meta_samples(chooser: Chooser, level: str) -> traced.Found:
    is_brief = level == QUICK or (chooser.op.light and level != FULL)
    for family in chooser.families[:1] if is_brief else chooser.families:
        yield from traced.in_every_variant(chooser, family)
        if level != QUICK:
            yield chooser.sample(family, check_labels(tensors="fake"))
    if not is_brief:
        yield from (traced.symbolic_view(chooser, family) for family in chooser.families[:1])
        for tensors, count in _VARIED_WITHOUT_DATA[DEFAULT if chooser.op.light else level].items():
            yield from islice(traced.varied_without_data(chooser, tensors), count)


def _graphs_of_a_light_op(chooser: Chooser, level: str) -> traced.Found:
    op = chooser.op
    # A graph with gradients costs twice as much, and the pointwise fallback has no backward of its own.
    if op.pointwise:
        yield traced.first(chooser, {})
    if level == FULL or not op.pointwise:
        yield traced.first(chooser, _GRADIENTS, {})
    if level == FULL:
        yield from (chooser.sample(family, check_labels(variant=op.variants[-1])) for family in chooser.families)
    if level == FULL and not op.pointwise:
        yield from islice(traced.varied_graphs(chooser, [{}, _GRADIENTS]), 4)
        yield traced.first(chooser, {**_GRADIENTS, "compiler": "inductor"}, {"compiler": "inductor"})


def _graphs(chooser: Chooser, level: str) -> traced.Found:
    yield (simplest := traced.first(chooser, {}))
    if level == QUICK:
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
    for sample in distinct((_graphs_of_a_light_op if chooser.op.light else _graphs)(chooser, level)):
        yield from (sample, *followers(chooser, sample))


def _condition_samples(chooser: Chooser, level: str) -> traced.Found:
    """No condition has to do with sizes or values, so the simplest call of each overload is enough."""
    for family in chooser.families[: 1 if level == QUICK else None]:
        for place in PLACES:
            mixed = {"mix": "cpu-last"} if place == TWO_DEVICES else {}
            for variant in chooser.op.variants:
                yield chooser.sample(family, mixed | check_labels(variant=variant, condition=place))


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

SCHEDULES: Mapping[Check, Schedule] = {
    FORWARD: Schedule((_FEW, _ALL, _ALL), 0.011),
    INPLACE: Schedule((_FEW, _ALL, _ALL), 0.011, _inplace_strength),
    BACKWARD: Schedule((_ONE, _USUAL_INEXACT, _ALL), 0.025, _backward_strength),
    ERRORS: Schedule((_ONE, _FEW, _ALL), 0.005),
    META: Schedule((_ONE, _ONE, _FEW), 0.06, choose=_meta_samples),
    COMPILE: Schedule((_ONE, _ONE, _ONE), 0.4, choose=_compile_samples),
    PATH: Schedule((_FEW, _ALL, _ALL), 0.01),
    _PATH_ON_CPU: Schedule((_ONE, _ONE, _ONE), 0.002, lambda op: Strength.SINGLES, Strength.SINGLES),
    CONDITIONS: Schedule((_ONE, _ONE, _FEW), 0.01, choose=_condition_samples),
    FUZZ: Schedule((_ONE, _ONE, _ALL), 0.06),
}


def on_device(check: Check, device: str) -> Check:
    return _PATH_ON_CPU if check is PATH and device == "cpu" else check


def has_use(check: Check, device: str) -> bool:
    return check is not CONDITIONS or device != "cpu"


def led_on(op: Op, device: str) -> Op:
    """With the dtype that leads on that device. A backend's kernel has no such bent."""
    if device == "cpu" or op.accelerator_dtype is None or op.backend is not None:
        return op
    return replace(op, lead_dtype=op.accelerator_dtype)


def has_case(op: Op, check: Check, level: str) -> bool:
    """Whether it runs without being asked for by name."""
    if level == QUICK and op.light and check in (COMPILE, FUZZ):
        return False
    return not (check.traces and op.backend) if op.default_checks is None else check.name in op.default_checks


def dtypes(op: Op, check: Check, level: str, possible: Sequence[str]) -> list[str]:
    usual = list(SCHEDULES[check].dtypes[LEVELS.index(level)])
    if op.dtype_blind and op.backend is None and level != FULL:
        usual = [dtype for dtype in usual if dtype in _FEW]
    if op.lead_dtype in possible and op.lead_dtype not in usual:
        is_added = op.lead_dtype == op.accelerator_dtype  # float32 has kernels of its own there
        usual = [op.lead_dtype, *(dtype for dtype in usual if is_added or dtype != "float32")]
    return [dtype for dtype in possible if dtype in usual] or list(possible[:1])


def fuzz_examples(settings: Settings) -> int:
    return _FUZZ_EXAMPLES[settings.level] if settings.fuzz is None else settings.fuzz


def strength(op: Op, check: Check, dtype: str, level: str) -> Strength:
    if level == FULL:
        return SCHEDULES[check].strongest_at_full
    if level == QUICK or op.light:
        return Strength.SINGLES
    return min(SCHEDULES[check].strongest(op), Strength.PAIRS if dtype == op.lead_dtype else Strength.KEY_PAIRS)


def left_out(op: Scheduling, dtype: str, level: str) -> set[str]:
    """The traits of the options that it doesn't run."""
    is_lead = dtype == op.lead_dtype
    if level == FULL:
        return set() if is_lead else {HUGE}
    shares_its_kernel = op.light and op.pointwise  # the ops that stand for it get the rare sizes
    return {HUGE} if level == DEFAULT and is_lead and not shares_its_kernel else {HUGE, RARE}


def kept(samples: list[Sample], op: Scheduling, check: Check, dtype: str, level: str) -> list[Sample]:
    """Of those that cover the options."""
    traits = left_out(op, dtype, level)
    samples = [
        each for each in samples if each.traits.isdisjoint(traits) and (level == FULL or not each.call.stand_ins)
    ]
    if not op.light or level == FULL or dtype == op.lead_dtype or check.invalid:
        return samples
    # Every kind of value, and a third of the rest: another third in each dtype.
    firsts = set({(sample.family, sample.values): sample for sample in reversed(samples)}.values())
    turn = _ALL.index(dtype)
    return [sample for index, sample in enumerate(samples) if sample in firsts or (index + turn) % 3 == 0]
