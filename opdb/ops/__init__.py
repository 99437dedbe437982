"""The database: every op that ships, as data."""

from opdb.model.op import Op, PyTorch
from opdb.ops import foreach, fused
from opdb.ops.compiler_paths import stood_for_by
from opdb.ops.hyperparameters import hyperparameter_db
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
from opdb.ops.optimizers import optimizer_db
from opdb.ops.resuming import resuming_db
from opdb.ops.sharded import sharding_of
from opdb.ops.sparse_gradients import sparse_gradient_db
from opdb.ops.training import training_db
from opdb.ops.varlen import varlen_db


def _pytorchs(*rows: Op) -> list[Op]:
    return [op.having(owner=PyTorch(), sharding=sharding_of(op.name), stands_for=stood_for_by(op.name)) for op in rows]


foreach_unary_db = _pytorchs(*foreach.foreach_unary_db)
foreach_binary_db = _pytorchs(*foreach.foreach_binary_db)
foreach_minmax_db = _pytorchs(*foreach.foreach_minmax_db)
foreach_pointwise_db = _pytorchs(*foreach.foreach_pointwise_db)
foreach_reduce_db = _pytorchs(*foreach.foreach_reduce_db)
foreach_db = [*foreach_unary_db, *foreach_binary_db, *foreach_minmax_db, *foreach_pointwise_db, *foreach_reduce_db]
fused_db = _pytorchs(*fused.fused_db)
amp_db = _pytorchs(*fused.amp_db)
optim_db = _pytorchs(*optimizer_db)
jagged_db = _pytorchs(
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
)

ALL = [
    *foreach_db,
    *foreach.public_foreach(foreach_db),
    *fused_db,
    *amp_db,
    *optim_db,
    *_pytorchs(*hyperparameter_db, *resuming_db, *sparse_gradient_db),
    *jagged_db,
    *_pytorchs(*training_db, *varlen_db),
]
