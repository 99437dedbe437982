"""Works out where a result's wrong elements lie, so that a failure can say "in the last 3 rows of a component"."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from opdb.comparison.structure import Pairs
from opdb.model.findings import Path, Span

# For each item of a result: the rows that each sequence has in it, or None if it doesn't hold sequences end to end.
Lengths = Sequence[tuple[int, ...] | None]


def wrong_spans(pairs: Pairs, among: Sequence[int], places: NDArray, lengths: Lengths = ()) -> tuple[Span, ...]:
    """Return the range that the wrong elements cover in each unit, such as component, row and column.

    `among` has the indices of some tensors of `pairs`. `places` has the wrong elements' positions in those tensors,
    flattened and joined end to end.

    The units follow how kernels walk memory: each tensor of a list as a run of elements, and a component or a lone
    tensor by rows and columns. In a tensor that holds sequences end to end, rows count from the start of their
    sequence.
    """
    shapes = [pairs.got[number].shape for number in among]
    sizes = np.array([shape.numel() for shape in shapes])
    ends = sizes.cumsum()
    # For each wrong element, find the tensor that owns it and its offset in that tensor.
    owners = ends.searchsorted(places, side="right")
    offsets = places - (ends - sizes)[owners]
    paths = {owner: pairs.path(among[owner]) for owner in np.flatnonzero(np.bincount(owners)).tolist()}
    spans = list(_among_tensors(pairs, list(paths.values())))
    packed = {owner: own for owner, path in paths.items() if (own := _lengths_at(path, lengths))}
    is_packed = len(packed) == len(paths)
    if spans and spans[0].unit == "tensor" and not is_packed:
        return (*spans, _span("element", offsets, sizes[owners]))
    rows = np.array([shape[0] if shape else 1 for shape in shapes])[owners]
    columns = np.array([shape[-1] if len(shape) > 1 else 1 for shape in shapes])[owners]
    wrong_rows = offsets // (sizes[owners] // rows)
    spans += _among_sequences(wrong_rows, owners, packed) if is_packed else [_span("row", wrong_rows, rows)]
    return (*spans, _span("column", offsets % columns, columns))


def _lengths_at(path: Path, lengths: Lengths) -> tuple[int, ...] | None:
    """Return the lengths of the sequences in the tensor at `path`, or None. A lone result counts as item 0."""
    item = int(path[1]) if len(path) > 1 and lengths else 0
    return lengths[item] if item < len(lengths) else None


def _among_sequences(rows: NDArray, owners: NDArray, packed: dict[int, tuple[int, ...]]) -> Iterator[Span]:
    """Yield the span of the sequences that these rows of packed tensors are in, and that of the rows within them."""
    sequences, counts, starts, sizes = np.empty((4, len(rows)), dtype=np.int64)
    for owner, own in packed.items():
        lengths, is_own = np.array(own), owners == owner
        ends = lengths.cumsum()
        sequences[is_own] = found = ends.searchsorted(rows[is_own], side="right")
        counts[is_own], starts[is_own], sizes[is_own] = len(own), (ends - lengths)[found], lengths[found]
    yield _span("sequence", sequences, counts)
    yield _span("row", rows - starts, sizes)


def _among_tensors(pairs: Pairs, paths: list[Path]) -> Iterator[Span]:
    """Yield the span of the tensors at `paths`, if each is an item of a list or a component."""
    # The number in ("gradient", 0) is that of an operand, and no position in a list.
    if all(isinstance(path[-1], int) and path[:-1] != ("gradient",) for path in paths):
        last = {path[:-1]: path[-1] for path in map(pairs.path, range(len(pairs.got))) if isinstance(path[-1], int)}
        unit = "component" if paths[0][-2] == "component" else "tensor"
        yield _span(unit, np.array([path[-1] for path in paths]), np.array([last[path[:-1]] for path in paths]) + 1)


def _span(unit: str, positions: NDArray, sizes: NDArray) -> Span:
    """Return the span of `positions`. `sizes` has the size of the list or dim that each one is in."""
    return Span(unit, int(positions.min()), int(positions.max()), int((sizes - positions).max()), int(sizes.max()))
