"""`operand`, `indices` and `within`: what an author says of an operand beyond its shape."""

import math
from dataclasses import dataclass, replace

import torch

from opdb.backends.dims import is_size
from opdb.runtime.dtypes import INEXACT, operand_dtype_name
from opdb.runtime.errors import UsageError


@dataclass(frozen=True)
class Declared:
    """An operand of a declared op."""

    shape: str
    low: float | None = None
    high: float | str | None = None  # a size such as "V" stands for V - 1
    dtype: str | None = None  # None stands for the dtype that the op is tested in
    ignored: int | None = None  # an index that stands for no element
    grad: bool = True
    written: bool = False
    scratch: bool = False
    optional: bool = False


def operand(
    shape: str | Declared,
    *,
    dtype: str | torch.dtype | None = None,
    grad: bool | None = None,
    written: bool = False,
    scratch: bool = False,
    optional: bool = False,
) -> Declared:
    """Declare an operand of `define` that has its own dtype, is a constant, is written in place or may be None.

    Args:
        shape: The operand's shape, such as "* D/2", or the result of `indices` or `within`.
        dtype: A dtype that the operand keeps, whatever dtype the op is tested in. It may be a float8 dtype.
        grad: Whether the operand gets a gradient. By default a float operand does, unless it is written or is in
            float8. With `written=True` and `grad=True`, gradients also flow back from the operand's new value.
        written: The call updates the operand in place, and so does the reference. The new values are compared.
        scratch: The kernel may overwrite the operand with anything, as a fused loss does to its logits.
        optional: Some samples give both functions None in its place.

    Example:
        >>> operands = {
        ...     "x": "* D",
        ...     "cos": opdb.operand(opdb.within("* D/2", -1, 1), dtype="float32", grad=False),
        ...     "state": opdb.operand("B D", written=True),
        ...     "bias": opdb.operand("D", optional=True),
        ... }
    """
    declared = shape if isinstance(shape, Declared) else Declared(shape)
    flags = {"grad": False if grad is None else grad, "written": written, "scratch": scratch, "optional": optional}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise UsageError(f"{name} takes True or False, not {flag!r}")
    if written and scratch:
        raise UsageError("an operand is either written, and then compared, or scratch, and then not; it can't be both")
    name = declared.dtype if dtype is None else operand_dtype_name(dtype)  # type: ignore[assignment]
    can_have_gradient = name is None or name in INEXACT
    if grad and not can_have_gradient:
        raise UsageError(f"an operand in {name} gets no gradient, so it can't have grad=True")
    has_gradient = can_have_gradient and not written if grad is None else grad
    return replace(declared, dtype=name, grad=has_gradient, written=written, scratch=scratch, optional=optional)


def indices(shape: str, below: int | str, dtype: str | torch.dtype = "int64", ignored: int | None = None) -> Declared:
    """Declare an operand of `define` that holds integers from 0 up to a bound, such as token ids.

    Args:
        shape: The operand's shape, such as "*" for one integer in each row of a sequence.
        below: The bound, which no value reaches. It is a number, or a size such as "V".
        dtype: The operand's integer dtype, which stays the same whatever dtype the op is tested in.
        ignored: An index that stands for no element, such as a loss's -100. Every third element then holds it.

    Example:
        >>> operands = {"ids": opdb.indices("*", below="V", dtype="int32"), "table": "V C"}
    """
    if not (is_size(below) if isinstance(below, str) else type(below) is int and below > 0):
        raise UsageError(f"below takes the name of a size or a number above 0, not {below!r}")
    name = operand_dtype_name(dtype)
    if ignored is not None:
        limits = torch.iinfo(getattr(torch, name)) if "int" in name else None
        if type(ignored) is not int or limits is None or not limits.min <= ignored <= limits.max:
            raise UsageError(f"ignored takes a whole number that {name} can hold, not {ignored!r}")
    return Declared(shape, 0, below if isinstance(below, str) else below - 1, name, ignored)


def within(shape: str, low: float, high: float) -> Declared:
    """Declare an operand of `define` whose values stay in a range, as those of a gate or a decay do.

    Args:
        shape: The operand's shape, such as "* C".
        low: The lower end of the range, a finite number.
        high: The upper end of the range, a finite number.

    Example:
        >>> operands = {"x": "* C", "gate": opdb.within("* C", 0, 1)}
    """
    if not all(isinstance(each, int | float) and math.isfinite(each) for each in (low, high)) or low > high:
        raise UsageError(f"within takes two finite numbers, the lower first, not {low!r} and {high!r}")
    return Declared(shape, low, high)
