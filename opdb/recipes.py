"""Descriptions of operands and calls, for an op with samples of its own."""

from opdb.model.recipes import (
    CLEAN_GRADIENT,
    CONVENTION,
    MAY_REFUSE,
    ORDINARY,
    Call,
    Dense,
    Jagged,
    Operand,
    Ragged,
    Same,
    Shape,
    TensorList,
    Values,
    call,
    operands_in,
    shapes_of,
)

__all__ = [
    "CLEAN_GRADIENT",
    "CONVENTION",
    "MAY_REFUSE",
    "ORDINARY",
    "Call",
    "Dense",
    "Jagged",
    "Operand",
    "Ragged",
    "Same",
    "Shape",
    "TensorList",
    "Values",
    "call",
    "operands_in",
    "shapes_of",
]
