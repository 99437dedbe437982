"""Builds the reference of an op that is declared by its shapes.

The author's reference usually takes one sequence, where the kernel takes a batch. So the kernel's arguments are split
into sequences, the author's reference is called on each, and the results are joined as the kernel returns them.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch

from opdb.backends.conventions import EMPTY
from opdb.backends.placing import Longest, Named, Offsets, placing
from opdb.backends.shape_samples import empty_tag, family_of, simplest_lengths
from opdb.backends.shapes import Dims, Shapes, lengths_axis_name, ragged_dim
from opdb.backends.untested import check_every_parameter_is_set
from opdb.checks.answers import REFUSALS
from opdb.comparison.structure import leaves, map_tensors
from opdb.model.families import Family
from opdb.model.op import Function
from opdb.model.raised import Raised
from opdb.runtime import devices
from opdb.runtime.dtypes import is_float8
from opdb.runtime.errors import UsageError
from opdb.tensors.builder import Builder
from reference_impls.components import Components
from reference_impls.conventions import in_dtype

Lengths = dict[str, list[int]]  # the sequences' lengths, by ragged dim, such as "*" or "*q"


def _saving_copies() -> torch.autograd.graph.saved_tensors_hooks:
    """Let a reference overwrite a tensor that autograd has saved, as it does when it reads a state and updates it."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor)


@dataclass(eq=False)
class Declaration:
    """A kernel, its author's reference, and the shapes that both take."""

    name: str
    shapes: Shapes
    kernel: Function
    authors_reference: Function
    conventions: Mapping[str, Any]

    def __post_init__(self) -> None:
        shapes, kernel, reference = self.shapes, f"the kernel of {self.name}", f"the reference of {self.name}"
        self.for_kernel = placing(kernel, self.kernel, shapes, packed=shapes.packed)
        advice = " To try several, add the parameter to options, or to operands if it is a tensor."
        check_every_parameter_is_set(
            kernel, self.kernel, [self.for_kernel], [*shapes.operands, *shapes.options], advice
        )
        takes_offsets = shapes.whole_batch and bool(shapes.ragged)
        self._for_reference = placing(reference, self.authors_reference, shapes, packed=takes_offsets)
        known = set(self.for_kernel.roles.values())
        has_lengths = [each for each in shapes.ragged if not shapes.packed or Offsets(each) in known]
        known |= {role(each) for each in has_lengths for role in (Offsets, Longest)}
        if lacking := [role for role in self._for_reference.roles.values() if role not in known]:
            raise UsageError(f"{reference} takes {lacking[0]}, which it can only be given if the kernel takes it too")
        self._changed = [name for name, each in shapes.operands.items() if each.written or each.scratch]

    @cached_property
    def family(self) -> Family:
        return family_of(self.shapes, self.for_kernel)

    def _ragged_operands(self, named: Named) -> dict[str, str]:
        """Return the set of lengths of each ragged operand that is given."""
        sets = {name: ragged_dim(dims) for name, dims in self.shapes.dims.items() if named[name] is not None}
        return {name: ragged for name, ragged in sets.items() if ragged is not None}

    def lengths(self, named: Named) -> Lengths:
        """Return the lengths in the kernel's arguments. Where it gets no offsets, the rows count as one sequence."""

        def of(operand: Any, offsets: torch.Tensor | None) -> list[int]:
            if not self.shapes.packed:
                return list(map(len, operand))
            return [len(operand)] if offsets is None else offsets.diff().tolist()

        firsts = {ragged: name for name, ragged in reversed(self._ragged_operands(named).items())}
        return {ragged: of(named[name], named.get(Offsets(ragged))) for ragged, name in firsts.items()}

    def _parts(self, value: Any, dims: Dims, lengths: Lengths) -> Sequence[torch.Tensor]:
        """Split an operand into one part for each call of the author's reference."""
        ragged = ragged_dim(dims)
        if not self.shapes.per_sequence:
            return [torch.cat(list(value)) if ragged and not self.shapes.packed else value]
        if ragged is None:
            return value.unbind()
        return value.split(lengths[ragged]) if self.shapes.packed else value

    def _joined(self, parts: Sequence[torch.Tensor], dims: Dims, lengths: Lengths) -> Any:
        """Join the parts from the calls of the author's reference into one tensor, in the kernel's form."""
        ragged = ragged_dim(dims)
        if ragged and not self.shapes.packed:
            return Components(parts if self.shapes.per_sequence else parts[0].split(lengths[ragged]))
        if not (self.shapes.per_sequence and self.shapes.has_sequences(dims)):
            return parts[-1]
        return torch.cat(list(parts)) if ragged else torch.stack(list(parts))

    def _calls(self, named: Named, lengths: Lengths) -> list[Named]:
        """Return the arguments for each call of the author's reference, with copies of what it may write."""
        shared, split = dict(named), {}
        for name, declared in self.shapes.operands.items():
            value, dims, is_changed = named[name], self.shapes.dims[name], name in self._changed
            if value is None:
                continue
            value = value if declared.grad else map_tensors(torch.Tensor.detach, value)
            if self.shapes.has_sequences(dims):
                split[name] = [part.clone() if is_changed else part for part in self._parts(value, dims, lengths)]
            else:
                shared[name] = value.clone() if is_changed else value
        if self.shapes.whole_batch:
            for name, ragged in self._ragged_operands(named).items():
                offsets = list(accumulate(lengths[ragged], initial=0))
                shared.setdefault(Offsets(ragged), torch.tensor(offsets, device=split[name][0].device))
                shared.setdefault(Longest(ragged), max(lengths[ragged]))
        rows = zip(*split.values(), strict=True)
        return [shared | dict(zip(split, parts, strict=True)) for parts in rows] if split else [shared]

    def _called(self, named: Named) -> list[Any]:
        """Call the author's reference once, and return its results as a list."""
        args, kwargs = self._for_reference.filled(named)
        with _saving_copies() if self._changed else nullcontext():
            result = self.authors_reference(*args, **kwargs)
        if not self.shapes.results and all(any(each is named[n] for n in self._changed) for each in leaves(result)):
            return []  # an in-place method returns its operand, which is no further result
        results = list(result) if self.shapes.is_several and isinstance(result, list | tuple) else [result]
        # A result may be a state that all sequences share, which the next call will write again.
        return map_tensors(torch.clone, results) if self._changed else results

    def _results_of(self, named: Named) -> list[torch.Tensor]:
        """Return the results of one call of the author's reference, which may be for an empty sequence.

        The reference needn't take an empty sequence if the answer is known: it has no rows, or is the value of the
        "empty" convention. The reference is then called on one made-up row, only to learn the results' shapes and
        dtypes.
        """
        rows = {name: ragged for name, ragged in self._ragged_operands(named).items() if not len(named[name])}
        if not rows:
            return self._called(named)
        compared = [*self.shapes.results, *(self.shapes.dims[name] for name in self.shapes.written)]
        has_no_rows = [ragged_dim(dims) in rows.values() for dims in compared]
        if not (all(has_no_rows) or EMPTY in self.conventions):
            return self._called(named)
        padded: Named = {name: map_tensors(torch.clone, named[name]) for name in self._changed}
        padded |= {name: torch.cat([named[name], self._row(name, named[name])]) for name in rows}
        for ragged in set(rows.values()) if self.shapes.whole_batch else ():
            offsets = named[Offsets(ragged)]
            padded |= {Offsets(ragged): torch.cat([offsets[:-1], offsets[-1:] + 1]), Longest(ragged): 1}
        return [
            like[:0]
            if is_empty
            else like.masked_fill(like.new_ones((), dtype=torch.bool), in_dtype(self.conventions[EMPTY], like))
            for like, is_empty in zip(self._called(named | padded), has_no_rows, strict=False)
        ]

    def _row(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """Make up one row for an empty operand, with values in its declared range."""
        declared = self.shapes.operands[name]
        high = 1 if declared.high is None else 0 if isinstance(declared.high, str) else declared.high
        return like.new_full((1, *like.shape[1:]), high if declared.low is None else (declared.low + high) / 2)

    def compute(self, named: Named) -> Any:
        """Return what the kernel should return for these arguments, and write what it should write."""
        shapes, lengths = self.shapes, self.lengths(named)
        calls = self._calls(named, lengths)
        outputs = zip(*map(self._results_of, calls), strict=True)
        results = [self._joined(parts, dims, lengths) for parts, dims in zip(outputs, shapes.results, strict=True)]
        results = map_tensors(lambda each: each.detach() if is_float8(each.dtype) else each, results)
        for name in (name for name in shapes.written if named[name] is not None):
            new = self._joined([call[name] for call in calls], shapes.dims[name], lengths)
            with nullcontext() if shapes.operands[name].grad else torch.no_grad():
                map_tensors(torch.Tensor.copy_, named[name], new)
        return results if shapes.is_several else results[0] if results else None

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the right result of a sample's call. This is the reference that the engine sees."""
        return self.compute(self.for_kernel.named(args, kwargs))

    def _calls_for(self, dtype: str, **picks: str) -> list[Named]:
        """Return the calls of the author's reference for the simplest sample with these picks."""
        sample = self.family.with_labels(picks, dtype)
        assert sample is not None
        built = Builder(sample, for_reference=True).build()
        named = self.for_kernel.named(built.args, built.kwargs)
        return self._calls(named, self.lengths(named))

    def check_reference(self, dtype: str) -> None:
        """Raise unless the author's reference gives the declared shapes on the simplest sample."""
        shapes, first = self.shapes, self._calls_for(dtype)[0]
        given = ", ".join(f"{name} of shape {tuple(first[name].shape)}" for name in shapes.operands)
        # A reference that was written for all sequences at once is the likeliest mistake.
        hint = "; for a reference that takes the whole batch, pass whole_batch=True" * shapes.per_sequence
        try:
            with devices.comparable("cpu"):
                results = self._called(first)
        except Exception as error:
            what = "one sequence" if shapes.per_sequence else "the simplest sample"
            raise UsageError(
                f"the reference of {self.name} raises {Raised.of(error)} on {what}: {given}{hint}"
            ) from error
        sizes = {name: each.options[0].value for name, each in shapes.sizes.items()}
        lengths = simplest_lengths(shapes)
        own = {ragged: each[:1] if shapes.per_sequence else each for ragged, each in lengths.items()}
        got = [tuple(each.shape) if isinstance(each, torch.Tensor) else type(each).__name__ for each in results]
        wanted = [
            shapes.shape(dims, sizes, own)[shapes.per_sequence and shapes.is_batched(dims) :] for dims in shapes.results
        ]
        if got != wanted:
            found, declared = (", ".join(map(str, each)) or "nothing" for each in (got, wanted))
            raise UsageError(
                f"the reference of {self.name} gives {found} for {given}, but result declares {declared}{hint}"
            )

    def refused_empties(self, dtype: str) -> list[str]:
        """Return the tags of the samples with empty sequences that the reference refuses, as a maximum would."""
        if not self.shapes.ragged:
            return []
        probes = {"empty-component": {"lengths": "empty-first"}}
        probes |= {empty_tag(each): {lengths_axis_name(each): "one-empty"} for each in self.shapes.ragged[1:]}
        return [tag for tag, picks in probes.items() if self._refuses(self._calls_for(dtype, **picks))]

    def _refuses(self, calls: list[Named]) -> bool:
        try:
            with devices.comparable("cpu"):
                for call in calls:
                    self._results_of(call)
        except REFUSALS:
            return True
        return False
