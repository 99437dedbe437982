"""A check: one question, asked of a sample."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from opdb.covering import Strength
from opdb.dtypes import DTYPES
from opdb.families import Axis, Option, axis, fragile, option
from opdb.findings import Finding
from opdb.op import Op
from opdb.sample import Sample
from opdb.trial import Trial
from opdb.verdicts import Verdict

QUICK_DTYPES = ("int64", "bfloat16", "float32")


@dataclass(frozen=True)
class Batching:
    """How to ask many samples at once, where that is cheaper."""

    group: Callable[[Sample], Hashable]  # samples that agree on this share their work, and are never parted
    size: int  # groups in a batch
    # The verdicts on the samples that it could settle. The others are tried in smaller batches, and at last alone.
    run: Callable[[list[list[Trial]]], dict[Sample, Verdict]]


@dataclass(frozen=True, eq=False)
class Check:
    name: str
    run: Callable[[Trial], Verdict]
    applies: Callable[[Op], bool] = lambda op: True
    # Choices of its own, which are covered and named like a family's. A "variant" axis picks what is called.
    axes: Callable[[Op], tuple[Axis, ...]] = lambda op: ()
    accepts: Callable[[Sample], bool] = lambda sample: True
    without: frozenset[str] = frozenset()  # traits of the options that it has no use for
    invalid: bool = False  # it runs the families of invalid calls, and no others
    compares_results: bool = True  # False: it asks something else, so a case passes without a result to compare
    dtypes: tuple[str, ...] = tuple(DTYPES)  # those that it can run in
    # Those that each level runs, where that isn't the usual. An op that has none of them runs in its first.
    level_dtypes: Callable[[str], Sequence[str]] = lambda level: QUICK_DTYPES if level == "quick" else tuple(DTYPES)
    strongest: Callable[[Op], Strength] = lambda op: Strength.PAIRS  # below the full level
    strongest_at_full: Strength = Strength.EVERY_PAIR
    by_default: Callable[[Op], bool] = lambda op: True  # False: only when it is asked for by name
    has_case: Callable[[Op, str], bool] = lambda op, level: True  # False: at that level, only when asked for by name
    # For a check that can't afford to cover the options: its samples for (op, dtype, level, seed).
    choose: Callable[[Op, str, str, int], list[Sample]] | None = None
    # Cheaper questions about the same call. The first that has findings answers for the sample: one bug, one entry.
    presupposes: Callable[[Op, Sample], list[tuple["Check", Sample]]] | None = None
    batching: Batching | None = None
    seconds: float = 0.011  # a rough cost per case, for balancing shards
    on_cpu: "Check | None" = None  # a smaller version of it, where the CPU has little to show

    def on(self, device: str) -> "Check":
        return self.on_cpu if device == "cpu" and self.on_cpu is not None else self

    def attributed(self, finding: Finding, sample: Sample) -> Finding:
        """The finding as this check's on this sample, unless it is blamed on another already."""
        if finding.check:
            return finding
        return replace(finding, check=self.name, sample=sample.name, tags=tuple(sorted(sample.tags)))

    def suits(self, op: Op) -> bool:
        return self.name not in op.without_checks and self.applies(op)


def variant_axis(op: Op, *variants: str) -> Axis:
    """The first variant that the op has meets every sample; the others meet each option."""
    present = [variant for variant in variants if variant in op.variants]
    options: list[Option] = [option(present[0]), *map(fragile, present[1:])]
    return axis("variant", *options)
