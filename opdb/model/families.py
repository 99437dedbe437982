"""Sample families: axes of choices, and a function from one pick per axis to a call.

One definition serves the curated samples (which cover the picks in pairs), the fuzzer (which draws them) and
`--njt-sample` (which reads them back from a name).
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from opdb.model.recipes import Call
from opdb.model.sample import Sample
from opdb.model.sizes import elements_in, require_room
from opdb.runtime.dtypes import DTYPES

# Traits of an option.
FRAGILE = "fragile"  # often refused, or leaves the fast path: a sample that has it vouches for nothing else
SPECIAL = "special"  # numbers on which gradients and second opinions mean little
MINOR = "minor"  # on a key axis, but not worth its pairs in every dtype
ONCE = "once"  # below the full level, tried in one sample and not in pairs, with the simplest picks on the key axes
LARGE = "large"  # as ONCE at every level, and too costly for any check but the eager call
RARE = "rare"  # with FRAGILE, ONCE or LARGE: below the full level, tried in one dtype only
HUGE = "huge"  # with LARGE: tried only at the full level, and there in one dtype
# With ONCE or LARGE: tried beside the simplest picks, apart from the covering, whose rows it so leaves as they were.
APART = "apart"
AIMED = "aimed"  # neither covered nor drawn: only a sample that asks for it by name has it


_NO_TRAITS: frozenset[str] = frozenset()


class Incompatible(Exception):
    """The picks don't go together."""


def require(condition: object) -> None:
    if not condition:
        raise Incompatible


@dataclass(frozen=True)
class Option:
    label: str
    value: Any
    traits: frozenset[str] = frozenset()
    dtypes: Collection[str] | None = None  # the dtypes that it makes sense for


def option(label: str, value: object = ..., *traits: str, dtypes: Collection[str] | None = None) -> Option:
    """An option whose value, if none is given, is its label."""
    return Option(label, label if value is ... else value, frozenset(traits), dtypes)


def fragile(label: str, value: object = ..., *traits: str, dtypes: Collection[str] | None = None) -> Option:
    return option(label, value, FRAGILE, *traits, dtypes=dtypes)


def once(label: str, value: object = ..., *traits: str, dtypes: Collection[str] | None = None) -> Option:
    return option(label, value, ONCE, *traits, dtypes=dtypes)


def aimed(label: str, value: object = ..., *traits: str, dtypes: Collection[str] | None = None) -> Option:
    return option(label, value, AIMED, *traits, dtypes=dtypes)


@dataclass(frozen=True)
class Rewrite:
    """The value of an option on a check's axis that changes the family's call. It may raise `Incompatible`."""

    apply: Callable[[Call], Call]


@dataclass(frozen=True)
class Axis:
    """One choice. Its first option is the simplest, and is left out of sample names."""

    name: str
    options: tuple[Option, ...]
    key: bool = False  # pairs among key axes are covered in every dtype
    free: str | None = None  # "int", "ints" or "shapes": it takes any such value, not just its options
    crossed: bool = False  # a LARGE sample runs with each of its options, and the others take turns

    def find(self, label: str) -> Option | None:
        listed = next((each for each in self.options if each.label == label), None)
        if listed is not None or self.free is None:
            return listed
        try:
            return Option(label, _PARSERS[self.free](label))
        except ValueError:
            return None

    def lists(self, label: str) -> bool:
        return any(each.label == label for each in self.options)

    def only(self, *labels: str) -> "Axis":
        by_label = {each.label: each for each in self.options}
        return replace(self, options=tuple(by_label[label] for label in labels))

    def without(self, *labels: str) -> "Axis":
        return replace(self, options=tuple(each for each in self.options if each.label not in labels))

    def plus(self, *options: Option) -> "Axis":
        return replace(self, options=(*self.options, *(each for each in options if each not in self.options)))

    def once(self, *labels: str) -> "Axis":
        """The same, with these options tried in one sample each and not in pairs."""
        options = (replace(o, traits=o.traits | {ONCE}) if o.label in labels else o for o in self.options)
        return replace(self, options=tuple(options))

    def usable(self, dtype: str, without: Collection[str] = ()) -> list[Option]:
        without = {AIMED, *without}
        return [o for o in self.options if (o.dtypes is None or dtype in o.dtypes) and o.traits.isdisjoint(without)]


def axis(name: str, *options: Any, key: bool = False, free: str | None = None) -> Axis:
    """An axis of `Option`s, or of bare values, which label themselves."""
    return Axis(name, tuple(o if isinstance(o, Option) else Option(label_of(o), o) for o in options), key, free)


def label_of(value: object) -> str:
    """`3_0_5` for a tuple of ints, `2x3_s_7` for a tuple of shapes, where `s` has no dims."""
    if not isinstance(value, tuple):
        return str(value)
    return "_".join(("x".join(map(str, item)) or "s") if isinstance(item, tuple) else str(item) for item in value)


def _size(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(text)
    return int(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": _size,
    "ints": lambda label: tuple(map(_size, label.split("_"))),
    "shapes": lambda label: tuple(() if s == "s" else tuple(map(_size, s.split("x"))) for s in label.split("_")),
}


class Picks(SimpleNamespace):
    """The value picked on each axis, by the axis's name, and the sample's `dtype` (a `torch.dtype`)."""


_OF_CHECK = "check_"  # goes before the name of a check's axis, where the family has an axis of that name too


def check_labels(**picks: str) -> dict[str, str]:
    """For `Family.with_labels`: picks on a check's axes, whatever the family's own are called."""
    return {_OF_CHECK + name: label for name, label in picks.items()}


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    axes: tuple[Axis, ...]
    make: Callable[[Picks], Call]  # may raise `Incompatible`
    invalid: bool = False  # its calls have to be refused
    variants: tuple[str, ...] | None = None  # the only variants that take its calls

    def sample(
        self, picked: Sequence[Option], dtype: str, seed: int = 0, check_axes: Sequence[Axis] = ()
    ) -> Sample | None:
        """The sample for one option per axis: the family's axes, then the check's."""
        values: dict[str, Any] = {"dtype": DTYPES[dtype]}
        picks: dict[str, str] = {}
        words, traits = [self.name], _NO_TRAITS
        for each, pick in zip((*self.axes, *check_axes), picked, strict=True):
            name = _OF_CHECK + each.name if each.name in picks else each.name
            values[name], picks[name] = pick.value, pick.label
            if pick.label != each.options[0].label:
                words.append(f"{name}={pick.label}")
            if pick.traits:
                traits = traits | pick.traits if traits else pick.traits
        try:
            made = self.make(Picks(**values))
            for pick in picked[len(self.axes) :]:
                made = pick.value.apply(made) if type(pick.value) is Rewrite else made
        except Incompatible:
            return None
        check_picks = {each.name: pick.label for each, pick in zip(check_axes, picked[len(self.axes) :], strict=True)}
        return Sample(":".join(words), self.name, made, dtype, picks, traits, seed, check_picks)

    def unrestricted(self) -> "Family":
        """With the calls that a user's restrictions leave out."""
        return self

    def restriction_on(self, sample: Sample) -> str | None:
        """Which of those leaves it out."""
        return None

    def axis_names(self, check_axes: Sequence[Axis]) -> list[str]:
        """As a sample's name, picks and tags spell them: the family's axes, then the check's."""
        own = [each.name for each in self.axes]
        return own + [_OF_CHECK + each.name if each.name in own else each.name for each in check_axes]

    def with_labels(
        self, labels: Mapping[str, str], dtype: str, seed: int = 0, check_axes: Sequence[Axis] = ()
    ) -> Sample | None:
        """The sample with these picks, and the simplest on every other axis."""
        names = self.axis_names(check_axes)
        for index, each in enumerate(check_axes, len(self.axes)):
            if _OF_CHECK + each.name in labels:
                names[index] = _OF_CHECK + each.name
        axes = zip(names, (*self.axes, *check_axes), strict=True)
        picked = [each.find(labels.get(name, each.options[0].label)) for name, each in axes]
        usable = [pick for pick in picked if pick is not None and (pick.dtypes is None or dtype in pick.dtypes)]
        return self.sample(usable, dtype, seed, check_axes) if len(usable) == len(picked) else None

    def named(self, name: str, dtype: str, seed: int = 0, check_axes: Sequence[Axis] = ()) -> Sample | None:
        family, *parts = name.split(":")
        labels = dict(part.partition("=")[::2] for part in parts)
        if family != self.name or not set(labels) <= set(self.axis_names(check_axes)):
            return None
        picked = ((each, each.find(labels[each.name])) for each in self.axes if each.name in labels)
        free = [pick.label for each, pick in picked if pick is not None and not each.lists(pick.label)]
        for label in free:  # first, since the recipe may grow with it
            require_room(name, elements_in(label) * DTYPES[dtype].itemsize)
        sample = self.with_labels(labels, dtype, seed, check_axes)
        if free and sample is not None:
            require_room(name, sample.call.elements * DTYPES[dtype].itemsize)
        return sample


def family(
    name: str, *axes: Axis, invalid: bool = False, variants: tuple[str, ...] | None = None
) -> Callable[[Callable[[Picks], Call]], Family]:
    """Decorates the function that makes a family's calls."""
    return lambda make: Family(name, axes, make, invalid, variants)


def invalid(name: str, calls: Mapping[str, Call], *, variants: tuple[str, ...] | None = None) -> Family:
    """A family of calls that have to be refused, each under a label that says what is wrong with it."""
    wrong = axis("wrong", *(option(label, made) for label, made in calls.items()))
    return Family(name, (wrong,), lambda picks: picks.wrong, invalid=True, variants=variants)
