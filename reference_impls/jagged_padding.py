"""Conversions between jagged and padded tensors, one component at a time."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from reference_impls.components import Components


def _stack_padded(components: Sequence[Tensor], size: Sequence[int], padding: float) -> Tensor:
    padded = components[0].new_full(tuple(size), padding)
    for index, component in enumerate(components):
        padded[index][tuple(slice(size) for size in component.shape)] = component
    return padded


def to_padded_tensor(x: Components, padding: float, output_size: Sequence[int] | None = None) -> Tensor:
    least = [len(x), *map(max, zip(*(component.shape for component in x), strict=True))]
    size = least if output_size is None else output_size
    if any(have < need for dim, (have, need) in enumerate(zip(size, least, strict=True)) if dim != x.ragged_dim):
        raise ValueError("only the ragged dim can be cut short")
    kept = (*[slice(None)] * (x.ragged_dim - 1), slice(size[x.ragged_dim]))
    return _stack_padded([component[kept] for component in x], size, padding)


def spans(offsets: Tensor) -> list[tuple[int, int]]:
    if offsets.dim() != 1:
        raise ValueError("offsets are a vector")
    return list(pairwise(offsets.tolist()))


def jagged_to_padded_dense(
    values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: float = 0.0
) -> Tensor:
    [bounds], [width] = offsets, max_lengths
    components = [values[start:end][:width] for start, end in spans(bounds)]
    return _stack_padded(components, (len(components), width, *values.shape[1:]), padding_value)


def padded_dense_to_jagged(dense: Tensor, offsets: Sequence[Tensor], total: int | None = None) -> Tensor:
    """Rows that the padded tensor is too short for are zeros."""
    [bounds] = offsets
    parts = []
    for padded, (start, end) in zip(dense, spans(bounds), strict=True):
        parts += [padded[: end - start], padded.new_zeros(max(end - start - len(padded), 0), *padded.shape[1:])]
    return torch.cat(parts)


def nested_from_padded(padded: Tensor, offsets: Tensor, ragged_idx: int = 1, **hints: int) -> Components:
    lengths = [end - start for start, end in spans(offsets)]
    return Components((each.narrow(ragged_idx - 1, 0, n) for each, n in zip(padded, lengths, strict=True)), ragged_idx)


def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    if padding_side not in ("left", "right"):
        raise ValueError("the padding is on the left or on the right")
    longest = max(map(len, sequences))
    padded = []
    for sequence in sequences:
        padding = sequence.new_full((longest - len(sequence), *sequence.shape[1:]), padding_value)
        padded.append(torch.cat([padding, sequence] if padding_side == "left" else [sequence, padding]))
    return torch.stack(padded, 0 if batch_first else 1)
