import torch
from varlen_kernel import attention

import opdb

# It names no `window_size`, so it gets no sample with one. The interpreter is slow, so it gets no large sample.
opdb.implements(
    "varlen.attention",
    backend="triton",
    dtypes=["float16", "float32"],
    devices="cuda" if torch.cuda.device_count() else "cpu",
    max_elements=None if torch.cuda.device_count() else 20_000,
)(attention)
