"""The public results of a watch: `Watched`, which has the counts, and its `WatchFinding`s."""

from collections import Counter
from dataclasses import dataclass, field

from opdb.model.findings import Finding
from opdb.model.results import Case


@dataclass
class WatchFinding:
    """The wrong calls of one op from one line of a watched program. The details are those of the first.

    Attributes:
        op: The op's name, such as "jagged.sum".
        where: The file and line, such as "model.py:41". For a gradient, they are those of the forward call.
        kind: What sort of fault it is, such as "wrong-value".
        message: What is wrong, and by how much.
        known: The id of the known issue that explains it, or None.
        title: That issue's title.
        workaround: How to avoid that issue, if it says so.
        excused: Whether an entry in your own known-issues file excuses it.
        count: How many of the calls that were checked went wrong in this way.
        script: The path of the script that repeats it, if one was written.
        called_from: The innermost line of your own code, if `where` is in an installed library.
        parameter: The name of the parameter concerned, or else its place in the optimizer, as in "3 of group 0".
        case: The op, check, device and dtype of the call.
        facts: The `Finding`, which has the numbers of the message as fields.

    Example:
        >>> with opdb.watch() as watched:
        ...     result = torch._foreach_neg([torch.ones(3)])
        >>> for finding in watched.findings:
        ...     print(finding.where, finding.op, finding.message, finding.workaround)
    """

    op: str
    where: str
    kind: str
    message: str
    known: str | None = None
    title: str = ""
    workaround: str = ""
    excused: bool = False
    count: int = 1
    script: str | None = None
    called_from: str | None = None
    parameter: str | None = None
    case: Case = field(default=Case("", ""), repr=False)
    facts: Finding = field(default=Finding("", ""), repr=False)


@dataclass
class Watched:
    """What `opdb.watch` has seen. It fills as the program runs.

    Attributes:
        findings: The wrong calls, those that PyTorch's known bugs explain too.
        excused: The wrong calls that an entry in your own known-issues files excuses.
        compared_by_case: How many calls were compared, by op, device, dtype and check ("forward" or "backward").
        unchecked_by_reason: How many calls could not be checked, by op and reason.
        repeats: How many calls were not checked because they repeated one that was.
        in_part: How many of the compared calls were so large that only a part of each was compared.
        note: A note on the exception that ended the program, if a known issue explains it.
        distinct_calls: How many calls differed in their line, op, dtypes or layouts, or in cheap facts of their data.
        distinct_compared: How many of those were compared.
        parameters: How many parameters a watched optimizer step has updated.
        parameters_compared: How many of those had an update compared.
        faults: The errors that pytest-njt's own code has raised, each with its traceback.

    Example:
        >>> with opdb.watch() as watched:
        ...     result = torch._foreach_neg([torch.ones(3)])
        >>> assert watched.compared and not watched.findings
    """

    findings: list[WatchFinding] = field(default_factory=list)
    excused: list[WatchFinding] = field(default_factory=list)
    compared_by_case: Counter[Case] = field(default_factory=Counter)
    unchecked_by_reason: Counter[tuple[str, str]] = field(default_factory=Counter)
    repeats: int = 0
    in_part: int = 0
    note: str | None = None
    distinct_calls: int = 0
    distinct_compared: int = 0
    parameters: int = 0
    parameters_compared: int = 0
    faults: dict[str, str] = field(default_factory=dict)

    @property
    def compared(self) -> int:
        """How many calls had their results compared with a reference."""
        return sum(count for case, count in self.compared_by_case.items() if case.check != "backward")

    @property
    def gradients_compared(self) -> int:
        """How many calls had their gradients compared with a reference."""
        return self.compared_by_case.total() - self.compared

    @property
    def unchecked(self) -> Counter[str]:
        """How many calls could not be checked, for any reason, by op."""
        by_op: Counter[str] = Counter()
        for (op, _), count in self.unchecked_by_reason.items():
            by_op[op] += count
        return by_op
