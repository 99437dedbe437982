"""A known-issues file as text, however its editor encoded it."""

import codecs
from dataclasses import dataclass
from pathlib import Path

from opdb.runtime.errors import UsageError

MAX_BYTES = 10_000_000

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


@dataclass(frozen=True)
class SavedText:
    """A file's text, with what it takes to add to it in the same style."""

    data: bytes = b""  # as on disk
    text: str = ""  # with "\n" for every line ending
    encoding: str = "utf-8"
    newline: str = "\n"

    def with_appended(self, text: str) -> bytes:
        return self.data + text.replace("\n", self.newline).encode(self.encoding, errors="replace")


def read_text(path: Path) -> SavedText:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise UsageError(f"{path}: no such known-issues file") from None
    except OSError as error:
        raise UsageError(f"{path}: can't read the known-issues file: {error.strerror}") from None
    return decode(data, path)


def decode(data: bytes, path: Path) -> SavedText:
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path}: over 10 MB, which is too large for a known-issues file")
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    for encoding in [_MARKS[mark]] if mark else _unmarked_encodings(data):
        try:
            text = data[len(mark) :].decode(encoding)
        except UnicodeDecodeError:
            continue
        newline = "\r\n" if "\r\n" in text else "\r" if "\r" in text else "\n"
        return SavedText(data, text.replace("\r\n", "\n").replace("\r", "\n"), encoding, newline)
    raise UsageError(f"{path}: not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")


def _unmarked_encodings(data: bytes) -> list[str]:
    # TOML starts with an ASCII character, which UTF-16 pads with a zero byte.
    if data[1:2] == b"\0":
        return ["utf-16-le"]
    if data[:1] == b"\0":
        return ["utf-16-be"]
    return ["utf-8", "cp1252"]
