"""Ways to make a call under activation checkpointing, which runs it a second time in the backward pass.

Each takes the op's function, and returns one with the same arguments and result. Standalone scripts get a copy of
them.
"""

from collections.abc import Callable
from typing import Any

import torch

from opdb.runtime.torch_private import JaggedParts, is_jagged, jagged_parts
from opdb.tensors.arguments import replaced, with_tensors, without_tensors


class NextLayer(torch.autograd.Function):
    """Passes a tensor on, and saves it for the backward pass, as most layers do with their input.

    With it, a region has something to compute again even if the op saves nothing, as a constructor doesn't.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        # An op may return its input, a leaf. If that were saved, torch 2.8 and older would drop the hook that reads
        # its gradient.
        ctx.save_for_backward(tensor.detach() if tensor.is_leaf else tensor)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        [_recomputed] = ctx.saved_tensors
        return gradient


def in_checkpoint(function: Callable, args: Any, kwargs: Any, **options: Any) -> Any:
    """Call `function` in a checkpointed region, whose inputs and outputs are flat lists of tensors."""
    from torch.utils.checkpoint import checkpoint

    arguments, inputs = without_tensors([args, kwargs])
    results: list[Any] = []
    errors: list[Exception] = []

    def region(*tensors: torch.Tensor) -> tuple:
        own_args, own_kwargs = with_tensors(arguments, tensors)
        try:
            result, outputs = without_tensors(function(*own_args, **own_kwargs))
        except Exception as error:
            if results:
                raise
            # If its first run raises, torch 2.11 leaves the checkpoint's hooks on for later calls. So raise outside.
            errors.append(error)
            return ()
        results.append(result)
        return tuple(NextLayer.apply(each) if each.requires_grad else each for each in outputs)

    outputs = checkpoint(region, *inputs, **options)
    if errors:
        raise errors.pop()
    return with_tensors(results[0], outputs)


def checkpointed(function: Callable, **options: Any) -> Callable:
    return lambda *args, **kwargs: in_checkpoint(function, args, kwargs, **{"use_reentrant": False, **options})


def checkpointed_reentrantly(function: Callable) -> Callable:
    return checkpointed(function, use_reentrant=True)


def checkpointed_selectively(function: Callable) -> Callable:
    """Keep the result of each op that neither views nor writes an operand, so that the second run reuses it."""
    from torch.utils.checkpoint import create_selective_checkpoint_contexts

    def is_kept(context: object, operator: Any, *_args: Any, **_kwargs: Any) -> bool:
        return not operator.is_view and not operator.overloadpacket.__name__.endswith("_")

    return checkpointed(function, context_fn=lambda: create_selective_checkpoint_contexts(is_kept))


def checkpointed_from_buffers(function: Callable) -> Callable:
    """Pass the region each jagged tensor's buffer and offsets, from which it builds the tensor itself."""

    def as_parts(tensor: Any) -> Any:
        return jagged_parts(tensor)._replace(values=tensor.values()) if is_jagged(tensor) else tensor

    def building(*parts: Any) -> Any:
        own_args, own_kwargs = replaced(parts, JaggedParts, lambda each: torch.nested.nested_tensor_from_jagged(*each))
        return function(*own_args, **own_kwargs)

    return lambda *args, **kwargs: checkpointed(building)(*replaced([args, kwargs], torch.Tensor, as_parts))


class Loss(torch.autograd.Function):
    """A dense scalar, whose backward pass gives each of `outputs` its gradient from `grad_outputs`."""

    @staticmethod
    def forward(ctx: Any, grad_outputs: list, *outputs: torch.Tensor) -> torch.Tensor:
        ctx.grad_outputs = grad_outputs
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple:  # type: ignore[override]
        return (None, *ctx.grad_outputs)


def gradients_from_a_loss(outputs: list, inputs: list, grad_outputs: list) -> list:
    """Return the gradients from `loss.backward()`, as in training. A reentrant checkpoint refuses any other way."""
    gradients: list = [None] * len(inputs)
    for index, each in enumerate(inputs):
        each.register_hook(lambda gradient, index=index: gradients.__setitem__(index, gradient))
    Loss.apply(grad_outputs, *outputs).backward()
    return gradients
