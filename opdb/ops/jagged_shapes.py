"""Views of jagged tensors, and joining and cutting them."""

from collections.abc import Sequence
from typing import Any

import torch

from opdb.model.families import Family
from opdb.model.op import NO_GRADIENT, Accuracy, Function, Op, Torch, after
from opdb.model.tags import has_tags
from opdb.samples import jagged_joining as joins
from opdb.samples import jagged_views as views
from reference_impls import jagged_joining, jagged_views

# A copy that closes the holes has offsets, and so a ragged size, of its own. So has a part of the batch.
REPACKS: dict[str, Any] = {"keeps_ragged_size": False}
# For an op that only asks about its operands.
QUERY: dict[str, Any] = {"light": True, "dtype_blind": True, "without_checks": NO_GRADIENT}
_DIM_0 = after(1, dim=0)
_MAY_COPY: dict[str, Any] = {"aliasing": "either", **REPACKS}


def moving(name: str, call: Function | None, reference: Function | None, *families: Family, **fields: Any) -> Op:
    """An op that computes nothing, and whose results can be combined with its operands."""
    return Op(f"jagged.{name}", call, reference, families, Accuracy.EXACT).having(
        **{"keeps_ragged_size": True, **fields}
    )


def returns_its_input(*tags: str, without: str = "") -> Function:
    """Return `Judging.documented` for an op that PyTorch documents not to copy in the samples with all of `tags`."""
    return lambda sample: {"aliasing": "view"} if has_tags(sample.tags, tags, [without]) else {}


def viewing(name: str, reference: Function, *families: Family, call: Function | None = None, **fields: Any) -> Op:
    return moving(name, call or Torch(name), reference, *families, dtype_blind=True, **{"aliasing": "view", **fields})


def cutting(name: str, reference: Function, *families: Family, **fields: Any) -> Op:
    return viewing(name, reference, *families, several_outputs=True, **fields)


def _sizes(x: torch.Tensor, sizes: Sequence[int]) -> list[Any]:
    return [x.shape[dim] if size == "ragged" else size for dim, size in enumerate(sizes)]


def view(x: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    return x.view(_sizes(x, sizes))


def unsafe_view(x: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    return torch.ops.aten._unsafe_view(x, _sizes(x, sizes))


def reshape(x: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    return x.reshape(_sizes(x, sizes))


def expand(x: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    return x.expand(_sizes(x, sizes))


def broadcast_to(x: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    return x.broadcast_to(_sizes(x, sizes))


def values(x: torch.Tensor) -> torch.Tensor:
    return x.values()


def size(x: torch.Tensor) -> tuple[int, int, list[int]]:
    # Under Dynamo the ragged size passes for an int too, but it never equals the number of rows in the buffer.
    sizes = zip(x.size()[1:], x.values().size(), strict=True)
    return x.dim(), x.numel(), [x.size(0), *(size for size, stored in sizes if size == stored)]


jagged_shape_db = [
    moving("cat", Torch("cat"), jagged_joining.cat, joins.cat, joins.cat_with_dense, joins.BAD_CAT, defaults=_DIM_0),
    moving("stack", Torch("stack"), jagged_joining.stack, joins.stack, joins.BAD_STACK, dtype_blind=True),
    cutting("chunk", jagged_joining.chunk, joins.chunk, joins.BAD_CHUNK, costs={"compile": 2}, **REPACKS),
    cutting("split", jagged_joining.split, joins.split, joins.BAD_SPLIT),
    cutting(
        "split_with_sizes",
        jagged_joining.split,
        joins.split_with_sizes,
        joins.tracked_split_with_sizes,
        joins.BAD_SPLIT_WITH_SIZES,
        costs={"backward": 3, "fuzz": 10},  # it has a known crash, after which a case starts over
    ),
    cutting(
        "unbind",
        jagged_joining.unbind,
        joins.unbind,
        joins.BAD_UNBIND,
        costs={"meta": 6, "compile": 3.5},
        defaults=_DIM_0,
    ),
    viewing("values", jagged_joining.values, joins.values, call=values, light=True),
    # The method above overrides this one, which has a kernel and a derivative of its own.
    viewing("aten_values", jagged_joining.values, joins.values, call=Torch("ops.aten.values"), light=True),
    viewing("detach", jagged_views.detach, views.whole, light=True, without_checks=NO_GRADIENT),
    viewing("select", jagged_views.select, views.select, views.BAD_SELECT),
    viewing("narrow", jagged_views.narrow, views.narrow, views.BAD_NARROW, light=True),
    viewing("slice", jagged_views.sliced, views.slices, views.BAD_SLICE, call=Torch("ops.aten.slice"), light=True),
    viewing("squeeze", jagged_views.squeeze, views.squeeze, views.BAD_SQUEEZE),
    viewing("unsqueeze", jagged_views.unsqueeze, views.unsqueeze, views.BAD_UNSQUEEZE),
    viewing("transpose", jagged_views.transpose, views.transpose, views.BAD_TRANSPOSE),
    viewing("permute", jagged_views.permute, views.permute, views.BAD_PERMUTE),
    viewing(
        "flatten",
        jagged_views.flatten,
        views.flatten,
        views.BAD_FLATTEN,
        defaults=after(1, start_dim=0, end_dim=-1),
        documented=returns_its_input("dims=last+last"),
        **_MAY_COPY,
    ),
    viewing("unflatten", jagged_views.unflatten, views.unflatten, views.BAD_UNFLATTEN, light=True),
    viewing("view", jagged_views.reshape, views.reshape, views.BAD_RESHAPE, call=view),
    viewing("unsafe_view", jagged_views.reshape, views.reshape, views.BAD_RESHAPE, call=unsafe_view, light=True),
    viewing("reshape", jagged_views.reshape, views.reshape, views.BAD_RESHAPE, call=reshape, **_MAY_COPY),
    viewing("expand", jagged_views.expand, views.expand, views.BAD_EXPAND, call=expand),
    viewing("broadcast_to", jagged_views.expand, views.expand, views.BAD_EXPAND, call=broadcast_to, light=True),
    viewing(
        "expand_as",
        jagged_views.expand_as,
        views.expand_as,
        views.MISMATCHED,
        call=Torch("Tensor.expand_as"),
        light=True,
    ),
    cutting("broadcast_tensors", jagged_views.broadcast_tensors, views.broadcast_tensors, views.MISMATCHED, light=True),
    moving("size", size, jagged_views.size, views.whole, **QUERY),
    moving("is_same_size", Torch("is_same_size"), jagged_views.is_same_size, views.sizes_compared, **QUERY),
]
