"""Descriptions of operands and calls, for an op with samples of its own."""

from opdb.model.recipes import Dense, TensorList, call

__all__ = ["Dense", "TensorList", "call"]
