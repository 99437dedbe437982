from ragged_sum import ragged_sum

import opdb

TAKES = {"packed": True, "dtypes": ["bfloat16", "float32"], "devices": "cuda", "tags": "dim=ragged", "tiles": [8, 32]}


@opdb.implements("jagged.sum", backend="masked", **TAKES)
def masked(values, offsets, dim):
    return ragged_sum(values, offsets)


@opdb.implements("jagged.sum", backend="unmasked", **TAKES)
def unmasked(values, offsets, dim):
    return ragged_sum(values, offsets, masks_load=False)
