"""What each rank holds of a DTensor, as plain tensors, and the full tensor that those make up."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from opdb.runtime.dtypes import is_inexact, widest

WHOLE = "whole"
_REDUCTIONS: dict[str, Callable[[Sequence[Tensor]], Tensor]] = {
    "sum": lambda shares: reduce(torch.add, shares),
    "avg": lambda shares: reduce(torch.add, shares) / len(shares),
    "max": lambda shares: reduce(torch.maximum, shares),
    "min": lambda shares: reduce(torch.minimum, shares),
}
PARTIAL = tuple(_REDUCTIONS)


class Spread(NamedTuple):
    """A tensor that is spread over a mesh of ranks. With `(0, "sum")`, it is sharded by rows, and each is partial."""

    placements: tuple[int | str, ...]  # for each dim of the mesh: the dim that it shards, `WHOLE`, or one of `PARTIAL`
    mesh_shape: tuple[int, ...]
    shares: list[Tensor]  # by rank, in the mesh's row-major order

    @property
    def is_partial(self) -> bool:
        return any(each in PARTIAL for each in self.placements)

    @property
    def is_summed(self) -> bool:
        return any(each in ("sum", "avg") for each in self.placements)

    def _joined(self, shares: list[Tensor], of_replicas: Callable[[Sequence[Tensor]], Tensor]) -> Tensor:
        """Join `shares` along each dim of the mesh, the last first. `of_replicas` makes one tensor of several."""
        for placement, size in zip(reversed(self.placements), reversed(self.mesh_shape), strict=True):
            groups = [shares[start : start + size] for start in range(0, len(shares), size)]
            if isinstance(placement, int):
                shares = [torch.cat(each, placement) for each in groups]
            else:
                shares = list(map(_REDUCTIONS.get(placement, of_replicas), groups))
        return shares[0]

    def full(self) -> Tensor:
        """Return the full tensor, in new memory. Shares are added up in float64, and of replicas the first counts."""
        dtype = self.shares[0].dtype
        wide = widest(dtype) if self.is_summed and is_inexact(dtype) else dtype
        return self._joined([each.to(wide) for each in self.shares], lambda replicas: replicas[0]).to(dtype, copy=True)

    def error(self) -> Tensor:
        """Return for each element of the full tensor how far off it may be, if each of its shares is rounded."""
        sizes = self._replace(shares=[each.abs() for each in self.shares]).full()
        is_rounded = self.is_summed and is_inexact(sizes.dtype)
        return sizes * (len(self.shares) * torch.finfo(sizes.dtype).eps) if is_rounded else torch.zeros_like(sizes)

    def has_equal_replicas(self) -> bool:
        """Whether the ranks that should hold the same values do, but for what other hardware may round otherwise."""
        dtype = self.shares[0].dtype
        agreements: list[bool] = []
        rtol = torch.finfo(dtype).eps ** 0.5 if is_inexact(dtype) else 0

        def compared(replicas: Sequence[Tensor]) -> Tensor:
            first = replicas[0]
            agreements.extend(
                x.shape == first.shape and torch.allclose(x, first, rtol, equal_nan=True) for x in replicas
            )
            return first

        self._joined(self.shares, compared)
        return all(agreements)
