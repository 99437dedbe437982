"""Checks what a call did besides giving its result: changed inputs, stray writes, and results that share memory."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from opdb.comparison.compare import same_bits
from opdb.comparison.structure import Malformed, leaves, to_components
from opdb.comparison.tolerance import Mask
from opdb.model.findings import Finding, describe_argument
from opdb.model.types import Result
from opdb.runtime import torch_private
from opdb.runtime.dtypes import as_bits
from opdb.tensors.builder import Memory, Operands


def _changed(memory: Memory) -> Mask | None:
    """Return a mask of the buffer's elements whose bits have changed since it was built, or None if none has."""
    now, before = as_bits(memory.buffer.cpu()), memory.block.bits
    if same_bits(now, before):
        return None
    words = f"u{min(now.itemsize, 8)}"
    changed = now.view(words) != before.view(words)
    # A complex128 element is two words.
    return changed if len(changed) == len(now) else changed[::2] | changed[1::2]


def _stray_write(memory: Memory, where: Mask, aspect: str) -> Finding:
    """Return the finding for writes to the elements `where`, which belong to no tensor."""
    first = int(where.argmax())
    before = [index for index, slot in enumerate(memory.block.live) if slot.offset <= first]
    place = f"{first - memory.block.live[before[-1]].offset} past the start of tensor {before[-1]}" if before else ""
    return Finding(
        "out-of-bounds",
        f"wrote {int(where.sum())} elements that belong to no tensor of {describe_argument(memory.argument)};"
        f" the first is {place or 'before the first tensor'}:"
        f" {memory.block.pristine[first].item()!r} became {memory.buffer[first].item()!r}",
        aspect=aspect,
        argument=memory.argument,
    )


def memory_findings(operands: Operands, written: Collection[int | str]) -> Iterator[Finding]:
    """Yield the findings for writes outside any tensor, and for changes to an argument that isn't in `written`."""
    for memory in operands.memory:
        changed = _changed(memory)
        if changed is None:
            continue
        stray = changed & memory.block.guards
        if stray.any():
            regions = ((name, stray & region) for name, region in memory.block.regions().items())
            yield from (_stray_write(memory, where, name) for name, where in regions if where.any())
        if memory.argument not in written and (changed != stray).any():
            message = f"changed {int(changed.sum())} elements of {describe_argument(memory.argument)}"
            yield Finding("input-changed", message, aspect="input", argument=memory.argument)
    for ragged, (offsets, lengths) in operands.structures.items():
        now = tuple(offsets.tolist()), (ragged.lengths if lengths is None else tuple(lengths.tolist()))
        if now != (ragged.offsets, ragged.lengths):
            yield Finding("input-changed", f"changed an operand's offsets and lengths to {now}", aspect="input-offsets")


def changed_tensors(operands: Operands) -> set[tuple[int | str, int]]:
    """Return the tensors whose contents have changed, each as its argument and its index in that argument."""
    found = set()
    counts: dict[int | str, int] = {}
    for memory in operands.memory:
        changed = _changed(memory)
        first = counts.get(memory.argument, 0)
        counts[memory.argument] = first + len(memory.block.live)
        if changed is not None:
            for index, slot in enumerate(memory.block.live, first):
                if 0 not in slot.shape and slot.array(changed).any():
                    found.add((memory.argument, index))
    return found


def cache_findings(operands: Operands) -> Iterator[Finding]:
    """Yield a finding for each jagged operand whose cached lengths are wrong. An op may fill in the right ones."""
    for tensor in filter(torch_private.is_jagged, operands.tensors):
        parts = torch_private.jagged_parts(tensor)
        lengths = next((r.lengths for r, (offsets, _) in operands.structures.items() if offsets is parts.offsets), ())
        if not lengths or parts.min_length not in (None, min(lengths)) or parts.max_length not in (None, max(lengths)):
            try:
                to_components(tensor, ("an operand",))
            except Malformed as malformed:
                yield replace(malformed.finding, kind="input-changed", aspect="input-cache", path=())


def aliasing_findings(result: Result, operands: Operands, aliasing: str) -> Iterator[Finding]:
    """Yield a finding if a result shares memory with an operand and mustn't, or doesn't and must.

    `aliasing` is "fresh", "view" or "either".
    """
    if aliasing == "either":
        return
    spans = [(start := memory.buffer.data_ptr(), start + memory.buffer.nbytes) for memory in operands.memory]
    lowest, highest = min(spans, default=(0, 0))[0], max(spans, default=(0, 0))[1]
    for index, tensor in enumerate(leaves(result)):
        address = tensor.data_ptr()
        shares = lowest <= address < highest and any(start <= address < end for start, end in spans)
        if shares != (aliasing == "view") and address and tensor.numel():
            problem = "shares memory with an operand" if shares else "is a copy, but has to be a view"
            facts: dict[str, Any] = {"aspect": "aliasing", "index": (index,), "got": shares, "expected": not shares}
            yield Finding("wrong-metadata", f"tensor {index} of the result {problem}", **facts)
            return


def versions(targets: Result) -> list[int]:
    """Return the version counter of each tensor in `targets`."""
    with torch_private.without_torch_function():
        return [torch_private.version(tensor) for tensor in leaves(targets)]
