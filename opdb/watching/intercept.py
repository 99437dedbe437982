"""Intercepts a program's jagged calls, foreach calls, optimizer steps, routines and compiled graphs, in each thread.

Most calls arrive through a torch function mode, the `Listener`. What no mode sees, such as the `torch.nested`
constructors, is patched while a watch is on. While a compiled function runs, the listeners are suspended, since Dynamo
would otherwise trace them. They are then told of its graphs and its graph breaks.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from opdb.model.op import Function
from opdb.ops.spellings import CONSTRUCTORS, LIST_PREFIXES
from opdb.runtime import torch_hooks, torch_private
from opdb.watching import own_kernels
from opdb.watching.aside import AsideThread
from opdb.watching.frames import Relay, drop_our_frames, relay_from
from opdb.watching.replay import Graph
from opdb.watching.routines import ROUTINES, RoutineCall, rereadable

# Functions that compute nothing, and so aren't checked: attributes, autograd's bookkeeping, and the internals of
# `offsets()` and the constructors.
_NO_OPS = frozenset(
    ("__get__", "__set__", "size", "dim", "stride", "is_contiguous", "__repr__", "__reduce_ex__", "__setstate__")
) | {"backward", "grad", "requires_grad_", "detach_", "share_memory_", "_nested_view_from_jagged"}
_BACKWARD_PASSES = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# Under any torch function mode, these layers leave their fast path, which would change the last bits of the program's
# results. So the listeners are taken off for them.
_WITH_A_FAST_PATH = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)


class Listener(torch.overrides.TorchFunctionMode):
    """A torch function mode, which is on the stack of each thread that it listens to."""

    is_over = False  # a thread may outlive the watch, and still have it on its stack

    def on_call(self, relay: Relay, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call through `relay`, and return its result."""
        raise NotImplementedError

    def on_graph(self, graph: Graph, run: Callable[[], Any], inputs: Sequence[Any]) -> Any:
        """Call `run`, which runs the compiled form of `graph` on `inputs`, and return its result."""
        raise NotImplementedError

    def on_routine(self, op: str, describe: Callable[[], RoutineCall], run: Callable[[], Any]) -> Any:
        """Call `run`, which makes the call of the routine `op` that `describe` gives, and return its result."""
        raise NotImplementedError

    def on_unseen_graph(self) -> None:
        """Note that a compiled function may have run a graph that was compiled before the watch began."""
        raise NotImplementedError

    def on_failed_backward(self, error: Exception) -> None:
        raise NotImplementedError

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        raise NotImplementedError

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.is_over:
            return func(*args, **kwargs)
        relay, name = relay_from(sys._getframe(1)), getattr(func, "__name__", "")
        if name in ("backward", "grad") and func in _BACKWARD_PASSES:
            return self._backward(relay, func, args, kwargs)
        is_ours = torch_hooks.JAGGED_TYPE in types or name.startswith(LIST_PREFIXES) or own_kernels.is_operator(func)
        return self.on_call(relay, func, args, kwargs) if is_ours and name not in _NO_OPS else relay(func, args, kwargs)

    def _backward(self, relay: Relay, function: Function, args: Any, kwargs: Any) -> Any:
        _in_backward.append(self)
        try:
            return relay(function, args, kwargs)
        except Exception as error:
            self.on_failed_backward(error)
            raise
        finally:
            _in_backward.remove(self)


class _Thread(threading.local):
    suspended_listeners: tuple[Listener, ...] = ()  # those that are off the stack while a compiled function runs
    graphs: int = 0  # how many of the graphs that can be checked have run


_this_thread = _Thread()
_in_backward: list[Listener] = []  # the listeners in a backward pass, during which torch turns all modes off


def _listeners() -> list[Listener]:
    return [mode for mode in torch_hooks.function_modes() if isinstance(mode, Listener) and not mode.is_over]


@contextmanager
def heard_by(listeners: Sequence[Listener]) -> Iterator[None]:
    """Put the listeners on this thread's stack of modes."""
    modes = torch_hooks.function_modes()
    added = [each for each in dict.fromkeys(listeners) if each not in modes]
    torch_hooks.set_function_modes([*modes, *added])
    try:
        yield
    finally:
        torch_hooks.set_function_modes([mode for mode in torch_hooks.function_modes() if mode not in added])


@contextmanager
def _without(listeners: list[Listener]) -> Iterator[None]:
    """Take the listeners off this thread's stack of modes, and put them back afterwards."""
    modes = torch_hooks.function_modes()
    torch_hooks.set_function_modes([mode for mode in modes if mode not in listeners])
    try:
        yield
    finally:
        others = [mode for mode in torch_hooks.function_modes() if mode not in modes]  # such as a default device
        torch_hooks.set_function_modes([*others, *modes])


def _intercepted_function(real: Function, is_wanted: Callable[..., bool] = lambda *args, **kwargs: True) -> Function:
    """Wrap a Python function that torch function modes don't see, so that its calls go to the listeners."""

    @functools.wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return real(*args, **kwargs)
        relay, innermost = relay_from(sys._getframe(1)), _listeners()[-1:]
        if not innermost or not is_wanted(*args, **kwargs):
            return relay(real, args, kwargs)
        with _without(innermost):  # the call comes here again, for the next listener
            return innermost[0].on_call(lambda _, *call: relay(function, *call), real, args, kwargs)

    return function


def _intercepted_constructor(real: Function) -> Function:
    """Wrap a `torch.nested` constructor. If it takes a layout, only its jagged calls go to the listeners."""
    if "layout" not in real.__code__.co_varnames[: real.__code__.co_argcount]:
        return _intercepted_function(real)
    return _intercepted_function(
        real, lambda *args, **kwargs: any(x is torch.jagged for x in (*args, *kwargs.values()))
    )


def _intercepted_routine(real: Function, op: str, describe: Callable[..., RoutineCall]) -> Function:
    """Wrap one of the `ROUTINES`, so that the listeners are told of each call, and still hear those inside it."""

    @functools.wraps(real)
    def routine(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return real(*args, **kwargs)
        ours, theirs = rereadable(args, kwargs)
        run = functools.partial(relay_from(sys._getframe(1)), real, *theirs)
        for listener in _listeners():
            run = functools.partial(listener.on_routine, op, functools.partial(describe, *ours[0], **ours[1]), run)
        return run()

    return routine


def _call_layer(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a transformer layer without the listeners if it might take its fast path."""
    if layer.training or any(map(torch_private.is_jagged, (*args, *kwargs.values()))):
        return torch.nn.Module.__call__(layer, *args, **kwargs)
    with _without(_listeners()):
        return torch.nn.Module.__call__(layer, *args, **kwargs)


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Tell the listeners of an optimizer's step, as a pre-hook. With a closure, tell them once that has run."""

    def tell() -> None:
        for listener in _listeners():
            listener.before_step(optimizer)

    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    is_known = type(optimizer).__module__.startswith("torch.optim") or own_kernels.declared_optimizers()
    if not callable(closure) or len(args) > 2 or not is_known:
        return tell()

    def then_tell() -> Any:
        """Run the closure first, because it computes the gradients that the step uses."""
        loss = closure()
        tell()
        return loss

    return (args[:1], kwargs | {"closure": then_tell}) if "closure" in kwargs else ((args[0], then_tell), kwargs)


def _after_step(optimizer: Any, args: object, kwargs: object) -> None:
    for listener in _listeners():
        listener.after_step(optimizer)


def _intercepted_start(real: Function) -> Function:
    """Wrap `Thread.start`, so that a new thread gets the listeners of the one that starts it."""

    @functools.wraps(real)
    def start(thread: threading.Thread) -> None:
        listeners, run = _listeners(), thread.run

        def heard_run() -> None:
            try:
                with heard_by(listeners):
                    run()
            except BaseException as error:
                drop_our_frames(error)
                raise
            finally:
                del vars(thread)["run"]

        if listeners and not isinstance(thread, AsideThread) and "run" not in vars(thread):
            vars(thread)["run"] = heard_run
        real(thread)

    return start


def _in_custom_backward() -> Any:
    """Listen to the `backward` of a `torch.autograd.Function`, where a reentrant checkpoint runs its function again."""
    return heard_by([] if isinstance(threading.current_thread(), AsideThread) else _in_backward[:])


@contextmanager
def _suspended(listeners: Sequence[Listener]) -> Iterator[None]:
    """Set the listeners that are told of this thread's graphs and graph breaks."""
    before, _this_thread.suspended_listeners = _this_thread.suspended_listeners, tuple(listeners)
    try:
        yield
    finally:
        _this_thread.suspended_listeners = before


def _tell_suspended(tell: Callable[[Listener, Callable[[], Any]], Any], call: Callable[[], Any]) -> Any:
    """Make a call within a compiled function, through each suspended listener in turn.

    `tell(listener, call)` hands the call to one listener. No listener is told of the calls that are nested in it.
    """
    for listener in _this_thread.suspended_listeners:
        call = functools.partial(tell, listener, call)
    with _suspended(()):
        return call()


def _at_graph_break(real: Relay, function: Function, args: Any, kwargs: Any) -> Any:
    """Pass a jagged op that runs eagerly within a compiled function to the suspended listeners."""
    if getattr(function, "__name__", "") in _NO_OPS:
        return real(function, args, kwargs)
    return _tell_suspended(
        lambda listener, call: listener.on_call(lambda *_: call(), function, args, kwargs),
        lambda: real(function, args, kwargs),
    )


class _Patches:
    """The patches to torch and `threading` that are in place while any thread is watched.

    Some are always on. Others are on only while a compiled function runs, or only while none does.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._applied: dict[Callable[[ExitStack], None], ExitStack] = {}
        self._watches = self._compiled_calls = self._graphs_seen = 0

    @contextmanager
    def changed(self, watches: int = 0, compiled_calls: int = 0) -> Iterator[None]:
        """Add to the counts of watches and of running compiled functions for a while, and patch accordingly."""
        self._count(watches, compiled_calls)
        try:
            yield
        finally:
            self._count(-watches, -compiled_calls)

    def _count(self, watches: int, compiled_calls: int) -> None:
        with self._lock:
            self._watches += watches
            self._compiled_calls += compiled_calls
            is_on, is_compiled = self._watches > 0, self._compiled_calls > 0
            groups = {self._always: True, self._outside_compiled: not is_compiled, self._inside_compiled: is_compiled}
            for apply, is_wanted in groups.items():
                if is_on and is_wanted and apply not in self._applied:
                    apply(self._applied.setdefault(apply, ExitStack()))
                elif not (is_on and is_wanted) and apply in self._applied:
                    self._applied.pop(apply).close()

    def _always(self, stack: ExitStack) -> None:
        stack.enter_context(mock.patch.object(threading.Thread, "start", _intercepted_start(threading.Thread.start)))
        stack.enter_context(torch_hooks.around_custom_backward(_in_custom_backward))
        stack.enter_context(torch_hooks.hearing_of_compiled_calls(self._suspend_listeners))
        stack.enter_context(torch_hooks.wrapping_compiled_graphs(self._intercepted_graph))
        stack.enter_context(own_kernels.wrapped_in(_intercepted_function))

    def _outside_compiled(self, stack: ExitStack) -> None:
        for name in CONSTRUCTORS:
            stack.enter_context(
                mock.patch.object(torch.nested, name, _intercepted_constructor(getattr(torch.nested, name)))
            )
        for holder, name, op, describe in ROUTINES:
            routine = _intercepted_routine(getattr(holder, name), op, describe)
            stack.enter_context(mock.patch.object(holder, name, routine))
        for layer in _WITH_A_FAST_PATH:
            stack.enter_context(mock.patch.object(layer, "__call__", _call_layer))
        stack.enter_context(register_optimizer_step_pre_hook(_before_step))
        stack.enter_context(register_optimizer_step_post_hook(_after_step))

    def _inside_compiled(self, stack: ExitStack) -> None:
        stack.enter_context(torch_hooks.hearing_of_graph_breaks(_at_graph_break))

    def _suspend_listeners(self) -> Callable[[], None]:
        """Remove the listeners and patches as a compiled function starts, and return a function that restores them.

        Dynamo would otherwise trace them, and compile another graph than the unwatched program gets.
        """
        stack, listeners, graphs = ExitStack(), _listeners(), _this_thread.graphs

        def tell_of_unseen_graphs() -> None:
            if _this_thread.graphs == graphs and torch_hooks.compiled_graph_count() > self._graphs_seen:
                for listener in listeners:
                    listener.on_unseen_graph()

        stack.callback(tell_of_unseen_graphs)
        stack.enter_context(_without(listeners))
        stack.enter_context(_suspended([*_this_thread.suspended_listeners, *listeners]))
        stack.enter_context(self.changed(compiled_calls=1))
        return stack.close

    def _intercepted_graph(self, module: torch.fx.GraphModule, compile: Callable[[], Function]) -> Function:
        """Compile a graph, and wrap it so that the listeners are told of each run, if it has ops that they check."""
        graph = Graph.of(module)  # before the backend changes it
        compiled = compile()
        self._graphs_seen += 1

        def run(*inputs: Any) -> Any:
            _this_thread.graphs += 1
            assert graph is not None
            return _tell_suspended(lambda each, call: each.on_graph(graph, call, inputs), lambda: compiled(*inputs))

        return compiled if graph is None else run


_patches = _Patches()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Pass this thread's calls to `listener`, and those of the threads that it starts meanwhile."""
    torch_hooks.load_compiler_rules()
    with heard_by([listener]), _patches.changed(watches=1):
        yield
