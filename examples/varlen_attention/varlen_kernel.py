"""The forward pass of attention on packed sequences, with an online softmax."""

import os

import torch

if not torch.cuda.device_count():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

import triton
import triton.language as tl

TILE = 32


@triton.jit
def _attend(
    q, k, v, out, cu_q, cu_k, q_row, k_row, v_row, group, size, scale,
    CAUSAL: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    sequence, head, heads = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    q_start, k_start = tl.load(cu_q + sequence), tl.load(cu_k + sequence)
    queries, keys = tl.load(cu_q + sequence + 1) - q_start, tl.load(cu_k + sequence + 1) - k_start
    rows, dims = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    if tl.program_id(0) * TILE < queries:
        is_query = (rows[:, None] < queries) & (dims < size)
        query = tl.load(q + (q_start + rows[:, None]) * q_row + head * size + dims, is_query, 0).to(tl.float32)
        largest, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
        result = tl.zeros([TILE, WIDTH], tl.float32)
        first = 0
        while first < keys:
            columns = first + tl.arange(0, TILE)
            is_key, place = (columns[:, None] < keys) & (dims < size), (head // group) * size + dims
            key = tl.load(k + (k_start + columns[:, None]) * k_row + place, is_key, 0).to(tl.float32)
            value = tl.load(v + (k_start + columns[:, None]) * v_row + place, is_key, 0).to(tl.float32)
            sees = columns[None, :] < keys
            if CAUSAL:
                sees = sees & (columns[None, :] <= rows[:, None] + keys - queries)
            scores = tl.where(sees, tl.dot(query, tl.trans(key), input_precision="ieee") * scale, float("-inf"))
            larger = tl.maximum(largest, tl.max(scores, 1))
            weights, shrink = tl.exp(scores - larger[:, None]), tl.exp(largest - larger)
            result = result * shrink[:, None] + tl.dot(weights, value, input_precision="ieee")
            largest, total = larger, total * shrink + tl.sum(weights, 1)
            first += TILE
        result = result / tl.where(total > 0, total, 1)[:, None]
        tl.store(out + ((q_start + rows[:, None]) * heads + head) * size + dims, result, is_query)


def attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, softmax_scale=None, causal=False):
    out, (_, heads, size) = q.new_empty(q.shape), q.shape
    _attend[triton.cdiv(max_seqlen_q, TILE), len(cu_seqlens_q) - 1, heads](
        q, k, v, out, cu_seqlens_q, cu_seqlens_k, q.stride(0), k.stride(0), v.stride(0), heads // k.shape[1], size,
        size**-0.5 if softmax_scale is None else softmax_scale, causal, TILE, max(triton.next_power_of_2(size), 16),
    )  # fmt: skip
    return out
