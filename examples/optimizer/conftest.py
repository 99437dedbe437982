from functools import partial

import optimi
import torch

import opdb

opdb.define_optimizer(
    "optimi.lion",
    partial(optimi.Lion, lr=0.1, foreach=True),
    partial(optimi.Lion, lr=0.1, foreach=False),
    options={"weight_decay": [0.0, 0.1]},
    dtypes="float32",
)

# Against PyTorch's. optimi keeps its averages without their bias, so no state is compared. It also counts the steps of
# a group, where PyTorch counts those of a parameter, so the two differ once a parameter has missed a step.
opdb.define_optimizer(
    "optimi.adamw",
    partial(optimi.AdamW, lr=0.1, eps=1e-6, foreach=True),
    partial(torch.optim.AdamW, lr=0.1, eps=1e-6, foreach=False),
    options={"weight_decay": [0.0, 0.1], "betas": [(0.9, 0.99), (0.5, 0.75)]},
    dtypes="float32",
    state=[],
    without=["absent=at-first", "absent=once"],
)
