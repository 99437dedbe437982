"""What ops take and give."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch

Number: TypeAlias = bool | int | float | complex
# A jagged tensor is one tensor in an op's result, and a sequence of its components in a reference's.
Result: TypeAlias = torch.Tensor | Number | Sequence["Result"] | Mapping[str, "Result"] | None
Argument: TypeAlias = Result | str | torch.dtype | torch.device | torch.memory_format | torch.layout
