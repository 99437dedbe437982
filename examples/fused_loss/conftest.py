"""Liger's cross entropy: one loss for the whole batch, from a kernel that keeps its gradient in the logits."""

import os

import torch
import torch.nn.functional as F

if not torch.cuda.device_count():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

from liger_kernel.transformers.functional import liger_cross_entropy

import opdb


def fused(logits, target, weight, reduction, label_smoothing):
    return liger_cross_entropy(logits, target, weight, reduction=reduction, label_smoothing=label_smoothing)


logits, target = opdb.operand("* V", scratch=True), opdb.indices("*", below="V", ignored=-100)
weight = opdb.operand(opdb.within("V", 0.5, 2), grad=False, optional=True)
opdb.define(
    "liger.cross_entropy",
    fused,
    F.cross_entropy,
    operands={"logits": logits, "target": target, "weight": weight},
    result="",
    options={"reduction": ["mean", "sum"], "label_smoothing": [0.0, 0.1]},
    packed=True,
    whole_batch=True,
    devices="cuda" if torch.cuda.device_count() else "cpu",
    max_elements=None if torch.cuda.device_count() else 1000,  # the interpreter is slow
)
