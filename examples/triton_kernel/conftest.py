import torch
from ragged_sum import COLUMNS, ROWS, ragged_sum

import opdb


@opdb.implements(
    "jagged.sum",
    backend="triton",
    packed=True,
    dtypes=[torch.float16, torch.float32],
    devices="cuda" if torch.cuda.device_count() else "cpu",
    tags="dim=ragged",
    tiles=[ROWS, COLUMNS],
)
def jagged_sum(values, offsets, dim):
    return ragged_sum(values, offsets)
