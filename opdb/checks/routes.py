"""Which route a foreach call should take, by the rules of PyTorch's CUDA kernels, and which one it did take."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from opdb.model.routing import FAST, SLOW, KernelCall, Routing
from opdb.model.types import Argument
from opdb.runtime import torch_private
from opdb.runtime.dtypes import DTYPES


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's elements fill one stretch of memory, in some order of the dims."""
    if tensor.numel() == 0:
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def _list_obstacles(lists: list[list[torch.Tensor]], routing: Routing) -> Iterator[str]:
    """Yield each reason why these lists of tensors can't take the fast route."""
    lead = lists[0][0]
    if not any(lead.dtype == DTYPES[name] for name in routing.dtypes):
        yield f"it has no fast kernel for {lead.dtype}"
    for tensors in lists:
        dtype = tensors[0].dtype if routing.converts else lead.dtype
        for tensor, partner in zip(tensors, lists[0], strict=True):
            if tensor.device != lead.device:
                yield "its tensors are on several devices"
            elif tensor.dtype != dtype:
                yield "its tensors have several dtypes"
            elif not is_dense(tensor):
                yield "a tensor has gaps or overlaps in memory"
            elif tensor.shape != partner.shape:
                yield "corresponding tensors differ in shape"
            elif not _same_strides(tensor, partner):
                yield "corresponding tensors differ in strides"


def _scalar_obstacles(call: KernelCall, routing: Routing) -> Iterator[str]:
    """Yield each reason why the call's scalars, or its norm's order, keep it off the fast route."""
    lead = call.lists[0][0]
    for name, value in call.arguments.items():
        if name == "ord":
            if value not in routing.orders:
                yield f"it has no fast kernel for order {value}"
        elif isinstance(value, torch.Tensor) and not (value.dim() or (value.is_cpu and routing.reads_cpu_scalar)):
            if (value.dtype, value.device) != (lead.dtype, lead.device):
                yield "its scalar tensor has another dtype or device"
        elif name != "non_blocking":
            held = value.tolist() if isinstance(value, torch.Tensor) else value
            for scalar in held if isinstance(held, list) else [held]:
                if isinstance(scalar, int | float | complex) and torch.result_type(lead, scalar) != lead.dtype:
                    yield f"the scalar {scalar!r} promotes {lead.dtype}"


def obstacle(call: KernelCall, routing: Routing) -> str | None:
    """Return the first reason why the call can't take the fast route, or None if it can."""
    return next(_list_obstacles(call.lists, routing), None) or next(_scalar_obstacles(call, routing), None)


def predict(call: KernelCall, routing: Routing, device: str) -> tuple[str | None, str]:
    """Return the route that the call should take, or None if either is right, and the reason."""
    if device == "cpu" or not torch_private.has_own_kernel(call.operator, device):
        return SLOW, f"{device} has no kernel of its own for {call.operator}"
    if routing.unsettled is not None and routing.unsettled(call):
        return None, "the route depends on the release"
    reason = obstacle(call, routing)
    return (FAST, "it meets every condition of the fast route") if reason is None else (SLOW, reason)


def _computes_nothing(operator: Any) -> bool:
    """Return whether even a fast kernel may call this op on an operand: a view, an allocation or a dtype query."""
    name = torch_private.operator_name(operator)
    return bool(operator.is_view) or name.endswith("_like") or name.startswith(("new_", "result_type"))


def observe(action: Callable[[], object], device: str) -> KernelCall | None:
    """Run `action`, and return the foreach call that it made, or None. Of nested calls, return the innermost.

    The route shows at the dispatcher: the slow one hands each tensor to a dense op, and the fast one launches its
    kernel itself.
    """
    calls: list[KernelCall] = []
    listed: set[int] = set()

    def on_call(operator: object, args: tuple[Any, ...], kwargs: dict[str, Argument]) -> bool:
        if torch_private.operator_name(operator).startswith("_foreach_"):
            calls.append(KernelCall(operator, torch_private.named_arguments(operator, args, kwargs)))
            listed.clear()
            listed.update(id(tensor) for tensors in calls[-1].lists for tensor in tensors)
            return True
        if not listed.isdisjoint(map(id, args)) and calls[-1].per_tensor_op is None and not _computes_nothing(operator):
            calls[-1].per_tensor_op = str(operator)
        return False

    with torch_private.watching_dispatch(on_call, device):
        action()
    return calls[-1] if calls else None
