"""Known issues as data, and which of them bear on a case."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from opdb.model.findings import ERROR_ASPECTS, FATAL_KINDS, STRAY_READ, UNREPEATED, UNTESTED_KINDS, Finding
from opdb.model.op import Backend, Owner, PyTorch
from opdb.model.raised import Raised
from opdb.model.results import Case
from opdb.model.tags import has_tags
from opdb.runtime.devices import type_of
from opdb.runtime.emulation import EMULATOR, is_emulated

Release = tuple[int, int]  # (2, 13): bugs are measured per minor release

# What a bug does to its victim, worst first.
EFFECTS = ("silent", "crash", "error", "missing-feature", "metadata", "accepts-invalid", "stray-read", "disputed")
_RESULT_ASPECTS = ("values", "gradient", "type", "dtype", "shape", "device", "ragged-dim", "refusal")


def _matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


@dataclass(frozen=True)
class Raises:
    """An exception that an entry expects."""

    type: str  # the name of its class or of a base
    pattern: str = ""  # a regular expression that is found in its text

    def __str__(self) -> str:
        return f"{self.type}: {self.pattern}" if self.pattern else self.type

    def matches(self, error: Raised) -> bool:
        return self.type in error.types and re.search(self.pattern, error.text) is not None


@dataclass(frozen=True)
class Selector:
    """A set of samples, and how a bug shows in them. An empty field selects everything."""

    ops: tuple[str, ...] = ()  # globs
    except_ops: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()  # device types
    dtypes: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()  # all are needed; "a|b" is either
    without: tuple[str, ...] = ()  # tags, none of which may be there
    samples: tuple[str, ...] = ()  # globs
    kinds: tuple[str, ...] = ()
    versions: tuple[Release, ...] = ()
    strict: bool = True  # False where showing the bug depends on the values drawn or on the processor
    raises: tuple[Raises, ...] = ()
    aspects: tuple[str, ...] = ()  # "gradient:1" is that aspect of one argument only
    behaves_like: str = ""  # the name of a model of the bug, which the result is held to

    @property
    def is_pinned(self) -> bool:
        return bool(self.raises or self.aspects or self.behaves_like)

    @property
    def is_of_stray_reads(self) -> bool:
        return bool(self.aspects) and all(each.startswith(STRAY_READ) for each in self.aspects)

    def needs_model(self, finding: Finding) -> bool:
        is_of_result = finding.aspect in _RESULT_ASPECTS or (finding.kind == "unexpected-error" and not self.raises)
        return bool(self.behaves_like) and is_of_result

    def _has_aspect(self, finding: Finding) -> bool:
        spellings = finding.aspect, f"{finding.aspect}:{finding.argument}", f"{finding.aspect}:{finding.operand}"
        return any(each in self.aspects for each in spellings)

    def shows_as(self, finding: Finding) -> bool:
        """Whether it is wrong in the pinned way, as far as that can be told without a model."""
        if finding.aspect == STRAY_READ and self.is_pinned:
            return self._has_aspect(finding)
        if self.raises and finding.kind == "unexpected-error":
            is_in_place = self._has_aspect(finding) or set(ERROR_ASPECTS).isdisjoint(self.aspects)
            return is_in_place and finding.error is not None and any(r.matches(finding.error) for r in self.raises)
        if self.aspects and (finding.kind not in FATAL_KINDS or UNREPEATED in self.aspects):
            return self._has_aspect(finding)
        return not self.is_pinned or finding.kind in self.kinds or self.needs_model(finding)

    def selects_op(self, op: str) -> bool:
        return (not self.ops or _matches(op, self.ops)) and not _matches(op, self.except_ops)

    def selects_case(self, case: Case) -> bool:
        return (
            self.selects_op(case.op)
            and (not self.checks or case.check in self.checks)
            and (not self.dtypes or case.dtype in self.dtypes)
        )

    def selects_sample(self, check: str, name: str, tags: frozenset[str]) -> bool:
        return (
            (not self.checks or check in self.checks)
            and has_tags(tags, self.tags, self.without)
            and (not self.samples or _matches(name, self.samples))
        )


@dataclass(frozen=True)
class KnownIssue:
    """One root cause."""

    id: str
    type: str  # "bug" or "unsupported"
    title: str
    selectors: tuple[Selector, ...]
    repro: str = ""  # plain torch that raises or crashes while the bug is there
    backend: str | None = None  # whose issue it is; None is PyTorch's
    source: str = ""  # the file that it came from
    # The releases that its file was measured on, per device type and on the emulator. Empty: it claims them all.
    measured: Mapping[str, tuple[Release, ...]] = field(default_factory=dict, hash=False)
    effect: str | None = None  # one of EFFECTS
    workaround: str = ""  # what to write instead
    upstream: tuple[int, ...] = ()  # the numbers of PyTorch's issues or pull requests about it
    duplicate_of: str | None = None  # the id of the entry for the same root cause, which its findings are filed under
    # Where a device was measured in part: the cases that were run on it.
    measured_cases: tuple[Selector, ...] = ()
    suspected: bool = False  # read from the source, and not yet seen
    corrupts_memory: bool = False  # a process in which it has shown is unfit for another case
    in_newer_source: str = ""  # what PyTorch's source says of the bug in releases where it couldn't be run
    shipped: bool = False  # it comes with pytest-njt, so it is about PyTorch's code

    @property
    def reported_id(self) -> str:
        return self.duplicate_of or self.id

    def was_measured(self, case: Case, release: Release) -> bool:
        is_measured = release in self.measured.get(measured_as(case.device), ())
        return is_measured and not self.suspected and not is_left_out(case, self.measured_cases)


def measured_as(device: str) -> str:
    """Its key in a `[measured]` table. What the emulator has shown is kept apart from what a GPU has."""
    return EMULATOR if is_emulated(device) else type_of(device)


def is_left_out(case: Case, measured_cases: Iterable[Selector]) -> bool:
    """Whether its device was measured in part, and without it."""
    own = [each for each in measured_cases if measured_as(case.device) in each.devices]
    return bool(own) and not any(each.selects_case(case) for each in own)


def _is_missing_derivative(issue: KnownIssue, selector: Selector) -> bool:
    return issue.shipped and issue.effect == "missing-feature" and selector.aspects == ("backward",)


@dataclass(frozen=True)
class Rule:
    """A selector of an issue, on the torch and device at hand."""

    issue: KnownIssue
    selector: Selector
    listed: bool  # the issue was seen on this very release and device, so it has to show

    @property
    def is_refusal(self) -> bool:
        """Whether it says that PyTorch doesn't do this at all, so that similar samples would only repeat the error."""
        return self.issue.type == "unsupported" or _is_missing_derivative(self.issue, self.selector)

    def explains(self, kind: str) -> bool:
        if self.issue.type == "unsupported":
            return kind == "unexpected-error"
        return kind not in UNTESTED_KINDS and (not self.selector.kinds or kind in self.selector.kinds)

    def selects(self, finding: Finding) -> bool:
        return self.selector.selects_sample(finding.check, finding.sample, frozenset(finding.tags))

    def covers(self, finding: Finding) -> bool:
        """Whether it is in the entry's place, and wrong in its way. A model, if it needs one, has the last word."""
        if not (self.explains(finding.kind) and self.selects(finding) and self.selector.shows_as(finding)):
            return False
        if self.issue.type == "bug":
            return True
        error = finding.error
        return error is not None and (error.is_refusal or (bool(self.selector.raises) and not error.is_accident))

    def differs_only_in_message(self, finding: Finding) -> bool:
        """Whether `finding` is an error that the entry would cover, if only the types in its `raises` counted."""
        any_message = replace(self.selector, raises=tuple(Raises(each.type) for each in self.selector.raises))
        return not self.covers(finding) and replace(self, selector=any_message).covers(finding)


@dataclass(frozen=True)
class DynamoMark:
    """An `xfail_if_dynamo` or `skip_if_dynamo` marker, applied by test id."""

    tests: tuple[str, ...]
    action: str  # "xfail" or "skip"
    reason: str


@dataclass(frozen=True)
class KnownIssues:
    """Entries in order of precedence: the user's come before the shipped ones."""

    issues: tuple[KnownIssue, ...] = ()
    dynamo: tuple[DynamoMark, ...] = ()
    _by_op: dict[str, list[tuple[KnownIssue, Selector]]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def digest(self) -> str:
        """A short hash of what the entries excuse. Their order, their prose and their files' paths don't count."""
        entries = sorted(
            repr((each.id, each.type, each.backend, each.duplicate_of, each.suspected, each.corrupts_memory))
            + repr((each.selectors, sorted(each.measured.items()), each.measured_cases))
            for each in self.issues
        )
        return hashlib.sha256("\n".join(entries).encode()).hexdigest()[:16]

    def without_bugs(self) -> "KnownIssues":
        return replace(self, issues=tuple(issue for issue in self.issues if issue.type != "bug"))

    def rules(self, case: Case, release: Release, owner: Owner = PyTorch()) -> list[Rule]:
        """Return the selectors that apply to a case of an op that belongs to `owner`, each with its entry."""
        if case.op not in self._by_op:
            self._by_op[case.op] = [(i, s) for i in self.issues for s in i.selectors if s.selects_op(case.op)]
        device = type_of(case.device)
        return [
            Rule(issue, _within(case, selector), listed)
            for entry, selector in self._by_op[case.op]
            if _binds(issue := _as_it_bears_on(owner, entry, selector), selector, owner)
            and (not selector.dtypes or case.dtype in selector.dtypes)
            and (not selector.devices or device in selector.devices)
            and (not selector.is_of_stray_reads or is_emulated(case.device))
            and (listed := _is_listed(issue, selector, case, release)) is not None
        ]


def _within(case: Case, selector: Selector) -> Selector:
    # A fuzz case's findings name the checks that it drew samples for, so "fuzz" alone stands for all of those.
    return replace(selector, checks=()) if case.check == "fuzz" and selector.checks == ("fuzz",) else selector


def _as_it_bears_on(owner: Owner, issue: KnownIssue, selector: Selector) -> KnownIssue:
    """A derivative that PyTorch lacks is PyTorch's bug. A backend may lack it too, so there it is a mere refusal."""
    is_excused = isinstance(owner, Backend) and issue.backend is None and _is_missing_derivative(issue, selector)
    return replace(issue, type="unsupported") if is_excused else issue


def _binds(issue: KnownIssue, selector: Selector, owner: Owner) -> bool:
    """Whether the entry belongs to the code under test. PyTorch's bugs excuse no one else's."""
    backend, author = (owner.name, owner.original.owner) if isinstance(owner, Backend) else (None, owner)
    if issue.shipped and not isinstance(author, PyTorch):
        # A user's op inherits nothing by its name. It only meets what PyTorch refuses around any op at all.
        return issue.type == "unsupported" and issue.backend is None and selector.ops in ((), ("*",))
    # A backend may refuse what PyTorch refuses.
    return issue.backend == backend or (issue.backend is None and issue.type == "unsupported")


def _was_seen_near(selector: Selector, release: Release, measured: Collection[Release]) -> bool:
    below = max((each for each in measured if each <= release), default=None)
    above = min((each for each in measured if each >= release), default=None)
    return below in selector.versions or above in selector.versions


def _is_listed(issue: KnownIssue, selector: Selector, case: Case, release: Release) -> bool | None:
    """True: seen here. False: not measured here, but seen nearby. None: it doesn't apply."""
    seen = not selector.versions or release in selector.versions
    device = type_of(case.device)
    # A GPU has run less than the emulator has, so an entry for CUDA also applies near where the emulator showed it.
    emulated = issue.measured.get(EMULATOR, ()) if "cuda" in selector.devices and device == "cuda" else ()
    if not issue.measured or issue.was_measured(case, release):
        return seen or (False if _was_seen_near(selector, release, emulated) else None)
    places = [device] if selector.devices and device in issue.measured else list(issue.measured)
    measured = {each for place in places for each in issue.measured[place]}
    return False if seen or any(_was_seen_near(selector, release, each) for each in (measured, emulated)) else None
