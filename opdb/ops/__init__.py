"""The database: every op that ships, as data."""

from opdb.model.op import Op
from opdb.ops.foreach import (
    foreach_binary_db,
    foreach_minmax_db,
    foreach_pointwise_db,
    foreach_reduce_db,
    foreach_unary_db,
    public_foreach,
)
from opdb.ops.fused import amp_db, fused_db
from opdb.ops.jagged_constructors import jagged_constructor_db
from opdb.ops.jagged_factories import jagged_factory_db
from opdb.ops.jagged_indexing import jagged_indexing_db
from opdb.ops.jagged_layers import jagged_layer_db
from opdb.ops.jagged_padding import jagged_padding_db
from opdb.ops.jagged_pointwise import jagged_binary_db, jagged_unary_db
from opdb.ops.jagged_products import jagged_product_db
from opdb.ops.jagged_programs import jagged_program_db
from opdb.ops.jagged_reductions import jagged_reduce_db
from opdb.ops.jagged_shapes import jagged_shape_db
from opdb.ops.optimizers import optim_db
from opdb.ops.training import training_db
from opdb.ops.varlen import varlen_db

foreach_db = [*foreach_unary_db, *foreach_binary_db, *foreach_minmax_db, *foreach_pointwise_db, *foreach_reduce_db]
jagged_db = [
    *jagged_unary_db,
    *jagged_binary_db,
    *jagged_reduce_db,
    *jagged_shape_db,
    *jagged_indexing_db,
    *jagged_factory_db,
    *jagged_product_db,
    *jagged_padding_db,
    *jagged_layer_db,
    *jagged_constructor_db,
    *jagged_program_db,
]

ALL = [
    *foreach_db,
    *public_foreach(foreach_db),
    *fused_db,
    *amp_db,
    *optim_db,
    *jagged_db,
    *training_db,
    *varlen_db,
]

# The references that are known to leave their arguments alone, so that samples can share them.
READ_ONLY = frozenset(id(each) for op in ALL for each in (op.reference, op.numpy, op.observe, op.replay, None))


def has_own_reference(op: Op) -> bool:
    """Whether a user wrote the op's reference, as opposed to its being one of the database's."""
    return id(op.reference) not in READ_ONLY or id(op.observe) not in READ_ONLY
