"""Bugs of DTensor. A model gets full tensors, and learns how they were spread from a watch, or from a sample's tags."""

import math
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from opdb.known.wrong_references import Reference, model
from opdb.model.types import Argument, Result
from opdb.tensors.shards import PLACEMENTS, local_part
from opdb.tensors.spread import WHOLE, Spread


def _spread_as(tensor: Tensor, words: list[str]) -> Spread:
    """Return what the ranks hold of a tensor, for the words of one item of `PLACEMENTS`."""
    shares = [tensor]
    for word in words:
        shares = [local_part(each, word, index) for each in shares for index in range(2)]
    dims = {"rows": 0, "strided": 0, "columns": tensor.dim() - 1}
    placements = (WHOLE if word in dims and not tensor.dim() else dims.get(word, word) for word in words)
    return Spread(tuple(placements), (2,) * len(words), shares)


def _spreads(right: Reference, tensors: list[Tensor], position: int = 0) -> list[Spread]:
    """Return how each of `tensors` was spread, which are the call's first list, or with `position=1` its second."""
    if right.spread:
        return list(right.spread[position])
    prefix = ("placement=", "second=")[position]
    [label] = (tag.removeprefix(prefix) for tag in right.tags if tag.startswith(prefix))
    return [_spread_as(tensor, item.split()) for item, tensor in zip(cycle(PLACEMENTS[label]), tensors)]


def _partial_positions(right: Reference, tensors: list[Tensor]) -> list[int]:
    return [index for index, each in enumerate(_spreads(right, tensors)) if each.is_partial]


def _ranks_where(spread: Spread, placement: str) -> int:
    return math.prod(size for own, size in zip(spread.placements, spread.mesh_shape, strict=True) if own == placement)


def _blocks(tensor: Tensor, spread: Spread) -> list[Tensor]:
    """Return the views of `tensor` that the ranks would hold, if it were sharded as `spread` is."""
    blocks = [tensor]
    for dim, size in zip(spread.placements, spread.mesh_shape, strict=True):
        blocks = [part for each in blocks for part in each.chunk(size, dim)] if isinstance(dim, int) else blocks
    return blocks


@model
def partial_target_is_unchanged(right: Reference, tensors: list[Tensor], *args: Any, **kwargs: Argument) -> Result:
    before = {index: tensors[index].clone() for index in _partial_positions(right, tensors)}
    result = right(tensors, *args, **kwargs)
    # Clipping by norm returns the norm, and then the gradients.
    written = result[-1] if isinstance(result[-1], list) else result
    for index, values in before.items():
        written[index].copy_(values)
    return result


@model
def each_rank_adds_the_scalar(right: Reference, tensors: list[Tensor], scalar: Tensor, **alpha: Any) -> Result:
    result = right(tensors, scalar, **alpha)
    for own, spread in zip(result, _spreads(right, tensors), strict=True):
        own.add_(scalar * (_ranks_where(spread, "sum") - 1), **alpha)
    return result


@model
def shares_are_raised_to_the_power(right: Reference, tensors: list[Tensor], *args: Any, **kwargs: Argument) -> Result:
    def summed_over_ranks(tensor: Tensor, spread: Spread) -> Tensor:
        shares = [each.to(tensor) for each in spread.shares]
        return torch.stack(right(shares, *args, **kwargs)).sum() / _ranks_where(spread, WHOLE)

    results = zip(right(tensors, *args, **kwargs), tensors, _spreads(right, tensors), strict=True)
    return [summed_over_ranks(tensor, spread) if "sum" in spread.placements else own for own, tensor, spread in results]


def _with_padding_read(gradient: Tensor, of_parameter: Spread, own: Spread) -> Tensor:
    """Return what a kernel sees that reads a rank's part of the gradient as flat memory.

    That part was gathered along the dim that the gradient is sharded in, which is padded to a multiple of the ranks.
    """
    dim, misread = own.placements[-1], gradient.clone()
    if isinstance(dim, int) and dim != of_parameter.placements[-1]:
        for block in _blocks(misread, of_parameter):
            padding = (0, 0) * (block.dim() - 1 - dim) + (0, -block.shape[dim] % own.mesh_shape[-1])
            block.copy_(torch.nn.functional.pad(block, padding).flatten()[: block.numel()].view(block.shape))
    return misread


@model
def padding_is_read_as_gradient(right: Reference, *args: Any, **kwargs: Argument) -> Result:
    def misread(gradients: list[Tensor]) -> list[Tensor]:
        return list(map(_with_padding_read, gradients, _spreads(right, gradients), _spreads(right, gradients, 1)))

    if not isinstance(args[0], str):  # the kernel itself, and not an optimizer by its name
        return right(args[0], misread(args[1]), *args[2:], **kwargs)
    if right.spread:  # a watched step has one list of gradients
        return right(*args[:2], misread(args[2]), *args[3:], **kwargs)
    name, initial, steps = args
    result = right(name, initial, list(map(misread, steps)), **kwargs)
    if "event" in kwargs:  # a training loop also returns its last gradients, which stay as they were
        result[1] = right(*args, **kwargs)[1]
    return result


def _step_by_shards(params: list[Tensor], before: list[Tensor], after: list[Tensor], spreads: list[Spread]) -> None:
    """Move each shard of `params` from `before` towards `after`, in proportion to its share of the norm."""
    for param, old, new, spread in zip(params, before, after, spreads, strict=True):
        for shard, change in zip(_blocks(param, spread), _blocks(new - old, spread), strict=True):
            shard += change * shard.norm() / old.norm()


@model
def watched_step_follows_the_norm_of_a_shard(
    right: Reference, name: str, params: list[Tensor], *args: Any, **scaling: Argument
) -> Result:
    before, moved = ([each.clone() for each in params] for _ in range(2))
    result = right(name, params, *args, **scaling)
    _step_by_shards(moved, before, result["parameters"], _spreads(right, params))
    return result | {"parameters": moved}


@model
def step_follows_the_norm_of_a_shard(
    right: Reference, name: str, initial: list[Tensor], gradients: list[list[Tensor]], **options: Argument
) -> Result:
    """Each step is in proportion to the parameter's norm, and the state doesn't depend on the parameter."""
    params, before = [each.clone() for each in initial], initial
    for count in range(1, len(gradients) + 1):
        result = right(name, initial, gradients[:count], **options)
        after = [each[0] for each in result]
        _step_by_shards(params, before, after, _spreads(right, initial))
        before = after
    for own, param in zip(result, params, strict=True):
        own[0] = param
    return result
