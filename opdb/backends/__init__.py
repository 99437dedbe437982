"""Turns the user's kernels, ops and optimizers into ops that the engine can run.

`implements` puts a kernel in the place of one of PyTorch's ops. `shapes`, `shape_samples` and `declared` build a new op
from the shapes given to `opdb.define`. `optimizer_samples` and `training_loop` serve `opdb.define_optimizer`.
"""
