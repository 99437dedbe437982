"""Refuses a sample whose name asks for more memory than the machine has."""

import math
import os
import re

from opdb.runtime.errors import UsageError

_MOST_BYTES = 1 << 44  # assumed where the system doesn't say how much memory it has


def elements_in(label: str) -> int:
    """Return how many elements a label of sizes such as `7`, `3_0_5` or `2x3_s_7` asks for.

    A size of 0 counts as 1, so that it can't hide a huge size beside it.
    """
    return sum(math.prod(max(int(size), 1) for size in re.findall(r"\d+", shape)) for shape in label.split("_"))


def require_room(sample: str, needed_bytes: int) -> None:
    """Raise `UsageError` if the sample with this name needs more bytes than the machine has memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else _MOST_BYTES
    if needed_bytes > memory:
        raise UsageError(f"sample {sample!r:.200} is too large for this machine's {memory / 2**30:.0f} GiB of memory")
