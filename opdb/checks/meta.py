"""The `meta` check: tensors without data give the real call's dtypes, shapes, strides and views."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from opdb.checks.base import Check, variant_axis
from opdb.checks.call import is_writable, operands_for
from opdb.checks.eager import eager_call
from opdb.checks.trial import Trial
from opdb.comparison.structure import leaves
from opdb.model.families import LARGE, Axis, axis
from opdb.model.findings import Finding, Path, describe, unexpected
from opdb.model.op import Op
from opdb.model.raised import Raised
from opdb.model.sample import Sample
from opdb.model.types import Result
from opdb.model.verdicts import Compared, Verdict, reference_refused
from opdb.runtime import torch_private
from opdb.tensors.builder import Operands

Facts = dict[tuple[Path, str], Any]  # maps a tensor's path and a property's name to the property's value

# The aspect that a wrong property is reported under. Any property not listed has the name of its aspect.
_ASPECTS = {
    **{"length": "type", "ragged dim": "ragged-dim", "regular sizes": "shape", "the ragged size of": "ragged-size"},
    **{"conjugate and negative bits": "strides", "the memory of": "aliasing", "storage offset": "aliasing"},
}


def _hints(sizes: Any) -> tuple[int | None, ...]:
    """Return each size as a plain number, or as None if it depends on data that a fake tensor lacks."""
    return tuple(map(torch_private.size_hint, sizes))


@dataclass
class _FactReader:
    """Reads the properties of tensors that a compiler relies on. None stands for an unknown or irrelevant number."""

    operands: list[torch.Tensor]
    with_device: bool

    def facts(self, value: Any, path: Path) -> Iterator[tuple[tuple[Path, str], Any]]:
        """Yield the entries of `Facts` for every tensor in `value`, which is at `path`."""
        if isinstance(value, list | tuple):
            yield (path, "length"), len(value)
            for index, item in enumerate(value):
                yield from self.facts(item, (*path, index))
        elif torch_private.is_jagged(value):
            yield from (((path, name), fact) for name, fact in self._jagged(value))
            for name, part in zip(("values", "offsets", "lengths"), torch_private.jagged_parts(value), strict=False):
                yield from self.facts(part, (*path, name))
        elif isinstance(value, torch.Tensor):
            yield from (((path, name), fact) for name, fact in self._strided(value))
        else:
            yield (path, "type"), "None" if value is None else "a Python value"

    def _jagged(self, tensor: torch.Tensor) -> Iterator[tuple[str, Any]]:
        parts, shape = torch_private.jagged_parts(tensor), torch_private.jagged_shape(tensor)
        yield "type", "jagged"
        yield "ragged dim", parts.ragged_dim
        yield "regular sizes", _hints(size for dim, size in enumerate(shape) if dim != parts.ragged_dim)
        # Tensors can be combined only if their ragged sizes are the same symbol.
        alike = (i for i, other in enumerate(self.operands) if _ragged_size(other) == _ragged_size(tensor))
        yield "the ragged size of", next((f"operand {index}" for index in alike), "no operand")

    def _strided(self, tensor: torch.Tensor) -> Iterator[tuple[str, Any]]:
        shape = _hints(tensor.shape)
        yield "type", "dense"
        yield "dtype", tensor.dtype
        if self.with_device:
            yield "device", tensor.device.type
        yield "shape", shape
        if 0 in shape:
            return
        yield "strides", tuple(None if n == 1 else step for n, step in zip(shape, _hints(tensor.stride()), strict=True))
        yield "conjugate and negative bits", (tensor.is_conj(), tensor.is_neg())
        shared = [index for index, other in enumerate(self.operands) if _storage(other) == _storage(tensor)]
        yield "the memory of", f"operand {shared[0]}" if shared else "no operand"
        if shared:
            yield "storage offset", torch_private.size_hint(tensor.storage_offset())


def _ragged_size(tensor: torch.Tensor) -> str | None:
    """Return the symbol of a jagged tensor's ragged size, such as "j1", or None for a dense tensor."""
    if not torch_private.is_jagged(tensor):
        return None
    return str(torch_private.jagged_shape(tensor)[torch_private.jagged_parts(tensor).ragged_dim])


def _storage(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors whose elements are in the same storage."""
    is_jagged = torch_private.is_jagged(tensor)
    return torch_private.storage_identity(torch_private.jagged_parts(tensor).values if is_jagged else tensor)


def _facts(trial: Trial, operands: Operands) -> Facts:
    """Call the op, and return the facts of its result and of its jagged operands.

    The operands count because making them fake can go wrong too: a view has to stay a view of a similar base.
    """
    is_meta = trial.sample.check_picks["tensors"] == "meta"
    reader = _FactReader(leaves(operands.tensors), with_device=not is_meta)
    facts: Facts = {}
    for index, operand in enumerate(reader.operands):
        if torch_private.is_jagged(operand):
            facts.update(reader.facts(operand, ("operand", index)))
            facts.update(reader.facts(torch_private.view_base(operand), ("operand", index, "base")))
    facts.update(reader.facts(trial.call(operands), ("target" if trial.written else "result",)))
    return facts


def _converted(value: Result, convert: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_converted(item, convert) for item in value])
    return convert(value) if isinstance(value, torch.Tensor) else value


def _dataless_facts(trial: Trial, like: Result) -> Facts:
    """Return the facts of a call on meta, fake or symbolic tensors. `like` gives the shape of an `out=` argument."""
    kind = trial.sample.check_picks["tensors"]
    if kind == "meta":
        trial = replace(trial, device="meta")
        return _facts(trial, operands_for(trial, _converted(like, lambda each: each.to("meta")), separate=True))
    real, mode = operands_for(trial, like, separate=True), torch_private.fake_mode()
    args, values, tensors = _converted(
        [real.args, list(real.kwargs.values()), real.tensors],
        lambda tensor: mode.from_tensor(tensor, static_shapes=kind == "fake"),
    )
    with mode, torch_private.python_dispatcher() if kind == "symbolic" else nullcontext():
        return _facts(trial, Operands(args, dict(zip(real.kwargs, values, strict=True)), tensors=tensors))


def _agree(got: Result, real: Result) -> bool:
    """Return whether two facts are equal, where None matches anything."""
    if isinstance(got, tuple) and isinstance(real, tuple):
        return len(got) == len(real) and all(map(_agree, got, real))
    return got is None or real is None or got == real


def _mismatch(kind: str, path: Path, name: str, got: Result, real: Result) -> Finding:
    message = f"on {kind} tensors, {describe(path)} has {name} {got}; the real one: {real}"
    facts: dict[str, Any] = {"path": path, "attribute": name, "got": str(got), "expected": str(real)}
    return Finding("wrong-metadata", message, aspect=_ASPECTS.get(name, name), **facts)


def check_meta(trial: Trial) -> Verdict:
    """Call the op on real tensors and on tensors without data, and report the first difference in each aspect."""
    like, refused = trial.reference_result() if trial.variant == "out" else (None, None)
    if not refused:
        real, refused = trial.attempt(lambda: _facts(trial, operands_for(trial, like, separate=True)))
    if refused:  # a wrong refusal would have been reported by the eager check already
        return reference_refused(Raised.of(refused))
    kind = trial.sample.check_picks["tensors"]
    got, error = trial.attempt(lambda: _dataless_facts(trial, like))
    if error is not None:
        return trial.report(Compared([unexpected(error, f"on {kind} tensors, ")]), error)
    # A fact that only one side has follows from an earlier one that differs, or from a size that depends on data.
    wrong = [
        _mismatch(kind, key[0], key[1], got[key], real[key])
        for key in real
        if key in got and not _agree(got[key], real[key])
    ]
    firsts = {finding.aspect: finding for finding in reversed(wrong)}
    return trial.report(Compared([finding for finding in wrong if firsts[finding.aspect] is finding]))


def _accepts(sample: Sample) -> bool:
    # A list that mixes devices has no counterpart on the one meta device.
    return is_writable(sample) and not (sample.check_picks["tensors"] == "meta" and "mixed-devices" in sample.tags)


def _axes(op: Op) -> tuple[Axis, ...]:
    # Unlike meta tensors, fake ones have a device, and a symbol as their ragged size. In symbolic ones, every size is a
    # symbol.
    return variant_axis(op, "functional", "inplace", "out"), axis("tensors", "meta", "fake", "symbolic")


META: Check = Check(
    "meta",
    check_meta,
    axes=_axes,
    accepts=_accepts,
    without=frozenset({LARGE}),
    builds_on=eager_call,
    telling_axis="tensors",
    traces=True,
)
