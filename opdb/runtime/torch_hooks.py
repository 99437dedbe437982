"""The private torch APIs that watching a program needs: the stack of modes, the compiler's door, autograd's nodes."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.nested._internal.nested_tensor import NestedTensor

from opdb.runtime import torch_private

JAGGED_TYPE = NestedTensor
OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def function_modes() -> list[Any]:
    """This thread's, innermost last."""
    return torch.overrides._get_current_function_mode_stack()


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def unseen() -> Any:
    """A context manager: neither a mode nor a subclass hears of what is read of a tensor."""
    return torch._C.DisableTorchFunction()


def load_compiler_rules() -> None:
    """Dynamo lists torch's functions once, and has to list the real ones."""
    torch_private.import_compiler()
    torch._dynamo.trace_rules.get_torch_obj_rule_map()


@contextmanager
def hearing_of_compiled_calls(on_entry: Callable[[], Callable[[], None]]) -> Iterator[None]:
    """`on_entry` runs before a compiled function is traced or guarded, and what it returns runs after the call."""
    eval_frame = torch._dynamo.eval_frame
    real = eval_frame._callback_from_stance

    def callback_from_stance(callback: Any) -> object:
        cleanups = sys._getframe(1).f_locals.get("cleanups")  # the wrapper of `torch.compiler.disable` has none
        if cleanups is not None:
            cleanups.append(on_entry())
        return real(callback)

    with mock.patch.object(eval_frame, "_callback_from_stance", callback_from_stance):
        yield


def is_transformed(tensor: torch.Tensor) -> bool:
    """By `torch.func`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def next_sequence_number() -> int:
    """Autograd nodes that this thread makes from now on have at least this one."""
    return torch.autograd._get_sequence_nr()


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def after_this_backward_pass(action: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)


def has_own_hooks(optimizer: Any) -> bool:
    """Or the program has global ones, besides the watch's own two."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    is_global = len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks) > 2
    return is_global or bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
