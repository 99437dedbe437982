"""What a training loop does with the gradients of embedding tables, computed as dense ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from reference_impls import training, update_rules

Tensors = Sequence[Tensor]

_ROWS = (3, 0, 3, 1)  # out of order, with one row twice and one never


def loss_of(source: str, tables: Tensors, upstream: Tensor, rows: Tensor | None = None, *, sparse: bool) -> Tensor:
    """Return a loss that looks up rows of two tables. They have as many rows as `upstream`, which weighs the result."""
    first, second = tables
    rows = torch.tensor(_ROWS, device=first.device) if rows is None else rows
    bags = torch.tensor([0, 1, 1, 3], device=first.device)
    others = rows if source == "same-indices" else rows.flip(0) // 2 * 2
    ours, theirs = embedding(rows, first, sparse=sparse), embedding(others, second, sparse=sparse)
    if source == "summed":  # both tables get one output gradient, as those of words and of positions do
        return ((ours + theirs) * upstream).sum()
    if source == "summed-with-dense":
        return ((ours + second) * upstream).sum()
    if source == "unweighted":  # the output gradient is one number, expanded
        return ours.sum() + (theirs * upstream).sum()
    if source == "beside-dense":
        theirs = second
    elif source == "used-twice":
        ours = ours + 2 * embedding(others, first, sparse=sparse)
    elif source == "tied":  # a dense gradient is added to the sparse one
        ours = ours + first
    elif source == "only-padding":
        ours = embedding(rows * 0, first, padding_idx=0, sparse=sparse)
    elif source.startswith("bag-"):
        weights = upstream[:, 0] if source == "bag-weighted" else None
        mode = "mean" if source == "bag-mean" else "sum"
        ours = embedding_bag(rows, first, bags, mode=mode, sparse=sparse, per_sample_weights=weights)
    return (ours * upstream).sum() + (theirs * upstream.flip(0)).sum()


def gradients(source: str, tables: Tensors, upstream: Tensor, rows: Tensor | None = None) -> list[Tensor]:
    leaves = [each.detach().requires_grad_() for each in tables]
    return [each.clone() for each in torch.autograd.grad(loss_of(source, leaves, upstream, rows, sparse=False), leaves)]


def unscale(source: str, tables: Tensors, upstream: Tensor, *, scale: float, overflows: bool) -> list[Any]:
    """Return the gradients, unless they overflow, and the next scale."""
    return [None, scale / 2] if overflows else [gradients(source, tables, upstream), scale]


def clip(source: str, tables: Tensors, upstream: Tensor, *, by: str, limit: float, **_: Any) -> list[Tensor]:
    grads = gradients(source, tables, upstream)
    if by == "value":
        return training.clip_grad_value(grads, limit)
    if by == "norm":
        return training.clip_grad_norm(grads, limit)[1]
    return [each * (limit / (4 * limit + 1e-6)) for each in grads]


def accumulate(source: str, tables: Tensors, upstreams: Tensors, rows: Tensors, *, between: str) -> list[Tensor]:
    """Return the gradients after two backward passes, which add up unless they are cleared `between` the two."""
    first, second = (gradients(source, tables, *each) for each in zip(upstreams, rows, strict=True))
    return [a + b for a, b in zip(first, second, strict=True)] if between in ("nothing", "refill") else second


def step(source: str, tables: Tensors, upstreams: Tensors, name: str, **options: Any) -> list[Any]:
    """The loss is linear, so its gradients don't depend on the steps so far."""
    return update_rules.steps(name, tables, [gradients(source, tables, each) for each in upstreams], **options)


def foreach(source: str, tables: Tensors, upstream: Tensor, function: str, *arguments: Any) -> list[Any]:
    """Return what a foreach op gives for the gradients, or adds to the tables, and then the gradients."""
    grads = gradients(source, tables, upstream)
    if function == "add_to_tables":
        return [[table + arguments[0] * grad for table, grad in zip(tables, grads, strict=True)], grads]
    results = [getattr(each, function)(*arguments) for each in grads]
    return [None if function.endswith("_") else results, grads]
