"""A custom op on a list of tensors: x * sigmoid(x)."""

from typing import List  # noqa: UP035  Torch 2.6 reads no other spelling.

import torch


@torch.library.custom_op("mylib::swish", mutates_args=())
def swish(tensors: List[torch.Tensor]) -> List[torch.Tensor]:  # noqa: UP006
    return [torch.div(tensor, 1 + torch.exp(-tensor), out=torch.empty_like(tensor)) for tensor in tensors]


@swish.register_fake
def _(tensors):
    return [torch.empty_like(tensor) for tensor in tensors]


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[0])


def _backward(ctx, grads):
    slopes = [x.sigmoid() * (1 + x * (1 - x.sigmoid())) for x in ctx.saved_tensors]
    return [grad * slope for grad, slope in zip(grads, slopes, strict=True)]


swish.register_autograd(_backward, setup_context=_save)
