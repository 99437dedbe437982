"""A check: one question, asked of a sample."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache

from opdb.checks.trial import Trial
from opdb.model.families import Axis, Option, axis, fragile, option
from opdb.model.findings import Finding
from opdb.model.naming import with_operand_names
from opdb.model.op import Op
from opdb.model.sample import Sample
from opdb.model.verdicts import Verdict
from opdb.runtime.dtypes import DTYPES


@dataclass(frozen=True)
class Batching:
    """How a check runs many samples at once, where that is cheaper, as it is to compile them as one graph."""

    group: Callable[[Sample], Hashable]  # samples with the same key share their work, and are never parted
    size: int  # the number of groups in a batch
    # Returns verdicts for the samples that it could settle. The others are tried in smaller batches, and at last alone.
    run: Callable[[list[list[Trial]]], dict[Sample, Verdict]]


@dataclass(frozen=True, eq=False)
class Check:
    """One question that is asked of samples, such as whether the gradients are right, and the facts about it."""

    name: str
    run: Callable[[Trial], Verdict]
    applies: Callable[[Op], bool] = lambda op: True
    # The check's own choices, which are covered and named like a family's. A "variant" axis picks what is called.
    axes: Callable[[Op], tuple[Axis, ...]] = lambda op: ()
    telling_axis: str | None = None  # an axis that its samples have, and those of the simpler checks don't
    accepts: Callable[[Sample], bool] = lambda sample: True
    dtypes: tuple[str, ...] = tuple(DTYPES)  # the dtypes that it can run in
    without: frozenset[str] = frozenset()  # the traits of the options that it has no use for
    without_on_cpu: frozenset[str] = frozenset()
    without_on_accelerator: frozenset[str] = frozenset()
    is_on_cpu: bool = False  # set by `on`

    invalid: bool = False  # it runs the families of invalid calls, and no others
    draws: bool = False  # it draws samples at random for other checks, and so has no list of them
    traces: bool = False  # it runs the op on tensors without data, which costs as much as a hundred calls
    compiles: bool = False  # it runs the op under `torch.compile`
    compares_results: bool = True  # False if it asks something else, so that a case passes with no result compared
    batching: Batching | None = None

    # Returns the simpler questions about the same call. They get the blame for what they find: see `Judge`.
    builds_on: Callable[[Op, Sample], list["Question"]] = lambda op, sample: []
    looks_further: bool = False  # it goes on where one of those has a finding, and reports what else is wrong

    def on(self, device: str) -> "Check":
        """Return the check as it runs on `device`: without the options that make no sense there."""
        return _placed(self, device == "cpu")

    def attributed(self, finding: Finding, sample: Sample) -> Finding:
        """Return the finding with this check's name and the sample's, unless it is blamed on another check already."""
        if finding.check:
            return finding
        finding = with_operand_names(finding, sample.call)
        return replace(finding, check=self.name, sample=sample.name, tags=tuple(sorted(sample.tags)))

    def suits(self, op: Op) -> bool:
        return self.name not in op.coverage.without_checks and self.applies(op)


@cache  # plans are cached by the check's identity
def _placed(check: Check, is_on_cpu: bool) -> Check:
    further = check.without_on_cpu if is_on_cpu else check.without_on_accelerator
    return replace(check, without=check.without | further, is_on_cpu=is_on_cpu) if further else check


Question = tuple[Check, Sample]


def variant_axis(op: Op, *variants: str) -> Axis:
    """Return an axis of those `variants` that the op has. Most samples call the first of them."""
    present = [variant for variant in variants if variant in op.variants]
    options: list[Option] = [option(present[0]), *map(fragile, present[1:])]
    return axis("variant", *options)
