"""A database of PyTorch's foreach and jagged ops, with samples, references and checks. It needs no pytest."""

from opdb.builder import build
from opdb.ops import (
    foreach_binary_db,
    foreach_db,
    foreach_minmax_db,
    foreach_pointwise_db,
    foreach_reduce_db,
    foreach_unary_db,
    jagged_db,
)
from opdb.registry import get

__all__ = [
    "build",
    "foreach_binary_db",
    "foreach_db",
    "foreach_minmax_db",
    "foreach_pointwise_db",
    "foreach_reduce_db",
    "foreach_unary_db",
    "get",
    "jagged_db",
]
