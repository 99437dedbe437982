"""What a child prints. Of a flood, the head and the tail are kept, and none of it goes to disk."""

import contextlib
import os

KEPT_BYTES = 16 << 10  # at each end
_PIPE_BYTES = 1 << 20  # no pipe holds more, so one read empties it


class Output:
    """A pipe. The parent keeps the child's end open too, or a closed one would read as ready for ever."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._kept = bytearray()
        self._dropped = 0

    def drain(self) -> None:
        """A child that finds the pipe full waits for this."""
        with contextlib.suppress(BlockingIOError):
            self._kept += os.read(self.reader, _PIPE_BYTES)
        self._dropped += max(0, len(self._kept) - 2 * KEPT_BYTES)
        del self._kept[KEPT_BYTES:-KEPT_BYTES]

    def read(self) -> str:
        """What has been printed since the last call."""
        self.drain()
        if self._dropped:
            self._kept[KEPT_BYTES:KEPT_BYTES] = f"\n[... {self._dropped:,} bytes left out ...]\n".encode()
        text = self._kept.decode(errors="replace")
        self._kept, self._dropped = bytearray(), 0
        return text

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)
