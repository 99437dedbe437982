"""A depthwise causal convolution over sequences that lie end to end."""

import torch
import torch.nn.functional as F


def causal_conv(x, cu_seqlens, weight, activation):
    starts = cu_seqlens[:-1].repeat_interleave(cu_seqlens.diff())
    place = torch.arange(len(x), device=x.device) - starts
    total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for lag, column in enumerate(reversed(weight.to(total.dtype).unbind(1))):
        total = total + torch.where(place[:, None] >= lag, x.roll(lag, 0), 0) * column
    return (F.silu(total) if activation == "silu" else total).to(x.dtype)
