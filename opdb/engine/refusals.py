"""Leaves out the samples of a case that would only repeat a refusal. They still run by name."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from opdb.checks.base import Check
from opdb.engine.judging import Answer
from opdb.known.model import Selector
from opdb.model.recipes import Dense, Jagged, TensorList, shapes_of
from opdb.model.sample import Sample
from opdb.model.verdicts import BothRefused, NoReference

_ENOUGH_BY_DTYPES = 3
_ENOUGH_BY_ENTRY = 10


def _types(argument: object) -> Hashable:
    if isinstance(argument, TensorList):
        return frozenset(argument.dtypes)
    if isinstance(argument, Dense | Jagged):
        return type(argument).__name__, argument.dtype, isinstance(argument, Dense) and not argument.shape
    if isinstance(argument, list | tuple):
        return frozenset(map(_types, argument[:4]))
    if isinstance(argument, int | float | complex):
        return type(argument).__name__, argument.real < 0
    return repr(argument)


def _is_empty(sample: Sample) -> bool:
    return any(all(0 in shape for shape in shapes_of(operand)) for operand in sample.call.operands[:1])


def _overload(sample: Sample) -> Hashable:
    return sample.family, sample.check_picks.get("variant")


def _signature(sample: Sample) -> Hashable:
    """What decides whether there is a kernel for a call, and the dtype of its result."""
    call, picks = sample.call, sample.check_picks
    arguments = *map(_types, call.args), *((name, _types(value)) for name, value in call.kwargs.items())
    return _overload(sample), picks.get("grad"), picks.get("order"), arguments


def _is_settled(history: list[str | None], enough: int) -> bool:
    return len(history) >= enough and history[0] is not None and history.count(history[0]) == len(history)


@dataclass
class Refusals:
    """Samples are alike if they have the same dtypes, or if one `unsupported` entry selects them."""

    check: Check
    # How each sample was refused, with None for any other answer.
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
            _is_settled(histories[_overload(sample)], _ENOUGH_BY_ENTRY) and self._selects(selector, sample)
            for selector, histories in self._by_entry.items()
        )

    def _note(self, sample: Sample, answer: Answer, alike: list[str | None]) -> None:
        verdict, judged = answer
        error = verdict.error if isinstance(verdict, BothRefused | NoReference) and not judged else None
        alike.append(None if error is None else error.text)
        excusing = [rule.selector for _, rule in judged if rule is not None and rule.issue.type == "unsupported"]
        for selector in (each for each in excusing if each not in self._by_entry):
            self._by_entry[selector] = defaultdict(list)
            for earlier in self._all:
                self._note_by_entry(selector, *earlier)
        self._all.append((sample, "refused" if error or (judged and len(excusing) == len(judged)) else None))
        for selector in self._by_entry:
            self._note_by_entry(selector, *self._all[-1])

    def ask_unless_repeated(self, sample: Sample, ask: Callable[[Sample], Answer]) -> None:
        alike = self._by_dtypes[_signature(sample)]
        if not (_is_settled(alike, _ENOUGH_BY_DTYPES) or self._would_repeat_an_entry(sample)):
            answer = ask(sample)
            if not _is_empty(sample):  # a kernel may return before it looks at the call
                self._note(sample, answer, alike)
