"""A check: one question, asked of a sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opdb.covering import Strength
from opdb.dtypes import DTYPES
from opdb.families import Axis, Option, axis, fragile, option
from opdb.op import Op
from opdb.results import Finding
from opdb.sample import Sample
from opdb.trial import Trial

QUICK_DTYPES = ("int64", "bfloat16", "float32")


class NotApplicable(Exception):
    """The question makes no sense for this implementation, so the case is skipped."""


@dataclass(frozen=True, eq=False)
class Check:
    name: str
    run: Callable[[Trial], list[Finding]]
    applies: Callable[[Op], bool] = lambda op: True
    # Choices of its own, which are covered and named like a family's. A "variant" axis picks what is called.
    axes: Callable[[Op], tuple[Axis, ...]] = lambda op: ()
    accepts: Callable[[Sample], bool] = lambda sample: True
    without: frozenset[str] = frozenset()  # traits of the options that it has no use for
    invalid: bool = False  # it runs the families of invalid calls, and no others
    dtypes: tuple[str, ...] = tuple(DTYPES)  # those that it can run in
    # Those that each level runs, where that isn't the usual. An op that has none of them runs in its first.
    level_dtypes: Callable[[str], Sequence[str]] = lambda level: QUICK_DTYPES if level == "quick" else tuple(DTYPES)
    strongest: Strength = Strength.PAIRS  # below the full level
    strongest_at_full: Strength = Strength.PAIRS
    narrow: Callable[[Op, list[Sample], str], list[Sample]] | None = None  # a case's samples, cut down for a level
    by_default: Callable[[Op], bool] = lambda op: True  # False: only when it is asked for by name
    # Whether several trials are all free of findings, where finding that out together is cheaper.
    passes_together: Callable[[list[Trial]], bool] | None = None
    batch_size: int = 1
    seconds: float = 0.02  # a rough cost per case, for balancing shards

    def suits(self, op: Op) -> bool:
        return self.name not in op.without_checks and self.applies(op)


def variant_axis(op: Op, *variants: str) -> Axis:
    """The first variant that the op has meets every sample; the others meet each option."""
    present = [variant for variant in variants if variant in op.variants]
    options: list[Option] = [option(present[0]), *map(fragile, present[1:])]
    return axis("variant", *options)
