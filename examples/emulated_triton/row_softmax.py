"""Softmax over the last dim, with one program for each row."""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_rows(values, out, width, BLOCK: tl.constexpr, MASKS_LOAD: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + columns, columns < width
    # The bug: without its mask, the last row's load runs past the tensor's end. The next line discards what it read,
    # so every value is right, and a GPU faults only if the tensor happens to end near unmapped memory.
    row = tl.load(values + places, inside if MASKS_LOAD else None)
    row = tl.where(inside, row.to(tl.float32), -float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + places, powers / tl.sum(powers), inside)


def row_softmax(values, masks_load=True):
    out, width = torch.empty_like(values), values.shape[-1]
    if out.numel():
        softmax_rows[(out.numel() // width,)](values, out, width, triton.next_power_of_2(width), masks_load)
    return out
