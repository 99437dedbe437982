"""The sequence whose output gradient is infinite, for ops that may multiply what they mask by zero.

It is the middle one, so that a leak shows in either direction.
"""

from collections.abc import Sequence

from opdb.model.families import Picks


def has_infinite_gradient(p: Picks) -> bool:
    """Whether the sample is one of the backward check's with `cotangent=infinite`."""
    return getattr(p, "cotangent", None) == "infinite"


def middle_of_batch(lengths: Sequence[int]) -> range:
    """Its place in a jagged tensor, or in a dense one with a row for each sequence."""
    return range(len(lengths) // 2, len(lengths) // 2 + 1)


def middle_of_buffer(lengths: Sequence[int]) -> range:
    """Its rows in a tensor that holds the sequences end to end."""
    place = middle_of_batch(lengths)
    return range(sum(lengths[: place.start]), sum(lengths[: place.stop]))
