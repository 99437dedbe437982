"""The private torch APIs that watching a program needs: the stack of modes, the compiler's door, autograd's nodes."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nested._internal.nested_tensor import NestedTensor, _tensor_symint_registry

from opdb.runtime import torch_private

JAGGED_TYPE = NestedTensor
OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def function_modes() -> list[Any]:
    """Return this thread's torch function modes, the innermost last."""
    return torch.overrides._get_current_function_mode_stack()


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@contextmanager
def unseen() -> Iterator[None]:
    """Keep what is done to tensors from the program's modes and subclasses."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def operator_name(function: object) -> str | None:
    """Return "mylib.scan" for any form of that operator, or for what `torch.library.custom_op` made of it."""
    operator = function._opoverload if isinstance(function, torch.library.CustomOpDef) else function
    return ".".join(str(operator).split(".")[:2]) if isinstance(operator, OPERATOR_TYPES) else None


def is_sharded(value: object) -> bool:
    """Whether it is a DTensor. Most programs never import that class."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, getattr(module, "DTensor", ()))


def local(value: Any) -> Any:
    """Return this rank's shard of a DTensor, and anything else as it is."""
    return value._local_tensor if type(value) is not torch.Tensor and is_sharded(value) else value


def default_store() -> Any:
    """Return the key-value store through which the program's ranks have found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_so_far(mesh: Any) -> list[int]:
    """Return for each dim of a device mesh how many collectives its ranks have called, if their backend counts."""
    groups = (each for each in mesh.get_all_groups() if each.name() in ("gloo", "nccl"))
    return [each._get_sequence_number_for_group() for each in groups]


def share_ragged_size(original: torch.Tensor, copy: torch.Tensor) -> None:
    """Give jagged tensors with `copy` as their offsets or lengths the same ragged size as those with `original`."""
    if original in _tensor_symint_registry:
        _tensor_symint_registry[copy] = _tensor_symint_registry[original]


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


@contextmanager
def wrapping_compiled_graphs(wrap: Callable[[torch.fx.GraphModule, Callable[[], Any]], Any]) -> Iterator[None]:
    """Have `wrap(graph, compile)` return what runs in place of each graph that Dynamo hands to its backend."""
    holder = torch._dynamo.output_graph.OutputGraph
    real = holder.call_user_compiler

    def call_user_compiler(self: Any, graph: torch.fx.GraphModule, *args: Any) -> Any:
        if self.export or getattr(self, "package", None) is not None:  # what these make is saved, and run elsewhere
            return real(self, graph, *args)
        return wrap(graph, lambda: real(self, graph, *args))

    with mock.patch.object(holder, "call_user_compiler", call_user_compiler):
        yield


def compiled_graph_count() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextmanager
def hearing_of_graph_breaks(hear: Callable[..., Any]) -> Iterator[None]:
    """Call `hear(real, function, args, kwargs)` for each jagged op, but for those that Dynamo is tracing.

    `real(function, args, kwargs)` makes the call. Unlike a mode, this leaves the graphs as they would be.
    """
    real = vars(NestedTensor)["__torch_function__"]

    @torch.compiler.disable
    def torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return hear(lambda *call: real.__func__(cls, call[0], types, *call[1:]), function, args, kwargs or {})

    def put(method: Any, *_: object) -> None:
        NestedTensor.__torch_function__ = method  # type: ignore[method-assign]

    before, after = partial(put, real), partial(put, classmethod(torch_function))
    callbacks = torch._dynamo.callback_handler
    callbacks.register_start_callback(before)
    callbacks.register_end_callback(after)
    after()
    try:
        yield
    finally:
        before()
        for listed, own in ((callbacks.start_callbacks, before), (callbacks.end_callbacks, after)):
            listed[:] = [each for each in listed if each is not own]  # resetting Dynamo empties these lists


@contextmanager
def around_custom_backward(context: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Run the `backward` of every `torch.autograd.Function` within `context()`, but for those of compiled graphs."""
    holder = torch.autograd.function.BackwardCFunction
    real = holder.apply

    def apply(self: Any, *args: Any) -> Any:
        if self._forward_cls.__module__.startswith("torch._functorch"):
            return real(self, *args)
        with context():
            return real(self, *args)

    with mock.patch.object(holder, "apply", apply):
        yield


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether `torch.func` has wrapped the tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def next_sequence_number() -> int:
    """Autograd nodes that this thread makes from now on have at least this one."""
    return torch.autograd._get_sequence_nr()


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def after_this_backward_pass(action: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)


def has_own_hooks(optimizer: Any) -> bool:
    """Whether the optimizer has step hooks, or the program has global ones besides the watch's own two."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    is_global = len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks) > 2
    return is_global or bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_loading_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks)


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values of a sparse tensor as it stores them, coalesced or not, and any other tensor as it is."""
    return tensor._values() if tensor.is_sparse else tensor
