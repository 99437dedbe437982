"""Works out which parameter of a declared op's kernel, or of its reference, gets which argument."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opdb.backends import signatures
from opdb.backends.shapes import Shapes, ragged_dim
from opdb.backends.signatures import MAX_SEQLEN, NAMES_OFFSETS, Arguments
from opdb.backends.untested import fixed_keywords, nearest
from opdb.model.op import Function
from opdb.model.recipes import by_argument
from opdb.runtime.errors import UsageError


@dataclass(frozen=True)
class Offsets:
    """Stands for the offsets of a set of lengths."""

    ragged: str

    def __str__(self) -> str:
        return f"cu_seqlens_{self.ragged[1:]}".rstrip("_")


@dataclass(frozen=True)
class Longest:
    """Stands for the longest of a set of lengths."""

    ragged: str

    def __str__(self) -> str:
        return f"{MAX_SEQLEN}_{self.ragged[1:]}".rstrip("_")


@dataclass(frozen=True)
class Size:
    """Stands for the value of a named size."""

    name: str

    def __str__(self) -> str:
        return self.name


Role = str | Offsets | Longest | Size  # a string is the name of an operand or an option
Named = dict[Role, Any]


class Placing(NamedTuple):
    """Says which `Role` each positional and keyword argument of a function has."""

    positions: Sequence[Role]
    keywords: dict[str, Role]

    @property
    def roles(self) -> dict[int | str, Role]:
        return dict(by_argument(*self))

    def filled(self, named: Mapping[Role, Any]) -> Arguments:
        """Return the function's `args` and `kwargs`, given the value of each role."""
        return [named[role] for role in self.positions], {key: named[role] for key, role in self.keywords.items()}

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Named:
        """Return the value of each role, given `args` and `kwargs`. This is the inverse of `filled`."""
        return dict(zip(self.positions, args, strict=True)) | {self.keywords[key]: kwargs[key] for key in kwargs}


def _sets_of_lengths(what: str, parameters: list[str], shapes: Shapes) -> dict[str, str]:
    """Return the ragged dim that each parameter is about, as "*k" for `cu_seqlens_k`. Unclear ones go by order."""
    if len(shapes.ragged) == 1:
        return dict.fromkeys(parameters, shapes.ragged[0])
    named = {
        name: next((each for each in shapes.ragged if each[1:] in re.split("_+", name)), None) for name in parameters
    }
    unnamed = [name for name, ragged in named.items() if ragged is None]
    others = [each for each in shapes.ragged if each not in named.values()]
    if unnamed and len(unnamed) != len(others):
        example = f"{unnamed[0]}_{next(each[1:] for each in shapes.ragged if each[1:])}"
        raise UsageError(
            f"{what} has the parameter {unnamed[0]!r}, but it is unclear which of {', '.join(shapes.ragged)} that is"
            f" about; put the name of the lengths in it, as in {example!r}"
        )
    return {name: ragged or others[unnamed.index(name)] for name, ragged in named.items()}


def _with_offsets(shapes: Shapes, lacking: Sequence[str]) -> list[Role]:
    """Return the operands in order, with the offsets of each ragged dim in `lacking` after its first operand."""
    roles: list[Role] = []
    for name, dims in shapes.dims.items():
        roles.append(name)
        if (ragged := ragged_dim(dims)) and ragged in lacking and Offsets(ragged) not in roles:
            roles.append(Offsets(ragged))
    return roles


def placing(what: str, function: Function, shapes: Shapes, *, packed: bool) -> Placing:
    """Return the function's placing. Operands go by name if it has a parameter for each, and else by position.

    A function that is `packed` has to get the offsets, unless the op is declared for the whole batch.
    """
    operands, options = list(shapes.operands), {name: name for name in shapes.options}
    needed = shapes.ragged if packed and not shapes.whole_batch else []
    if (signature := signatures.signature_of(function)) is None:
        return Placing(_with_offsets(shapes, needed), dict(options))
    others = [name for name in signature.parameters if name not in (*operands, *options, *fixed_keywords(function))]
    offered: dict[str, Role] = {}
    if packed:
        for role, pattern in ((Offsets, NAMES_OFFSETS), (Longest, re.compile(MAX_SEQLEN))):
            sets = _sets_of_lengths(what, list(filter(pattern.search, others)), shapes)
            offered |= {name: role(ragged) for name, ragged in sets.items()}
    lacking = [each for each in needed if Offsets(each) not in offered.values()]
    by_name = not lacking and all(name in signature.parameters for name in operands)
    if by_name:
        offered |= {name: name for name in operands} | {name: Size(name) for name in others if name in shapes.sizes}
    try:
        return Placing(
            *signatures.with_offered(signature, [] if by_name else _with_offsets(shapes, lacking), options, offered)
        )
    except TypeError as error:
        wanted = [*map(str, _with_offsets(shapes, needed)), *(f"{name}=" for name in options)]
        misspelt = [(name, nearest(name, others)) for name in options if name not in signature.parameters]
        hints = "".join(f"; for the option {name!r}, did you mean {near!r}?" for name, near in misspelt[:1] if near)
        raise UsageError(
            f"{what} has the signature {signature}, and would be called with ({', '.join(wanted)}): {error}{hints}"
        ) from None
