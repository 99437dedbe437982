"""Writes numbers and tensors as Python source."""

import base64
import math
import textwrap
from typing import Any

import torch

from opdb.comparison.compare import raw_bytes
from opdb.scripts.shrink import MOST_LITERALS

_LONGEST_PERIOD = 7
_WIDTH = 100


def literal(value: object) -> str:
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, torch.Tensor):  # the value of an option, such as a learning rate
        return tensor_literal(value.cpu(), str(value.device))
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return "torch.nan" if math.isnan(value) else "-torch.inf" if value < 0 else "torch.inf"
    return f'torch.device("{value}")' if isinstance(value, torch.device) else repr(value)


def _short(value: object, dtype: torch.dtype) -> Any:
    """Return the number with the fewest digits that `dtype` rounds to `value`."""
    if isinstance(value, list):
        return [_short(item, dtype) for item in value]
    if isinstance(value, complex):
        return complex(_short(value.real, dtype.to_real()), _short(value.imag, dtype.to_real()))
    if not isinstance(value, float) or not math.isfinite(value) or dtype == torch.float64:
        return value
    candidates = [float(f"{value:.{digits}g}") for digits in range(1, 10)]
    rounded = torch.tensor(candidates, dtype=torch.float64).to(dtype).tolist()
    return next((short for short, back in zip(candidates, rounded, strict=True) if back == value), value)


def wrapped(source: str) -> str:
    return "\n    ".join(textwrap.wrap(source, _WIDTH, break_long_words=False, break_on_hyphens=False))


def _period(flat: torch.Tensor) -> int | None:
    """Return after how many elements the tensor repeats itself, or None if it has no short period."""
    data = raw_bytes(flat).reshape(len(flat), -1)
    return next((n for n in range(1, _LONGEST_PERIOD + 1) if (data[n:] == data[:-n]).all()), None)


def tensor_literal(tensor: torch.Tensor, device: str = "cpu") -> str:
    """Return source that makes a contiguous tensor with these elements."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    dtype, shape, count = tensor.dtype, tuple(tensor.shape), tensor.numel()
    where = "" if device == "cpu" else f', device="{device}"'
    options = ("" if dtype == torch.float32 else f", dtype={dtype}") + where
    if count == 0:
        return f"torch.empty({shape}{options})"
    flat = tensor.flatten()
    view = "" if len(shape) == 1 else f".view{shape}"
    period = _period(flat) if count > 3 * _LONGEST_PERIOD else None
    if period is not None:
        start = literal(_short(flat[:period].tolist(), dtype))
        return f"torch.tensor({start}{options}).repeat({-(-count // period)})[:{count}]{view}"
    if count <= MOST_LITERALS:
        return wrapped(f"torch.tensor({literal(_short(tensor.tolist(), dtype))}{options})")
    encoded = base64.b64encode(raw_bytes(flat).tobytes()).decode()
    lines = "".join(f'\n    "{encoded[start : start + _WIDTH]}"' for start in range(0, len(encoded), _WIDTH))
    moved = "" if device == "cpu" else f'.to("{device}")'
    return f"torch.frombuffer(bytearray(base64.b64decode({lines}\n)), dtype={dtype}){view}.clone(){moved}"


def list_literal(items: list[str]) -> str:
    if len(items) > 3 and len(set(items)) == 1:
        return f"[{items[0]} for _ in range({len(items)})]"
    if sum(map(len, items)) + 2 * len(items) <= _WIDTH:
        return f"[{', '.join(items)}]"
    return "[\n" + "".join(textwrap.indent(item, "    ") + ",\n" for item in items) + "]"
