"""Bugs of the foreach ops, and of the dense kernels behind them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from opdb.comparison.compare import ANY_VALUE
from opdb.comparison.structure import map_tensors
from opdb.known.wrong_references import Reference, model
from opdb.model.tags import CHUNK
from opdb.model.types import Argument, Result


@model
def scalar_tensor_is_a_number(right: Reference, tensors: list[Tensor], scalar: Tensor) -> Result:
    return right(tensors, scalar if scalar.requires_grad else scalar.item())


@model
def alpha_is_dropped(right: Reference, tensors: list[Tensor], others: list[Tensor], alpha: Argument = 1) -> Result:
    return right(tensors, others)


@model
def scalar_is_rounded_to_half(right: Reference, tensors: list[Tensor], scalars: object) -> Result:
    each = scalars if isinstance(scalars, list) else [scalars] * len(tensors)
    rounded = [
        torch.tensor(scalar).half().item() if tensor.dtype is torch.float16 else scalar
        for tensor, scalar in zip(tensors, each, strict=True)
    ]
    return right(tensors, rounded)


def _open_where(condition: Callable[[Tensor], Tensor], x: Result, call: Callable[[], Result]) -> Result:
    """An in-place call overwrites `x`, so the condition is asked first, and the result is marked where it lies."""
    masks = map_tensors(condition, x)
    return map_tensors(lambda own, mask: own.masked_fill_(mask, ANY_VALUE), call(), masks)


@model
def wrong_on_the_imaginary_cut(right: Reference, x: Result) -> Result:
    return _open_where(lambda z: (z.real == 0) & (z.imag.abs() > 1), x, lambda: right(x))


@model
def wrong_at_zero_and_nonfinite(right: Reference, x: Result, *args: Argument) -> Result:
    return _open_where(lambda z: (z == 0) | ~z.isfinite(), x, lambda: right(x, *args))


@model
def wrong_where_exp_overflows(right: Reference, x: Result) -> Result:
    # In float32, its square does.
    return _open_where(lambda z: (z.real.abs() > 44) | ~z.isfinite(), x, lambda: right(x))


@model
def wrong_beside_a_rounding_tie(right: Reference, x: Result, *, decimals: int) -> Result:
    def is_near(each: Tensor) -> Tensor:
        scaled = each.double().abs() * 10.0**decimals
        return ~((scaled.frac() - 0.5).abs() > scaled * torch.finfo(torch.bfloat16).eps)

    return _open_where(is_near, x, lambda: right(x, decimals=decimals))


@model
def wrong_at_minus_infinity(right: Reference, x: Result) -> Result:
    result = right(x)
    return _open_where(torch.isneginf, result, lambda: result)


@model
def divisor_is_multiplied_by_one(right: Reference, tensors: list[Tensor], divisors: list[Tensor]) -> Result:
    return right(tensors, [each.masked_fill(each.isinf(), torch.nan) for each in divisors])


@model
def copies_the_real_part(right: Reference, targets: list[Tensor], sources: list[Tensor], *args: Argument) -> Result:
    return right(targets, [source.real for source in sources], *args)


@model
def base_is_cut_to_an_integer(right: Reference, base: float, exponents: list[Tensor]) -> Result:
    return right(int(base), exponents)


@model
def shorter_tensors_are_padded_with_zero(right: Reference, tensors: list[Tensor]) -> Result:
    """Each chunk's maximum goes into a table of zeros, whose rows are as long as the longest tensor needs."""
    chunks = [math.ceil(each.numel() / CHUNK) for each in tensors]
    return [own.clamp_min(0) if count < max(chunks) else own for own, count in zip(right(tensors), chunks, strict=True)]


@model
def wrong_where_the_parts_add_up_to_infinity(right: Reference, x: Result, *args: Argument) -> Result:
    return _open_where(lambda z: (z.real.abs() + z.imag.abs()).isinf(), x, lambda: right(x, *args))


@model
def bound_is_cast_to_uint8(right: Reference, x: Result, bound: Result) -> Result:
    return right(x, map_tensors(Tensor.byte, bound))


@model
def one_sixth_is_float32(right: Reference, x: Result) -> Result:
    sixth = torch.tensor(1 / 6, dtype=torch.float32).item()
    return map_tensors(lambda each: (each + 3).clamp(0, 6) * sixth, x)
