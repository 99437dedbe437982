"""The `fuzz` check: Hypothesis draws samples for the eager checks, and shrinks one that fails."""

import zlib
from collections.abc import Callable
from contextlib import suppress

from opdb.checks.backward import BACKWARD
from opdb.checks.base import Check
from opdb.checks.call import FORWARD, INPLACE, check_call
from opdb.dtypes import DTYPES
from opdb.op import Op
from opdb.results import Case, Settings
from opdb.sample import Sample

EXAMPLES = {"quick": 4, "default": 10, "full": 50}


class _NewFinding(Exception):
    pass


def examples(settings: Settings) -> int:
    return EXAMPLES[settings.level] if settings.fuzz is None else settings.fuzz


def fuzzed_checks(op: Op, dtype: str) -> list[Check]:
    return [check for check in (FORWARD, INPLACE, BACKWARD) if check.suits(op) and dtype in check.dtypes]


def search(
    op: Op, case: Case, settings: Settings, fails: Callable[[Check, Sample], bool]
) -> tuple[Check, Sample] | None:
    """The smallest failing sample that could be found. `fails` is false for a known bug, so the search goes on."""
    import hypothesis  # a third of a second, which only this check needs

    from opdb import strategies

    failing = []

    @hypothesis.seed(zlib.crc32(f"{case.op} {case.dtype} {settings.seed}".encode()))
    @hypothesis.settings(
        max_examples=examples(settings),
        database=None,
        deadline=None,
        derandomize=False,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
        report_multiple_bugs=False,
    )
    @hypothesis.given(strategies.checked_samples(op, fuzzed_checks(op, case.dtype), case.dtype, settings.seed))
    def probe(drawn: tuple[Check, Sample]) -> None:
        if fails(*drawn):
            failing.append(drawn)
            raise _NewFinding

    with suppress(_NewFinding, hypothesis.errors.Unsatisfiable):
        probe()
    return failing[-1] if failing else None


FUZZ = Check(
    "fuzz",
    check_call,
    level_dtypes=lambda level: tuple(DTYPES) if level == "full" else ("float32",),
    has_case=lambda op, level: level != "quick" or not op.light,
    seconds=0.06,
)
