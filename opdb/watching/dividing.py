"""Decides in which parts a call is checked. A small call has one part, which is all of it."""

import torch

from opdb.model.op import Op
from opdb.model.recipes import by_argument
from opdb.ops.spellings import Bound, Spelling
from opdb.runtime import torch_hooks, torch_private
from opdb.runtime.errors import Unchecked
from opdb.watching import parts, shards
from opdb.watching.copies import JaggedCopy, dense_of, tensors_in
from opdb.watching.facts import are_finite
from opdb.watching.parts import Part, SomeComponents, SomeFeatures, SomeItems, Windows

_MOST_SCORES = 1 << 28  # attention scores in one part; unlike a flash kernel, the reference holds them all

Planned = tuple[Part, bool]  # a part, and whether only its gradients are compared


def parts_of(op: Op, bound: Bound, spelling: Spelling, turn: int) -> list[Planned]:
    """Return the parts in which to check a call. `turn` counts the site's calls, and varies the choice.

    A large jagged call is checked on some of its sequences. A weight's gradient is a sum over all sequences, so it gets
    a second part: all sequences, but only some output features if the op allows that.
    """
    tensors = list(tensors_in([bound.args, bound.kwargs]))
    if spelling.takes_lists:
        return [(each, False) for each in _of_lists(op, bound, turn)]
    if any(map(torch_hooks.is_sharded, tensors)):
        raise Unchecked("no reference for a sparse tensor or a subclass")
    jagged = [JaggedCopy.viewing(each) for each in tensors if torch_private.is_jagged(each)]
    features = [
        (value, bound.features[key])
        for key, value in by_argument(bound.args, bound.kwargs)
        if key in bound.features and value is not None
    ]
    width = max((dense_of(tensor).shape[dim] for tensor, dim in features), default=0)
    costs = _costs(jagged, width, is_attention=spelling.quadratic)
    chosen = parts.choose_components(costs, turn, _unusual(jagged)) if costs else None
    at_once = [costs[index] for index in chosen] if chosen and bound.divisible else costs
    if spelling.quadratic and 4 * sum(at_once) > _MOST_SCORES:
        raise Unchecked("too large")
    if chosen is None and all(dense_of(each).numel() <= parts.ELEMENTS for each in tensors):
        return [(Part(), False)]

    rest = Part() if not features else SomeFeatures.of(features, sum(jagged[0].lengths) if jagged else 0, turn)
    if not (bound.divisible and costs):
        rest.differentiated = rest.dims.keys() if isinstance(rest, SomeFeatures) else None
        return [(rest, False)]
    rank = jagged[0].values.dim() + 1
    batch = SomeComponents(chosen or range(len(costs)), len(costs), rank if rank > 2 or op.pointwise else -1)
    batch.differentiated = {id(each) for each in tensors if batch.is_batched(each)}
    rest.differentiated = {id(each) for each in tensors if each.requires_grad and not batch.is_batched(each)}
    return [(batch, False), *[(rest, True)] * bool(rest.differentiated)]


def _costs(jagged: list[JaggedCopy], width: int, *, is_attention: bool) -> list[int]:
    """Estimate for each sequence how many elements it has in the largest operand, or in a result of this `width`.

    The list is empty unless there are jagged operands, and all have the same number of sequences.
    """
    if len({len(each.lengths) for each in jagged}) != 1:
        return []
    costs = [0] * len(jagged[0].lengths)
    for each in jagged:
        row = each.values.numel() // max(each.values.shape[each.ragged_dim - 1], 1)
        heads = row // max(each.values.shape[-1], 1) if is_attention else 0
        own = (max(length * max(row, width), length * length * heads // 4) for length in each.lengths)
        costs = list(map(max, costs, own))
    return costs


def _unusual(jagged: list[JaggedCopy]) -> list[int]:
    """Return the components that are most likely to show a bug.

    For each operand, those are its first empty one, its first with a hole after it, and its first with NaN or infinity.
    """
    found = []
    for each, is_finite in zip(jagged, are_finite([each.values for each in jagged]), strict=True):
        kinds = [[not length for length in each.lengths], list(map(bool, each.unused_lengths[1:]))]
        kinds += [] if is_finite else [[not finite for finite in are_finite(each.pieces(each.values))]]
        found += [kind.index(True) for kind in kinds if any(kind)]
    return found


def rows_of(bound: Bound) -> list[list[torch.Tensor]]:
    """Return for each position in a foreach or fused call's lists the tensors that are combined there."""
    lists = [each for each in bound.args if isinstance(each, list) and each and torch.is_tensor(each[0])]
    if not lists or len(set(map(len, lists))) > 1:  # such as a fused step's lists, of which some are empty
        lists = [each for each in lists if len(each) == len(lists[0])]
    return list(map(list, zip(*lists, strict=True)))


def needing_other_ranks(bound: Bound) -> list[int]:
    """Return the positions in a call's lists at which a rank can't compute its result from its own shards."""
    lone = [each for each in (*bound.args, *bound.kwargs.values()) if torch.is_tensor(each) and not each.dim()]
    return [index for index, row in enumerate(rows_of(bound)) if not shards.is_alike([*row, *lone])]


def _of_lists(op: Op, bound: Bound, turn: int) -> list[Part]:
    """Return the parts of a foreach or fused call: windows of elements if it is pointwise, or else runs of tensors."""
    rows = shards.local(rows_of(bound))
    if op.pointwise or op.call is None:
        part = Windows.of(rows, turn) if rows else Part()
        if type(part) is Windows:  # a 0-dim operand's gradient sums all elements, so windows can't check it
            part.differentiated = {id(each) for row in rows for each in row}
        return [part]
    batches = list(parts.batches_of([row[0].numel() for row in rows], 16 * parts.ELEMENTS))
    return [Part()] if len(batches) == 1 else [SomeItems(each, len(rows)) for each in batches]
