"""Attention on jagged tensors, from matmul and softmax: the dense fused op can be wrong too."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reference_impls.components import Components


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    dropout_p: float = 0.0,
    kept: Tensor | None = None,
) -> Tensor:
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:  # query i sees keys 0 to i, however many keys there are
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    weights = scores.softmax(-1)
    return (weights if kept is None else weights * kept / max(1 - dropout_p, 1e-30)) @ value


def scaled_dot_product_attention(
    query: Components, key: Components, value: Components, kept: Sequence[Tensor | None] = (), **options: Any
) -> Components:
    """`kept` has, for each component, the weights that dropout has left."""
    if not query.ragged_dim == key.ragged_dim == value.ragged_dim:
        raise ValueError("the operands are ragged in different dims")
    if query.ragged_dim < query.ndim - 2 and query.lengths != key.lengths:
        raise ValueError("the operands have different numbers of sequences")
    rows = zip(query, key, value, kept or [None] * len(query), strict=True)
    return query.like(attend(q, k, v, kept=own, **options) for q, k, v, own in rows)


def sdpa_kernel(query: Components, key: Components, value: Components, kernel: str, **options: Any) -> Components:
    return scaled_dot_product_attention(query, key, value, **options)


def packed_attention(x: Components, weight: Tensor, heads: int, contiguous: bool, **options: Any) -> Components:
    def one_sequence(rows: Tensor) -> Tensor:
        query, key, value = ((rows @ part.T).unflatten(1, (heads, -1)).transpose(0, 1) for part in weight.chunk(3))
        return attend(query, key, value, **options)

    return Components(map(one_sequence, x), 2)
