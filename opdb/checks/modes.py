"""Ways to make a call that must not change its result.

Most take `call`, which has no arguments, and the tensors that it reads, and return its result. Standalone scripts get a
copy of these functions, so they use only torch.
"""

# `Tensor` declares none of a jagged tensor's methods.
# mypy: disable-error-code="attr-defined"

from collections.abc import Callable

import torch


def under_autocast(call: Callable, operands: list) -> object:
    with torch.autocast(next((each.device.type for each in operands if not each.is_cpu), "cpu"), torch.bfloat16):
        return call()


def in_inference_mode(call: Callable, operands: list) -> object:
    with torch.inference_mode():
        return call()


def under_no_grad(call: Callable, operands: list) -> object:
    """Make the call under `no_grad`, on operands that need gradients, as a model's parameters do."""
    for each in operands:
        each.requires_grad_(each.is_floating_point() and each.dim() > 0)  # not a learning rate or a count
    with torch.no_grad():
        return call()


def detecting_anomalies(call: Callable, operands: list, check_nan: bool = True) -> object:
    with torch.autograd.set_detect_anomaly(True, check_nan):
        return call()


def under_a_dispatch_mode(call: Callable, operands: list) -> object:
    from torch.utils._python_dispatch import TorchDispatchMode

    class PassThrough(TorchDispatchMode):
        def __torch_dispatch__(self, func: Callable, types: object, args: tuple = (), kwargs: object = None) -> object:
            return func(*args, **(kwargs or {}))  # type: ignore[arg-type]

    with PassThrough():
        return call()


def counting_flops(call: Callable, operands: list) -> object:
    """Make the call under the flop counter, a dispatch mode that decomposes composite ops.

    Autograd would decompose them before the mode sees them, so it is turned off.
    """
    from torch.utils.flop_counter import FlopCounterMode

    with torch.no_grad(), FlopCounterMode(display=False):
        return call()


def under_a_function_mode(call: Callable, operands: list) -> object:
    class PassThrough(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: object = None) -> object:
            return func(*args, **(kwargs or {}))  # type: ignore[arg-type]

    with PassThrough():
        return call()


def with_three_threads(call: Callable, operands: list) -> object:
    """Make the call with three of torch's threads.

    It runs in a thread of its own, so that the OpenMP workers end with it. A process that has some can't fork safely.
    """
    from concurrent.futures import ThreadPoolExecutor

    def threaded(threads_before: int) -> object:
        torch.set_num_threads(3)
        try:
            return call()
        finally:
            torch.set_num_threads(threads_before)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(threaded, torch.get_num_threads()).result()


def without_deterministic_algorithms(call: Callable, operands: list) -> object:
    was_on = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(False)  # the public function imports the compiler
    try:
        return call()
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=True)


def with_racing_threads(call: Callable, operands: list) -> object:
    """Make the call with three threads, and without the deterministic algorithms that would keep a scatter on one."""
    return without_deterministic_algorithms(lambda: with_three_threads(call, operands), operands)


def call_on_other_values(call: Callable, tensors: list) -> None:
    """Change the tensors in place, make the call, and change them back. Expanded tensors are left alone."""
    tensors = [each for each in tensors if 0 not in each.stride()]
    contents = [each.clone() for each in tensors]
    for each, content in zip(tensors, contents, strict=True):
        is_scalable = (each.is_floating_point() and each.itemsize > 1) or each.is_complex()  # float8 has no product
        each.copy_(content * 0.75 if is_scalable else content)
    try:
        call()
    finally:
        for each, content in zip(tensors, contents, strict=True):
            each.copy_(content)


def after_operands_changed_in_place(call: Callable, operands: list) -> object:
    """Make the call twice, first with other values in the same tensors. A cache keyed on a tensor is then stale."""
    call_on_other_values(call, [each.detach().values() if each.is_nested else each.detach() for each in operands])
    return call()


def held_over_another_call(call: Callable, operands: list) -> object:
    """Make the call, then another on other values, and return the first result. A reused buffer spoils it."""
    result = call()
    # Write through `.data`, or autograd would refuse to use the tensors that the first call has saved.
    call_on_other_values(call, [(each.detach().values() if each.is_nested else each).data for each in operands])
    return result


def with_existing_gradients(call: Callable, operands: list) -> object:
    """Make the call on operands whose `.grad` is already filled with ones."""
    for each in operands:
        if each.requires_grad:
            each.grad = torch.ones_like(each.detach())
    return call()


def accumulated_gradients(outputs: list, inputs: list, grad_outputs: list) -> list:
    """Return the gradients as the mean of three backward passes, for inputs whose `.grad` starts as ones.

    The first pass has to leave `.grad` alone, and the other two add to it.
    """
    first = torch.autograd.grad(outputs, inputs, grad_outputs, retain_graph=True, allow_unused=True)
    for _ in range(2):
        torch.autograd.backward(outputs, grad_outputs, retain_graph=True, inputs=inputs)
    return [(each.grad - 1 + (0 if own is None else own)) / 3 for each, own in zip(inputs, first, strict=True)]


def gradients_with_a_graph(outputs: list, inputs: list, grad_outputs: list) -> tuple:
    """Return the gradients as for a gradient penalty: with a graph, and with output gradients that need one too."""
    tracked = [each.detach().requires_grad_() for each in grad_outputs]
    return torch.autograd.grad(outputs, inputs, tracked, create_graph=True, allow_unused=True)
