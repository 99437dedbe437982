"""Writes a file so that a reader, or a crash, sees the old content or the new and never a part."""

import os
import uuid
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # /dev/stdout or a pipe, which a rename would replace
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
