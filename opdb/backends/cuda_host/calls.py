"""Hands a call with torch's own arguments to the compiled kernels."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opdb.backends.cuda_host.build import Unit, libraries
from opdb.model.types import Number
from opdb.runtime.dtypes import category, dtype_name

IMPORTED_BY_SCRIPTS = True  # it needs the files beside it, so a script can't have a copy

Tensors = Sequence[Tensor]

_UNITS = {"bool": "integers", "int": "integers", "float": "floats", "complex": "complex"}
_KINDS = {bool: 0, int: 1, float: 2, complex: 3}
_RATES = {"adam": ("beta1", "beta2", "weight_decay", "eps"), "adagrad": ("lr_decay", "weight_decay", "eps")}


class _Number(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("kind", "integer")),
        *((name, ctypes.c_double) for name in ("real", "imaginary")),
    )


class _Request(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("op", "overload", "dtype")),
        *((name, ctypes.c_int64) for name in ("lists", "tensors", "numbers")),
        ("addresses", ctypes.POINTER(ctypes.c_void_p)),
        ("sizes", ctypes.POINTER(ctypes.c_int64)),
        ("values", ctypes.POINTER(_Number)),
        ("pointers", ctypes.c_void_p * 3),
    )


def unit_name(op: str, dtype: torch.dtype) -> str:
    namespace, _, name = op.partition(".")
    return name.removesuffix("w") if namespace == "fused" else _UNITS[category(dtype)]


@cache
def _entry(library: Path) -> Any:
    run = ctypes.PyDLL(str(library)).run  # PyDLL keeps the GIL, which is needed since the thread indices are globals
    run.restype = ctypes.c_char_p
    return run


def _number(value: Number) -> _Number:
    return _Number(_KINDS[type(value)], value if isinstance(value, int) else 0, value.real, value.imag)


def _launch(
    unit: Unit,
    name: str,
    overload: str,
    lists: Sequence[Tensors],
    numbers: Sequence[Number] = (),
    elements: Sequence[Tensor | None] = (),
) -> None:
    tensors = [tensor for each in lists for tensor in each]
    request = _Request(
        *(word.encode() for word in (name, overload, dtype_name(tensors[0].dtype))),
        *(len(lists), len(lists[0]), len(numbers)),
        (ctypes.c_void_p * len(tensors))(*[tensor.data_ptr() for tensor in tensors]),
        (ctypes.c_int64 * len(tensors))(*[tensor.numel() for tensor in tensors]),
        (_Number * len(numbers))(*map(_number, numbers)),
        (ctypes.c_void_p * 3)(*[None if each is None else each.data_ptr() for each in elements]),
    )
    [library] = libraries([unit])
    if failure := _entry(library)(ctypes.byref(request)):
        raise RuntimeError(failure.decode(errors="replace"))


def foreach(op: str, cuda: int, in_place: bool, *args: Any, alpha: Number = 1) -> list[Tensor] | None:
    """Run a foreach op's compiled kernel. The call must be one that CUDA would send down the fast path.

    The headers have neither the choice of path nor the checks of the arguments.
    """
    name = op.partition(".")[2]
    lists = [each for each in args if isinstance(each, list) and isinstance(each[0], Tensor)]
    other = next((each for each in args if not any(each is tensors for tensors in lists)), None)
    unit = Unit(unit_name(op, lists[0][0].dtype), cuda)
    numbers, elements = [alpha], []
    if name in ("addcmul", "addcdiv") and not isinstance(other, list | Tensor):
        is_zero_dim = any(tensor.dim() for tensor in lists[0]) and not any(tensor.dim() for tensor in lists[1])
        overload, numbers = "ZeroDim" if is_zero_dim else "Scalar", [1 if other is None else other]
    elif other is None:
        overload = "List"
    elif isinstance(other, Tensor) and other.dim() == 0:
        overload, elements = "Tensor", [other]
    elif isinstance(other, list | Tensor):
        overload, numbers = "ScalarList", other.tolist() if isinstance(other, Tensor) else other
    else:
        overload, numbers = "ScalarAndTensor" if other is args[0] else "Scalar", [other]
    if name == "copy":
        _launch(unit, name, overload, lists[::-1])
        return None
    results = None if in_place else [torch.empty_like(tensor) for tensor in lists[0]]
    _launch(unit, name + "_" * in_place, overload, lists if results is None else [*lists, results], numbers, elements)
    return results


def fused(op: str, cuda: int, *lists: Tensors, lr: float | Tensor, maximize: bool, **options: Any) -> None:
    params, _, state, *_ = lists
    unit = Unit(unit_name(op, params[0].dtype), cuda)
    numbers = [maximize, 1.0 if isinstance(lr, Tensor) else lr, *(options[name] for name in _RATES[unit.name])]
    elements = [lr if isinstance(lr, Tensor) else None, options.get("grad_scale"), options.get("found_inf")]
    overload = "" if state[0].dtype == params[0].dtype else f"{dtype_name(state[0].dtype)}-state"
    _launch(unit, op.partition(".")[2] + "_", overload, [each for each in lists if each], numbers, elements)
