"""`torch.nn` layers and chains of several ops, on one component at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from reference_impls.components import Components
from reference_impls.jagged_attention import attend
from reference_impls.jagged_pointwise import pointwise


def through_layer(x: Tensor, parameters: Sequence[Tensor], name: str, arguments: Sequence[Any]) -> Tensor:
    """The layer in evaluation mode, with these parameters in place of its own."""
    with torch.device("meta"):
        layer = getattr(torch.nn, name)(*arguments).eval()
    return torch.func.functional_call(layer, dict(zip(dict(layer.named_parameters()), parameters, strict=True)), (x,))


def nn_layer(x: Components, *args: Any) -> Components:
    return x.like(through_layer(component[None], *args)[0] for component in x)


def multihead_attention(
    query: Components, memory: Components, weights: Sequence[Tensor], heads: int, **_: Any
) -> Components:
    def one_sequence(own: Tensor, other: Tensor) -> Tensor:
        inputs = zip((own, other, other), weights[0].chunk(3), weights[1].chunk(3), strict=True)
        split = (functional.linear(*each).unflatten(1, (heads, -1)).transpose(0, 1) for each in inputs)
        return functional.linear(attend(*split).transpose(0, 1).flatten(1), weights[2], weights[3])

    return query.like(map(one_sequence, query, memory))


def flex_attention(query: Components, key: Components, value: Components, is_causal: bool) -> Components:
    return query.like(attend(*parts, is_causal=is_causal) for parts in zip(query, key, value, strict=True))


def into(out: Components, name: str, *args: Any) -> None:
    for target, result in zip(out, pointwise(getattr(torch, name))(*args), strict=True):
        target.copy_(result)


def rebuilt_from_components(x: Components) -> Tensor:
    return torch.stack([(2 * component).sum() for component in x]).sum()


def masked_by_its_sign(values: Tensor, offsets: Tensor) -> Tensor:
    return values * (values > 0)


def residual_block(x: Components, weight: Tensor) -> Tensor:
    return torch.stack([(c + functional.gelu(functional.layer_norm(c, c.shape[-1:]) @ weight.T)).sum(0) for c in x])


def gated_heads(x: Components) -> Components:
    half = x[0].shape[-1] // 2
    return Components(((c[:, :half] * c[:, half:].sigmoid()).unflatten(1, (1, half)).transpose(0, 1) for c in x), 2)


def view_of_a_changed_copy(x: Components) -> Components:
    return x.like((3 * c.sin() + c).unsqueeze(-1) for c in x)
