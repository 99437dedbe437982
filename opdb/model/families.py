"""Sample families, which turn a few choices into the description of one call.

An axis is one choice, such as the layout, and its options are the alternatives, such as "contiguous" and "holes". The
option that a sample has on an axis is its pick. A family is some axes, and a function from picks to a call.

One family serves the planned samples (which cover the options singly or in pairs), the fuzzer (which draws options at
random) and `--njt-sample` (which reads them back from a name such as `reduce:layout=holes`).
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from opdb.model.recipes import Call
from opdb.model.sample import Sample
from opdb.model.sizes import elements_in, require_room
from opdb.runtime.dtypes import DTYPES

# The traits of an option tell the planner how often to try it.

# The option is often refused, or leaves the fast path, so its samples don't count as testing their other options.
FRAGILE = "fragile"
# The option gives unusual numbers, such as NaN, on which gradients and other libraries' answers mean little.
SPECIAL = "special"
# The option is on a key axis, but is left out of the key pairs. It is paired only where a case covers all pairs.
MINOR = "minor"
# The option gets one sample, with the simplest picks on the key axes if those go with it. It is paired with other
# options only where a case covers "every pair", which some do at the full level in the op's lead dtype.
ONCE = "once"
# The option is costly. It gets one sample as with ONCE, but is never paired. The quick level leaves it out of many
# cases ("S" in docs/levels.md). The fuzzer never draws it, and checks such as `backward` don't cover it.
LARGE = "large"
# Together with FRAGILE, ONCE or LARGE: the quick level never tries the option, and the default level at most in the
# op's lead dtype. The full level tries it in all dtypes, but for pointwise jagged ops ("L" in docs/levels.md).
RARE = "rare"
# Usually with LARGE: the option is tried only at the full level, and there only in the op's lead dtype ("XL").
HUGE = "huge"
# Together with ONCE or LARGE: the option gets one extra sample, with the simplest pick on every other axis. Adding such
# an option therefore changes none of the other samples.
APART = "apart"
# The option is neither planned nor fuzzed. A sample has it only if it is asked for by name, as the corners do.
AIMED = "aimed"
# The option gives values on which PyTorch's dense ops go wrong too, so agreeing with the reference proves nothing.
# PyTorch's ops are then held to the true value alone.
HELD_TO_TRUTH = "held-to-truth"


_NO_TRAITS: frozenset[str] = frozenset()
_MOST_ITEMS = 1 << 24  # the sequences or tensors that a label can ask for; each takes Python a kilobyte to describe


class Incompatible(Exception):
    """Raised while a call is made from picks that don't go together. The sample is then left out."""


def require(condition: object) -> None:
    """Leave out the sample that is being made, unless `condition` is true."""
    if not condition:
        raise Incompatible


@dataclass(frozen=True)
class Option:
    """One alternative on an axis. Sample names show its `label`, and the family's function gets its `value`."""

    label: str
    value: Any
    traits: frozenset[str] = frozenset()
    dtypes: Collection[str] | None = None  # the dtypes that it makes sense for; None means all


def option(label: str, value: object = ..., *traits: str, dtypes: Collection[str] | None = None) -> Option:
    """Return an option with these traits. If `value` is left out or is `...`, the label is the value too."""
    return Option(label, label if value is ... else value, frozenset(traits), dtypes)


def fragile(label: str, value: object = ..., *traits: str, dtypes: Collection[str] | None = None) -> Option:
    """Return an option that ops often refuse, so that its samples don't count as testing their other options."""
    return option(label, value, FRAGILE, *traits, dtypes=dtypes)


def once(label: str, value: object = ..., *traits: str, dtypes: Collection[str] | None = None) -> Option:
    """Return an option that gets one sample below the full level, instead of being paired with the other options."""
    return option(label, value, ONCE, *traits, dtypes=dtypes)


def aimed(label: str, value: object = ..., *traits: str, dtypes: Collection[str] | None = None) -> Option:
    """Return an option that is used only by the samples that ask for it by name."""
    return option(label, value, AIMED, *traits, dtypes=dtypes)


@dataclass(frozen=True)
class Rewrite:
    """The value of an option on a check's axis that changes the family's call. `apply` may raise `Incompatible`."""

    apply: Callable[[Call], Call]


@dataclass(frozen=True)
class Axis:
    """One choice and its options. The first option is the simplest, and is left out of sample names."""

    name: str
    options: tuple[Option, ...]
    key: bool = False  # key axes tend to choose a code path, so their pairs are covered in every dtype
    free: str | None = None  # "int", "ints" or "shapes": it takes any value of that form, besides its options
    # Whether a LARGE sample is repeated with each option of this axis. The other samples get one option each, in turn.
    crossed: bool = False

    def find(self, label: str) -> Option | None:
        """Return the option with this label, or None. A free axis also parses labels that it doesn't list.

        Among those, `70000of1_2_3` stands for 70,000 items that take the given sizes in turn.
        """
        listed = next((each for each in self.options if each.label == label), None)
        if listed is not None or self.free is None:
            return listed
        count, is_repeated, items = label.partition("of")
        try:
            if is_repeated and self.free != "int":
                return Option(label, _in_turn(_PARSERS[self.free](items), _size(count)), frozenset([LARGE]))
            return Option(label, _PARSERS[self.free](label))
        except ValueError:
            return None

    def lists(self, label: str) -> bool:
        return any(each.label == label for each in self.options)

    def only(self, *labels: str) -> "Axis":
        """Return the axis with just these options, in this order."""
        by_label = {each.label: each for each in self.options}
        return replace(self, options=tuple(by_label[label] for label in labels))

    def without(self, *labels: str) -> "Axis":
        return replace(self, options=tuple(each for each in self.options if each.label not in labels))

    def plus(self, *options: Option) -> "Axis":
        """Return the axis with these options added at the end."""
        return replace(self, options=(*self.options, *(each for each in options if each not in self.options)))

    def once(self, *labels: str) -> "Axis":
        """Return the axis with these options tried in one sample each, and not in pairs."""
        options = (replace(o, traits=o.traits | {ONCE}) if o.label in labels else o for o in self.options)
        return replace(self, options=tuple(options))

    def usable(self, dtype: str, without: Collection[str] = ()) -> list[Option]:
        """Return the options that suit `dtype` and have none of the traits `without`. Aimed ones are left out."""
        without = {AIMED, *without}
        return [o for o in self.options if (o.dtypes is None or dtype in o.dtypes) and o.traits.isdisjoint(without)]


def axis(name: str, *options: Any, key: bool = False, free: str | None = None) -> Axis:
    """Return an axis of `options`. A bare value among them, such as `3`, becomes an option with that label."""
    return Axis(name, tuple(o if isinstance(o, Option) else Option(label_of(o), o) for o in options), key, free)


def label_of(value: object) -> str:
    """Return a value's label: `3_0_5` for the tuple `(3, 0, 5)`, and `2x3_s_7` for the shapes `((2, 3), (), (7,))`."""
    if not isinstance(value, tuple):
        return str(value)
    return "_".join(("x".join(map(str, item)) or "s") if isinstance(item, tuple) else str(item) for item in value)


def _size(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(text)
    return int(text)


def _in_turn(items: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    """Return `count` items, taken from `items` over and over."""
    if not 0 < count <= _MOST_ITEMS:
        raise ValueError(count)
    return (items * -(-count // len(items)))[:count]


_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": _size,
    "ints": lambda label: tuple(map(_size, label.split("_"))),
    "shapes": lambda label: tuple(() if s == "s" else tuple(map(_size, s.split("x"))) for s in label.split("_")),
}


class Picks(SimpleNamespace):
    """The value picked on each axis, as in `p.layout`, and the sample's `torch.dtype` as `p.dtype`."""


_OF_CHECK = "check_"  # the prefix of a check's axis, where the family has an axis of the same name


def check_labels(**picks: str) -> dict[str, str]:
    """Return picks on a check's axes for `Family.with_labels`, spelt so that they can't be taken for the family's."""
    return {_OF_CHECK + name: label for name, label in picks.items()}


@dataclass(frozen=True, eq=False)
class Family:
    """A group of samples: some axes, and the function that makes a call from one pick on each."""

    name: str
    axes: tuple[Axis, ...]
    make: Callable[[Picks], Call]  # may raise `Incompatible`
    invalid: bool = False  # its calls have to be refused
    variants: tuple[str, ...] | None = None  # the only variants that take its calls

    def sample(
        self, picked: Sequence[Option], dtype: str, seed: int = 0, check_axes: Sequence[Axis] = ()
    ) -> Sample | None:
        """Return the sample with these options, or None if they don't go together.

        `picked` has one option for each of the family's axes, and then one for each of `check_axes`.
        """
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
        """Return the family with all of its calls. Only the family of a user's restricted kernel lacks any."""
        return self

    def restriction_on(self, sample: Sample) -> str | None:
        """Return the restriction of a user's kernel that rules out `sample`, or None."""
        return None

    def axis_names(self, check_axes: Sequence[Axis]) -> list[str]:
        """Return the names of the family's axes and then the check's, as sample names, picks and tags spell them."""
        own = [each.name for each in self.axes]
        return own + [_OF_CHECK + each.name if each.name in own else each.name for each in check_axes]

    def with_labels(
        self, labels: Mapping[str, str], dtype: str, seed: int = 0, check_axes: Sequence[Axis] = ()
    ) -> Sample | None:
        """Return the sample with these picks and the first option on every other axis, or None if there is none."""
        names = self.axis_names(check_axes)
        for index, each in enumerate(check_axes, len(self.axes)):
            if _OF_CHECK + each.name in labels:
                names[index] = _OF_CHECK + each.name
        axes = zip(names, (*self.axes, *check_axes), strict=True)
        picked = [each.find(labels.get(name, each.options[0].label)) for name, each in axes]
        usable = [pick for pick in picked if pick is not None and (pick.dtypes is None or dtype in pick.dtypes)]
        return self.sample(usable, dtype, seed, check_axes) if len(usable) == len(picked) else None

    def named(self, name: str, dtype: str, seed: int = 0, check_axes: Sequence[Axis] = ()) -> Sample | None:
        """Return the sample with a name such as `reduce:layout=holes`, or None if the family has no such sample.

        A name can ask for any size. One that needs more memory than the machine has raises `UsageError`.
        """
        family, *parts = name.split(":")
        labels = dict(part.partition("=")[::2] for part in parts)
        if family != self.name or not set(labels) <= set(self.axis_names(check_axes)):
            return None
        picked = ((each, each.find(labels[each.name])) for each in self.axes if each.name in labels)
        free = [pick.label for each, pick in picked if pick is not None and not each.lists(pick.label)]
        for label in free:  # before the call is made, since even its description may grow with the size
            require_room(name, elements_in(label) * DTYPES[dtype].itemsize)
        sample = self.with_labels(labels, dtype, seed, check_axes)
        if free and sample is not None:
            require_room(name, sample.call.elements * DTYPES[dtype].itemsize)
        return sample


def family(
    name: str, *axes: Axis, invalid: bool = False, variants: tuple[str, ...] | None = None
) -> Callable[[Callable[[Picks], Call]], Family]:
    """Return a decorator that makes a `Family` with these axes out of a function from `Picks` to a `Call`."""
    return lambda make: Family(name, axes, make, invalid, variants)


def invalid(name: str, calls: Mapping[str, Call], *, variants: tuple[str, ...] | None = None) -> Family:
    """Return a family of calls that have to be refused. Each key of `calls` says what is wrong with its call."""
    wrong = axis("wrong", *(option(label, made) for label, made in calls.items()))
    return Family(name, (wrong,), lambda picks: picks.wrong, invalid=True, variants=variants)
