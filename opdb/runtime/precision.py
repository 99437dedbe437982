"""Turns off TF32 and half-precision accumulation, and puts back what the user had.

Torch has two sets of TF32 flags. An old setter writes the new flags too, a new one leaves the old alone, and an old
getter raises while the two disagree. Torch's own kernels and compiler call those getters, so both are turned off.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_REDUCED = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


def _set(stack: ExitStack, holder: object, name: str, value: object) -> None:
    stack.callback(setattr, holder, name, getattr(holder, name))
    setattr(holder, name, value)


def _read_as(holder: Any, precision: str) -> None:
    """cuDNN's flags start in a state that no setter brings back."""
    if holder.fp32_precision != precision:
        holder.fp32_precision = precision


def _old_cudnn_flag(cudnn: Any) -> bool:
    """With the new flags off, its getter raises just if it is on."""
    try:
        return cudnn.allow_tf32
    except RuntimeError:
        return True


@contextmanager
def full_precision() -> Iterator[None]:
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    with ExitStack() as stack:
        for name in _REDUCED:
            if hasattr(matmul, name):  # the last is new in 2.7
                _set(stack, matmul, name, False)
        if hasattr(backends, "fp32_precision"):
            holders = (matmul, cudnn.conv, cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv)
            for holder in holders:
                stack.callback(_read_as, holder, holder.fp32_precision)
            # From the general to the particular: a flag that isn't set reads as the one above it.
            for holder in (backends, cudnn):
                _set(stack, holder, "fp32_precision", "none")
            for holder in holders:
                _set(stack, holder, "fp32_precision", "ieee")
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        stack.callback(setattr, cudnn, "allow_tf32", _old_cudnn_flag(cudnn))
        cudnn.allow_tf32 = False
        yield
