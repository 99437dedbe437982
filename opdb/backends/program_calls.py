"""Lets the watch compute the right result of a program's own call of a kernel that was declared with `define`.

Unlike a sample, such a call may pass its arguments in any way, and may not fit the declared shapes.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from opdb.backends import signatures
from opdb.backends.declared import Declaration
from opdb.backends.dims import names_in, size_of, solved
from opdb.backends.placing import Longest, Named, Offsets, Size
from opdb.backends.shapes import BATCH, ragged_dim
from opdb.model.op import DeclaredKernel
from opdb.model.recipes import by_argument
from opdb.runtime.dtypes import category
from opdb.runtime.errors import Unchecked
from reference_impls.components import Components


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a is b or (a.shape == b.shape and torch.equal(a.cpu(), b.cpu().to(a.dtype)))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | tuple) and a == b)


class ProgramCalls:
    """Computes the right results of a program's calls. One that doesn't fit the declaration raises `Unchecked`."""

    def __init__(self, declaration: Declaration) -> None:
        self.declaration, self.shapes = declaration, declaration.shapes
        self.signature = signatures.signature_of(declaration.kernel)

    def _by_parameter(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
        """Return the given arguments by the names of their parameters, whether they went by position or keyword."""
        if self.signature is None:
            return dict(by_argument(args, kwargs))
        try:
            arguments = self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise Unchecked(f"the call doesn't fit the kernel's signature: {error}") from None
        flat: dict[int | str, Any] = {}
        for name, value in arguments.items():
            kind = self.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                flat.update(enumerate(value))
            else:
                flat.update(value if kind is inspect.Parameter.VAR_KEYWORD else {name: value})
        return flat

    @cached_property
    def _roles(self) -> dict[int | str, Any]:
        return self._by_parameter(*self.declaration.for_kernel)

    @cached_property
    def _defaults(self) -> dict[int | str, Any]:
        parameters = self.signature.parameters.values() if self.signature else ()
        return {each.name: each.default for each in parameters if each.default is not each.empty}

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Named:
        """Return the value of each role in a call, such as an operand or the offsets."""
        given = self._defaults | self._by_parameter(args, kwargs)
        for key in given.keys() - self._roles.keys():
            if key not in self._defaults or not _is_same(given[key], self._defaults[key]):
                raise Unchecked(f"the call sets the argument {key!r}, which the declaration doesn't vary")
        named: Named = {}
        for key, role in self._roles.items():
            if key not in given and role not in self.shapes.presence:
                raise Unchecked(f"the call leaves out {role}")
            if not _is_same(named.setdefault(role, given.get(key)), given.get(key)):
                raise Unchecked(f"the call gives two different values for {role}")
        return named

    def _check_kinds(self, named: Named) -> None:
        """Check each operand's type, rank and kind of dtype. Any float will do, as a reference also gets float64."""
        for name, declared in self.shapes.operands.items():
            value, dims = named[name], self.shapes.dims[name]
            if value is None and declared.optional:
                continue
            is_jagged = ragged_dim(dims) is not None and not self.shapes.packed
            if is_jagged and not (isinstance(value, Components) and value and value.ragged_dim == 1):
                raise Unchecked(f"{name} is declared as a jagged tensor that is ragged in dim 1, and isn't one")
            tensor = value[0] if is_jagged else value
            if not isinstance(tensor, torch.Tensor) or tensor.is_nested or tensor.dim() != len(dims):
                raise Unchecked(f'{name} is declared as a tensor of shape "{declared.shape}", and isn\'t one')
            if declared.dtype is not None and category(tensor.dtype) != category(getattr(torch, declared.dtype)):
                raise Unchecked(f"{name} is declared in {declared.dtype}, and is in {tensor.dtype}")

    def _check_offsets(self, named: Named) -> None:
        for role, offsets in named.items():
            if not isinstance(role, Offsets):
                continue
            is_vector = isinstance(offsets, torch.Tensor) and offsets.dim() == 1 and category(offsets.dtype) == "int"
            if not is_vector or len(offsets) < 2 or offsets[0] != 0 or (offsets.diff() < 0).any():
                raise Unchecked(f"{role} isn't a tensor of offsets that rise from 0")

    def _inner_sizes(self, named: Named) -> Iterator[tuple[str, str, int]]:
        """Yield the operand, the dim and its size, for all dims but those that run over the sequences."""
        for name, dims in self.shapes.dims.items():
            if named[name] is not None:
                shape = (named[name][0] if isinstance(named[name], Components) else named[name]).shape
                pairs = list(zip(dims, shape, strict=True))[self.shapes.has_sequences(dims) :]
                yield from ((name, dim, size) for dim, size in pairs)

    def _check_sizes(self, named: Named) -> None:
        found = sorted(self._inner_sizes(named), key=lambda each: not each[1].isidentifier())
        sizes = {role.name: value for role, value in named.items() if isinstance(role, Size)}
        for _ in self.shapes.sizes:  # each round may settle a size that the next one needs
            for _, dim, size in found:
                sizes |= solved(dim, size, sizes)
        for name, dim, size in found:
            unknown = [each for each in names_in([dim]) if each not in sizes]
            # Several sizes that only ever appear together, as in "H*D", may be anything.
            if len(unknown) == 1 or (not unknown and size_of(dim, sizes) != size):
                raise Unchecked(f'{name} has the size {size} for "{dim}", which doesn\'t fit the declared shapes')

    def _check_sequences(self, named: Named) -> None:
        shapes, lengths = self.shapes, self.declaration.lengths(named)
        counts = {len(each) for ragged, each in lengths.items() if not shapes.packed or Offsets(ragged) in named}
        for name, dims in shapes.dims.items():
            value, ragged = named[name], ragged_dim(dims)
            if value is not None and shapes.is_batched(dims):
                counts.add(len(value))
            elif value is not None and ragged is not None:
                fits = len(value) == sum(lengths[ragged]) if shapes.packed else value.lengths == lengths[ragged]
                if not fits:
                    raise Unchecked(f'{name} doesn\'t have the rows of the lengths "{ragged}"')
        if len(counts) > 1 or 0 in counts:
            raise Unchecked(f'the operands have {sorted(counts)} sequences, where "{BATCH}" is one number above 0')
        for ragged, each in lengths.items():
            longest = named.get(Longest(ragged))
            if Offsets(ragged) in named and longest is not None and longest < max(each):
                raise Unchecked(f"{Longest(ragged)} is {longest}, but a sequence has {max(each)} rows")

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        named = self._named(args, kwargs)
        for check in (self._check_kinds, self._check_offsets, self._check_sizes, self._check_sequences):
            check(named)
        return self.declaration.compute(named)

    def written(self, *args: Any, **kwargs: Any) -> list[Any]:
        named = self._named(args, kwargs)
        return [named[name] for name in self.shapes.written if named[name] is not None]

    def scratch(self, *args: Any, **kwargs: Any) -> list[Any]:
        named = self._named(args, kwargs)
        return [named[name] for name, each in self.shapes.operands.items() if each.scratch and named[name] is not None]


def declared_kernel(declaration: Declaration) -> DeclaredKernel:
    calls = ProgramCalls(declaration)
    return DeclaredKernel(declaration.kernel, calls.reference, calls.written, calls.scratch)
