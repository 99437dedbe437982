"""Tags: the words that an operand's recipe gives a sample, and how a list of them selects samples."""

import math
from collections.abc import Iterable, Iterator

from opdb.model.recipes import Dense, Jagged, Operand, Ragged, TensorList

VECTOR_WIDTH = 4
CHUNK = 65_536
FEWEST_TENSORS_PER_LAUNCH = 30


def alternatives(either: str) -> list[str]:
    """In a list of needed tags, "a|b" is either."""
    return either.split("|")


def has_tags(tags: frozenset[str], needed: Iterable[str] = (), without: Iterable[str] = ()) -> bool:
    return tags.isdisjoint(without) and all(not tags.isdisjoint(alternatives(either)) for either in needed)


def operand_tags(operand: Operand) -> Iterator[str]:
    if isinstance(operand, Jagged):
        return _jagged_tags(operand)
    return _list_tags(operand) if isinstance(operand, TensorList) else _dense_tags(operand)


def _jagged_tags(operand: Jagged) -> Iterator[str]:
    return (tag for tag, holds in _of_jagged(operand).items() if holds)


def _of_jagged(operand: Jagged) -> dict[str, bool]:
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
    yield from (tag for tag, holds in _of_list(operand).items() if holds)
    yield from set(operand.layouts[: len(operand.shapes)]) - {"contiguous"}


def _of_list(operand: TensorList) -> dict[str, bool]:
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


# Those that can be read off any call's tensors, and so off a watched one's.
STRUCTURE_TAGS = frozenset((*_of_jagged(Jagged(Ragged(()))), *_of_list(TensorList(()))))
