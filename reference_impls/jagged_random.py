"""Random ops on jagged tensors, and what can be said about one draw.

Each statistic is reported as its ideal value while it is within a bound that a correct generator exceeds with a
chance below `FALSE_ALARM`. The bounds hold for any number of elements: none relies on a limit theorem.
"""

import math
from typing import Any

import torch
from torch import Tensor

from reference_impls.components import Components

FALSE_ALARM = 1e-11  # per statistic; a sample has fewer than 100, counting those of the reference's own draws
_SURPRISE = math.log(2 / FALSE_ALARM)
_REPEATED = 64  # so many fair coin flips coincide with a chance of 5e-20


def _elements(x: Components) -> Tensor:
    return torch.cat([c.detach().flatten() for c in x]).cpu()


def _reals(x: Components) -> Tensor:
    elements = _elements(x)
    return (torch.view_as_real(elements).flatten() if elements.is_complex() else elements).double()


def _eps(x: Components) -> float:
    return torch.finfo(x[0].dtype).eps if x[0].is_floating_point() or x[0].is_complex() else 0.0


def _mean_near(terms: Tensor, ideal: float, bound: float) -> float:
    mean = terms.mean().item() if terms.numel() else ideal
    return ideal if abs(mean - ideal) <= bound else mean


def _bounded_mean(terms: Tensor, ideal: float, width: float, rounding: float = 0.0) -> float:
    """For independent terms in a range so wide (Hoeffding's inequality)."""
    return _mean_near(terms, ideal, width * (math.sqrt(_SURPRISE / (2 * max(terms.numel(), 1))) + rounding))


def _repeats(x: Components) -> int:
    """Components that begin as an earlier one does, as they would if each restarted the generator."""
    starts = [tuple(c.detach().flatten()[:_REPEATED].tolist()) for c in x if c.numel() >= _REPEATED]
    return len(starts) - len(set(starts))


def _flat_statistics(draws: Tensor, low: float, high: float, variance: float, rounding: float) -> dict[str, Any]:
    middle, width = (low + high) / 2, high - low
    return {
        "mean": _bounded_mean(draws, middle, width, rounding),
        "variance": _bounded_mean((draws - middle) ** 2, variance, width**2 / 4, 4 * rounding),
    }


def uniform_statistics(result: Components, *_: object, **__: object) -> dict[str, Any]:
    draws = _reals(result)
    return {
        "elements outside [0, 1)": int((~((draws >= 0) & (draws < 1))).sum()),
        **_flat_statistics(draws, 0, 1, 1 / 12, _eps(result)),
        "repeated components": _repeats(result),
    }


def integer_statistics(result: Components, _: Components, *bounds: int, **__: object) -> dict[str, Any]:
    low, high = (0, *bounds)[-2:]
    draws, count = _reals(result), high - low
    # The chance that some value never comes up is below count * exp(-draws / count).
    expects_all = draws.numel() > count * (_SURPRISE + math.log(count))
    return {
        "elements outside the range": int((~((draws >= low) & (draws < high) & (draws == draws.round()))).sum()),
        "values never drawn": count - len(draws.unique()) if expects_all else 0,
        **_flat_statistics(draws, low, high - 1, (count**2 - 1) / 12, 0.0),
        "repeated components": _repeats(result) if count > 1 else 0,
    }


def normal_statistics(result: Components, *_: object, **__: object) -> dict[str, Any]:
    draws = _reals(result) * (math.sqrt(2) if result[0].is_complex() else 1)
    share, rounding = _SURPRISE / max(draws.numel(), 1), 4 * _eps(result)
    return {
        "elements beyond 10 deviations": int((~(draws.abs() < 10)).sum()),  # a chance of 2e-23 each
        "mean": _mean_near(draws, 0.0, math.sqrt(2 * share) + rounding),
        "variance": _mean_near(draws**2, 1.0, 2 * math.sqrt(share) + 2 * share + rounding),  # Laurent and Massart
        "share within 1 deviation": _bounded_mean((draws.abs() < 1).double(), math.erf(0.5**0.5), 1, rounding),
        "repeated components": _repeats(result),
    }


def _scale(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError("p is a probability")
    return 0.0 if p == 1 else 1 / (1 - p)


def masked_scale(x: Components, mask: Components, scale: float) -> Components:
    if mask.ragged_dim != x.ragged_dim or [c.shape for c in mask] != [c.shape for c in x]:
        raise ValueError("the mask has another shape")
    return x.like(c * kept.to(c.device) * scale for c, kept in zip(x, mask, strict=True))


def native_dropout(x: Components, p: float, train: bool) -> tuple[Components, Components]:
    p = p if train else 0.0
    mask = x.like(torch.rand(c.shape, dtype=torch.float64).to(c.device) >= p for c in x)
    return masked_scale(x, mask, _scale(p)), mask


def dropout(x: Components, p: float, training: bool) -> Components:
    return native_dropout(x, p, training)[0]


def replay_dropout(result: Components, x: Components, p: float, training: bool) -> Components:
    """Drops the elements that `result` dropped. No element of `x` may be 0."""
    return masked_scale(x, x.like(c != 0 for c in result), _scale(p) if training else 1.0)


def _repeated_masks(dropped: Components, x: Components, p: float) -> int:
    """Components whose first elements are dropped as an earlier one's are, as if each restarted the generator."""
    if not 0 < (alike := p**2 + (1 - p) ** 2) < 1:  # the chance that two elements meet the same fate
        return 0
    count = math.ceil((_SURPRISE + 2 * math.log(len(x))) / -math.log(alike))
    firsts = [(d.flatten()[:count], c.detach().flatten()[:count]) for d, c in zip(dropped, x, strict=True)]
    masks = [tuple(d.tolist()) for d, c in firsts if len(c) == count and ((c != 0) & c.isfinite()).all()]
    return len(masks) - len(set(masks))


def dropout_statistics(result: Components, x: Components, p: float, training: bool) -> dict[str, Any]:
    p = p if training else 0.0
    dropped = x.like(c == 0 for c in result)
    telling = _elements(dropped)[(_elements(x) != 0) & _elements(x).isfinite()]
    return {
        "kept": x.like(torch.where(d, c * _scale(p), r) for d, c, r in zip(dropped, x, result, strict=True)),
        "share dropped": _bounded_mean(telling.double(), p, 1 if 0 < p < 1 else 0),
        "repeated components": _repeated_masks(dropped, x, p),
    }


def replay_native_dropout(result: list[Components], x: Components, p: float, train: bool) -> list[Components]:
    return [replay_dropout(result[0], x, p, train), result[1]]


def native_dropout_statistics(result: list[Components], x: Components, p: float, train: bool) -> dict[str, Any]:
    output, mask = result
    disagreeing = int(((_elements(output) != 0) != _elements(mask)).sum())
    return {**dropout_statistics(output, x, p, train), "elements that the mask gets wrong": disagreeing}
