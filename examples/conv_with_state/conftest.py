"""One decoding step of flash-linear-attention's causal convolution, which updates its cache in place."""

import os

import torch
import torch.nn.functional as F

if not torch.cuda.device_count():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

from fla.modules.causal_conv1d import ops

import opdb

if not torch.cuda.device_count():
    del ops.causal_conv1d_update_kernel.fn.configs[1:]  # the autotuner can't time anything without a GPU


def step(x, cache, residual, weight, bias, activation):  # one sequence: x is [D], and cache is [D, W]
    cache.copy_(torch.cat([cache[:, 1:], x[:, None]], 1))
    y = (cache * weight).sum(1) + (0 if bias is None else bias)
    return (F.silu(y) if activation else y) + (0 if residual is None else residual), cache


residual, bias = opdb.operand("B D", optional=True), opdb.operand("D", optional=True)
cache = opdb.operand("B D W", written=True)
opdb.define(
    "fla.conv_update",
    ops.causal_conv1d_update,
    step,
    operands={"x": "B D", "cache": cache, "residual": residual, "weight": "D W", "bias": bias},
    result=["B D", "B D W"],
    sizes={"W": [4, 2, 3]},
    options={"activation": [None, "silu"]},
    checks=["forward", "conditions", "fuzz"],  # decoding needs no gradients
    devices="cuda" if torch.cuda.device_count() else "cpu",
    max_elements=None if torch.cuda.device_count() else 2000,  # the interpreter is slow
)
