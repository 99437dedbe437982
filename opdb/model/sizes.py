"""Refuses a sample whose name asks for more memory than the machine has."""

import math
import os
import re

from opdb.runtime.errors import UsageError

_MOST_BYTES = 1 << 44  # where the system doesn't say


def elements_in(label: str) -> int:
    """The least that `7`, `3_0_5` or `2x3_s_7` stands for. A dim of 0 doesn't make room for the others."""
    return sum(math.prod(max(int(size), 1) for size in re.findall(r"\d+", shape)) for shape in label.split("_"))


def require_room(sample: str, needed_bytes: int) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else _MOST_BYTES
    if needed_bytes > memory:
        raise UsageError(f"sample {sample!r:.200} is too large for this machine's {memory / 2**30:.0f} GiB of memory")
