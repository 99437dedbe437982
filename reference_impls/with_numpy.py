"""Dense functions whose arithmetic is NumPy's: an opinion that shares no code with torch's kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Function = Callable[..., Any]


def _array(argument: Any) -> Any:
    return argument.numpy(force=True) if isinstance(argument, torch.Tensor) else argument


def on_tensors(function: Function) -> Function:
    def wrapped(*args: Any, **kwargs: Any) -> torch.Tensor:
        for name, arg in kwargs.items():
            kwargs[name] = _array(arg)
        return torch.from_numpy(np.asarray(function(*map(_array, args), **kwargs)))

    return wrapped


def add(a: NDArray, b: NDArray, alpha: complex = 1) -> NDArray:
    return a + alpha * b


def sub(a: NDArray, b: NDArray, alpha: complex = 1) -> NDArray:
    return a - alpha * b


def addcmul(a: NDArray, b: NDArray, c: NDArray, value: complex = 1) -> NDArray:
    return a + value * b * c


def addcdiv(a: NDArray, b: NDArray, c: NDArray, value: complex = 1) -> NDArray:
    return a + value * b / c


def frac(x: NDArray) -> NDArray:
    return x - np.trunc(x)


def sigmoid(x: NDArray) -> NDArray:
    return 1 / (1 + np.exp(-x))


def rsqrt(x: NDArray) -> NDArray:
    return 1 / np.sqrt(x)


def reciprocal(x: NDArray) -> NDArray:
    return 1 / x


def sign(x: NDArray) -> NDArray:
    """Torch gives 0 for NaN, where NumPy's own gives NaN."""
    return (x > 0).astype(x.dtype) - (x < 0)


def norm(x: NDArray, ord: float = 2, dtype: object = None) -> NDArray:
    return np.asarray(np.linalg.norm(x.ravel(), ord))


erf = np.vectorize(math.erf, otypes=[float])
erfc = np.vectorize(math.erfc, otypes=[float])


def reduction(function: Function) -> Function:
    """A NumPy reduction under torch's argument names. The operands are wide already, so `dtype` can go."""

    def reduce(x: NDArray, dim: Any = None, keepdim: bool = False, dtype: object = None) -> NDArray:
        return function(x, axis=tuple(dim) if isinstance(dim, list) else dim, keepdims=keepdim)

    return on_tensors(reduce)
