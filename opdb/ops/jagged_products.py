"""Matrix products and attention on jagged tensors."""

from typing import Any

import torch

from opdb.model.families import Family
from opdb.model.op import Accuracy, Function, Op, Torch, after
from opdb.runtime.dtypes import FLOATS
from opdb.samples import jagged_attention as attention_samples
from opdb.samples import jagged_products as samples
from reference_impls import jagged_attention as attention_reference
from reference_impls import jagged_products as reference

_ATTENTION_COSTS = {"forward": 3, "backward": 4}
_FLASH_DTYPE = "float16"  # the flash and cuDNN kernels take only half precision


def sdpa_kernel(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, kernel: str, **options: Any
) -> torch.Tensor:
    """Attention with just one of PyTorch's kernels to choose from."""
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)


def packed_attention(
    x: torch.Tensor, weight: torch.Tensor, heads: int, contiguous: bool, **options: Any
) -> torch.Tensor:
    """One projection gives the query, key and value, which are views of its result unless `contiguous`."""
    parts = torch.nn.functional.linear(x, weight).chunk(3, -1)
    size = weight.shape[0] // (3 * heads)
    query, key, value = [
        (part.contiguous() if contiguous else part).unflatten(-1, (heads, size)).transpose(1, 2) for part in parts
    ]
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)


def product(name: str, call: Function, expected: Function, *families: Family, **fields: Any) -> Op:
    return Op(f"jagged.{name}", call, expected, families, Accuracy.MATMUL).having(autocast="lowers", **fields)


def attention(name: str, call: Function, *families: Family, **fields: Any) -> Op:
    """They are light, since the math fallback takes 20 ms to differentiate."""
    fields |= {"dtypes": FLOATS, "light": True, "costs": _ATTENTION_COSTS, "accelerator_dtype": _FLASH_DTYPE}
    fields["random_with"] = {"dropout_p": 0.5}
    return product(name, call, getattr(attention_reference, name), *families, **fields)


jagged_product_db = [
    product(
        "linear",
        Torch("nn.functional.linear"),
        reference.linear,
        samples.linear,
        samples.BAD_LINEAR,
        defaults=after(2, bias=None),
    ),
    product("matmul", Torch("matmul"), reference.matmul, samples.matmul, samples.BAD_MATMUL),
    product("bmm", Torch("bmm"), reference.bmm, samples.bmm, samples.BAD_BMM, light=True),
    attention(
        "scaled_dot_product_attention",
        Torch("nn.functional.scaled_dot_product_attention"),
        attention_samples.attend,
        attention_samples.causal,
        attention_samples.within_rows,
        attention_samples.headless,
        attention_samples.BAD_ATTENTION,
        defaults=after(3, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False),
        packed_families=("attend", "causal"),
    ),
    # These two take arguments of their own, so they are apart from the op that another implementation stands in for.
    attention("sdpa_kernel", sdpa_kernel, *attention_samples.FORCED),
    attention("packed_attention", packed_attention, attention_samples.packed),
]
