"""Conversions between jagged and padded tensors."""

from typing import Any

from opdb.model.families import Family
from opdb.model.op import NO_GRADIENT, Accuracy, Op, Torch, after
from opdb.runtime import torch_private
from opdb.samples import jagged_padding as samples
from reference_impls import jagged_padding as reference


def conversion(name: str, path: str, *families: Family, **fields: Any) -> Op:
    return Op(f"jagged.{name}", Torch(path), getattr(reference, name), families, Accuracy.EXACT).having(**fields)


jagged_padding_db = [
    conversion(
        "to_padded_tensor",
        "nested.to_padded_tensor",
        samples.to_padded_tensor,
        samples.BAD_TO_PADDED,
        defaults=after(2, output_size=None),
    ),
    # The two raw kernels have no derivative: the ops that wrap them do.
    conversion(
        "jagged_to_padded_dense",
        "ops.aten._jagged_to_padded_dense_forward",
        samples.jagged_to_padded_dense,
        samples.BAD_JAGGED_TO_PADDED,
        without_checks=NO_GRADIENT,
    ),
    conversion(
        "padded_dense_to_jagged",
        "ops.aten._padded_dense_to_jagged_forward",
        samples.padded_dense_to_jagged,
        samples.BAD_PADDED_TO_JAGGED,
        defaults=after(2, total_L=None),
        without_checks=NO_GRADIENT,
    ),
    conversion(
        "nested_from_padded",
        torch_private.NESTED_FROM_PADDED,
        samples.nested_from_padded,
        light=True,
    ),
    conversion("pad_sequence", "nn.utils.rnn.pad_sequence", samples.pad_sequence, samples.BAD_PAD_SEQUENCE, light=True),
]
