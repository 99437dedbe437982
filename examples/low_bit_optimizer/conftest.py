import torch
from torchao.optim import AdamW8bit

import opdb

# torchao compiles its step anew for each shape and option. Without this line, the compiled step is what is tested.
torch.compiler.set_stance("force_eager")

opdb.define_optimizer(
    "torchao.adamw8bit",
    AdamW8bit,
    torch.optim.AdamW,
    options={"weight_decay": [0.0, 0.1], "amsgrad": [False, True]},
    global_options="amsgrad",  # it raises (see known.toml), so it is kept out of the samples whose groups differ
    shapes=[(64, 64), (4352,), (4100,)],  # it quantises a multiple of 256 elements, from 4,096 on
    state_error=0.008,  # its codes are at most 0.9 / 64 of a block's largest element apart, and it takes the nearest
)
