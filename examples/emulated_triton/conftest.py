from row_softmax import row_softmax

import opdb

TAKES = {"packed": True, "dtypes": ["bfloat16", "float32"], "devices": "cuda", "tags": "dim=last"}


@opdb.implements("jagged.softmax", backend="masked", **TAKES)
def masked(values, offsets, dim):
    return row_softmax(values)


@opdb.implements("jagged.softmax", backend="unmasked", **TAKES)
def unmasked(values, offsets, dim):
    return row_softmax(values, masks_load=False)
