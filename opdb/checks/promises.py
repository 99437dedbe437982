"""Wrappers that hold a function to what it promises besides its result, or that hand it its operands in another form.

Each takes the function, and returns one with the same arguments and result. Standalone scripts get a copy of them, so
they use only torch.
"""

# `Tensor` declares none of a jagged tensor's methods.
# mypy: disable-error-code="attr-defined"

from collections.abc import Callable, Iterator
from typing import Any

import torch


class InputChanged(AssertionError):
    """A call has changed something about an argument, other than its elements."""


class GeneratorMisused(AssertionError):
    """A call has drawn from the wrong generator, or left one in the wrong state."""


def _within(value: object, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each tensor, list and tuple in an argument, with a name for it."""
    if isinstance(value, torch.Tensor | list | tuple):
        yield name, value
    for index, item in enumerate(value if isinstance(value, list | tuple) else ()):
        yield from _within(item, f"{name}[{index}]")


def _parts_of_call(args: tuple, kwargs: dict) -> dict[str, Any]:
    arguments = [*enumerate(args), *kwargs.items()]
    return {name: part for key, value in arguments for name, part in _within(value, f"argument {key}")}


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().values() if tensor.is_nested else tensor.detach()


def _facts(part: Any) -> dict[str, object]:
    """Return what a call has to leave as it is of a list or a tensor."""
    if not isinstance(part, torch.Tensor):
        return {"items": [id(item) if isinstance(item, torch.Tensor | list) else repr(item) for item in part]}
    facts = {"requires_grad": part.requires_grad, "dtype": part.dtype, "shape": str(part.shape)}
    if part.is_leaf:
        facts[".grad"] = None if part.grad is None else (id(part.grad), bool(_elements(part.grad).eq(1).all()))
    if part.is_nested:
        return facts | {"offsets": id(part.offsets()), "lengths": id(part.lengths())}
    return facts | {"strides": part.stride(), "conjugate or negative bit": (part.is_conj(), part.is_neg())}


def _default_generators(parts: dict[str, Any]) -> list[torch.Generator]:
    """Return the CPU's default generator, and that of each other device that a tensor is on."""
    found = [torch.default_generator]
    for device in {each.device for each in parts.values() if isinstance(each, torch.Tensor) and not each.is_cpu}:
        found += getattr(getattr(torch, device.type), "default_generators", ())[device.index or 0 :][:1]
    return found


def _states(generators: list[torch.Generator]) -> list[bytes]:
    return [each.get_state().numpy().tobytes() for each in generators]


def leaving_inputs_alone(function: Callable, generators_too: bool) -> Callable:
    """The call may change no `.grad`, no Python list and no attribute of a tensor. Each leaf is given a `.grad`."""

    def checked(*args: Any, **kwargs: Any) -> object:
        parts = _parts_of_call(args, kwargs)
        tensors = [each for each in parts.values() if isinstance(each, torch.Tensor)]
        # Holding the gradients keeps their ids from being used again.
        gradients = [(each, torch.ones_like(each.detach())) for each in tensors if _takes_gradient(each)]
        for tensor, gradient in gradients:
            tensor.grad = gradient
        generators = _default_generators(parts) if generators_too else []
        before, states = {name: _facts(part) for name, part in parts.items()}, _states(generators)
        result = function(*args, **kwargs)
        for name, part in parts.items():
            now = _facts(part)
            if changed := [fact for fact, then in before[name].items() if now.get(fact) != then]:
                raise InputChanged(f"changed the {changed[0]} of {name}")
        if _states(generators) != states:
            raise GeneratorMisused("changed the state of a default generator, though the call isn't random")
        return result

    return checked


def _takes_gradient(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf and (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1


def _drawn(result: object) -> list:
    """Return the elements of each tensor in a result, or of each of its components."""
    tensors = (each for _, each in _within(result, "") if isinstance(each, torch.Tensor))
    return [part.tolist() for each in tensors for part in (each.detach().unbind() if each.is_nested else [each])]


def _require_fresh_draws(draw: Callable[[], object], generators: list[torch.Generator]) -> None:
    """Two draws have to differ, and the first has to come again when the generators are set back."""
    start = [each.get_state() for each in generators]
    first = _drawn(draw())
    if _drawn(draw()) == first:
        raise GeneratorMisused("two calls in a row gave the same random result")
    for generator, state in zip(generators, start, strict=True):
        generator.set_state(state)
    if _drawn(draw()) != first:
        raise GeneratorMisused("the same state of the generator gave another random result")


def drawing_anew(function: Callable, keywords: dict) -> Callable:
    """The call has to advance the default generator, and to depend on nothing else. `keywords` make it random."""

    def checked(*args: Any, **kwargs: Any) -> object:
        generators = _default_generators(_parts_of_call(args, kwargs))
        _require_fresh_draws(lambda: function(*args, **(kwargs | keywords)), generators)
        return function(*args, **kwargs)

    return checked


def with_its_own_generator(function: Callable) -> Callable:
    """The call is given a generator, and has to draw from that one alone."""

    def checked(*args: Any, **kwargs: Any) -> object:
        defaults, own = _default_generators(_parts_of_call(args, kwargs)), torch.Generator(args[0].device)
        states = _states(defaults)
        _require_fresh_draws(lambda: function(*args, **kwargs, generator=own), [own])
        if _states(defaults) != states:
            raise GeneratorMisused("changed the state of a default generator, though it was given another")
        return function(*args, **kwargs, generator=own)

    return checked


def _with_bit(value: Any, bit: str) -> Any:
    """Return an argument with the same elements, whose tensors store them negated or conjugated and have that bit."""
    if isinstance(value, list | tuple):
        return type(value)(_with_bit(item, bit) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_nested:
        ragged_dim = next(dim for dim, size in enumerate(value.shape) if not isinstance(size, int))
        structure = value.offsets(), value.lengths(), ragged_dim, value._maybe_min_seqlen, value._maybe_max_seqlen
        return torch.nested.nested_tensor_from_jagged(_with_bit(value.values(), bit), *structure)
    if bit == "conjugate":
        return value.conj_physical().conj()
    return torch._neg_view(-value) if value.is_floating_point() or value.is_complex() else value


def on_operands_with_bit(function: Callable, bit: str, written: int) -> Callable:
    """The operands have their "conjugate" or "negative" bit set, but for the first so many, which are `written`."""

    def with_bits(*args: Any, **kwargs: Any) -> object:
        keywords = {name: _with_bit(each, bit) for name, each in kwargs.items()}
        return function(*args[:written], *_with_bit(args[written:], bit), **keywords)

    return with_bits
