"""Ops that make a tensor like a jagged one, and dropout."""

from typing import Any

import torch

from opdb.model.families import Family
from opdb.model.op import NO_GRADIENT, JaggedKernel, Op, Torch, after
from opdb.ops.jagged_shapes import QUERY, moving
from opdb.runtime.dtypes import FLOATS, INEXACT, REALS
from opdb.samples import jagged_factories as samples
from reference_impls import jagged_random as random
from reference_impls.jagged_copying import each, metadata_only, of_first


def like(name: str, *families: Family, **fields: Any) -> Op:
    reference = each(getattr(torch, name))
    fields["defaults"] = after(3, dtype=None, layout=None, device=None, memory_format=torch.preserve_format)
    return moving(name, Torch(name), reference, *families, light=True, without_checks=NO_GRADIENT, **fields)


def new(name: str, **fields: Any) -> Op:
    reference = of_first(getattr(torch.Tensor, name))
    return moving(name, Torch(f"Tensor.{name}"), reference, samples.new, **QUERY, **fields)


_DROPOUT: dict[str, Any] = {"dtypes": FLOATS, "keeps_ragged_size": True, "light": True}

jagged_factory_db = [
    like("zeros_like", samples.like),
    like("ones_like", samples.like),
    like("full_like", samples.full_like, needs=(JaggedKernel("full_like.default"),)),
    like("empty_like", samples.like, observe=metadata_only, dtype_blind=True),
    new("new_zeros"),
    new("new_ones"),
    new("new_empty", observe=metadata_only),
    like(
        "rand_like",
        samples.random_like,
        observe=random.uniform_statistics,
        random_with={},
        dtypes=INEXACT,
        needs=(JaggedKernel("rand_like.default"),),
    ),
    like("randn_like", samples.random_like, observe=random.normal_statistics, random_with={}, dtypes=INEXACT),
    like(
        "randint_like",
        samples.randint_like,
        samples.BAD_RANDINT,
        observe=random.integer_statistics,
        random_with={},
        dtypes=REALS[1:],
        needs=(JaggedKernel("randint_like.default"),),
    ),
    Op("jagged.dropout", Torch("nn.functional.dropout"), random.dropout, (samples.dropout, samples.BAD_DROPOUT)).having(
        observe=random.dropout_statistics,
        replay=random.replay_dropout,
        random_with={},
        aliasing="either",
        **_DROPOUT,
    ),
    Op("jagged.native_dropout", Torch("native_dropout"), random.native_dropout, (samples.dropout,)).having(
        observe=random.native_dropout_statistics,
        replay=random.replay_native_dropout,
        random_with={},
        **_DROPOUT,
    ),
    Op(
        "jagged.native_dropout_backward",
        Torch("ops.aten.native_dropout_backward"),
        random.masked_scale,
        (samples.dropout_backward, samples.BAD_DROPOUT_BACKWARD),
    ).having(
        **_DROPOUT,
    ),
]
