"""The numbers that fill an operand."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opdb.model.recipes import Values
from opdb.runtime.dtypes import as_bits, is_float8, is_inexact

Floats = NDArray[np.float64]

KINDS = (
    *("ordinary", "ties", "negative", "zeros", "nan", "inf", "subnormal", "extreme", "big", "large", "offset"),
    *("near-max", "above-root", "below-root", "masked", "heavy-ends", "nan-sequences", "inf-sequences"),
    *("equal", "rising", "squares-overflow", "squares-underflow", "norm-overflows"),
)

# Far enough from zero to cancel most of the mantissa, near enough to leave some.
_OFFSETS = {torch.bfloat16: 24.0, torch.float16: 200.0, torch.float32: 1e4, torch.float64: 1e9}
_FLOAT8_OFFSET = 8.0
# The kinds that change every element of an ordinary draw. The others sprinkle special values over it.
_TRANSFORMS: dict[str, Callable[[Floats, torch.dtype], Floats]] = {
    "ordinary": lambda data, dtype: data,
    "ties": lambda data, dtype: np.rint(data * 2) / 2,
    "negative": lambda data, dtype: -np.abs(data),
    "large": lambda data, dtype: 8000 + np.abs(data) * 2000,  # a few overflow a float16 sum, any of them an exp
    "offset": lambda data, dtype: _OFFSETS.get(dtype, _FLOAT8_OFFSET) + data,
    # A sum or difference of two overflows, a product of two overflows, a product of two underflows.
    "near-max": lambda data, dtype: _around(0.7 * torch.finfo(dtype).max, data),
    "above-root": lambda data, dtype: _around(1.6 * math.sqrt(torch.finfo(dtype).max), data),
    "below-root": lambda data, dtype: _around(0.015 * math.sqrt(torch.finfo(dtype).tiny), data),
    "squares-underflow": lambda data, dtype: _around(_too_small_to_square(dtype), data),
}
_TRANSFORMS["norm-overflows"] = _TRANSFORMS["near-max"]  # its name in the samples that are held to the true value


def _too_small_to_square(dtype: torch.dtype) -> float:
    """Return a normal number whose square rounds to zero. For bfloat16 it does so in float32 too."""
    info = torch.finfo(dtype)
    return max(math.sqrt(info.tiny) * math.sqrt(min(info.eps, torch.finfo(torch.float32).eps)) / 2, 2 * info.tiny)


def _around(size: float, data: Floats) -> Floats:
    return np.copysign(size * (1 + 0.3 * np.sin(7 * data)), data)


def draw(values: Values, kind: str, dtype: torch.dtype, sizes: Sequence[int], seed: tuple[int, ...]) -> torch.Tensor:
    """The elements of tensors with so many `sizes`, end to end, on the CPU."""
    if values.literal is not None:
        count = sum(sizes)
        repeats = -(-count // max(len(values.literal), 1))
        return torch.tensor(values.literal, dtype=dtype).repeat(repeats)[:count]
    sizes = values.segments or sizes
    random, start = _generator(seed, threading.get_ident())
    random.bit_generator.state = start
    if not is_inexact(dtype):
        return _as_tensor(_integers(values, kind, dtype, sizes, random), dtype)
    if not dtype.is_complex:
        return _as_tensor(_floats(values, kind, dtype, sizes, random), dtype)
    real = dtype.to_real()
    return torch.complex(*(_as_tensor(_floats(values, kind, real, sizes, random), real) for _ in range(2)))


@lru_cache(maxsize=64)
def _generator(seed: tuple[int, ...], thread: int) -> tuple[np.random.Generator, Any]:
    """With its first state: going back to that costs a tenth of seeding a new one."""
    random = np.random.default_rng(list(seed))
    return random, random.bit_generator.state


def _as_tensor(data: NDArray, dtype: torch.dtype) -> torch.Tensor:
    if is_float8(dtype):  # most have no infinity, and turn what they can't hold into NaN
        data = np.clip(data, torch.finfo(dtype).min, torch.finfo(dtype).max)
    return torch.from_numpy(data).to(dtype=dtype)


def _floats(values: Values, kind: str, dtype: torch.dtype, sizes: Sequence[int], random: np.random.Generator) -> Floats:
    # Terms of one size round a running sum in the same way at every step, so its error grows with their number.
    if kind == "equal":
        return np.full(sum(sizes), 0.1)
    if kind == "rising":
        return np.concatenate([np.linspace(0.1, 0.7, size) for size in (*sizes, 0)])
    low, high = values.domain or (-4.0, 4.0)
    data = random.uniform(low, high, sum(sizes))
    if values.domain is None:
        data += np.copysign(0.125, data)  # near zero, quotients and their gradients would dwarf everything else
    if kind in _TRANSFORMS:
        return _TRANSFORMS[kind](data, dtype)
    if kind == "squares-overflow":  # the last of several tensors stays ordinary, and must not show the others' overflow
        count = sum(sizes[:-1]) or len(data)
        return np.concatenate([_TRANSFORMS["above-root"](data[:count], dtype), data[count:]])
    if kind == "heavy-ends":  # one ordinary element more or less is lost in the rounding of a long sum
        ends = np.cumsum([size for size in sizes if size], dtype=np.int64)
        data[np.unique([*ends[:-1], *(ends - 1), *[0] * len(ends)]).astype(np.int64)] *= 2000
        return data
    if kind.endswith("-sequences"):  # every second one, whole
        return np.where(np.repeat(np.arange(len(sizes)) % 2, sizes), math.nan if "nan" in kind else -math.inf, data)
    if kind == "masked":
        return _masked(data, sizes)
    return _sprinkle(data, _special_floats(kind, dtype), sizes, random)


def _masked(data: Floats, sizes: Sequence[int]) -> Floats:
    """Each tensor starts with minus infinity: in turn for three quarters of it, and for all but its last elements."""
    start = 0
    for turn, size in enumerate(sizes):
        data[start : start + (max(size - 7, 0) if turn % 2 else size * 3 // 4 - bool(size > 1))] = -math.inf
        start += size
    return data


def _special_floats(kind: str, dtype: torch.dtype) -> Floats:
    info = torch.finfo(dtype)
    specials = {
        "zeros": [0.0, -0.0],
        "nan": [math.nan],
        "inf": [-math.inf, math.inf],
        "subnormal": [info.tiny / 4, -info.tiny / 2, info.tiny * info.eps, info.tiny, info.eps / 8, -info.eps / 64],
        "extreme": [info.min, info.max, info.max / 2, math.sqrt(info.max) * 2, -math.sqrt(info.tiny) / 2],
        "big": [1 / info.eps + 1, 0.5 / info.eps + 0.5, -2 / info.eps, 0.5 - info.eps / 4, 20.5, -17.0, 90.0, -110.0],
    }
    return np.array(specials[kind])


def _integers(
    values: Values, kind: str, dtype: torch.dtype, sizes: Sequence[int], random: np.random.Generator
) -> NDArray[np.int64]:
    least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    low, high = values.domain or (-9, 9)
    low = min(max(math.ceil(low), least), most)
    data = random.integers(low, max(min(math.floor(high), most), low), sum(sizes), endpoint=True)
    if kind == "ties":
        data = np.clip(data, -1, 2)
    elif kind == "negative" and least < 0:
        data = -np.abs(data) - 1
    elif kind in ("large", "offset"):
        data = most - np.abs(data)
    elif kind in ("zeros", "extreme", "big"):
        # Each of the big ones is the first integer that bfloat16, float16, float32 or float64 can't hold.
        big = [sign * (2**bits + 1) for bits in (62, 53, 31, 24, 11, 8, 6) for sign in (1, -1)]
        specials = {"zeros": [0], "extreme": [least, most, least + 1, most - 1], "big": [*big, 1]}[kind]
        data = _sprinkle(data, np.array([each for each in specials if least <= each <= most]), sizes, random)
    if values.divisor:
        data[(data == 0) | (data == -1)] = min(3, most)
    if values.every_third is not None:
        data[1::3] = values.every_third
    return data


def _sprinkle(data: NDArray, specials: NDArray, sizes: Sequence[int], random: np.random.Generator) -> NDArray:
    """Give tensors in turn many special values, a single one, nothing else, and none.

    A reduction tells a lone NaN from none, and a component of nothing but -inf from its own padding.
    """
    start = 0
    for turn, size in enumerate(size for size in sizes if size):
        part = data[start : start + size]
        start += size
        if turn % 4 == 0:
            chosen = random.permutation(size)[: max(size // 2, 1)]
            part[chosen] = specials[random.permutation(len(specials))[np.arange(len(chosen)) % len(specials)]]
        elif turn % 4 == 1:
            part[random.integers(size)] = specials[random.integers(len(specials))]
        elif turn % 4 == 2:
            part[:] = specials[turn // 4 % len(specials)]
    return data


def filler(dtype: torch.dtype, count: int, *, poison: bool, operand: int = 0) -> NDArray:
    """The bits that lie in the memory that belongs to no tensor.

    Poison shows a stray read. A stray write needs finite numbers, since most ops turn NaN into NaN. Those differ
    with the `operand`'s position in its call, or a copy that runs past both ends would write what is there already.
    """
    pattern = _pattern(dtype, poison and is_inexact(dtype))[operand:]
    return pattern[:count].copy() if count <= len(pattern) else np.resize(pattern, count)


@cache
def _pattern(dtype: torch.dtype, poison: bool) -> NDArray:
    if poison:
        return as_bits(torch.full((10_000,), math.nan, dtype=dtype))
    numbers = [-77.7, 0.4, 53.3, -0.6, 2.7] if is_inexact(dtype) else [101, -77, 1, 53, -102]
    return as_bits(torch.tensor([1, 0, 1] if dtype == torch.bool else numbers).to(dtype).repeat(2000))
