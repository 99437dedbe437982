"""Matrix products and attention on jagged tensors."""

from typing import Any

import torch

from opdb.model.op import Accuracy, Op, Torch
from opdb.runtime.dtypes import FLOATS
from opdb.samples import jagged_attention as attention_samples
from opdb.samples import jagged_products as samples
from reference_impls import jagged_attention as attention_reference
from reference_impls import jagged_products as reference

MATMUL = Accuracy.MATMUL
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


jagged_product_db = [
    Op("jagged.linear", Torch("nn.functional.linear"), reference.linear, (samples.linear, samples.BAD_LINEAR), MATMUL),
    Op("jagged.matmul", Torch("matmul"), reference.matmul, (samples.matmul, samples.BAD_MATMUL), MATMUL),
    Op("jagged.bmm", Torch("bmm"), reference.bmm, (samples.bmm, samples.BAD_BMM), MATMUL, light=True),
    Op(
        "jagged.scaled_dot_product_attention",
        Torch("nn.functional.scaled_dot_product_attention"),
        attention_reference.scaled_dot_product_attention,
        (
            attention_samples.attend,
            attention_samples.causal,
            attention_samples.within_rows,
            attention_samples.headless,
            attention_samples.BAD_ATTENTION,
        ),
        MATMUL,
        dtypes=FLOATS,
        light=True,  # the math fallback takes 20 ms to differentiate
        costs=_ATTENTION_COSTS,
        accelerator_dtype=_FLASH_DTYPE,
    ),
    # These two take arguments of their own, so they are apart from the op that another implementation stands in for.
    Op(
        "jagged.sdpa_kernel",
        sdpa_kernel,
        attention_reference.sdpa_kernel,
        attention_samples.FORCED,
        MATMUL,
        dtypes=FLOATS,
        light=True,
        costs=_ATTENTION_COSTS,
        accelerator_dtype=_FLASH_DTYPE,
    ),
    Op(
        "jagged.packed_attention",
        packed_attention,
        attention_reference.packed_attention,
        (attention_samples.packed,),
        MATMUL,
        dtypes=FLOATS,
        light=True,
        costs=_ATTENTION_COSTS,
        accelerator_dtype=_FLASH_DTYPE,
    ),
]
