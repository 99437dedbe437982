"""An op that is declared by its shapes: how its kernel is called, and its reference for one sequence made whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from opdb.backends import signatures
from opdb.backends.conventions import EMPTY
from opdb.backends.shapes import LONGEST, OFFSETS, RAGGED, Shapes
from opdb.backends.signatures import MAX_SEQLEN, NAMES_OFFSETS, Arguments
from opdb.checks.answers import REFUSALS
from opdb.model.families import Family
from opdb.model.op import Function
from opdb.model.raised import Raised
from opdb.runtime import devices
from opdb.runtime.errors import UsageError
from opdb.tensors.builder import Builder
from reference_impls.components import Components
from reference_impls.conventions import in_dtype


def _placing(what: str, function: Function, shapes: Shapes, *, packed: bool) -> Arguments:
    """The name of what goes to each position and keyword. Operands go by name if the function has them all."""
    operands, options = list(shapes.operands), {name: name for name in shapes.options}
    first = next(name for name in operands if shapes.is_ragged(name))
    after_first = [each for name in operands for each in [name, *[OFFSETS] * (packed and name == first)]]
    if (signature := signatures.signature_of(function)) is None:
        return after_first, options
    others = [name for name in signature.parameters if name not in operands and name not in options]
    offered = {name: OFFSETS for name in others if packed and NAMES_OFFSETS.search(name)}
    has_offsets = bool(offered) or not packed
    offered |= {MAX_SEQLEN: LONGEST} if packed and MAX_SEQLEN in others else {}
    by_name = has_offsets and all(name in signature.parameters for name in operands)
    offered |= {name: name for name in operands if by_name}
    try:
        return signatures.with_offered(
            signature, [] if by_name else operands if has_offsets else after_first, options, offered
        )
    except TypeError as error:
        wanted = [*(name.replace(OFFSETS, "cu_seqlens") for name in after_first), *(f"{name}=" for name in options)]
        raise UsageError(
            f"{what} has the signature {signature}, and would be called with ({', '.join(wanted)}): {error}"
        ) from None


def _filled(placing: Arguments, named: Mapping[str, Any]) -> Arguments:
    return [named[name] for name in placing[0]], {key: named[name] for key, name in placing[1].items()}


@dataclass(eq=False)
class Declaration:
    name: str
    shapes: Shapes
    kernel: Function
    one_sequence: Function
    conventions: Mapping[str, Any]

    def __post_init__(self) -> None:
        self._for_kernel = _placing(f"the kernel of {self.name}", self.kernel, self.shapes, packed=self.shapes.packed)
        self._for_reference = _placing(f"the reference of {self.name}", self.one_sequence, self.shapes, packed=False)

    @cached_property
    def family(self) -> Family:
        return self.shapes.family(lambda named: _filled(self._for_kernel, named))

    def _sequences(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[dict[str, Any]]:
        """The kernel's arguments, as the reference's for each sequence."""
        positions, keywords = self._for_kernel
        named = dict(zip(positions, args, strict=True)) | {keywords[key]: value for key, value in kwargs.items()}
        split = {}
        for name, dims in self.shapes.dims.items():
            if self.shapes.is_ragged(name):
                split[name] = named[name].split(named[OFFSETS].diff().tolist()) if self.shapes.packed else named[name]
            elif self.shapes.is_batched(dims):
                split[name] = named[name].unbind()
        return [named | dict(zip(split, parts, strict=True)) for parts in zip(*split.values(), strict=True)]

    def _called(self, named: dict[str, Any]) -> list[torch.Tensor]:
        args, kwargs = _filled(self._for_reference, named)
        result = self.one_sequence(*args, **kwargs)
        return list(result) if self.shapes.is_several and isinstance(result, list | tuple) else [result]

    def _length(self, named: dict[str, Any]) -> int:
        return len(named[next(filter(self.shapes.is_ragged, self.shapes.dims))])

    def _of_one(self, named: dict[str, Any]) -> list[torch.Tensor]:
        """A reference needn't take an empty sequence where the answer is plain: no rows, or the convention's value."""
        is_ragged = [dims[:1] == (RAGGED,) for dims in self.shapes.results]
        if self._length(named) or not (all(is_ragged) or EMPTY in self.conventions):
            return self._called(named)
        rows = {name: named[name] for name in filter(self.shapes.is_ragged, self.shapes.dims)}
        likes = self._called(named | {name: torch.cat([each, self._row(name, each)]) for name, each in rows.items()})
        return [
            like[:0]
            if has_rows
            else like.masked_fill(like.new_ones((), dtype=torch.bool), in_dtype(self.conventions[EMPTY], like))
            for like, has_rows in zip(likes, is_ragged, strict=True)
        ]

    def _row(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """One that the reference can take."""
        declared = self.shapes.operands[name]
        high = 1 if declared.high is None else 0 if isinstance(declared.high, str) else declared.high
        return like.new_full((1, *like.shape[1:]), high if declared.low is None else (declared.low + high) / 2)

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        outputs = zip(*map(self._of_one, self._sequences(args, kwargs)), strict=True)
        join = torch.cat if self.shapes.packed else Components
        results = [
            join(list(parts)) if dims[:1] == (RAGGED,) else torch.stack(parts)
            for parts, dims in zip(outputs, self.shapes.results, strict=True)
        ]
        return results if self.shapes.is_several else results[0]

    def _sequences_of(self, dtype: str, **picks: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        sample = self.family.with_labels(picks, dtype)
        assert sample is not None
        built = Builder(sample, for_reference=True).build()
        sizes = {each.name: each.options[0].value for each in self.shapes.sizes.values()}
        return self._sequences(built.args, built.kwargs), sizes

    def check_reference(self, dtype: str) -> None:
        """On the simplest sample: it has to give the declared shapes."""
        (first, *_), sizes = self._sequences_of(dtype)
        given = ", ".join(f"{name} of shape {tuple(first[name].shape)}" for name in self.shapes.operands)
        try:
            with devices.comparable("cpu"):
                results = self._called(first)
        except Exception as error:
            raise UsageError(
                f"the reference of {self.name} raises {Raised.of(error)} on one sequence: {given}"
            ) from error
        got = [tuple(each.shape) if isinstance(each, torch.Tensor) else type(each).__name__ for each in results]
        wanted = [
            (self._length(first), *self.shapes.numbers(dims[1:], sizes))
            if dims[:1] == (RAGGED,)
            else self.shapes.numbers(dims, sizes)
            for dims in self.shapes.results
        ]
        if got != wanted:
            found, declared = (", ".join(map(str, each)) for each in (got, wanted))
            raise UsageError(f"the reference of {self.name} gives {found} for {given}, but result declares {declared}")

    def takes_empty_sequences(self, dtype: str) -> bool:
        """A maximum has no answer for one, unless a convention gives it."""
        try:
            with devices.comparable("cpu"):
                self._of_one(self._sequences_of(dtype, lengths="empty-first")[0][0])
        except REFUSALS:
            return False
        return True
