"""Indexing, copying and filling jagged tensors."""

from typing import Any

import torch

from opdb.model.op import Op, Torch, after
from opdb.ops.jagged_shapes import QUERY, REPACKS, moving, returns_its_input
from opdb.samples import jagged_copying as copies
from opdb.samples import jagged_indexing as picks
from opdb.samples.jagged_views import whole
from reference_impls import jagged_copying, jagged_indexing
from reference_impls.jagged_copying import each
from reference_impls.jagged_pointwise import pointwise


def to_in_inference_mode(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Without autograd to decompose it first, the conversion goes to a jagged kernel of its own."""
    with torch.inference_mode():
        return x.to(*args, **kwargs)


def apply_(x: torch.Tensor) -> torch.Tensor:
    return x.apply_(lambda element: 1 - element)


jagged_indexing_db = [
    Op(
        "jagged.index_put", Torch("index_put"), jagged_indexing.index_put, (picks.index_put, picks.BAD_INDEX_PUT)
    ).having(
        inplace=Torch("index_put_"),
        defaults=after(3, accumulate=False),
        keeps_ragged_size=True,
    ),
    moving(
        "masked_select",
        Torch("masked_select"),
        jagged_indexing.masked_select,
        picks.masked_select,
        picks.BAD_MASKED_SELECT,
        light=True,
        **REPACKS,
    ),
    moving("where", Torch("where"), pointwise(torch.where), picks.where, picks.BAD_WHERE),
    moving("clone", Torch("clone"), each(torch.clone), copies.clone, defaults=after(1, memory_format=None), **REPACKS),
    moving(
        "contiguous",
        Torch("Tensor.contiguous"),
        jagged_copying.contiguous,
        copies.contiguous,
        observe=jagged_copying.with_packing,
        aliasing="either",
        documented=returns_its_input("layout=contiguous"),
        dtype_blind=True,
        **REPACKS,
    ),
    moving("to", Torch("Tensor.to"), each(torch.Tensor.to), copies.to),
    moving(
        "to_in_inference_mode",
        to_in_inference_mode,
        each(torch.Tensor.to),
        copies.to,
        light=True,
        dtype_blind=True,
        without_checks=("backward", "compile"),
    ),
    moving(
        "copy",
        None,
        None,
        copies.copy,
        copies.MISMATCHED,
        inplace=Torch("Tensor.copy_"),
        inplace_reference=jagged_copying.copy_,
    ),
    moving(
        "fill",
        Torch("fill"),
        each(torch.fill),
        copies.fill,
        copies.BAD_FILL,
        inplace=Torch("Tensor.fill_"),
        inplace_reference=each(torch.Tensor.fill_),
        light=True,
    ),
    moving(
        "zero", None, None, whole, inplace=Torch("Tensor.zero_"), inplace_reference=each(torch.Tensor.zero_), light=True
    ),
    moving(
        "apply",
        None,
        None,
        whole,
        inplace=apply_,
        inplace_reference=each(apply_),
        light=True,
        devices=("cpu",),
        dtypes=("float32", "float64"),
        without_checks=("backward", "compile", "meta"),  # it calls Python for each element, so it needs real data
    ),
    moving("equal", Torch("equal"), jagged_copying.equal, copies.equal, **QUERY),
]
