"""What came of watching a program."""

from collections import Counter
from dataclasses import dataclass, field

from opdb.model.findings import Finding
from opdb.model.results import Case


@dataclass
class WatchFinding:
    """One line's wrong calls of one op, with the facts of the first."""

    op: str
    where: str  # "model.py:41"; for a gradient, the forward call's
    kind: str
    message: str
    known: str | None = None  # the id of the known issue that explains it
    title: str = ""
    workaround: str = ""
    excused: bool = False  # by an entry in the user's own known-issues file
    count: int = 1  # of the calls that were checked
    script: str | None = None  # the path of its repro
    case: Case = field(default=Case("", ""), repr=False)
    facts: Finding = field(default=Finding("", ""), repr=False)


@dataclass
class Watched:
    """It fills as the program runs."""

    findings: list[WatchFinding] = field(default_factory=list)
    excused: list[WatchFinding] = field(default_factory=list)
    # By op, device and dtype, with the check "forward" or "backward".
    compared_by_case: Counter[Case] = field(default_factory=Counter)
    unchecked_by_reason: Counter[tuple[str, str]] = field(default_factory=Counter)  # by op and reason
    repeats: int = 0  # calls like some that were compared, which were let through
    in_part: int = 0  # compared calls of which only some components or tensors were
    note: str | None = None  # on the exception that ended the program, if a known issue explains it

    @property
    def compared(self) -> int:
        """Calls whose results were held to a reference."""
        return sum(count for case, count in self.compared_by_case.items() if case.check != "backward")

    @property
    def gradients_compared(self) -> int:
        return self.compared_by_case.total() - self.compared

    @property
    def unchecked(self) -> Counter[str]:
        """Calls that had no reference, by op."""
        by_op: Counter[str] = Counter()
        for (op, _), count in self.unchecked_by_reason.items():
            by_op[op] += count
        return by_op
