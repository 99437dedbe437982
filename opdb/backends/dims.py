"""Reads a declared shape, such as "*q H D/2", and computes its sizes."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import cache
from typing import Any

from opdb.runtime.errors import UsageError

_RAGGED = re.compile(r"\*([^\W\d]\w*)?")
_BRACKETED = re.compile(r"\[(.*)\]|\(([^()]*)\)")
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_LONGEST_DIM = 100  # characters


def is_ragged(dim: str) -> bool:
    """Whether a dim is "*", or a named set of lengths such as "*q"."""
    return _RAGGED.fullmatch(dim) is not None


@cache
def _tree(dim: str) -> ast.expr:
    return ast.Name(dim) if dim.isidentifier() else ast.parse(dim, mode="eval").body


def _is_arithmetic(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return type(node.op) in _OPERATORS and _is_arithmetic(node.left) and _is_arithmetic(node.right)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Constant) and type(node.value) is int)


def is_size(dim: str) -> bool:
    """Whether a dim is a name, a whole number, or arithmetic on those."""
    try:
        return len(dim) <= _LONGEST_DIM and _is_arithmetic(_tree(dim))
    except (SyntaxError, ValueError):
        return False


def dims_of(what: str, shape: object) -> tuple[str, ...]:
    """Split a declared shape into its dims, or raise `UsageError`. `what` names its owner in the message."""
    if not isinstance(shape, str):
        raise UsageError(f'the shape of {what} is a string, such as "* C", not {shape!r}')
    bracketed = _BRACKETED.fullmatch(shape.strip())
    dims = tuple((bracketed[1] or bracketed[2] or "" if bracketed else shape).replace(",", " ").split())
    for position, dim in enumerate(dims):
        if is_ragged(dim) and position:
            raise UsageError(
                f'the shape of {what}, {shape!r}, has "{dim}" after its first dim; only that can be ragged,'
                ' and a product is written without spaces, as "H*D"'
            )
        if not (is_ragged(dim) or is_size(dim)):
            raise UsageError(
                f'{dim!r} in the shape of {what}, {shape!r}, is no name, number, "*" or arithmetic such as "H*D/2+1"'
            )
    return dims


def names_in(dims: Iterable[str]) -> list[str]:
    """Return the names of the sizes in these dims, in order and each once."""

    def names(node: ast.expr) -> list[str]:
        if isinstance(node, ast.BinOp):
            return [*names(node.left), *names(node.right)]
        return [node.id] if isinstance(node, ast.Name) else []

    return list(dict.fromkeys(name for dim in dims if not is_ragged(dim) for name in names(_tree(dim))))


def _value(node: Any, sizes: Mapping[str, int | Fraction]) -> Fraction:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_value(node.left, sizes), _value(node.right, sizes))
    return Fraction(sizes[node.id] if isinstance(node, ast.Name) else node.value)


def size_of(dim: str, sizes: Mapping[str, int]) -> int | None:
    """Return the size of a dim that isn't ragged, or None if it is a fraction or negative, as "D/2" is for an odd D."""
    if dim in sizes:
        return sizes[dim]
    try:
        value = _value(_tree(dim), sizes)
    except ZeroDivisionError:
        return None
    return int(value) if value.denominator == 1 and value >= 0 else None


def solved(dim: str, size: int, sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the one name in `dim` that `sizes` lacks, with the value that gives `dim` this size.

    For "D/2" and 3 that is `{"D": 6}`. The result is empty if several names are lacking, or if `dim` isn't linear in
    the one that is.
    """
    lacking = [name for name in names_in([dim]) if name not in sizes]
    if len(lacking) != 1:
        return {}
    try:
        at_one, at_two = (_value(_tree(dim), {**sizes, lacking[0]: value}) for value in (1, 2))
        found = {lacking[0]: int(1 + (size - at_one) / (at_two - at_one))}
    except ZeroDivisionError:
        return {}
    return found if size_of(dim, {**sizes, **found}) == size else {}
