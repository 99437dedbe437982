import torch
from mylib import swish

import opdb


@opdb.cases("mylib.swish", dtypes=torch.float32, without=["launch-boundary", "chunk-boundary"])
def test_swish_works_in_inference_mode(case):
    with torch.inference_mode():
        opdb.assert_close(swish(*case.build().args), case.expected())
