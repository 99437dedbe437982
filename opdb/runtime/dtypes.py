"""The twelve dtypes, and their names."""

import torch
from numpy.typing import NDArray

from opdb.runtime.errors import unknown_name

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _NAMES.split()}
INEXACT = tuple(name for name, dtype in DTYPES.items() if dtype.is_floating_point or dtype.is_complex)
FLOATS = tuple(name for name, dtype in DTYPES.items() if dtype.is_floating_point)
REALS = tuple(name for name, dtype in DTYPES.items() if not dtype.is_complex)
INTEGRAL = tuple(name for name in DTYPES if name not in INEXACT)

# No case runs in these, but an operand of a declared op may have one.
_FLOAT8_NAMES = "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
FLOAT8: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _FLOAT8_NAMES.split()}

_NOT_IN_NUMPY = {torch.bfloat16: torch.int16, torch.complex32: torch.int32} | dict.fromkeys(
    FLOAT8.values(), torch.uint8
)

_ALIASES = {
    "float16": "half fp16 f16",
    "bfloat16": "bf16",
    "float32": "float fp32 f32",
    "float64": "double fp64 f64",
    "complex64": "cfloat c64",
    "complex128": "cdouble c128",
    "uint8": "u8",
    "int8": "i8",
    "int16": "short i16",
    "int32": "int i32",
    "int64": "long i64",
}
_SPELLINGS = {name: name for name in DTYPES} | {
    alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()
}


def dtype_name(dtype: str | torch.dtype) -> str:
    """The canonical name for any usual spelling: `torch.float32`, `FP32`, `float`."""
    spelling = str(dtype).strip().lower().removeprefix("torch.")
    if spelling not in _SPELLINGS:
        raise unknown_name("dtype", str(dtype), DTYPES)
    return _SPELLINGS[spelling]


def operand_dtype_name(dtype: str | torch.dtype) -> str:
    """As `dtype_name`, but it also takes the float8 dtypes."""
    spelling = str(dtype).strip().lower().removeprefix("torch.")
    if spelling not in (*FLOAT8, *_SPELLINGS):
        raise unknown_name("dtype", str(dtype), (*DTYPES, *FLOAT8))
    return _SPELLINGS.get(spelling, spelling)


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def carries_gradients(dtype: torch.dtype) -> bool:
    """Whether an output in this dtype gets an output gradient. One in float8 is quantised, as one in int8 is."""
    return is_inexact(dtype) and not is_float8(dtype)


def widest(dtype: torch.dtype) -> torch.dtype:
    """The dtype that true values are computed in. Integers are exact as they are."""
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def category(dtype: torch.dtype) -> str:
    if is_inexact(dtype):
        return "complex" if dtype.is_complex else "float"
    return "bool" if dtype == torch.bool else "int"


def as_bits(tensor: torch.Tensor) -> NDArray:
    """A dense CPU tensor's memory. It is for copying and comparing: a dtype that NumPy lacks comes as integers."""
    stand_in = _NOT_IN_NUMPY.get(tensor.dtype)
    return (tensor if stand_in is None else tensor.view(stand_in)).numpy()


def from_bits(bits: NDArray, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(bits)
    return tensor.view(dtype) if dtype in _NOT_IN_NUMPY else tensor
