"""Bugs of DTensor. A model gets full tensors, and reads from the sample's tags how they were spread."""

from itertools import cycle, product
from typing import Any

import torch
from torch import Tensor

from opdb.known.wrong_references import Reference, model
from opdb.model.types import Argument, Result
from opdb.tensors.shards import PARTIAL, PLACEMENTS, local_part


def _placements(right: Reference, tensors: list[Tensor]) -> list[list[str]]:
    """Return the words of `PLACEMENTS` for each tensor of the first list."""
    [label] = (tag.removeprefix("placement=") for tag in right.tags if tag.startswith("placement="))
    return [item.split() for item, _ in zip(cycle(PLACEMENTS[label]), tensors)]


def _partial_positions(right: Reference, tensors: list[Tensor]) -> list[int]:
    return [index for index, words in enumerate(_placements(right, tensors)) if set(words) & set(PARTIAL)]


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
    for index in _partial_positions(right, tensors):
        result[index].add_(scalar, **alpha)
    return result


@model
def shares_are_raised_to_the_power(right: Reference, tensors: list[Tensor], *args: Any, **kwargs: Argument) -> Result:
    def summed_over_ranks(tensor: Tensor, words: list[str]) -> Tensor:
        shares = []
        for coordinate in product(range(2), repeat=len(words)):
            shares.append(tensor)
            for word, index in zip(words, coordinate, strict=True):
                shares[-1] = local_part(shares[-1], word, index)
        return torch.stack(right(shares, *args, **kwargs)).sum()

    results = zip(right(tensors, *args, **kwargs), tensors, _placements(right, tensors), strict=True)
    return [summed_over_ranks(tensor, words) if "sum" in words else own for own, tensor, words in results]


def _with_padding_read(gradient: Tensor, words: list[str]) -> Tensor:
    """Return what a kernel sees that reads each rank's rows as flat memory, where they are padded to an even width."""
    if gradient.dim() < 2 or gradient.shape[-1] % 2 == 0:
        return gradient
    shards = [local_part(gradient, "rows", index) for index in range(2)] if "rows" in words else [gradient]
    padded = (torch.nn.functional.pad(each, (0, 1)).flatten()[: each.numel()] for each in shards)
    return torch.cat(list(padded)).view(gradient.shape)


@model
def padding_is_read_as_gradient(right: Reference, *args: Any, **kwargs: Argument) -> Result:
    def misread(gradients: list[Tensor]) -> list[Tensor]:
        return list(map(_with_padding_read, gradients, _placements(right, gradients)))

    if not isinstance(args[0], str):  # the kernel itself, and not an optimizer by its name
        return right(args[0], misread(args[1]), *args[2:], **kwargs)
    name, initial, steps = args
    result = right(name, initial, list(map(misread, steps)), **kwargs)
    if "event" in kwargs:  # a training loop also returns its last gradients, which stay as they were
        result[1] = right(*args, **kwargs)[1]
    return result


@model
def step_follows_the_norm_of_a_shard(
    right: Reference, name: str, initial: list[Tensor], gradients: list[list[Tensor]], **options: Argument
) -> Result:
    """Each step is in proportion to the parameter's norm, and the state doesn't depend on the parameter."""
    params, before = [each.clone() for each in initial], initial
    for count in range(1, len(gradients) + 1):
        result = right(name, initial, gradients[:count], **options)
        after = [each[0] for each in result]
        for (param, old, new), rank in product(zip(params, before, after, strict=True), range(2)):
            shard = local_part(param, "rows", rank)
            shard += local_part(new - old, "rows", rank) * shard.norm() / old.norm()
        before = after
    for own, param in zip(result, params, strict=True):
        own[0] = param
    return result
