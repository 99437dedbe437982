"""Chooses the one sequence of a batch that gets an infinite output gradient. `opdb.checks.overflow` says why.

It is the middle one, so that a leak shows in either direction.
"""

from collections.abc import Sequence

from opdb.model.families import Picks


def has_infinite_gradient(p: Picks) -> bool:
    """Return whether the sample is one of the backward check's with `cotangent=infinite`."""
    return getattr(p, "cotangent", None) == "infinite"


def middle_of_batch(lengths: Sequence[int]) -> range:
    """Return the middle sequence's range in the batch dim."""
    return range(len(lengths) // 2, len(lengths) // 2 + 1)


def middle_of_buffer(lengths: Sequence[int]) -> range:
    """Return the middle sequence's rows in a tensor that holds the sequences end to end."""
    place = middle_of_batch(lengths)
    return range(sum(lengths[: place.start]), sum(lengths[: place.stop]))
