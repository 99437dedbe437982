"""Where the wrong elements of a result lie: in which of its tensors, and how far from their ends."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from opdb.comparison.structure import Pairs
from opdb.model.findings import Path, Span


def wrong_spans(pairs: Pairs, among: Sequence[int], places: NDArray) -> tuple[Span, ...]:
    """Return the spans of the elements at `places`, which count through the tensors with the numbers `among`.

    A kernel walks each tensor of a list as a run of elements, and a component or a lone tensor by rows and columns.
    So those are the units.
    """
    shapes = [pairs.got[number].shape for number in among]
    sizes = np.array([shape.numel() for shape in shapes])
    ends = sizes.cumsum()
    owners = ends.searchsorted(places, side="right")
    offsets = places - (ends - sizes)[owners]
    paths = [pairs.path(among[owner]) for owner in np.flatnonzero(np.bincount(owners)).tolist()]
    spans = list(_among_tensors(pairs, paths))
    if spans and spans[0].unit == "tensor":
        return (*spans, _span("element", offsets, sizes[owners]))
    rows = np.array([shape[0] if shape else 1 for shape in shapes])[owners]
    columns = np.array([shape[-1] if len(shape) > 1 else 1 for shape in shapes])[owners]
    return (*spans, _span("row", offsets // (sizes[owners] // rows), rows), _span("column", offsets % columns, columns))


def _among_tensors(pairs: Pairs, paths: list[Path]) -> Iterator[Span]:
    """Yield the span of the tensors at `paths`, if each is an item of a list or a component."""
    # The number in ("gradient", 0) is that of an operand, and no position in a list.
    if all(isinstance(path[-1], int) and path[:-1] != ("gradient",) for path in paths):
        last = {path[:-1]: path[-1] for path in map(pairs.path, range(len(pairs.got))) if isinstance(path[-1], int)}
        unit = "component" if paths[0][-2] == "component" else "tensor"
        yield _span(unit, np.array([path[-1] for path in paths]), np.array([last[path[:-1]] for path in paths]) + 1)


def _span(unit: str, positions: NDArray, sizes: NDArray) -> Span:
    return Span(unit, int(positions.min()), int(positions.max()), int((sizes - positions).max()), int(sizes.max()))
