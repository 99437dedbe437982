"""What joins a parent to its child: a socket for requests and replies, and files that outlast the child's death."""

import mmap
import os
import socket
import struct
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

_HEADER = struct.Struct("QH")  # steps so far, and the length of the last one's key
_BOARD_BYTES = 4096


class Descriptors(NamedTuple):
    """The file descriptors of one side. All but the socket are the same on both."""

    socket: int
    stdout: int
    stderr: int
    board: int
    stack: int  # where faulthandler writes
    trail: int  # the key of each step of the current request


def _temporary_file(content: bytes) -> int:
    try:
        with tempfile.TemporaryFile("a+b") as file:
            file.write(content)
            file.flush()
            return os.dup(file.fileno())
    except OSError as error:
        raise OSError(f"can't write in {tempfile.gettempdir()} (TMPDIR can move that): {error}") from error


def open_channel(stdout: int, stderr: int) -> tuple[Descriptors, Descriptors]:
    """The parent's side and the child's. The files have no name, so nothing is left behind.

    Raises `OSError` if the folder for temporary files is full.
    """
    # The board is written out in full, since storing to a mapped hole on a full file system is a bus error.
    files = [_temporary_file(content) for content in (bytes(_BOARD_BYTES), b"", b"")]
    parent, child = socket.socketpair()
    parent.setblocking(True)  # whatever socket.setdefaulttimeout says
    child.setblocking(True)
    ours = Descriptors(parent.detach(), stdout, stderr, *files)
    return ours, ours._replace(socket=child.detach())


class Board:
    """Shared memory that says which step the child is in. A message per sample would cost more than most samples."""

    def __init__(self, descriptors: Descriptors) -> None:
        self._memory = mmap.mmap(descriptors.board, _BOARD_BYTES)
        self._trail = descriptors.trail
        self._steps = 0

    def post(self, key: str) -> None:
        data = key.encode()
        self._steps += 1
        self._memory[: _HEADER.size + len(data)] = _HEADER.pack(self._steps, len(data)) + data

    def post_and_log(self, key: str) -> None:
        self.post(key)
        os.write(self._trail, f"{key}\0".encode())

    def read(self) -> tuple[int, str]:
        """A count that changes with every step, and the key of the current one: empty outside any step."""
        steps, length = _HEADER.unpack_from(self._memory)
        return steps, self._memory[_HEADER.size : _HEADER.size + length].decode(errors="replace")

    def clear(self) -> None:
        _HEADER.pack_into(self._memory, 0, 0, 0)

    def close(self) -> None:
        self._memory.close()


def read_file(descriptor: int) -> str:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


Answer = Callable[[Any, Board], object]  # runs in the child: takes a request, and posts each step that may be fatal


@dataclass(frozen=True)
class Death:
    """What the parent gets in place of a reply."""

    kind: str  # "crash", "timeout", or "unexpected-error" where the device was lost
    step: str  # empty outside any step
    message: str


# Besides its answer, the child may reply with one of these.


@dataclass(frozen=True)
class Ready:
    """The child has started, or has shown that it can use a device."""


@dataclass(frozen=True)
class Failed:
    """An exception came out of the harness or a reference, not out of the op under test."""

    traceback: str


@dataclass(frozen=True)
class Lost:
    """The device is unusable in this process."""

    message: str


@dataclass(frozen=True)
class Interrupted:
    """The child got a KeyboardInterrupt."""
