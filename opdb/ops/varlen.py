"""Attention on packed sequences, with flash-attn's arguments."""

from typing import Any

import torch

from opdb.model.op import Accuracy, ByName, Feature, InModule, Op, after
from opdb.runtime.dtypes import FLOATS
from opdb.samples import varlen as samples
from opdb.samples import varlen_features
from reference_impls import varlen as reference


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *lengths: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
) -> Any:
    import inspect

    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": softmax_scale, "window_size": (window_size[0], 0 if causal else window_size[1])}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = q.shape[1] != k.shape[1]
    return varlen_attn(q, k, v, *lengths, **options)


varlen_db = [
    Op("varlen.attention", attention, reference.attention, (samples.attention,), Accuracy.MATMUL).having(
        dtypes=FLOATS,
        promised_dtypes=("float16", "bfloat16"),
        accelerator_dtype="float16",
        autocast="either",
        undefined_at=("nonfinite",),
        observe=reference.with_one_infinity,
        defaults=after(7, softmax_scale=None, causal=False, window_size=(-1, -1)),
        by_name=ByName(
            {
                "cu_seqlens_q": 3,
                "cu_seqlens_k": 4,
                "max_seqlen_q": 5,
                "max_seqlen_k": 6,
                "cu_seqlens": 3,
                "max_seqlen": 5,
            },
            without={"cu_seqlens": samples.OTHER_KEY_LENGTHS, "seqused_k": "seqused_k=absent"},
            features={
                "block_table": Feature(("block_table", "block_tables", "page_table")),
                "seqused_k": Feature(("seqused_k", "cache_seqlens")),
                "softcap": Feature(("softcap", "soft_cap", "logits_soft_cap", "logit_cap"), off=0.0),
                "alibi_slopes": Feature(("alibi_slopes",), off=None),
                "sinks": Feature(("sinks", "sink", "s_aux", "learnable_sink"), off=None),
                "return_softmax_lse": Feature(("return_softmax_lse", "return_lse"), off=False),
                "value_head_size": Feature(),
                "lse_gradient": Feature(),
            },
            families=(varlen_features.with_features, varlen_features.paged),
        ),
        # `window_size` came with this function, in 2.11.
        needs=(InModule("torch.nn.attention.varlen", "_normalize_window_size"),),
        torch_has_it_on=("cuda",),
        default_checks=("forward", "backward", "conditions", "fuzz"),
        costs={"forward": 3, "backward": 4},
    )
]
