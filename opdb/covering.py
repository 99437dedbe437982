"""Chooses few rows of picks that cover every option, or every pair of options."""

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import combinations, groupby, product
from typing import Generic, TypeVar

from opdb.families import FRAGILE, LARGE, MINOR, ONCE, RARE, Option

T = TypeVar("T")
Pick = tuple[int, int]  # (axis, option)
Goal = tuple[Pick, ...]

_ATTEMPTS = 12  # rows tried for a goal before its picks are taken not to go together
_PLAIN_ATTEMPT = 4  # the first row is greedy, this one the plainest, and the others random


class Strength(IntEnum):
    """Each strength starts with the very rows of the one below."""

    SINGLES = 1
    KEY_PAIRS = 2
    PAIRS = 3
    EVERY_PAIR = 4  # also of the options that are otherwise tried once, but for the costly and the rare


class Covering(Generic[T]):
    """Greedy, and the same on every machine. `make` returns None for a row whose picks don't go together."""

    def __init__(
        self,
        axes: Sequence[Sequence[Option]],
        key_axes: Sequence[int],
        make: Callable[[list[Option]], T | None],
        salt: str,
    ) -> None:
        self._axes = axes
        self._key_axes = key_axes
        self._make = make
        self._random = random.Random(zlib.crc32(salt.encode())).random
        self._covered: set[Goal] = set()
        picks = [(a, o) for a, options in enumerate(axes) for o in range(len(options))]
        self._once = {pick for pick in picks if self._traits(pick) & {ONCE, LARGE}}
        self._fragile = self._once | {pick for pick in picks if FRAGILE in self._traits(pick)}
        self._sturdy = [
            [(a, o) for o in range(len(options)) if (a, o) not in self._fragile] or [(a, 0)]
            for a, options in enumerate(axes)
        ]
        self._fragile -= {sturdy[0] for sturdy in self._sturdy}
        self._picks = picks

    def _traits(self, pick: Pick) -> frozenset[str]:
        return self._axes[pick[0]][pick[1]].traits

    def rows(self, strength: Strength) -> Iterator[T]:
        plainest = self._try([sturdy[0] for sturdy in self._sturdy])
        if plainest is not None:
            yield plainest
        yield from self._reach([(pick,) for pick in self._picks])
        # An option that went with nothing so far would only waste attempts in every pair.
        usable = [pick for pick in self._picks if (pick,) in self._covered]
        self._sturdy = [[pick for pick in old if pick in usable] or old for old in self._sturdy]
        usual = [pick for pick in usable if pick not in self._once]
        steps = {
            Strength.KEY_PAIRS: [
                pick for pick in usual if pick[0] in self._key_axes and MINOR not in self._traits(pick)
            ],
            Strength.PAIRS: usual,
            Strength.EVERY_PAIR: [pick for pick in usable if self._traits(pick).isdisjoint({LARGE, RARE})],
        }
        for needed, picks in steps.items():
            if strength >= needed:
                axes = [list(group) for _, group in groupby(picks, key=lambda pick: pick[0])]
                pairs = sorted(combinations(axes, 2), key=lambda pair: -len(pair[0]) * len(pair[1]))
                yield from self._reach([goal for first, second in pairs for goal in product(first, second)])

    def _reach(self, goals: Sequence[Goal]) -> Iterator[T]:
        for goal in goals:
            for attempt in range(_ATTEMPTS):
                if goal in self._covered:
                    break
                made = self._try(self._fill(goal, attempt))
                if made is not None:
                    yield made

    def _fill(self, goal: Goal, attempt: int) -> list[Pick]:
        row = list(goal)
        taken = {a for a, _ in goal}
        plain_keys = attempt == 0 and not self._once.isdisjoint(goal)
        for a, sturdy in enumerate(self._sturdy):
            if a in taken:
                continue
            if attempt == _PLAIN_ATTEMPT or len(sturdy) == 1 or (plain_keys and a in self._key_axes):
                row.append(sturdy[0])
            else:
                row.append(max(sturdy, key=lambda pick: (0 if attempt else self._gain(pick, row)) + self._random()))
        return sorted(row)

    def _gain(self, pick: Pick, row: list[Pick]) -> int:
        covered = self._covered
        new_pairs = sum(((pick, other) if pick < other else (other, pick)) not in covered for other in row)
        return new_pairs + 100 * ((pick,) not in covered)

    def _try(self, row: list[Pick]) -> T | None:
        made = self._make([self._axes[a][o] for a, o in row])
        if made is not None:
            fragile = self._fragile.intersection(row)
            goals: list[Goal] = [*((pick,) for pick in row), *combinations(row, 2)]
            self._covered.update(goal for goal in goals if fragile.issubset(goal))
        return made
