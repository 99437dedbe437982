"""Hears of a program's jagged calls, foreach calls and optimizer steps, and of nothing else."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from opdb.model.op import Function
from opdb.ops.spellings import CONSTRUCTORS, LIST_PREFIXES
from opdb.runtime import torch_hooks, torch_private
from opdb.watching.frames import Relay, relay_from

# They compute nothing: attributes, autograd's bookkeeping, and what `offsets()` and the constructors are made of.
_NO_OPS = frozenset(
    ("__get__", "__set__", "size", "dim", "stride", "is_contiguous", "__repr__", "__reduce_ex__", "__setstate__")
) | {"backward", "grad", "requires_grad_", "detach_", "share_memory_", "_nested_view_from_jagged"}
# Under any mode they leave their fast path, whose results differ in the last bits.
_WITH_A_FAST_PATH = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)


class Listener(torch.overrides.TorchFunctionMode):
    """On the stack of the thread that it listens to."""

    def on_call(self, relay: Relay, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Has to make the call, and return its result."""
        raise NotImplementedError

    def on_compiled_call(self) -> None:
        raise NotImplementedError

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        raise NotImplementedError

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        relay, name = relay_from(sys._getframe(1)), getattr(func, "__name__", "")
        if name not in _NO_OPS and (torch_hooks.JAGGED_TYPE in types or name.startswith(LIST_PREFIXES)):
            return self.on_call(relay, func, args, kwargs)
        return relay(func, args, kwargs)


def _listeners() -> list[Listener]:
    return [mode for mode in torch_hooks.function_modes() if isinstance(mode, Listener)]


@contextmanager
def _without(listeners: list[Listener]) -> Iterator[None]:
    modes = torch_hooks.function_modes()
    torch_hooks.set_function_modes([mode for mode in modes if mode not in listeners])
    try:
        yield
    finally:
        others = [mode for mode in torch_hooks.function_modes() if mode not in modes]  # such as a default device
        torch_hooks.set_function_modes([*others, *modes])


def _heard_constructor(real: Function) -> Function:
    @functools.wraps(real)
    def constructor(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return real(*args, **kwargs)
        relay, innermost = relay_from(sys._getframe(1)), _listeners()[-1:]
        is_jagged = any(each is torch.jagged for each in (*args, *kwargs.values()))
        if not innermost or not (is_jagged or "layout" not in real.__code__.co_varnames[: real.__code__.co_argcount]):
            return relay(real, args, kwargs)
        with _without(innermost):
            return innermost[0].on_call(relay, constructor, args, kwargs)

    return constructor


def _call_layer(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    if layer.training or any(map(torch_private.is_jagged, (*args, *kwargs.values()))):
        return torch.nn.Module.__call__(layer, *args, **kwargs)
    with _without(_listeners()):
        return torch.nn.Module.__call__(layer, *args, **kwargs)


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def tell() -> None:
        for listener in _listeners():
            listener.before_step(optimizer)

    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if closure is None or not type(optimizer).__module__.startswith("torch.optim."):
        return tell()

    def then_tell() -> Any:
        """The gradients are not there before."""
        loss = closure()
        tell()
        return loss

    return args[:1], kwargs | {"closure": then_tell}


def _after_step(optimizer: Any, args: object, kwargs: object) -> None:
    for listener in _listeners():
        listener.after_step(optimizer)


class _Patches:
    """What is changed in torch while any thread is watched, and none is in a compiled function."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._applied: ExitStack | None = None
        self._watches = self._compiled_calls = 0

    @contextmanager
    def changed(self, watches: int = 0, compiled_calls: int = 0) -> Iterator[None]:
        self._count(watches, compiled_calls)
        try:
            yield
        finally:
            self._count(-watches, -compiled_calls)

    def _count(self, watches: int, compiled_calls: int) -> None:
        with self._lock:
            self._watches += watches
            self._compiled_calls += compiled_calls
            is_wanted = self._watches > 0 and not self._compiled_calls
            if is_wanted and self._applied is None:
                self._applied = self._apply()
            elif not is_wanted and self._applied is not None:
                self._applied.close()
                self._applied = None

    def _apply(self) -> ExitStack:
        stack = ExitStack()
        for name in CONSTRUCTORS:
            stack.enter_context(mock.patch.object(torch.nested, name, _heard_constructor(getattr(torch.nested, name))))
        for layer in _WITH_A_FAST_PATH:
            stack.enter_context(mock.patch.object(layer, "__call__", _call_layer))
        stack.enter_context(register_optimizer_step_pre_hook(_before_step))
        stack.enter_context(register_optimizer_step_post_hook(_after_step))
        stack.enter_context(torch_hooks.hearing_of_compiled_calls(self._step_back))
        return stack

    def _step_back(self) -> Callable[[], None]:
        """The compiler would trace our mode and our patches, and make another graph."""
        stack, listeners = ExitStack(), _listeners()
        for listener in listeners:
            listener.on_compiled_call()
        stack.enter_context(_without(listeners))
        stack.enter_context(self.changed(compiled_calls=1))
        return stack.close


_patches = _Patches()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    torch_hooks.load_compiler_rules()
    torch_hooks.set_function_modes([*torch_hooks.function_modes(), listener])
    try:
        with _patches.changed(watches=1):
            yield
    finally:
        torch_hooks.set_function_modes([mode for mode in torch_hooks.function_modes() if mode is not listener])
