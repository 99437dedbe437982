"""The ways in which a reference is run: in the sample's dtype, in float64, on nudged inputs, in other CPU loops."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from opdb.model.recipes import Operand
from opdb.model.types import Result
from opdb.runtime.dtypes import is_inexact, widest

_LANES = 64  # two of the widest vectors of the narrowest float: the CPU kernels' unrolled step
# A dense CPU kernel has a vector loop and a scalar one, and may leave a contiguous tensor to oneDNN. They round
# differently, and can disagree on special values. Which of them an element meets depends on its place in the buffer,
# so a pointwise op may agree with any. Each is reached by repeating every element along a last dim with such strides.
LOOPS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "vector": lambda lanes: lanes,
    "scalar": lambda lanes: lanes[..., ::16],
    "vector-by-rows": lambda lanes: torch.cat([lanes, lanes[..., :1]], -1)[..., :_LANES],
}


@dataclass(frozen=True)
class ReferenceMode:
    device: str = "cpu"
    wide: bool = False
    nudge: float = 0.0  # the relative size of the noise on every input
    trial: int = 0
    keep_ties: bool = False  # equal inputs get equal noise
    break_ties: bool = False  # zeros move too, and every second trial mirrors the one before: each tie falls both ways
    loop: str | None = None  # one of LOOPS

    @property
    def is_unconverted(self) -> bool:
        return not self.wide and self.loop is None

    def convert(self, tensor: torch.Tensor, recipe: Operand | None = None) -> torch.Tensor:
        is_parameter = recipe is not None and recipe.values.literal is not None
        if self.loop is not None and tensor.dim() and not is_parameter:
            lanes = tensor.unsqueeze(-1).expand(*tensor.shape, _LANES).contiguous()
            return LOOPS[self.loop](lanes)
        if not self.wide or not is_inexact(tensor.dtype):
            return tensor
        tensor = tensor.to(widest(tensor.dtype)).resolve_conj().resolve_neg()
        if not self.nudge or is_parameter:
            return tensor
        return tensor + self.nudge * self._noise(tensor) * (tensor.abs().nan_to_num(0, 0) + self.break_ties)

    def _noise(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.keep_ties:
            seeds = (tensor.real + tensor.imag if tensor.is_complex() else tensor).nan_to_num(0, 0, 0)
            return math.sqrt(2) * torch.sin(seeds * (12_345.678 * (self.trial + 1))).nan_to_num(0)
        noise = torch.randn(tensor.shape, dtype=tensor.dtype, generator=self._generator)
        return -noise if self.break_ties and self.trial % 2 else noise

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.trial // 2 if self.break_ties else self.trial)

    def argument(self, value: Result) -> Result:
        return widest(value) if self.wide and isinstance(value, torch.dtype) else value
