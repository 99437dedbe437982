"""Compiles the kernel in sum_rows.cu with NVRTC, through torch, and launches it."""

from functools import cache
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("sum_rows.cu").read_text()
TYPES = {torch.bfloat16: "__nv_bfloat16", torch.float32: "float"}


@cache
def compiled(dtype, masks_load):
    return torch.cuda._compile_kernel(SOURCE, f"sum_rows<{TYPES[dtype]}, {int(masks_load)}>")


def ragged_sum(values, offsets, masks_load=True):
    out = values.new_empty(len(offsets) - 1, *values.shape[1:])
    width = out[0].numel()
    kernel = compiled(values.dtype, masks_load)
    kernel(grid=(len(out), (width + 31) // 32, 1), block=(32, 8, 1), args=[values, offsets.long(), out, width])
    return out
