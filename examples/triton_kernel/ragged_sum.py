"""Sums the rows of each component of a jagged tensor."""

import os

import torch

if not torch.cuda.device_count():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

import triton
import triton.language as tl

ROWS, COLUMNS = 32, 16


@triton.jit
def _sum_rows(values, offsets, out, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    component = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, end = tl.load(offsets + component), tl.load(offsets + component + 1)
    total = tl.zeros([COLUMNS], tl.float32)
    while first < end:
        rows = first + tl.arange(0, ROWS)
        inside = (rows[:, None] < end) & (columns[None, :] < width)
        total += tl.sum(tl.load(values + rows[:, None] * width + columns[None, :], inside, 0).to(tl.float32), 0)
        first += ROWS
    tl.store(out + component * width + columns, total, columns < width)


def ragged_sum(values, offsets):
    out = values.new_empty(len(offsets) - 1, *values.shape[1:])
    width = out[0].numel()
    _sum_rows[len(out), triton.cdiv(width, COLUMNS)](values, offsets, out, width, ROWS, COLUMNS)
    return out
