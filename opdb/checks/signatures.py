"""Finds the parameters of the torch function that a sample calls, from its Python signature or its ATen schema."""

import inspect
from functools import cache
from typing import NamedTuple

from opdb.model.op import Torch
from opdb.model.recipes import Call, Dense, Jagged, Same, TensorList, operands_in
from opdb.runtime import torch_private


class Parameter(NamedTuple):
    name: str
    by_position: bool  # whether it can be passed in that way
    by_keyword: bool
    defaults_to_none: bool


def _schema_types(argument: object) -> tuple[str, ...]:
    """Return the types that a schema may give to a parameter that takes this argument of a recipe."""
    if isinstance(argument, Dense | Jagged | Same):
        return ("Tensor",)
    if isinstance(argument, TensorList) or operands_in(argument):
        return ("List[Tensor]",)
    if isinstance(argument, list | tuple):
        return "List[int]", "List[number]", *["List[Tensor]"] * (not argument)
    if isinstance(argument, str):
        return ("str",)
    return "number", "int", "float", "bool", "List[int]", *["Tensor"] * (argument is None)


def _of_schema(function: Torch, types: tuple[tuple[str, ...], ...], keywords: frozenset[str]) -> list[Parameter]:
    """Return the parameters of the first ATen overload that takes such arguments, under their names in Python."""
    is_method, is_operator = function.path.startswith("Tensor."), function.path.startswith("ops.aten.")
    name = function.path.split(".")[2] if is_operator else function.resolve().__name__
    for arguments in torch_private.schemas_of(name):
        given, rest = arguments[: len(types)], arguments[len(types) :]
        is_complete = {each.name for each in rest if not each.has_default} <= keywords <= {each.name for each in rest}
        fitting = [each for each, own in zip(given, types, strict=False) if each.type in own and not each.keyword_only]
        if is_complete and len(fitting) == len(types):
            return [
                Parameter(
                    # Torch's functions call a tensor `input` where the schema calls it `self`.
                    "input" if (each.name, each.type) == ("self", "Tensor") and not is_operator else each.name,
                    by_position=not each.keyword_only,
                    by_keyword=not (is_method and each.name == "self"),
                    defaults_to_none=each.has_default and each.default is None,
                )
                for each in arguments
            ]
    return []


@cache
def _parameters(function: Torch, types: tuple[tuple[str, ...], ...], keywords: frozenset[str]) -> list[Parameter]:
    if not inspect.isfunction(function.resolve()):
        return _of_schema(function, types, keywords)
    listed = inspect.signature(function.resolve()).parameters.values()
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in listed):
        return []
    return [
        Parameter(each.name, each.kind != each.KEYWORD_ONLY, each.kind != each.POSITIONAL_ONLY, each.default is None)
        for each in listed
    ]


def parameters_of(function: object, call: Call) -> list[Parameter]:
    """Return the parameters of the overload that `call` selects. There are none if `function` isn't torch's own."""
    if not isinstance(function, Torch) or not function.exists():
        return []
    return _parameters(function, tuple(map(_schema_types, call.args)), frozenset(call.kwargs))
