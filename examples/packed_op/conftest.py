import torch.nn.functional as F
from causal_conv import causal_conv

import opdb


def one_sequence(x, weight, activation):
    y = F.conv1d(F.pad(x.T, (weight.shape[1] - 1, 0)), weight[:, None], groups=x.shape[1]).T
    return F.silu(y) if activation == "silu" else y


opdb.define(
    "mylib.conv",
    causal_conv,
    one_sequence,
    operands={"x": "* C", "weight": "C W"},
    result="* C",
    sizes={"W": [2, 4]},
    options={"activation": [None, "silu"]},
    packed=True,
    dtypes=["bfloat16", "float32"],
)
