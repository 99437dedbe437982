"""A check: one question, asked of a sample."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from opdb.checks.trial import Trial
from opdb.model.families import Axis, Option, axis, fragile, option
from opdb.model.findings import Finding
from opdb.model.op import Op
from opdb.model.sample import Sample
from opdb.model.verdicts import Verdict
from opdb.runtime.dtypes import DTYPES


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
    # Simpler questions about the same call, which get the blame for what they find too: one bug, one entry.
    builds_on: Callable[[Op, Sample], list["Question"]] = lambda op, sample: []
    traces: bool = False  # it costs a hundred calls, so it gets few samples, and only those that the simpler ones pass
    batching: Batching | None = None
    defers: bool = False  # where a simpler question has any finding, that is all that it says of the sample

    def attributed(self, finding: Finding, sample: Sample) -> Finding:
        """The finding as this check's on this sample, unless it is blamed on another already."""
        if finding.check:
            return finding
        return replace(finding, check=self.name, sample=sample.name, tags=tuple(sorted(sample.tags)))

    def suits(self, op: Op) -> bool:
        return self.name not in op.coverage.without_checks and self.applies(op)


Question = tuple[Check, Sample]


def variant_axis(op: Op, *variants: str) -> Axis:
    """The first variant that the op has meets every sample; the others meet each option."""
    present = [variant for variant in variants if variant in op.variants]
    options: list[Option] = [option(present[0]), *map(fragile, present[1:])]
    return axis("variant", *options)
