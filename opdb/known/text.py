"""A known-issues file as text, however its editor encoded it."""

from dataclasses import dataclass
from pathlib import Path

from charset_normalizer import from_bytes

from opdb.runtime.errors import UsageError

MAX_BYTES = 10_000_000
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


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
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False)
    if (match := matches.best()) is None:
        raise UsageError(f"{path}: not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    if match.encoding == "cp1252":  # among TOML's punctuation, it can outscore the UTF-8 that a file is in
        match = next((each for each in matches if each.encoding == "utf_8"), match)
    text, encoding = str(match), match.encoding
    if encoding in ("utf_16", "utf_32"):  # what is appended needs the file's byte order, and no second mark
        encoding += "_le" if data.startswith(b"\xff") else "_be"
    newline = "\r\n" if "\r\n" in text else "\r" if "\r" in text else "\n"
    return SavedText(data, text.replace("\r\n", "\n").replace("\r", "\n"), encoding, newline)
