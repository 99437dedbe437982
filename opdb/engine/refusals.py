"""Skips the samples of a case that would only repeat a refusal, which saves time.

If an op has no kernel for bool, then the first few bool samples show that, and the rest would raise the same error. A
skipped sample still runs when it is asked for by name.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from opdb.checks.base import Check
from opdb.engine.judging import Answer
from opdb.known.model import Selector
from opdb.model.recipes import Dense, Jagged, TensorList, shapes_of
from opdb.model.sample import Sample
from opdb.model.verdicts import BothRefused, NoReference

_ENOUGH_BY_DTYPES = 3  # refusals in the same words, of calls with the same types of arguments
_ENOUGH_BY_ENTRY = 10  # refusals of samples that one known issue selects: an `unsupported` one, or a missing derivative


def _argument_types(argument: object) -> Hashable:
    """Return what an op's type checks see of an argument: its dtypes, or a number's type and sign."""
    if isinstance(argument, TensorList):
        return frozenset(argument.dtypes)
    if isinstance(argument, Dense | Jagged):
        return type(argument).__name__, argument.dtype, isinstance(argument, Dense) and not argument.shape
    if isinstance(argument, list | tuple):
        return frozenset(map(_argument_types, argument[:4]))
    if isinstance(argument, int | float | complex):
        return type(argument).__name__, argument.real < 0
    return repr(argument)


def _is_empty(sample: Sample) -> bool:
    return any(all(0 in shape for shape in shapes_of(operand)) for operand in sample.call.operands[:1])


def _overload(sample: Sample) -> Hashable:
    return sample.family, sample.check_picks.get("variant")


def _signature(sample: Sample) -> Hashable:
    """Return what decides whether there is a kernel for a call, and which dtype its result has."""
    call, picks = sample.call, sample.check_picks
    arguments = (
        *map(_argument_types, call.args),
        *((name, _argument_types(value)) for name, value in call.kwargs.items()),
    )
    return _overload(sample), picks.get("grad"), picks.get("order"), arguments


def _always_refused_alike(history: list[str | None], enough: int) -> bool:
    """Whether `history` has at least `enough` samples, and all of them were refused in the same way."""
    return len(history) >= enough and history[0] is not None and history.count(history[0]) == len(history)


@dataclass
class Refusals:
    """Remembers how a case's samples were refused, in groups of similar samples.

    Samples are similar if their arguments have the same types, or if the same `unsupported` known issue selects them. A
    single sample that is answered keeps its whole group running.
    """

    check: Check
    # Each list has an item for each sample of a group so far: how it was refused, or None if it wasn't.
    _by_dtypes: dict[Hashable, list[str | None]] = field(default_factory=lambda: defaultdict(list))
    _by_entry: dict[Selector, dict[Hashable, list[str | None]]] = field(default_factory=dict)
    _all: list[tuple[Sample, str | None]] = field(default_factory=list)

    def _selects(self, selector: Selector, sample: Sample) -> bool:
        return selector.selects_sample(self.check.name, sample.name, sample.tags)

    def _note_by_entry(self, selector: Selector, sample: Sample, refusal: str | None) -> None:
        if self._selects(selector, sample):
            self._by_entry[selector][_overload(sample)].append(refusal)

    def _would_repeat_an_entry(self, sample: Sample) -> bool:
        return any(
            _always_refused_alike(histories[_overload(sample)], _ENOUGH_BY_ENTRY) and self._selects(selector, sample)
            for selector, histories in self._by_entry.items()
        )

    def _note(self, sample: Sample, answer: Answer, alike: list[str | None]) -> None:
        """Add the answer to the histories. `alike` is the history of the samples with the same types."""
        verdict, judged = answer
        error = verdict.error if isinstance(verdict, BothRefused | NoReference) and not judged else None
        alike.append(None if error is None else error.text)
        excusing = [rule.selector for _, rule in judged if rule is not None and rule.is_refusal]
        for selector in (each for each in excusing if each not in self._by_entry):
            self._by_entry[selector] = defaultdict(list)
            for earlier in self._all:
                self._note_by_entry(selector, *earlier)
        self._all.append((sample, "refused" if error or (judged and len(excusing) == len(judged)) else None))
        for selector in self._by_entry:
            self._note_by_entry(selector, *self._all[-1])

    def ask_unless_repeated(self, sample: Sample, ask: Callable[[Sample], Answer]) -> None:
        """Call `ask(sample)`, unless enough similar samples have all been refused."""
        alike = self._by_dtypes[_signature(sample)]
        if not (_always_refused_alike(alike, _ENOUGH_BY_DTYPES) or self._would_repeat_an_entry(sample)):
            answer = ask(sample)
            # An empty call says nothing about the others, since a kernel may return before it checks the arguments.
            if not _is_empty(sample):
                self._note(sample, answer, alike)
