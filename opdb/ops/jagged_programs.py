"""What people write with jagged tensors: `torch.nn` layers, `out=`, and several ops in a row, as one graph has them."""

from collections.abc import Sequence
from typing import Any

import torch

from opdb.model.families import Family
from opdb.model.op import Accuracy, Function, InModule, Op
from opdb.model.sample import Sample
from opdb.samples import jagged_programs as samples
from reference_impls import jagged_programs as reference

# `Tensor` declares none of a jagged tensor's methods.
# mypy: disable-error-code="attr-defined"


def multihead_attention(
    query: torch.Tensor, memory: torch.Tensor, weights: Sequence[torch.Tensor], heads: int, training: bool
) -> torch.Tensor:
    layer = torch.nn.MultiheadAttention(query.shape[-1], heads, batch_first=True, device="meta").train(training)
    parameters = dict(zip(dict(layer.named_parameters()), weights, strict=True))
    return torch.func.functional_call(layer, parameters, (query, memory, memory), {"need_weights": False})[0]


def flex_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, is_causal: bool) -> Any:
    from torch.nn.attention import flex_attention as flex

    def sees(batch: Any, head: Any, own: Any, other: Any) -> Any:
        return own >= other if is_causal else other >= 0

    return flex.flex_attention(query, key, value, block_mask=flex.create_nested_block_mask(sees, 1, 1, query))


def into(out: torch.Tensor, name: str, *args: Any) -> None:
    getattr(torch, name)(*args, out=out)


def rebuilt_from_components(x: torch.Tensor) -> torch.Tensor:
    doubled = torch.nested.as_nested_tensor([2 * part for part in x.unbind()], layout=torch.jagged)
    return torch.stack([part.sum() for part in doubled.unbind()]).sum()


def masked_by_its_sign(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    x = torch.nested.nested_tensor_from_jagged(values, offsets)
    return torch.where(x > 0, x, 0).values()


def residual_block(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    functional = torch.nn.functional
    y = x + functional.gelu(functional.linear(functional.layer_norm(x, x.shape[-1:]), weight))
    return torch.nested.to_padded_tensor(y, 0.0).sum(1)


def gated_heads(x: torch.Tensor) -> torch.Tensor:
    values, gates = x.chunk(2, -1)
    return (values * gates.sigmoid()).unflatten(-1, (1, values.shape[-1])).transpose(1, 2)


def view_of_a_changed_copy(x: torch.Tensor) -> torch.Tensor:
    copy = x.sin()
    view = copy.unsqueeze(-1)
    copy.mul_(3)
    return view + x.unsqueeze(-1)


def _is_first_order(sample: Sample) -> bool:
    return "order=2" not in sample.tags


def composite(name: str, call: Function | None, family: Family, *without: str, **fields: Any) -> Op:
    """Its parts are ops of the database, and have the other dtypes, checks and derivatives."""
    fields = {"reference": getattr(reference, name), "dtypes": ("float32",), "accuracy": Accuracy.MATMUL, **fields}
    without = ("meta", "conditions", "fuzz", *without)
    return Op(f"jagged.{name}", call, None, (family,)).having(
        light=True,
        without_checks=without,
        accepts=_is_first_order,
        **fields,
    )


_FLEX = InModule("torch.nn.attention.flex_attention", "create_nested_block_mask")

jagged_program_db = [
    composite("nn_layer", reference.through_layer, samples.nn_layer, "compile", aliasing="either"),
    composite("multihead_attention", multihead_attention, samples.multihead_attention, "compile"),
    composite("flex_attention", flex_attention, samples.flex_attention, "compile", "backward", needs=(_FLEX,)),
    composite("into", None, samples.into, "compile", "backward", inplace=into, inplace_reference=reference.into),
    composite("rebuilt_from_components", rebuilt_from_components, samples.batch, costs={"compile": 4}),
    composite("masked_by_its_sign", masked_by_its_sign, samples.values_and_offsets),
    composite("residual_block", residual_block, samples.batch_and_weight, costs={"compile": 4}),
    composite("gated_heads", gated_heads, samples.batch, costs={"compile": 3}),
    composite("view_of_a_changed_copy", view_of_a_changed_copy, samples.batch, costs={"compile": 3}),
]
