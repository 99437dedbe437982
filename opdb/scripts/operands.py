"""Writes the source that builds a sample's operands."""

import builtins
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch

from opdb.model.recipes import Dense, Jagged, Operand, Ragged, Same, TensorList
from opdb.model.sample import Sample
from opdb.scripts.literals import list_literal, literal, tensor_literal, wrapped
from opdb.tensors.builder import Memory, NeedsGrad, Operands
from opdb.tensors.memory import GUARD, Slot


class Fidelity(IntEnum):
    """How closely a script's operands imitate those of the checks. Each level makes the script longer."""

    SIMPLE = 0
    BUFFERS = 1  # the same alignment, and other numbers around each tensor
    INTERNALS = 2  # as BUFFERS, and jagged tensors that aren't views are built with a private constructor


def strided_literal(tensor: torch.Tensor, device: str) -> str:
    """Return source that makes a tensor with these elements and strides."""
    once = tensor.as_strided(Slot(tuple(tensor.shape), tensor.stride(), 0).once().shape, tensor.stride())
    source = tensor_literal(once, device)
    if not once.is_contiguous():
        source = f"in_buffer({source}, {once.stride()}, 0, [0])"
    return source if once.shape == tensor.shape else f"{source}.expand({tuple(tensor.shape)})"


@dataclass(kw_only=True)
class WrittenOperands:
    """The lines of a script that make a call's operands, and the names that they give them."""

    device: str
    fidelity: Fidelity = Fidelity.SIMPLE
    written: tuple[int | str, ...]  # the positions or keywords of the arguments that the call writes
    in_graph: bool = False  # the jagged operands are put together inside a compiled function
    lines: list[str] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)  # the name of each tensor operand
    arguments: dict[int | str, str] = field(default_factory=dict)  # the source of each argument
    # What needs a gradient: the source of a tensor, or a list of those, with its recipe.
    leaves: list[tuple[Any, Operand]] = field(default_factory=list)

    def tensor(self, tensor: torch.Tensor) -> str:
        """Return source that makes a tensor with these elements and strides."""
        return strided_literal(tensor, self.device)


@dataclass(kw_only=True)
class OperandWriter(WrittenOperands):
    """Writes the operands of a sample."""

    sample: Sample
    built: Operands  # on the CPU, with a buffer for each tensor
    needs_grad: NeedsGrad | None = None
    prefix: str = ""  # goes before each name
    inner: list[str] = field(default_factory=list)  # the lines that go inside the compiled function
    variables: list[str] = field(default_factory=list)  # what a function that makes the call has to be given
    _structures: dict[Ragged, str] = field(default_factory=dict)

    def write(self) -> "OperandWriter":
        self._memory: Iterator[Memory] = iter(self.built.memory)
        call = self.sample.call
        recipes: list[tuple[int | str, Any]] = [*enumerate(call.args), *call.kwargs.items()]
        for key, recipe in recipes:
            name = key if isinstance(key, str) else "xyzw"[key] if key < 4 else f"arg{key}"
            if isinstance(recipe, Operand) and call.names.get(key, name) != name:
                self.lines.append(f"# {call.names[key]}")
            self.arguments[key] = self._argument(key, self.prefix + name + "_" * hasattr(builtins, name), recipe)
        if call.joined:
            apart = [self.arguments[position] for position in range(call.joined)]
            widths = [each.shape[1] for each in self.built.args[: call.joined]]
            self._define(f"{self.prefix}views", f"torch.cat([{', '.join(apart)}], 1).split({widths}, 1)")
            self.arguments |= {position: f"{self.prefix}views[{position}]" for position in range(call.joined)}
        if "out" in self.written and "out" not in call.kwargs:
            out = self.built.kwargs["out"]
            sources = [self._tensor(memory, self.device) for memory in self._memory]
            self.arguments["out"] = self.prefix + "out"
            self._define(self.prefix + "out", list_literal(sources) if isinstance(out, list) else sources[0])
        return self

    def _define(self, name: str, source: str) -> None:
        self.lines.append(f"{name} = {source}")
        self.variables.append(name)

    def _argument(self, key: int | str, name: str, recipe: object) -> str:
        if isinstance(recipe, Same):
            return self.arguments[recipe.position]
        if isinstance(recipe, list | tuple):
            items = [self._argument(key, f"{name}{index}", item) for index, item in enumerate(recipe)]
            if isinstance(recipe, list):
                return wrapped(f"[{', '.join(items)}]")
            return f"({', '.join(items)}{',' * (len(items) == 1)})"
        if not isinstance(recipe, Dense | TensorList | Jagged):
            return literal(recipe)
        if isinstance(recipe, Jagged):
            self._jagged(key, name, recipe)
        else:
            self._strided(key, name, recipe)
        self.operands.append(name)
        return name

    def _is_tracked(self, index: int) -> bool:
        return self.needs_grad is not None and self.needs_grad(len(self.operands), index)

    def _tensor(self, memory: Memory, device: str) -> str:
        [slot], buffer = memory.block.slots, memory.buffer
        if self.fidelity is Fidelity.SIMPLE:
            source = strided_literal(buffer.as_strided(slot.shape, slot.strides, slot.offset), device)
        else:
            data = tensor_literal(buffer.as_strided(slot.once().shape, slot.strides, slot.offset), device)
            filler = [round(each, 1) if isinstance(each, float) else each for each in buffer[:5].tolist()]
            filler = filler[:1] if filler[0] != filler[0] else filler
            source = f"in_buffer({data}, {slot.strides}, {GUARD + slot.offset % GUARD}, {literal(filler)})"
            source += "" if slot.once().shape == slot.shape else f".expand({slot.shape})"
        return {"conjugate": f"{source}.conj()", "negative": f"torch._neg_view({source})"}.get(slot.layout, source)

    def _strided(self, key: int | str, name: str, recipe: Dense | TensorList) -> None:
        items = [recipe] if isinstance(recipe, Dense) else list(recipe)
        tracked = [index for index in range(len(items)) if self._is_tracked(index)]
        sources = [
            self._tensor(next(self._memory), "cpu" if item.on_cpu else self.device)
            + ".requires_grad_()" * (index in tracked)
            for index, item in enumerate(items)
        ]
        is_list = isinstance(recipe, TensorList)
        twice = isinstance(recipe, TensorList) and recipe.first_twice
        is_copied = bool(tracked) and key in self.written  # autograd forbids writing a leaf
        leaf = f"{name}_leaf" if is_copied or (tracked and twice) else name
        source = list_literal(sources) if is_list else sources[0]
        if leaf != name:
            self.lines.append(f"{leaf} = {source}")
            source = (
                f"list({leaf})" if not is_copied else f"[t.clone() for t in {leaf}]" if is_list else f"{leaf}.clone()"
            )
        self._define(name, source)
        if twice:
            self.lines.append(f"{name}[-1] = {name}[0]")
        if tracked:
            self.leaves.append(([f"{leaf}[{index}]" for index in tracked] if is_list else leaf, recipe))

    def _structure(self, ragged: Ragged) -> str:
        """Return the source of a jagged tensor's offsets and lengths as arguments, and define them if they are new."""
        if ragged not in self._structures:
            suffix = self._structures[ragged] = str(len(self._structures) or "")
            for word, tensor in zip(("offsets", "lengths"), self.built.structures[ragged], strict=True):
                if tensor is not None:
                    source = tensor_literal(tensor, self.device).replace(", dtype=torch.int64)", ")")
                    self._define(f"{self.prefix}{word}{suffix}", source)
        suffix = self._structures[ragged]
        lengths = "" if ragged.gaps is None else f", lengths={self.prefix}lengths{suffix}"
        return f"{self.prefix}offsets{suffix}{lengths}"

    def _jagged(self, key: int | str, name: str, recipe: Jagged) -> None:
        ragged, tracked, values = recipe.ragged, self._is_tracked(0), f"{name}_values"
        source, structure = self._tensor(next(self._memory), self.device), self._structure(ragged)
        extremes = {"min": min(ragged.lengths), "max": max(ragged.lengths)}
        cached = {f"{word}_seqlen": length for word, length in extremes.items() if ragged.cache in (word, "both")}
        is_view = recipe.view or self.in_graph
        self._define(values, source + ".requires_grad_()" * (tracked and is_view))
        if self.fidelity is Fidelity.INTERNALS and not is_view:
            cache = ", ".join(f'"{word}": torch.zeros({length}, 0)' for word, length in cached.items())
            options = f"_ragged_idx={recipe.ragged_dim}, _metadata_cache={{{cache}}}, requires_grad={tracked}"
            source = f"torch.nested._internal.nested_tensor.NestedTensor({values}, {structure}, {options})"
        else:
            keywords = cached if recipe.ragged_dim == 1 else {"jagged_dim": recipe.ragged_dim, **cached}
            options = "".join(f", {word}={number}" for word, number in keywords.items())
            source = f"torch.nested.nested_tensor_from_jagged({values}, {structure}{options})"
            source += ".detach().requires_grad_()" * (tracked and not is_view)
        if self.in_graph:
            self.inner.append(f"{name} = {source}")
            self.leaves += [(f"{values}", recipe)] * tracked
            return
        self.variables = [each for each in self.variables if each != values and not _is_index(each, self.prefix)]
        leaf = f"{name}_leaf" if tracked and key in self.written else name
        if leaf != name:
            self.lines.append(f"{leaf} = {source}")
        self._define(name, source if leaf == name else f"{leaf}.clone()")
        self.leaves += [(leaf, recipe)] * tracked


def _is_index(name: str, prefix: str) -> bool:
    return name.removeprefix(prefix).rstrip("0123456789") in ("offsets", "lengths")
