"""Liger's rotary embedding: dense operands, and tables of half the head size that are constants in float32."""

import os

import torch

if not torch.cuda.device_count():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

from liger_kernel.transformers.rope import liger_rotary_pos_emb_gpt_oss

import opdb


def rotate(x, cos, sin):  # x is [heads, T, D]
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


table = opdb.operand(opdb.within("B T D/2", -1, 1), dtype="float32", grad=False)
q, k = opdb.operand("B H T D", scratch=True), opdb.operand("B G T D", scratch=True)  # it may rotate them in place
opdb.define(
    "liger.rope",
    liger_rotary_pos_emb_gpt_oss,
    lambda q, k, cos, sin: (rotate(q, cos, sin), rotate(k, cos, sin)),
    operands={"q": q, "k": k, "cos": table, "sin": table},
    result=["B H T D", "B G T D"],
    sizes={"T": [2, 1, 3]},
    dtypes=["float16", "float32"],
    devices="cuda" if torch.cuda.device_count() else "cpu",
    max_elements=None if torch.cuda.device_count() else 2500,  # the interpreter is slow
)
