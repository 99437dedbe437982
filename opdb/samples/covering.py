"""Pairwise testing: chooses a few samples that between them have every option, or every pair of options.

An axis is one choice, such as the layout, and a pick is one of its options. A row has one pick on each axis, and
becomes one sample. A goal is one pick, or two that have to meet in a row.

A pick is sturdy unless it is often refused (`FRAGILE`), meant for one sample (`ONCE`) or costly (`LARGE`). Only sturdy
picks fill the rest of a goal's row, so that the row does test its goal. Key axes are those that tend to choose a code
path, and their pairs are covered first.
"""

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import combinations, groupby, product
from typing import Generic, TypeVar

from opdb.model.families import FRAGILE, LARGE, MINOR, ONCE, RARE, Option

T = TypeVar("T")
Pick = tuple[int, int]  # the index of an axis, and the index of one of its options
Goal = tuple[Pick, ...]

_ATTEMPTS = 12  # rows tried for a goal before its picks are taken not to go together
_SIMPLEST_ATTEMPT = 4  # attempt 0 fills its row greedily, this one with the simplest picks, and the others at random


class Strength(IntEnum):
    """How much is covered. The rows of each strength start with those of the one below."""

    SINGLES = 1
    KEY_PAIRS = 2
    PAIRS = 3
    EVERY_PAIR = 4  # also the pairs of `ONCE` options, unless they are `LARGE` or `RARE`


class Covering(Generic[T]):
    """A greedy search for rows, which gives the same rows on every machine.

    `axes` has the options of each axis, and `key_axes` the indices of the key ones. `make` turns a row into a sample,
    or returns None if its picks don't go together. `salt` seeds the random choices.
    """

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
        self._picks = [(a, o) for a, options in enumerate(axes) for o in range(len(options))]
        # Sets of picks are bit masks here: planning would otherwise cost a tenth of a run.
        self._bit = {pick: 1 << number for number, pick in enumerate(self._picks)}
        # For each pick, the picks that it has been covered together with. Its own bit says that it has been covered
        # singly.
        self._met = dict.fromkeys(self._picks, 0)
        self._once = {pick for pick in self._picks if self._traits(pick) & {ONCE, LARGE}}
        self._fragile = self._once | {pick for pick in self._picks if FRAGILE in self._traits(pick)}
        self._sturdy = [
            [(a, o) for o in range(len(options)) if (a, o) not in self._fragile] or [(a, 0)]
            for a, options in enumerate(axes)
        ]
        # On an axis with no sturdy option, the first one has to serve as sturdy.
        self._fragile -= {sturdy[0] for sturdy in self._sturdy}

    def _traits(self, pick: Pick) -> frozenset[str]:
        return self._axes[pick[0]][pick[1]].traits

    def _is_covered(self, goal: Goal) -> int:
        return self._met[goal[0]] & self._bit[goal[-1]]

    def rows(self, strength: Strength) -> Iterator[T]:
        """Yield the simplest sample, then samples that cover each option, then the pairs that `strength` asks for."""
        simplest = self._try([sturdy[0] for sturdy in self._sturdy])
        if simplest is not None:
            yield simplest
        yield from self._cover_goals([(pick,) for pick in self._picks])
        # An option that went with nothing so far would only waste attempts in every pair.
        usable = [pick for pick in self._picks if self._is_covered((pick,))]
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
                yield from self._cover_goals([goal for first, second in pairs for goal in product(first, second)])

    def _cover_goals(self, goals: Sequence[Goal]) -> Iterator[T]:
        """Yield new samples until each goal is covered, or has used up its attempts."""
        for goal in goals:
            for attempt in range(_ATTEMPTS):
                if self._is_covered(goal):
                    break
                made = self._try(self._row_for(goal, attempt))
                if made is not None:
                    yield made

    def _row_for(self, goal: Goal, attempt: int) -> list[Pick]:
        """Return a row with the goal's picks, and a sturdy pick on every other axis.

        Attempt 0 prefers picks that no row has had yet, and then those that make the most new pairs.
        """
        bit, met, draw = self._bit, self._met, self._random
        given = {pick[0]: pick for pick in goal}
        chosen = bit[goal[0]] | bit[goal[-1]]
        simplest_keys = attempt == 0 and not self._once.isdisjoint(goal)
        row = []
        for a, sturdy in enumerate(self._sturdy):
            best = given.get(a) or sturdy[0]
            is_simplest = attempt == _SIMPLEST_ATTEMPT or (simplest_keys and a in self._key_axes)
            if a not in given and len(sturdy) > 1 and not is_simplest:
                most = -1.0
                for pick in sturdy:
                    gain = draw()
                    if not attempt:
                        gain += (chosen & ~met[pick]).bit_count() + (0 if met[pick] & bit[pick] else 100)
                    if gain > most:
                        best, most = pick, gain
            row.append(best)
            chosen |= bit[best]
        return row

    def _try(self, row: list[Pick]) -> T | None:
        """Return the sample for `row` and note the goals that it covers, or return None if there is no such sample."""
        made = self._make([self._axes[a][o] for a, o in row])
        if made is None:
            return None
        # A fragile pick may get the call refused, which tests nothing else. So such a row covers only the goals that
        # include all of its fragile picks.
        bit, met = self._bit, self._met
        fragile = [pick for pick in row if pick in self._fragile]
        if len(fragile) == 2:
            met[fragile[0]] |= bit[fragile[1]]
            met[fragile[1]] |= bit[fragile[0]]
        elif len(fragile) < 2:
            everything = sum([bit[pick] for pick in row])
            for pick in row:
                met[pick] |= bit[fragile[0]] if fragile and pick != fragile[0] else everything
        return made
