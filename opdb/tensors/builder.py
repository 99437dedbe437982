"""Turns a sample into tensors: as the op under test gets them, or as its reference does."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress, cycle
from operator import add
from typing import Any, NamedTuple

import torch

from opdb.model.recipes import Dense, Jagged, Operand, Ragged, Same, TensorList
from opdb.model.sample import Sample
from opdb.model.types import Result
from opdb.runtime import emulation, torch_private
from opdb.runtime.dtypes import DTYPES
from opdb.tensors.memory import Block, BlockCache, Draw, component_block, dense_block, jagged_block, split_block
from reference_impls.components import Components

_blocks = BlockCache()

Convert = Callable[[torch.Tensor, Operand], torch.Tensor]
Shift = Callable[[torch.Tensor], torch.Tensor]
NeedsGrad = Callable[[int, int], bool]  # (which operand, which of its tensors)


class Memory(NamedTuple):
    """A buffer that was handed out, and what it held."""

    argument: int | str  # position or keyword
    block: Block
    buffer: torch.Tensor


@dataclass
class Operands:
    """The arguments that `build` made from a sample. Use `args` and `kwargs`; the other fields serve the checks.

    Build them again for each call, because even reading a jagged tensor can fill its cached lengths.

    Attributes:
        args: The positional arguments.
        kwargs: The keyword arguments.
        memory: The buffers that the tensors lie in, and what each held before the call.
        tensors: What each tensor, jagged tensor or tensor list of the recipe became, in order.
        leaves: The tensors that need a gradient.
        structures: The offsets and lengths that jagged operands share.
        leaf_arguments: The position or keyword of each leaf.

    Example:
        >>> built = opdb.get("jagged.softmax").samples(level="quick")[0].build()
        >>> built.args[0].is_nested
        True
    """

    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    memory: list[Memory] = field(default_factory=list)
    tensors: list[Any] = field(default_factory=list)
    leaves: list[Any] = field(default_factory=list)
    structures: dict[Ragged, tuple[torch.Tensor, torch.Tensor | None]] = field(default_factory=dict)
    leaf_arguments: list[int | str] = field(default_factory=list)


class Stored(Components):
    """Components that know the rest of their buffer, for the model of a bug that reads it."""

    recipe: Jagged
    unused: list[torch.Tensor]  # the rows before each component, and those after the last

    def buffer(self) -> torch.Tensor:
        pieces = [piece for pair in zip(self.unused, self, strict=False) for piece in pair]
        return torch.cat([*pieces, self.unused[-1]], self.ragged_dim - 1)

    def components_in(self, buffer: torch.Tensor) -> Components:
        """Those of another buffer, at its offsets and lengths."""
        spans = zip(self.recipe.ragged.offsets, self.lengths, strict=False)
        return self.like(buffer.narrow(self.ragged_dim - 1, *span) for span in spans)


@dataclass(slots=True)
class Builder:
    """Builds one sample once."""

    sample: Sample
    device: str = "cpu"
    for_reference: bool = False  # for a reference: a jagged operand becomes its components
    written: Collection[int | str] = ()  # the arguments that the call writes
    separate: bool = False  # no two tensors share a buffer
    convert: Convert | None = None  # applied to every dense tensor
    needs_grad: NeedsGrad | None = None
    # For a reference that only reads, on the CPU: it gets shared tensors, in this function of their dtype.
    read_as: Callable[[torch.dtype], torch.dtype] | None = None
    shared: bool = True  # with `read_as`: False gives copies, for a reference that might write to them
    stored: bool = False  # for the model of a bug: jagged operands are `Stored`, and dense ones lie in their buffers
    shift: Shift | None = None  # moves each tensor that needs a gradient
    joined: bool = False  # with `read_as`: a jagged operand has one flat component, with all of its elements
    elsewhere: str = "cpu"  # where a list's `on_cpu` tensors go
    confined: bool = False  # on the emulator, a kernel's read of a guard element is a stray read
    built: Operands = field(default_factory=Operands)

    def build(self) -> Operands:
        for position, argument in enumerate(self.sample.call.args):
            self.built.args.append(self.argument(position, argument))
        for name, argument in self.sample.call.kwargs.items():
            self.built.kwargs[name] = self.argument(name, argument)
        if (count := self.sample.call.joined) and not self.for_reference:
            apart = self.built.args[:count]
            self.built.args[:count] = torch.cat(apart, 1).split([each.shape[1] for each in apart], 1)
        return self.built

    def argument(self, key: int | str, recipe: Any) -> Result:
        if isinstance(recipe, Operand):
            is_nested = isinstance(recipe, Jagged) and not self.for_reference
            value = self._jagged(key, recipe) if is_nested else self._strided(key, recipe)  # type: ignore[arg-type]
            self.built.tensors.append(value)
            return value
        if isinstance(recipe, list | tuple):
            return type(recipe)([self.argument(key, item) for item in recipe])
        return self.built.args[recipe.position] if isinstance(recipe, Same) else recipe

    def _draw(self, recipe: Dense | Jagged, *part: int) -> Draw:
        seed = (self.sample.seed % 2**64, len(self.built.tensors), *part)
        return Draw(recipe.dtype or self.sample.dtype, recipe.values.kind or self.sample.values, seed)

    def _components(self, recipe: Jagged, how: Draw) -> list[Block]:
        key = recipe.ragged.lengths, recipe.regular, recipe.ragged_dim, recipe.values, how
        return _blocks.get(key, lambda: [component_block(recipe, how)])

    def _list_blocks(self, recipe: TensorList) -> list[Block]:
        def make() -> list[Block]:
            if recipe.shapes and len(recipe.dtypes) == len(recipe.on_cpu) == 1:
                return [dense_block(recipe, self._draw(next(iter(recipe))))]
            return [dense_block(item, self._draw(item, index)) for index, item in enumerate(recipe)]

        sample = self.sample
        return _blocks.get((recipe, sample.dtype, sample.values, sample.seed, len(self.built.tensors)), make)

    def _copy(self, shared: torch.Tensor, device: str | None = None) -> torch.Tensor:
        device = device or self.device
        return shared.clone() if device == "cpu" else shared.to(device)

    def _hand_out(self, key: int | str, block: Block, device: str | None = None) -> torch.Tensor:
        buffer = self._copy(block.pristine, device)
        self.built.memory.append(Memory(key, block, buffer))
        if self.confined and emulation.is_emulated(buffer.device.type):
            start, size = buffer.data_ptr(), buffer.element_size()
            filled = [slot for slot in block.slots if slot.end > slot.offset]
            emulation.confine_reads([(start + slot.offset * size, (slot.end - slot.offset) * size) for slot in filled])
        return buffer

    def _strided(self, key: int | str, recipe: Operand) -> Result:
        if isinstance(recipe, Jagged):
            blocks, on_cpu = self._components(recipe, self._draw(recipe)), (False,)
            if self.joined and self.read_as is not None:
                elements = blocks[0].pristine
                return Components([elements.to(dtype=self.read_as(elements.dtype), copy=True)])
        elif isinstance(recipe, TensorList):
            blocks, on_cpu = self._list_blocks(recipe), recipe.on_cpu  # type: ignore[assignment]
        else:
            how = self._draw(recipe)
            blocks, on_cpu = _blocks.get((recipe, how), lambda: [dense_block(recipe, how)]), (recipe.on_cpu,)
        if self.separate and isinstance(recipe, TensorList):
            blocks = [part for block in blocks for part in split_block(block)]
        tensors, tracked = [], self._tracked(recipe)
        for index, block in enumerate(blocks):
            if self.read_as is not None and any(tracked) == all(tracked):
                tensors += block.views_in(self.read_as(block.pristine.dtype), tracked=tracked[0], shared=self.shared)
                continue
            elsewhere = self.elsewhere if isinstance(recipe, TensorList) else "cpu"
            buffer = self._hand_out(key, block, elsewhere if on_cpu[index % len(on_cpu)] else None)
            views = block.views(self.convert(buffer, recipe) if self.stored and self.convert else buffer)
            # `.data` is no view: it has a version counter and an autograd history of its own.
            tensors += [view.data for view in views] if self.written or self.needs_grad or self.separate else views
        if self.convert is not None and not self.stored:
            tensors = [self.convert(tensor, recipe) for tensor in tensors]
        if any(tracked):
            if self.shift is not None:
                tensors = [self.shift(each) if moves else each for each, moves in zip(tensors, cycle(tracked))]
            self.built.leaf_arguments.append(key)
            leaves = [tensor.requires_grad_() for tensor in compress(tensors, cycle(tracked))]
            self.built.leaves.append(leaves[0] if isinstance(recipe, Dense) else leaves)
            if key in self.written:  # autograd forbids writing a leaf
                tensors = [tensor.clone() for tensor in tensors]
        if isinstance(recipe, Jagged):
            return self._stored(key, recipe, tensors) if self.stored else Components(tensors, recipe.ragged_dim)
        if isinstance(recipe, Dense):
            return tensors[0]
        return [*tensors[:-1], tensors[0]] if recipe.first_twice else tensors

    def _tracked(self, recipe: Operand) -> list[bool]:
        """Which of an operand's tensors need a gradient. One answer stands for all."""
        if self.needs_grad is None:
            return [False]
        count = len(recipe.shapes) if isinstance(recipe, TensorList) else 1
        return [self.needs_grad(len(self.built.tensors), index) for index in range(count)] or [False]

    def _stored(self, key: int | str, recipe: Jagged, components: list[torch.Tensor]) -> Stored:
        block, ragged = self._jagged_block(key, recipe), recipe.ragged
        rows = block.slots[0].view(self._copy(block.pristine))
        rows = rows if self.convert is None else self.convert(rows, recipe)
        ends = [0, *map(add, ragged.offsets, ragged.lengths)]
        stored = Stored(components, recipe.ragged_dim)
        stored.recipe = recipe
        spans = zip(ends, ragged.offsets, strict=True)
        stored.unused = [rows.narrow(recipe.ragged_dim - 1, end, start - end) for end, start in spans]
        return stored

    def _jagged_block(self, key: int | str, recipe: Jagged) -> Block:
        ragged, how, poison = recipe.ragged, self._draw(recipe), key not in self.written
        place = ragged.lengths, ragged.gaps, ragged.start, recipe.regular, recipe.ragged_dim, recipe.layout
        [block] = _blocks.get(
            (place, recipe.values, how, poison),
            lambda: [jagged_block(recipe, self._components(recipe, how)[0], poison=poison)],
        )
        return block

    def _jagged(self, key: int | str, recipe: Jagged) -> torch.Tensor:
        block, ragged = self._jagged_block(key, recipe), recipe.ragged
        parts = torch_private.JaggedParts(
            block.slots[0].view(self._hand_out(key, block)).data,
            *self._structure(ragged),
            recipe.ragged_dim,
            min(ragged.lengths) if ragged.cache in ("both", "min") else None,
            max(ragged.lengths) if ragged.cache in ("both", "max") else None,
        )
        [tracked] = self._tracked(recipe)
        if tracked and self.shift is not None:
            for start, length in zip(ragged.offsets, ragged.lengths, strict=False):
                rows = parts.values.narrow(recipe.ragged_dim - 1, start, length)
                rows.copy_(self.shift(rows))
        if recipe.view and not (tracked and parts.values.is_complex()):  # autograd has no complex jagged view
            tensor = torch.nested.nested_tensor_from_jagged(parts.values.requires_grad_(tracked), *parts[1:])
        else:
            tensor = torch_private.make_jagged(parts, requires_grad=tracked)
        if not tracked:
            return tensor
        self.built.leaves.append(tensor)
        self.built.leaf_arguments.append(key)
        return tensor.clone() if key in self.written else tensor

    def _structure(self, ragged: Ragged) -> tuple[torch.Tensor, torch.Tensor | None]:
        structure = self.built.structures.get(ragged)
        if structure is None:
            offsets = self._copy(_index_tensor(ragged.offsets, ragged.index_dtype))
            lengths = None if ragged.gaps is None else self._copy(_index_tensor(ragged.lengths, ragged.index_dtype))
            structure = self.built.structures[ragged] = offsets, lengths
        return structure


@lru_cache(maxsize=256)
def _index_tensor(numbers: tuple[int, ...], dtype: str) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=DTYPES[dtype], device="cpu")


def build(sample: Sample, device: str | torch.device = "cpu") -> Operands:
    """Return new tensors for one call of a sample's op, as `args` and `kwargs`. `sample.build` does the same.

    Args:
        sample: The sample. It gives the same values each time that it is built.
        device: The device to put the tensors on.

    Example:
        >>> op = opdb.get("foreach.neg")
        >>> built = opdb.build(op.samples(level="quick")[0])
        >>> result = op(*built.args, **built.kwargs)
    """
    return Builder(sample, str(device), separate=True).build()
