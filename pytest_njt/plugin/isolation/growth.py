"""Tells when a child has grown enough to be worth replacing.

Torch's caches, ours and a fragmented heap only ever grow, and a new fork is the one thing that empties them all.
"""

import mmap
from pathlib import Path

_ROOM = 150 << 20  # above what pytest held when it had planned the run
_LEAST_GROWTH = 160 << 20  # since the child's first case: 100 MB of it are imports, which a new child would repeat


def _resident_bytes(process: int | str) -> int:
    """0 where the system doesn't say, so that no child is ever replaced there."""
    try:
        return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


class Growth:
    def __init__(self) -> None:
        self._limit = _resident_bytes("self") + _ROOM
        self._pid = self._after_first_case = 0

    def is_excessive(self, pid: int) -> bool:
        """To be asked after each of the child's cases."""
        now = _resident_bytes(pid)
        if pid != self._pid:
            self._pid, self._after_first_case = pid, now
        return now > max(self._limit, self._after_first_case + _LEAST_GROWTH)
