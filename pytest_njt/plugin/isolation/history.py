"""What a child has run. A crash that doesn't repeat in a fresh one may be the work of any of it."""

from collections import deque

from opdb.model.findings import UNREPEATED, Finding
from opdb.model.results import Case, CaseResult
from opdb.runtime.channel import Death

_NAMED = 5  # of each sort
_WIDTH = 200  # a step of the compile check is a whole batch of samples


class History:
    def __init__(self) -> None:
        self._latest: deque[str] = deque(maxlen=_NAMED)
        self._with_findings: deque[str] = deque(maxlen=_NAMED)

    def add_steps(self, case: Case, steps: list[str]) -> None:
        samples = dict.fromkeys(step.partition(" ")[2] for step in steps[-4 * _NAMED :])
        self._latest += (f"{sample:.{_WIDTH}} in {case.id}" for sample in samples)

    def add_findings(self, result: CaseResult) -> None:
        """One stands for its case, so that several cases are named."""
        if of_samples := [each for each in result.new_findings or result.findings if each.sample]:
            last = of_samples[-1]
            self._with_findings.append(f"{last.sample} in {result.case.id} ({last.known or last.kind})")

    def unrepeated(self, death: Death) -> Finding:
        lines = [
            "the crash did not repeat in a fresh process; an earlier call may have corrupted memory",
            death.message,
        ]
        for heading, samples in (("samples before it", self._latest), ("earlier findings", self._with_findings)):
            lines += [f"{heading}, the latest first:", *(f"  {each}" for each in reversed(samples))] if samples else []
        return Finding("crash", "\n".join(lines), aspect=UNREPEATED)
