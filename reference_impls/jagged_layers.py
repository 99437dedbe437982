"""Embeddings and convolutions on jagged tensors, and a mask decoder that sees one image at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from reference_impls.components import Components
from reference_impls.jagged_attention import attend


def embedding(indices: Components, weight: Tensor, **options: Any) -> Components:
    """All indices go through one dense call, since `scale_grad_by_freq` counts over the whole batch."""
    _check_range(indices, weight)
    if not -len(weight) <= options.get("padding_idx", 0) < len(weight):
        raise IndexError("the padding index is outside the table")
    dim = indices.ragged_dim - 1
    return indices.like(
        functional.embedding(torch.cat(list(indices), dim), weight, **options).split(indices.lengths, dim)
    )


def _check_range(indices: Components, weight: Tensor) -> None:
    """A GPU would answer with an assert, which ends the process."""
    if any(((component < 0) | (component >= len(weight))).any() for component in indices):
        raise IndexError("an index is outside the table")


def embedding_bag(
    indices: Components,
    weight: Tensor,
    mode: str = "mean",
    per_sample_weights: Components | None = None,
    padding_idx: int | None = None,
) -> Tensor:
    _check_range(indices, weight)
    if mode not in (("sum", "mean", "max") if per_sample_weights is None else ("sum",)):
        raise ValueError(f"there is no mode {mode!r} for these arguments")
    skipped = -1 if padding_idx is None else range(len(weight))[padding_idx]
    bags = []
    for index, bag in enumerate(indices):
        rows = weight[bag] if per_sample_weights is None else weight[bag] * per_sample_weights[index][:, None]
        rows = rows[bag != skipped]
        if mode == "sum" or len(rows) == 0:
            bags.append(rows.sum(0))
        else:
            bags.append(rows.mean(0) if mode == "mean" else rows.max(0).values)
    return torch.stack(bags)


def convolution(function: Callable[..., Tensor]) -> Callable[..., Components]:
    """The rows of a component are a dense batch. A component that has no batch dim is a batch of one."""

    def over_components(x: Components, weight: Tensor, *args: Any, **kwargs: Any) -> Components:
        if x[0].dim() == weight.dim():
            return x.like(function(component, weight, *args, **kwargs) for component in x)
        return x.like(function(component[None], weight, *args, **kwargs)[0] for component in x)

    return over_components


def mask_decoder(points: Components, labels: Components, images: Tensor, **weights: Sequence[Tensor]) -> Components:
    per_image = zip(points, labels, images, strict=True)
    return Components(_decode(where, what, image, **weights) for where, what, image in per_image)


def _attention(queries: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    inputs = zip((queries, keys, keys), weights[:3], strict=True)
    heads = attend(*((x @ weight.T).unflatten(2, (2, -1)).transpose(1, 2) for x, weight in inputs))
    return heads.transpose(1, 2).flatten(2) @ weights[3].T


def _decode(
    points: Tensor,
    labels: Tensor,
    image: Tensor,
    encoder: Sequence[Tensor],
    attention: Sequence[Tensor],
    norm: Sequence[Tensor],
    mlp: Sequence[Tensor],
    head: Sequence[Tensor],
) -> Tensor:
    """The masks of one image: (prompts, masks, pixels)."""
    (frequencies, label_table, mask_tokens), (upscaling, hypernetwork) = encoder, head
    prompts, (height, width, channels) = len(points), image.shape

    def normalized(x: Tensor) -> Tensor:
        return functional.layer_norm(x, (channels,), norm[0], norm[1])

    tokens = torch.cat([mask_tokens.expand(prompts, -1, -1), (points @ frequencies.T).sin() + label_table[labels]], 1)
    pixels = image.flatten(0, 1).expand(prompts, -1, -1)
    tokens = normalized(tokens + _attention(tokens, tokens, attention[0]))
    tokens = normalized(tokens + _attention(tokens, pixels, attention[1]))
    tokens = normalized(tokens + functional.gelu(tokens @ mlp[0].T) @ mlp[1].T)
    pixels = normalized(pixels + _attention(pixels, tokens, attention[2]))
    grid = pixels.transpose(1, 2).unflatten(2, (height, width))
    upscaled = functional.gelu(functional.conv_transpose2d(grid, upscaling, stride=2))
    return tokens[:, : len(mask_tokens)] @ hypernetwork.T @ upscaled.flatten(2)
