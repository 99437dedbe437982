"""Attention on sequences that lie end to end, one sequence at a time, in flash-attn's terms."""

import math
from typing import Any

import torch
from torch import Tensor

from reference_impls.jagged_padding import spans


def _one_sequence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Attend [queries, heads, dim] to [keys, key heads, dim], and return the result and the log-sum-exp."""
    if not all(each.isfinite().all() for each in (q, k, v)):
        # A kernel may multiply what it masks by zero, or skip it. So all of this sequence is undefined.
        everything = sum(each.sum() for each in (q, k, v, sinks) if each is not None)
        undefined = torch.as_tensor(everything * math.nan).square()
        return undefined.expand(*q.shape[:2], v.shape[2]), undefined.expand(q.shape[1], len(q))
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    place = torch.arange(len(q), device=q.device)[:, None] + len(k) - len(q)  # the last query is at the last key
    ahead, (left, right) = torch.arange(len(k), device=q.device) - place, window
    sees = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))

    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).to(_at_least_float32(q))
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    if sinks is not None:  # a sink is one more key, which every query sees and whose value is zero
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
        sees, v = torch.cat([sees, sees.new_ones(len(q), 1)], 1), torch.cat([v, v.new_zeros(1, *v.shape[1:])])
    sees_any = sees.any(1)
    scores = scores.masked_fill(~sees & sees_any[:, None], -math.inf)
    weights = (scores.softmax(-1) * sees_any[:, None]).to(v.dtype)
    # The log-sum-exp is rounded to the operands' dtype, because it is no more precise than the scores are.
    return torch.einsum("hqk,khd->qhd", weights, v), scores.logsumexp(-1).masked_fill(~sees_any, -math.inf).to(q.dtype)


def _at_least_float32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _sequences(rows: Tensor, offsets: Tensor | None, block_table: Tensor | None, used: Tensor | None) -> list[Tensor]:
    """Return each sequence's keys or values, from a packed tensor or from the pages of a cache."""
    if block_table is None:
        assert offsets is not None
        return [rows[start:end] for start, end in spans(offsets)]
    lengths = used if offsets is None else offsets.diff()
    assert lengths is not None
    return [rows[pages].flatten(0, 1)[:length] for pages, length in zip(block_table, lengths.tolist(), strict=True)]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_softmax_lse: bool = False,
    block_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    scale = 1 / math.sqrt(q.shape[-1]) if softmax_scale is None else softmax_scale
    window = window_size[0], 0 if causal else window_size[1]
    queries = _sequences(q, cu_seqlens_q, None, None)
    keys, values = (_sequences(each, cu_seqlens_k, block_table, seqused_k) for each in (k, v))
    slopes = [None] * len(queries) if alibi_slopes is None else list(alibi_slopes.expand(len(queries), -1))
    parts = [
        _one_sequence(own_q, own_k, own_v, scale, window, softcap, own_slopes, sinks)
        for own_q, own_k, own_v, own_slopes in zip(queries, keys, values, slopes, strict=True)
    ]
    result = torch.cat([rows for rows, _ in parts])
    if not return_softmax_lse:
        return result
    return result, torch.cat([lse for _, lse in parts], 1).to(_at_least_float32(q))


def with_one_infinity(result: Any, *args: Any, return_softmax_lse: bool = False, **kwargs: Any) -> Any:
    """Accept either infinity as the log-sum-exp of a query that sees no key. flash-attn 2 has plus, and 3 has minus."""
    if not return_softmax_lse:
        return result
    rows, lse = result
    return [rows, lse.masked_fill(lse == math.inf, -math.inf)]
