"""Whether there is room for tensors in shared memory. Where there is none, torch raises or dies of a bus error."""

import os
import shutil

FOLDER = "/dev/shm"  # where Linux keeps it
_NEEDED_BYTES = 4 << 20


def lack_of_room() -> str | None:
    """Why no tensor should be put there, or None if one can be."""
    if os.path.isdir(FOLDER) and (free := shutil.disk_usage(FOLDER).free) < _NEEDED_BYTES:
        return f"{FOLDER} is full: it has {free:,} bytes free, and shared tensors need {_NEEDED_BYTES >> 20} MB"
    return None
