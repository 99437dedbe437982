"""Compiles C++ on first use and caches the result, for the emulator and for the backend `cuda-host`.

It is a package of its own because both need it, and the emulator must start without importing torch.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock

CACHE_VARIABLE = "OPDB_CACHE"
_ERRORS_SHOWN = 3

Tell = Callable[[str], None]  # takes a line of progress


class BuildError(Exception):
    """Something that a build needs is missing or broken. The message says what to do."""


def digest(parts: Iterable[bytes]) -> str:
    """A short name for some content."""
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]


def publish(built: Path, path: Path) -> Path:
    """Moves a finished file into the cache, with a digest by which `is_intact` knows it later."""
    Path(f"{path}.digest").write_text(digest([built.read_bytes()]))
    return built.replace(path)


def is_intact(path: Path) -> bool:
    """Whether a file was published, and has not been cut off or changed since."""
    recorded = Path(f"{path}.digest")
    return path.exists() and recorded.exists() and recorded.read_bytes() == digest([path.read_bytes()]).encode()


@dataclass(frozen=True)
class Toolchain:
    """The compiler and the cache, as one part of the product uses them."""

    user: str  # that part's name, for messages and for its folder in the cache

    def compiler(self) -> list[str]:
        """The command that `CXX` names, or `c++`."""
        program, *options = shlex.split(os.environ.get("CXX", "")) or ["c++"]
        if (path := shutil.which(program)) is None:
            advice = "install g++, or set CXX"
            raise BuildError(f"{self.user} needs a C++20 compiler, and {program!r} was not found: {advice}")
        return [path, *options]

    @contextmanager
    def folder(self, name: str, recipe: object) -> Iterator[Path]:
        """The cache's folder for what this compiler makes from `recipe`, locked against other processes."""
        version = subprocess.run([*self.compiler(), "--version"], capture_output=True).stdout
        cache = Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("pytest-njt")).expanduser().resolve()
        folder = cache / self.user / f"{name}-{digest([repr([self.compiler(), version, recipe]).encode()])}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "lock"):
                yield folder
        except OSError as error:
            raise BuildError(f"{self.user} can't build in {cache} ({CACHE_VARIABLE} can move it): {error}") from None

    @contextmanager
    def announcing(self, what: object, tell: Tell) -> Iterator[None]:
        """Tells that a build starts, and how long it took."""
        tell(f"{self.user}: building {what}...")
        started = time.perf_counter()
        yield
        tell(f"{self.user}: built {what} in {time.perf_counter() - started:.0f} s")

    def run(self, arguments: list[str], log: Path, failure: str) -> None:
        """Runs the compiler. If it fails, raises `failure` with its first errors, and leaves the rest in `log`."""
        command = [*self.compiler(), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            log.write_text(f"{shlex.join(command)}\n{done.stdout}{done.stderr}", encoding="utf-8")
            errors = [line for line in done.stderr.splitlines() if "error" in line] or done.stderr.splitlines()
            raise BuildError("\n  ".join([failure, *errors[:_ERRORS_SHOWN], f"all of its output is in {log}"]))
