"""How a fast kernel walks a list of tensors: in chunks, so many to a launch, a vector or an element at a time."""

from typing import NamedTuple

import torch

VECTOR = 4
CHUNK = 65_536
BLOCKS_PER_LAUNCH = 320
TENSORS_PER_LAUNCH = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}  # by the number of lists
WITH_SCALAR_LIST = TENSORS_PER_LAUNCH | {1: 96}


class Pointer(NamedTuple):
    """All that a kernel knows of a tensor, besides its size: no shape, and no strides."""

    memory: torch.Tensor
    start: int

    @classmethod
    def to(cls, tensor):
        return cls(torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host), tensor.storage_offset())

    def load(self, offset, count):
        return self.memory[self.start + offset : self.start + offset + count]

    def load_vectors(self, offset, count):
        """The hardware ignores the low bits of a vector's address."""
        first = (self.start + offset) // VECTOR * VECTOR
        return self.memory[first : first + count]


class Slot(NamedTuple):
    """One place in a launch's table of tensors."""

    index: int  # in the lists
    pointers: list[Pointer]
    size: int


class Launcher:
    """Calls `work(index in the lists, [a chunk of each list's tensor])` for every chunk."""

    def apply(self, lists, work, *, scalar_list=False):
        self.room = (WITH_SCALAR_LIST if scalar_list else TENSORS_PER_LAUNCH)[len(lists)]
        self.work, self.slots, self.blocks = work, [], []
        for index, tensors in enumerate(zip(*lists, strict=True)):
            if tensors[0].numel() == 0:
                self.skip_empty()
                continue
            slot = Slot(index, [Pointer.to(tensor) for tensor in tensors], tensors[0].numel())
            self.slots.append(slot)
            chunks = self.chunks(slot.size)
            for chunk in range(chunks):
                self.blocks.append((len(self.slots) - 1, chunk))
                is_last = chunk == chunks - 1
                if len(self.blocks) == BLOCKS_PER_LAUNCH or (is_last and len(self.slots) == self.room):
                    self.launch()
                    self.slots, self.blocks = [] if is_last else [slot], []
        self.launch()

    def skip_empty(self):
        """An empty tensor gets neither a slot nor a block."""

    def chunks(self, size):
        return -(-size // CHUNK)

    def launch(self):
        for position, chunk in self.blocks:
            slot, offset = self.slots[position], chunk * CHUNK
            count = min(slot.size - offset, CHUNK)
            load = Pointer.load_vectors if count % VECTOR == 0 and self.is_aligned(slot.pointers) else Pointer.load
            self.work(slot.index, [load(pointer, offset, count) for pointer in slot.pointers])

    def is_aligned(self, pointers):
        return all(pointer.start % VECTOR == 0 for pointer in pointers)
