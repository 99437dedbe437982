"""Embeddings and convolutions on jagged tensors, and a model that chains many jagged ops."""

from collections.abc import Sequence

import torch

from opdb.model.families import Family
from opdb.model.op import Accuracy, Op, Torch, after
from opdb.runtime.dtypes import FLOATS
from opdb.samples import jagged_layers as samples
from reference_impls import jagged_layers as reference


def convolution(name: str, path: str, *families: Family, autocast: str = "lowers") -> Op:
    convolve = reference.convolution(getattr(torch, name))
    return Op(f"jagged.{name}", Torch(path), convolve, families, Accuracy.MATMUL).having(
        dtypes=FLOATS,
        light=True,
        autocast=autocast,
    )


def mask_decoder(
    points: torch.Tensor,
    labels: torch.Tensor,
    images: torch.Tensor,
    encoder: Sequence[torch.Tensor],
    attention: Sequence[torch.Tensor],
    norm: Sequence[torch.Tensor],
    mlp: Sequence[torch.Tensor],
    head: Sequence[torch.Tensor],
) -> torch.Tensor:
    """In the shape of Segment Anything's mask decoder. Gives (images, ragged prompts, masks, pixels)."""
    functional = torch.nn.functional
    (frequencies, label_table, mask_tokens), (upscaling, hypernetwork) = encoder, head
    _, height, width, channels = images.shape

    def attend(queries: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        query, key, value = [
            functional.linear(x, weights[index]).unflatten(-1, (2, channels // 2)).transpose(2, 3)
            for index, x in enumerate((queries, keys, keys))
        ]
        heads = functional.scaled_dot_product_attention(query, key, value)
        return functional.linear(heads.transpose(2, 3).contiguous().flatten(3), weights[3])

    def normalized(x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, (channels,), norm[0], norm[1])

    embedded = functional.linear(points, frequencies).sin() + functional.embedding(labels, label_table)
    per_prompt = torch.zeros_like(embedded.detach().narrow(2, 0, 1))
    tokens = torch.cat([per_prompt + mask_tokens, embedded], 2)
    pixels = per_prompt + images.flatten(1, 2).unsqueeze(1)

    tokens = normalized(tokens + attend(tokens, tokens, attention[0]))
    tokens = normalized(tokens + attend(tokens, pixels, attention[1]))
    tokens = normalized(tokens + functional.linear(functional.gelu(functional.linear(tokens, mlp[0])), mlp[1]))
    pixels = normalized(pixels + attend(pixels, tokens, attention[2]))

    # On jagged tensors, convolution and narrow have no backward, so the head works on the buffers.
    grid = pixels.transpose(2, 3).unflatten(-1, (height, width)).values()
    upscaled = functional.gelu(functional.conv_transpose2d(grid, upscaling, stride=2)).flatten(2)
    filters = functional.linear(tokens.values().narrow(1, 0, mask_tokens.shape[0]), hypernetwork)
    return torch.nested.nested_tensor_from_jagged(filters @ upscaled, points.offsets())  # type: ignore[attr-defined]


jagged_layer_db = [
    Op(
        "jagged.embedding",
        Torch("nn.functional.embedding"),
        reference.embedding,
        (samples.embedding, samples.BAD_EMBEDDING),
        Accuracy.EXACT,
    ).having(
        light=True,
        defaults=after(2, padding_idx=None, max_norm=None, norm_type=2.0, scale_grad_by_freq=False, sparse=False),
    ),
    Op(
        "jagged.embedding_bag",
        Torch("nn.functional.embedding_bag"),
        reference.embedding_bag,
        (samples.embedding_bag, samples.embedding_bag_with_holes, samples.BAD_EMBEDDING_BAG),
        Accuracy.REDUCTION,
    ).having(
        dtypes=FLOATS,
        light=True,
        defaults=after(2, offsets=None, mode="mean", per_sample_weights=None, padding_idx=None),
    ),
    convolution("convolution", "convolution", samples.convolution, samples.convolution_along_ragged, autocast="either"),
    convolution("conv2d", "nn.functional.conv2d", samples.conv2d, samples.BAD_CONVOLUTION),
    convolution(
        "conv_transpose2d", "nn.functional.conv_transpose2d", samples.conv_transpose2d, samples.BAD_CONVOLUTION
    ),
    Op("jagged.mask_decoder", mask_decoder, reference.mask_decoder, (samples.mask_decoder,), Accuracy.MATMUL).having(
        dtypes=("bfloat16", "float32"),
        light=True,
        without_checks=("conditions",),  # its parts have that check
        costs={"forward": 10, "backward": 30, "compile": 22},
    ),
]
