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
    pass


class _Abandoned(BaseException):
    """Gets past Hypothesis, which would take an `Exception` for a failure, and run more samples on a lost device."""


def fuzzed_checks(op: Op, dtype: str) -> list[Check]:
    return [check for check in (FORWARD, INPLACE, BACKWARD) if check.suits(op) and dtype in check.dtypes]


def search(op: Op, case: Case, settings: Settings, fails: Callable[[Check, Sample], bool]) -> Question | None:
    """The smallest failing sample that could be found. `fails` is false for a known bug, so the search goes on."""
    import hypothesis  # a third of a second, which only this check needs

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
