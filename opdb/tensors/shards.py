"""Makes a call with its tensors spread over several ranks as DTensors, and puts the results together again.

Standalone scripts get a copy of these functions, so they use only torch.
"""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch

from opdb.runtime.ranks import on_ranks
from opdb.tensors.arguments import found_in, replaced

# The ways to spread a list. Its tensors take turns at the items. An item has a word for each dim of the tensor's mesh,
# and none for a plain tensor. "rows" and "columns" shard the first and the last dim. "strided" shards the rows that
# the next dim of the mesh has sharded already. "sum", "avg" and "max" are partial.
PLACEMENTS = {
    "sharded": ("rows",),
    "last-dim": ("columns",),
    "replicated": ("whole",),
    "partial": ("sum",),
    "partial-avg": ("avg",),
    "partial-max": ("max",),
    "mixed": ("whole", "columns", "rows"),
    "mixed-partial": ("rows", "sum"),
    "plain-last": ("rows", ""),
    "plain-first": ("", "rows"),
    "grid": ("rows columns",),
    "grid-strided": ("strided rows",),
    "grid-hybrid": ("whole rows",),
    "grid-partial": ("rows sum",),
    "grid-replicated": ("whole whole",),
    "two-meshes": ("rows columns", "rows"),
    "two-meshes-replicated": ("whole", "rows columns"),
    "plain": ("",),
}
PARTIAL = ("sum", "avg", "max")


class Inconsistent(AssertionError):
    """The ranks disagree about a tensor, or a DTensor's shards don't make up what it says that it is."""


def local_part(tensor: torch.Tensor, word: str, index: int) -> torch.Tensor:
    """Return what the rank with this `index` holds of a tensor, along a dim of the mesh that has two ranks."""
    if word in PARTIAL:
        # The two shares have opposite signs, and the ranks take turns at the larger, so an op that isn't linear can't
        # pass for linear. Their sum is exactly the tensor.
        has_larger = (torch.arange(tensor.numel(), device=tensor.device) % 2 == index).view(tensor.shape)
        if word == "max":
            return torch.where(has_larger, tensor, tensor - 2)
        larger = tensor * 1.25
        share = torch.where(has_larger, larger, torch.where(tensor.isfinite(), tensor - larger, 0))
        return share * 2 if word == "avg" else share
    if word == "whole" or tensor.dim() == 0:
        return tensor
    dim = -1 if word == "columns" else 0
    return tensor.tensor_split([(tensor.shape[dim] + 1) // 2], dim)[index]


def distributed(tensor: torch.Tensor, item: str, mesh: Any) -> torch.Tensor:
    """Return this rank's copy of a tensor, as one item of `PLACEMENTS` says. A 0-dim tensor is never sharded."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    def placement(word: str) -> Any:
        if word in PARTIAL:
            return Partial(word)
        if word == "whole" or tensor.dim() == 0:
            return Replicate()
        if word == "strided":
            return _StridedShard(0, split_factor=2)
        return Shard(tensor.dim() - 1 if word == "columns" else 0)

    words = item.split()
    if not words:
        return tensor.clone()
    mesh = mesh if len(words) == mesh.ndim else mesh[mesh.mesh_dim_names[0]]
    steps = list(zip(words, mesh.get_coordinate(), strict=True))
    local = tensor.cpu()
    for word, index in reversed(steps) if "strided" in words else steps:
        local = local_part(local, word, index)
    local = local.clone(memory_format=torch.contiguous_format).to(tensor.device)
    strides = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, list(map(placement, words)), shape=tensor.shape, stride=strides)


def distributed_argument(argument: Any, label: str, mesh: Any) -> Any:
    """Return a tensor, a list of tensors or a list of such lists, spread as `PLACEMENTS[label]` says."""
    if isinstance(argument, list) and argument and isinstance(argument[0], list):
        return [distributed_argument(each, label, mesh) for each in argument]
    items = cycle(PLACEMENTS[label])
    return replaced(argument, torch.Tensor, lambda tensor: distributed(tensor, next(items), mesh))


def full_tensor(tensor: Any) -> torch.Tensor:
    if not hasattr(tensor, "full_tensor"):
        return tensor
    full = tensor.full_tensor()
    if (full.shape, full.dtype) != (tensor.shape, tensor.dtype):
        said, found = (f"{each.dtype} {list(each.shape)}" for each in (tensor, full))
        raise Inconsistent(f"a DTensor says that it is {said}, but its shards make up {found}")
    return full.contiguous()


def have_same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = first.cpu(), second.cpu()
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())


def on_shards(function: Callable, labels: dict, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` on every rank, and return its result as plain, full tensors. All ranks have to agree on it.

    `labels` has a key of `PLACEMENTS` for each position of an argument that is spread. Of any other tensor, each rank
    gets a plain copy. What the ranks write to their arguments is copied back into the given ones.
    """

    def on_one_rank(mesh: Any) -> list:
        own_args = [distributed_argument(each, labels.get(key, "plain"), mesh) for key, each in enumerate(args)]
        own_kwargs = replaced(kwargs, torch.Tensor, torch.clone)
        return replaced([function(*own_args, **own_kwargs), own_args, own_kwargs], torch.Tensor, full_tensor)

    mesh_dims = max(len(item.split()) for label in labels.values() for item in PLACEMENTS[label])
    device = found_in([args[key] for key in labels], torch.Tensor)[0].device
    first, *others = on_ranks((2,) * mesh_dims, device, on_one_rank)
    for rank, other in enumerate(others, 1):
        for ours, theirs in zip(found_in(first, torch.Tensor), found_in(other, torch.Tensor), strict=True):
            if not have_same_values(ours, theirs):
                raise Inconsistent(f"the ranks disagree: rank 0 has {ours.tolist()}, and rank {rank} {theirs.tolist()}")
    result, *afterwards = first
    for given, now in zip(found_in([args, kwargs], torch.Tensor), found_in(afterwards, torch.Tensor), strict=True):
        if not have_same_values(given, now):
            given.copy_(now)
    return result
