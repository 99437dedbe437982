"""Handles DTensors, such as FSDP2's parameters. Each rank checks a call on its own shards, if it needs no others.

`pooling` checks the calls that do need them.
"""

from collections.abc import Sequence
from typing import Any

from opdb.runtime import torch_hooks
from opdb.runtime.errors import Unchecked
from opdb.tensors.spread import PARTIAL, WHOLE
from opdb.watching.copies import mapped


def local(value: Any) -> Any:
    """Return nested arguments or results with each DTensor replaced by this rank's shard."""
    return mapped(torch_hooks.local, value)


def is_alike(row: Sequence[Any]) -> bool:
    """Whether each rank can combine these tensors element by element, from its own shards alone."""
    sharded = [each for each in row if torch_hooks.is_sharded(each)]
    if not sharded:
        return True
    layouts = {(each.shape, getattr(each, "placements", None)) for each in row if each.dim()}
    return len(layouts) <= 1 and not any(place.is_partial() for each in sharded for place in each.placements)


def placements_on(mesh: Any, tensor: Any) -> tuple[int | str, ...]:
    """Return how a tensor lies on a device mesh, as `Spread.placements` says it. A plain tensor is on every rank."""
    if not torch_hooks.is_sharded(tensor):
        return (WHOLE,) * mesh.ndim
    from torch.distributed.tensor import Partial, Replicate, Shard

    def word(placement: Any) -> int | str:
        if type(placement) is Partial and placement.reduce_op in PARTIAL:
            return placement.reduce_op
        if type(placement) not in (Shard, Replicate):
            raise Unchecked(f"no reference for a DTensor that is placed as {type(placement).__name__}")
        return getattr(placement, "dim", WHOLE)

    if tensor.device_mesh != mesh:
        raise Unchecked("no reference for DTensors on several meshes that have to be redistributed")
    return tuple(map(word, tensor.placements))
