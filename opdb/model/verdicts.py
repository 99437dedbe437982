"""What a check concludes about one sample.

An empty list of findings doesn't prove the op right, since there may have been nothing to compare it with. So the
verdict's class says whether there was a comparison.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opdb.model.findings import Finding
from opdb.model.raised import Raised


@dataclass(slots=True)
class Compared:
    """The op was compared with an independent answer. It agreed if there are no findings."""

    findings: Sequence[Finding] = ()


@dataclass(slots=True)
class BothRefused:
    """The op raised, and so did its reference."""

    error: Raised  # the op's error
    findings: Sequence[Finding] = ()  # harm that the op did before it raised, such as a stray write
    # True if the call isn't expected to work, such as a derivative of a step function. The case then doesn't fail for
    # having compared nothing.
    by_design: bool = False

    @property
    def why(self) -> str:
        return f"the op and its reference both refuse: {self.error}"


@dataclass(slots=True)
class NoReference:
    """Nothing was compared, because the reference has no answer or the op was allowed to refuse the call."""

    why: str
    findings: Sequence[Finding] = ()
    error: Raised | None = None  # the reference's error, if it raised
    by_design: bool = False
    # Set if a kernel that may be forward only had no gradients here. It is the finding to report if the kernel turns
    # out to have gradients for other samples.
    untracked: Finding | None = None
    is_unemulated: bool = False  # a GPU could run this sample, but the emulator can't


Verdict = Compared | BothRefused | NoReference

_NO_RESULT = ("unexpected-error", "missing-error", "crash", "timeout")


def has_compared_results(verdict: Verdict) -> bool:
    """Return whether both sides gave a result, as opposed to one of them raising, crashing or hanging."""
    return isinstance(verdict, Compared) and not any(each.kind in _NO_RESULT for each in verdict.findings)


def reference_refused(error: Raised, findings: Sequence[Finding] = ()) -> NoReference:
    """Return the verdict on a sample for which the reference raised `error`."""
    return NoReference(f"the reference raises {error}", findings, error)
