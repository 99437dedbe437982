"""What a check makes of one sample. No findings alone says nothing: it also has to say whether it compared."""

from collections.abc import Sequence
from dataclasses import dataclass

from opdb.model.findings import Finding
from opdb.model.raised import Raised


@dataclass(slots=True)
class Compared:
    """The op was held to an independent answer."""

    findings: Sequence[Finding] = ()


@dataclass(slots=True)
class BothRefused:
    """The op raised, and so did its reference."""

    error: Raised  # the op's
    findings: Sequence[Finding] = ()  # what it did before it raised
    by_design: bool = False  # there is nothing that should have worked, such as a derivative of a step function

    @property
    def why(self) -> str:
        return f"the op and its reference both refuse: {self.error}"


@dataclass(slots=True)
class NoReference:
    """There was no answer to hold the op to, or the op was free to give none."""

    why: str
    findings: Sequence[Finding] = ()
    error: Raised | None = None  # the reference's
    by_design: bool = False
    # For a backend that needn't have gradients and has none here: the finding, should it have them elsewhere.
    untracked: Finding | None = None
    is_unemulated: bool = False  # a GPU could have been asked, but the emulator can't be


Verdict = Compared | BothRefused | NoReference

_NO_RESULT = ("unexpected-error", "missing-error", "crash", "timeout")


def has_compared_results(verdict: Verdict) -> bool:
    """As opposed to a result on one side and an error on the other."""
    return isinstance(verdict, Compared) and not any(each.kind in _NO_RESULT for each in verdict.findings)


def reference_refused(error: Raised, findings: Sequence[Finding] = ()) -> NoReference:
    return NoReference(f"the reference raises {error}", findings, error)
