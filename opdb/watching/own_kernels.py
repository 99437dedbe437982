"""Finds a program's calls of the kernels and optimizers that `opdb.define` and `opdb.define_optimizer` describe."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, MethodType
from typing import Any
from unittest import mock

from opdb.engine import registry
from opdb.model.op import DeclaredKernel, Function, Op
from opdb.ops.spellings import Bound, Spelling
from opdb.runtime import torch_hooks

_by_function: dict[object, Op] = {}  # by function, or by name for an operator such as `torch.ops.mylib.scan`


def declared_optimizers() -> list[Op]:
    return [op for op in registry.users_ops() if op.arguments.optimizer is not None]


def _key(function: Any) -> object:
    return torch_hooks.operator_name(function) or function


def is_operator(function: Function) -> bool:
    """Whether it is a custom operator that a user has given a reference for."""
    return bool(_by_function) and torch_hooks.operator_name(function) in _by_function


def _with_written(kernel: DeclaredKernel, *args: Any, **kwargs: Any) -> list[Any]:
    """Return what the reference returns, and then what it has written."""
    return [kernel.reference(*args, **kwargs), *kernel.written(*args, **kwargs)]


def spelling_of(function: Function) -> Spelling | None:
    """Return how to check the calls of a user's kernel, or None if `function` isn't one."""
    if not _by_function or (op := _by_function.get(_key(function))) is None:
        return None
    if (kernel := op.arguments.kernel) is None:
        return Spelling(op.name, lambda *args, **kwargs: Bound(args, kwargs, divisible=False, op=op))
    as_called = op.having(reference=lambda *args, **kwargs: _with_written(kernel, *args, **kwargs), observe=None)

    def bind(*args: Any, **kwargs: Any) -> Bound:
        written, scratch = kernel.written(*args, **kwargs), kernel.scratch(*args, **kwargs)
        return Bound(args, kwargs, divisible=False, op=as_called, written=written, scratch=scratch)

    return Spelling(op.name, bind)


def _rebind(old: object, new: object) -> None:
    """Replace `old` with `new` in the globals of every module, so that `from x import kernel` is covered too."""
    for module in list(sys.modules.values()):
        names = object.__getattribute__(module, "__dict__") if isinstance(module, type(sys)) else {}
        names.update({name: new for name, value in list(names.items()) if value is old})


@contextmanager
def wrapped_in(wrap: Callable[[Function], Function]) -> Iterator[None]:
    """Replace each of the user's kernels with `wrap(kernel)`, those that are defined meanwhile too."""

    def add(op: Op) -> None:
        function = op.arguments.kernel.function if op.arguments.kernel else op.call
        if op.arguments.optimizer is not None or not callable(function) or op.backend is not None:
            return
        if not (isinstance(function, FunctionType | MethodType) or torch_hooks.operator_name(function)):
            return
        is_wrapped, _by_function[_key(function)] = _key(function) in _by_function, op
        if isinstance(function, FunctionType) and not is_wrapped:
            _rebind(function, wrapper := wrap(function))
            stack.callback(_rebind, wrapper, function)
        elif isinstance(function, MethodType) and isinstance(function.__self__, type) and not is_wrapped:
            # Such as the `apply` of a `torch.autograd.Function`.
            stack.enter_context(mock.patch.object(function.__self__, function.__name__, staticmethod(wrap(function))))

    with ExitStack() as stack:
        stack.callback(_by_function.clear)
        stack.enter_context(registry.telling(add))
        for op in registry.users_ops():
            add(op)
        yield
