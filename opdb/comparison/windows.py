"""Which elements stand for a tensor that is too large to compare whole."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from opdb.model.tags import CHUNK

BLOCK = 512  # a multiple of every vector's width, so the windows have the same tail as the tensor
_STRIDE = 7919  # a prime: each turn moves the windows by so many blocks


def windows(count: int, most: int, turn: int = 0, including: Iterable[int] = ()) -> NDArray[np.int64]:
    """Return about `most` positions out of `count`, in order and in whole blocks.

    They have the start, the end, both sides of the first edge between two chunks of a foreach kernel, and the
    positions that `including` names. The rest are spread evenly, and are others in each `turn`.
    """
    blocks = -(-count // BLOCK)
    if count <= max(most, 8 * BLOCK):
        return np.arange(count)
    spread = np.linspace(0, blocks, max(most // BLOCK - 5, 3), endpoint=False).astype(np.int64)
    edges = [0, blocks - 2, blocks - 1, CHUNK // BLOCK - 1, CHUNK // BLOCK, *(each // BLOCK for each in including)]
    chosen = np.union1d((spread + (turn + 1) * _STRIDE) % blocks, np.minimum(edges, blocks - 1))
    positions = (chosen[:, None] * BLOCK + np.arange(BLOCK)).ravel()
    return positions[positions < count]
