import torch
from mylib import swish

import opdb

opdb.define(
    "mylib.swish",
    swish,
    reference=opdb.per_tensor(torch.nn.functional.silu),
    like="foreach.sigmoid",
    dtypes=[torch.float32, torch.float64],
)
