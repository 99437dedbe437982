"""The `fuzz` check: Hypothesis draws samples for the eager checks, and shrinks one that fails."""

import zlib
from collections.abc import Callable
from contextlib import suppress

from opdb.checks.backward import BACKWARD
from opdb.checks.base import Check, Question
from opdb.checks.call import FORWARD, INPLACE
from opdb.engine import levels
from opdb.model.op import Op
from opdb.model.results import Case, Settings
from opdb.model.sample import Sample
from opdb.runtime import devices
from opdb.runtime.errors import DeviceLost


class _NewFinding(Exception):
    """Tells Hypothesis that a sample has failed, so that it starts to shrink it."""

    pass


class _Abandoned(BaseException):
    """Ends the search when the device is lost. Hypothesis would catch an `Exception`, and run more samples."""


def fuzzed_checks(op: Op, dtype: str) -> list[Check]:
    """Return the checks that the fuzzer draws samples for."""
    return [check for check in (FORWARD, INPLACE, BACKWARD) if check.suits(op) and dtype in check.dtypes]


def search(op: Op, case: Case, settings: Settings, fails: Callable[[Check, Sample], bool]) -> Question | None:
    """Return the smallest failing sample that Hypothesis finds, with its check, or None if no sample fails.

    `fails` runs a check on a sample. It returns false for a known bug, so that the search goes on past it.
    """
    import hypothesis  # the import takes a third of a second, and only this check needs it

    from opdb.engine.drawing import checked_samples

    failing = []

    @hypothesis.seed(zlib.crc32(f"{case.op} {case.dtype} {settings.seed}".encode()))
    @hypothesis.settings(
        max_examples=levels.fuzz_examples(settings),
        database=None,
        deadline=None,
        derandomize=False,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
        report_multiple_bugs=False,
    )
    @hypothesis.given(checked_samples(op, fuzzed_checks(op, case.dtype), case.dtype, settings.seed))
    def probe(drawn: Question) -> None:
        try:
            with devices.watched(case.device):
                has_failed = fails(*drawn)
        except DeviceLost as lost:
            raise _Abandoned(lost) from None
        if has_failed:
            failing.append(drawn)
            raise _NewFinding

    try:
        with suppress(_NewFinding, hypothesis.errors.Unsatisfiable):
            probe()
    except _Abandoned as abandoned:
        raise abandoned.args[0] from None
    return failing[-1] if failing else None
