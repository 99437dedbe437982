"""The ways in which a reference is run: as the slow path, in float64, on nudged inputs, on other CPU code paths."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from opdb.dtypes import is_inexact, widest
from opdb.recipes import Operand

_LANES = 64  # two of the widest vectors of the narrowest float: the CPU kernels' unrolled step


@dataclass(frozen=True)
class Rendering:
    device: str = "cpu"
    wide: bool = False
    nudge: float = 0.0  # the relative size of the noise on every input
    trial: int = 0
    keep_ties: bool = False  # equal inputs get equal noise
    break_ties: bool = False  # zeros move too, and every second trial mirrors the one before: each tie falls both ways
    # A dense CPU kernel has a vector loop and a scalar one, which can disagree on special values. Which of them an
    # element meets depends on its place in the buffer, so a pointwise op may agree with either.
    loop: str | None = None  # "vector" or "scalar"

    @property
    def is_slow_path(self) -> bool:
        return not self.wide and self.loop is None

    def convert(self, tensor: torch.Tensor, recipe: Operand | None = None) -> torch.Tensor:
        is_parameter = recipe is not None and recipe.values.literal is not None
        if self.loop is not None and tensor.dim() and not is_parameter:
            lanes = tensor.unsqueeze(-1).expand(*tensor.shape, _LANES).contiguous()
            return lanes if self.loop == "vector" else lanes[..., ::16]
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

    def argument(self, value: Any) -> Any:
        return widest(value) if self.wide and isinstance(value, torch.dtype) else value
