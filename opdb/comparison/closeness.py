"""`assert_close`, for results that hold jagged tensors and lists."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from opdb.comparison.structure import Malformed, components_of, describe_kind
from opdb.model.findings import Path, describe
from opdb.model.types import Result
from opdb.runtime import torch_private
from reference_impls.components import Components


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    check_dtype: bool = True,
    check_device: bool = True,
) -> None:
    """Raise `AssertionError` unless two results agree. They may be any nesting of lists, tuples and dicts.

    Jagged tensors are compared component by component. Rows of the buffer that belong to no component don't count,
    and the offsets needn't be the same object. A list of tensors can stand for a jagged tensor. Cached sequence
    lengths are checked, but never filled in.

    The default tolerances are those of `torch.testing.assert_close`, and not those that the checks use.

    Args:
        actual: The result under test.
        expected: What it should be.
        rtol: The relative tolerance. Give both this and `atol`, or neither. The default depends on the dtype.
        atol: The absolute tolerance.
        equal_nan: Whether NaN agrees with NaN. Unlike in torch, it does by default.
        check_dtype: Whether the dtypes have to be the same.
        check_device: Whether the devices have to be the same.

    Example:
        >>> x = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
        >>> opdb.assert_close(x + x, [torch.full((2,), 2.0), torch.full((3,), 2.0)])
    """
    __tracebackhide__ = True
    try:
        pairs = list(_pairs(actual, expected, ("actual",)))
    except Malformed as malformed:
        raise AssertionError(str(malformed)) from None
    for path, got, wanted in pairs:
        try:
            torch.testing.assert_close(
                got,
                wanted,
                rtol=rtol,
                atol=atol,
                equal_nan=equal_nan,
                check_dtype=check_dtype,
                check_device=check_device,
            )
        except AssertionError as error:
            raise AssertionError(f"{describe(path)}: {error}") from None


def _opened(value: Any, path: Path) -> Any:
    if torch_private.is_jagged(value):
        return components_of(value, path)
    return list(value.unbind()) if isinstance(value, torch.Tensor) and value.is_nested else value


def _kind(value: Result) -> str:
    return f"a mapping with the keys {list(value)}" if isinstance(value, Mapping) else describe_kind(value)


def _pairs(actual: Result, expected: Result, path: Path) -> Iterator[tuple[Path, Any, Any]]:
    actual, expected = _opened(actual, path), _opened(expected, ("expected", *path[1:]))
    both = (actual, expected)
    if all(isinstance(each, list | tuple) for each in both) and len(actual) == len(expected):
        if all(isinstance(each, Components) for each in both) and actual.ragged_dim != expected.ragged_dim:
            dims = f"{actual.ragged_dim}, expected {expected.ragged_dim}"
            raise AssertionError(f"{describe(path)} is ragged in dim {dims}")
        word = ("component",) if isinstance(actual, Components) else ()
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            yield from _pairs(*pair, (*path, *word, index))
    elif all(isinstance(each, Mapping) for each in both) and actual.keys() == expected.keys():
        for key in expected:
            yield from _pairs(actual[key], expected[key], (*path, f"[{key!r}]"))
    elif all(isinstance(each, torch.Tensor) for each in both) or all(
        isinstance(each, int | float | complex) for each in both
    ):
        yield path, actual, expected
    elif any(isinstance(each, list | tuple | Mapping | torch.Tensor) for each in both) or actual != expected:
        raise AssertionError(f"{describe(path)} is {describe_kind(actual)}, expected {describe_kind(expected)}")
