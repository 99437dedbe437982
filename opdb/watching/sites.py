"""Which of a program's calls are checked: every new kind of call, and ever fewer of the repeats."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from opdb.watching.frames import Place

# How many of a site's first visits are checked, and by what factor the wait grows after each later check.
_USUAL_PACE = 3, 5.0
_SUSPECT_PACE = 8, 1.5


@dataclass
class Site:
    """The calls that have one line, one op, and the same dtypes and layouts."""

    place: Place
    op: str
    devices: Collection[str] = ()  # the accelerators that its operands are on
    visits: int = 0
    # For each summary of the data that `facts.of_data` has given here: whether such a call has been compared.
    distinct: dict[Hashable, bool] = field(default_factory=dict)
    unchecked: str | None = None  # why its last call could not be checked, or None if it could
    _pace: tuple[int, float] = _USUAL_PACE
    _first: int = 0  # the number of visits before that pace began
    _due: int = 1

    def visit(self, facts: Hashable) -> bool:
        """Count a call, and return whether it is due for a check."""
        self.visits += 1
        is_new = facts not in self.distinct
        self.distinct.setdefault(facts, False)
        if self.visits < self._due:
            return is_new
        (often, growth), count = self._pace, self.visits - self._first
        self._due = self._first + 1 + (count if count < often else int(count * growth))
        return True

    def suspect(self) -> None:
        """Check this site again soon, and more often, since a known silent bug may show here with other data."""
        if self._pace != _SUSPECT_PACE:
            self._pace, self._first, self._due = _SUSPECT_PACE, self.visits, self.visits + 1
