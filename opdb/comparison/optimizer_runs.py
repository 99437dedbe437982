"""Watches a reference optimizer's steps, to say how far another optimizer may be from it.

Rounding the state to bfloat16 or less at every step sends two right optimizers apart, without a useful bound. So the
reference follows such state: after each step its own value is noted, and then replaced by the tested optimizer's. Each
step is so judged from where the tested optimizer really stood. The reference always keeps its own parameters.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# An optimizer that stores its state in few bits may compute in bfloat16 too, but in nothing coarser.
ARITHMETIC_ERROR = 2 * torch.finfo(torch.bfloat16).eps
_MOST_SHARE = 2.0  # of an update that one rounded entry can excuse; dividing by state that was flushed to 0 does more

States = Sequence[Mapping[str, Any]]  # for each parameter, its state by name


def _rms(tensor: Tensor) -> Tensor:
    return tensor.abs().nan_to_num(0, 0).square().mean().sqrt()


def _memory(groups: Sequence[Mapping[str, Any]]) -> float:
    """Return 1 / (1 - beta) for the option that is nearest to 1, which is how many steps its average remembers.

    A kernel gets beta rounded, and that error is so many times larger in 1 - beta.
    """

    def floats(value: object) -> Iterator[float]:
        if isinstance(value, list | tuple):
            yield from (each for each in value if isinstance(each, float))
        elif isinstance(value, float):
            yield value

    betas = (each for group in groups for value in group.values() for each in floats(value))
    return max((1 / (1 - beta) for beta in betas if 0 < beta < 1), default=1.0)


@dataclass
class ParameterPath:
    """What the reference's steps have done to one parameter so far, element by element."""

    last: Tensor
    largest: Tensor  # the greatest magnitude that it has had
    travel: Tensor  # the sum of the magnitudes of its updates
    state_effect: Tensor  # how far the rounding of the state may have moved it
    overflowed: Tensor  # whether its state has rightly overflowed, after which nothing is defined
    stored: dict[str, Tensor] = field(default_factory=dict)  # the followed entries, as the last step left them

    @staticmethod
    def starting_at(initial: Tensor) -> "ParameterPath":
        size = initial.abs()
        return ParameterPath(initial, size, size * 0, size * 0, torch.zeros_like(size, dtype=torch.bool))


@dataclass
class ObservedRun:
    """Takes the place of `plan["observer"]` in one run of the reference."""

    tested: Sequence[States]  # the tested optimizer's rounded state after each step
    state_error: float | None
    has_warmed_up: bool  # the first call comes after many steps that weren't followed, so its state isn't judged
    scale: float = 1.0  # multiplies the state that the reference goes on from
    paths: list[ParameterPath] = field(default_factory=list)
    memory: float = 1.0
    # For each step and parameter: the followed entries as the reference made them, and how far storing may move them.
    expected: list[list[dict[str, Tensor]]] = field(default_factory=list)
    room: list[list[dict[str, Tensor]]] = field(default_factory=list)

    def start(self, initial: Sequence[Tensor]) -> None:
        self.paths = [ParameterPath.starting_at(each) for each in initial]

    def __call__(self, optimizer: Any, params: Sequence[Tensor], states: States) -> None:
        step = len(self.expected)
        self.memory = _memory(optimizer.param_groups)
        self.expected.append([{} for _ in params])
        self.room.append([{} for _ in params])
        for index, (param, path) in enumerate(zip(params, self.paths, strict=True)):
            update = (param.detach() - path.last).abs()
            path.last = param.detach().clone()
            path.largest, path.travel = torch.maximum(path.largest, path.last.abs()), path.travel + update
            was_overflowed, shares = path.overflowed, []
            for name, stored in self.tested[step][index].items():
                own = states[index].get(name)
                if not (isinstance(own, Tensor) and own.is_floating_point() and own.numel() == stored.numel() > 0):
                    continue
                own = own.float() if own.element_size() < 4 else own
                info, got = torch.finfo(stored.dtype), stored.to(own.device, own.dtype).reshape(own.shape)
                is_free = (own.abs() >= info.max) & ~(got.abs() < info.max)  # it became infinite, NaN or the largest
                if own.shape == param.shape:
                    path.overflowed = path.overflowed | (is_free & ~got.isfinite())
                    is_free |= was_overflowed
                if step or not self.has_warmed_up:
                    self.expected[step][index][name] = torch.where(is_free, got, own).reshape(stored.shape)
                    self.room[step][index][name] = self._room(own, path.stored.get(name), info).reshape(stored.shape)
                    share = (
                        ((got - own).abs() / torch.minimum(got.abs(), own.abs())).nan_to_num(0).clamp(0, _MOST_SHARE)
                    )
                    shares.append(share if own.shape == param.shape else share.max())
                path.stored[name] = got
                optimizer.state[param][name].copy_(got * self.scale)
            if shares:  # the update may have been computed from the state as it is stored
                path.state_effect = path.state_effect + (update + _rms(update)) * (sum(shares) + ARITHMETIC_ERROR)

    def _room(self, own: Tensor, before: Tensor | None, info: torch.finfo) -> Tensor:
        size = own.abs().nan_to_num(0, 0).cpu().double()
        # A whole ulp, because stochastic rounding may go either way.
        room = info.eps * (size + 2 * info.tiny) + (self.state_error or 0) * size.max()
        return room if before is None else room + ARITHMETIC_ERROR * before.abs().nan_to_num(0, 0).cpu()

    @property
    def followed(self) -> set[str]:
        """The names of the entries that the reference has followed."""
        return {name for path in self.paths for name in path.stored}

    def option_error(self, dtype: torch.dtype, steps: int) -> float:
        """Return the relative error that rounded options and many steps leave in an update or in the state."""
        return min(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps) * (self.memory / 2 + math.sqrt(steps))

    def parameter_room(self, index: int, dtype: torch.dtype, steps: int, unfollowed_eps: float) -> Tensor:
        """Return how much further than the usual tolerance a parameter of this dtype may be off at the end.

        `unfollowed_eps` is the precision of rounded state that the reference has under no name, or 0.
        """
        path = self.paths[index]
        running_sum = torch.finfo(dtype).eps * path.largest * len(self.expected) / 8
        drift = min(unfollowed_eps * (2 + steps / 4), _MOST_SHARE) * (path.travel + _rms(path.travel))
        room = self.option_error(dtype, steps) * path.travel + running_sum + path.state_effect + drift
        return room.nan_to_num(0, 0)

    def state_room(self, true: Tensor, dtype: torch.dtype, steps: int) -> Tensor:
        """The same for an entry that isn't followed. Through weight decay, it may depend on those that are."""
        size = true.abs().nan_to_num(0, 0)
        return self.option_error(dtype, steps) * size + ARITHMETIC_ERROR * bool(self.followed) * (size + _rms(size))
