"""Tags are words that describe a sample, such as "holes". Known issues and `--njt-tag` select samples by them.

This module derives tags from the description of an operand, and matches a sample's tags against a selection.
"""

import math
from collections.abc import Iterable, Iterator

from opdb.model.recipes import Dense, Jagged, Operand, Ragged, TensorList

# The limits of CUDA's foreach kernels: the elements of one vector load, and the elements that one block handles.
VECTOR_WIDTH = 4
CHUNK = 65_536
FEWEST_TENSORS_PER_LAUNCH = 30


def alternatives(either: str) -> list[str]:
    """Return the tags of which a sample needs only one: "a|b" gives `["a", "b"]`."""
    return either.split("|")


def has_tags(tags: frozenset[str], needed: Iterable[str] = (), without: Iterable[str] = ()) -> bool:
    """Return whether `tags` has all that are `needed` and none of `without`. A needed "a|b" is met by either."""
    return tags.isdisjoint(without) and all(not tags.isdisjoint(alternatives(either)) for either in needed)


def operand_tags(operand: Operand) -> Iterator[str]:
    """Return the tags that an operand gives to its sample."""
    if isinstance(operand, Jagged):
        return _jagged_tags(operand)
    return _list_tags(operand) if isinstance(operand, TensorList) else _dense_tags(operand)


def _jagged_tags(operand: Jagged) -> Iterator[str]:
    return (tag for tag, holds in _jagged_properties(operand).items() if holds)


def _jagged_properties(operand: Jagged) -> dict[str, bool]:
    """Return each tag that a jagged operand can give, and whether this one gives it."""
    ragged = operand.ragged
    return {
        "has-lengths": ragged.gaps is not None,
        "holes": ragged.gaps is not None and (any(ragged.gaps) or ragged.start > 0),
        "offset-start": ragged.gaps is None and ragged.start > 0,
        "unused-rows": any(ragged.gaps or ()) or ragged.start > 0,
        "transposed": operand.ragged_dim != 1,
        "ragged-last": operand.ragged_dim == operand.ndim - 1,
        "longest-exceeds-dim-1": operand.ragged_dim != 1 and max(ragged.lengths, default=0) > operand.regular[0],
        "strided": operand.layout == "strided",
        "empty-component": 0 in ragged.lengths,
        "all-empty": not any(ragged.lengths),
        "equal-lengths": len(set(ragged.lengths)) == 1,
        "batch-1": len(ragged.lengths) == 1,
        "unit-dim": 1 in operand.regular,
        "cached-max": ragged.cache in ("both", "max"),
        "cached-min": ragged.cache in ("both", "min"),
        "int32-offsets": ragged.index_dtype == "int32",
        "view": operand.view,
    }


def _list_tags(operand: TensorList) -> Iterator[str]:
    yield from (tag for tag, holds in _list_properties(operand).items() if holds)
    yield from set(operand.layouts[: len(operand.shapes)]) - {"contiguous"}


def _list_properties(operand: TensorList) -> dict[str, bool]:
    """Return each tag that a list's sizes, dtypes and devices can give, and whether this list gives it."""
    sizes = [math.prod(shape) for shape in operand.shapes]
    used = slice(len(sizes))
    return {
        "empty-tensor": 0 in sizes,
        "all-empty": bool(sizes) and not any(sizes),
        "zero-dim": () in operand.shapes,
        "vector-tail": any(size % VECTOR_WIDTH for size in sizes),
        "chunk-boundary": any(size >= CHUNK - 1 for size in sizes),
        "launch-boundary": len(sizes) >= FEWEST_TENSORS_PER_LAUNCH - 1,
        "unaligned": any(operand.offsets[used]),
        "mixed-dtypes": len(set(operand.dtypes[used])) > 1,
        "mixed-devices": any(operand.on_cpu[used]),
        "aliased": operand.first_twice,
    }


def _dense_tags(operand: Dense) -> Iterator[str]:
    if operand.layout != "contiguous":
        yield f"dense-{operand.layout}"
    if operand.on_cpu:
        yield "cpu-operand"


# The tags that can be read off real tensors, so that a call of a watched program can have them too.
STRUCTURE_TAGS = frozenset((*_jagged_properties(Jagged(Ragged(()))), *_list_properties(TensorList(()))))
