"""Attention on sequences that lie end to end, one sequence at a time, in flash-attn's terms."""

import math

import torch
from torch import Tensor

from reference_impls.jagged_padding import spans


def _one_sequence(q: Tensor, k: Tensor, v: Tensor, scale: float, left: int, right: int) -> Tensor:
    """[queries, heads, dim] on [keys, key heads, dim]. The last query stands at the last key."""
    if not all(each.isfinite().all() for each in (q, k, v)):
        # A kernel may multiply what it masks by zero, or skip it. So all of this sequence is undefined.
        return ((q.sum() + k.sum() + v.sum()) * math.nan).square().expand(*q.shape[:2], v.shape[2])
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    place = torch.arange(len(q), device=q.device)[:, None] + len(k) - len(q)
    ahead = torch.arange(len(k), device=q.device) - place
    sees = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
    sees_any = sees.any(1, keepdim=True)
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~sees & sees_any, -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1) * sees_any, v)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
) -> Tensor:
    scale = 1 / math.sqrt(q.shape[-1]) if softmax_scale is None else softmax_scale
    left, right = window_size[0], 0 if causal else window_size[1]
    pairs = zip(spans(cu_seqlens_q), spans(cu_seqlens_k), strict=True)
    return torch.cat([_one_sequence(q[a:b], k[c:d], v[c:d], scale, left, right) for (a, b), (c, d) in pairs])
