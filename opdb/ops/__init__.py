"""The database: every op that ships, as data."""

from opdb.ops.foreach import (
    foreach_binary_db,
    foreach_minmax_db,
    foreach_pointwise_db,
    foreach_reduce_db,
    foreach_unary_db,
)
from opdb.ops.jagged_pointwise import jagged_binary_db, jagged_unary_db
from opdb.ops.jagged_reductions import jagged_reduce_db

foreach_db = [*foreach_unary_db, *foreach_binary_db, *foreach_minmax_db, *foreach_pointwise_db, *foreach_reduce_db]
jagged_db = [
    *jagged_unary_db,
    *jagged_binary_db,
    *jagged_reduce_db,
]

ALL = [
    *foreach_db,
    *jagged_db,
]
