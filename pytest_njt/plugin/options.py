"""The command-line options and their ini keys. Nothing here imports torch."""

import itertools
import math
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

DEFAULT_TIMEOUT = 120.0
COMPILE_TIMEOUT_FACTOR = 10  # a first inductor compile takes minutes on a loaded machine
ISOLATIONS = ("auto", "spawn", "none")
AUTOMATIC_WORKERS = pytest.StashKey[bool]()  # `-n auto` was given: xdist puts a number in its place

# Name, metavar, help. `--njt-update-known` has the ini key `njt_update_known`, and so on.
_LISTS = (
    ("op", "GLOB", "ops to run, such as foreach.add or 'jagged.*' (default: all)"),
    ("check", "NAME", "checks: forward, inplace, backward, errors, meta, compile, path, conditions, sharded, fuzz"),
    ("device", "NAME", "devices to run on (default: every device present)"),
    ("dtype", "NAME", "dtypes to run (default: all of the level)"),
    ("sample", "GLOB", "samples to run (default: all of the level)"),
    ("tag", "TAG", "tags that a sample needs, such as holes or 'values=nan|values=inf'"),
    ("known", "FILE", "known-issues files, which win over the shipped ones"),
)
_SCALARS = (
    ("level", "LEVEL", "how many samples and dtypes: quick, default or full"),
    ("seed", "N", "the seed of the samples' values (default: 0)"),
    ("fuzz", "N", "Hypothesis examples per fuzz case (default: set by the level)"),
    ("backend", "NAME", "test this registered implementation in place of PyTorch's"),
    ("shard", "I/N", "run shard I of N, counted from 1"),
    ("durations", "REPORT", "balance shards by the seconds in an earlier JSON report"),
    ("timeout", "SECONDS", f"time allowed per sample, 0 for no limit (default: {DEFAULT_TIMEOUT:g})"),
    ("isolation", "MODE", "where ops run: auto (a child process, forked if safe), spawn, or none (in pytest itself)"),
    ("report", "FILE", "write the JSON report"),
    ("html", "FILE", "write the HTML report"),
    ("scripts", "DIR", "write standalone scripts that repeat the new findings"),
    ("update-known", "FILE", "read this known-issues file, and add draft entries for new findings to it"),
)
_NUMBERS = {"seed": "int", "fuzz": "int", "timeout": "float"}
# Known-issues files also serve users' own tests, so naming one doesn't ask for the op cases.
_IMPLY_OPS = frozenset(f"--njt-{name}" for name, _, _ in _LISTS + _SCALARS if name != "known")
_OUTPUTS = frozenset(("--njt-report", "--njt-html", "--njt-scripts"))  # which a watch has too
_TAKE_PATHS = frozenset(f"--njt-{name}" for name, kind, _ in _LISTS + _SCALARS if kind in ("FILE", "DIR", "REPORT"))
_INI_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
_OUR_SETTING = re.compile(r"^\s*(njt_\w+\s*=|addopts.*--njt-)", re.MULTILINE)
# pytest prints ids relative to the current folder, so one that is pasted back may start with "../".
_CASE_ID = re.compile(r"(?:[^:]*[/\\])?(njt::.*)")


@dataclass(frozen=True)
class Options:
    """What the user asked for, from the command line or else the ini file."""

    ids: tuple[str, ...]  # case ids, or their beginnings, given as arguments
    paths: tuple[str, ...]  # where pytest collects the user's own tests
    ops: tuple[str, ...]
    checks: tuple[str, ...]
    devices: tuple[str, ...]
    dtypes: tuple[str, ...]
    samples: tuple[str, ...]
    tags: tuple[str, ...]
    known: tuple[Path, ...]
    level: str
    seed: int | None
    fuzz: int | None
    backend: str | None
    shard: tuple[int, int] | None
    durations: Path | None
    timeout: float
    isolation: str
    report: Path | None
    html: Path | None
    scripts: Path | None
    update_known: Path | None

    @property
    def may_fork(self) -> bool:
        """Whether a child process may be a fork of pytest."""
        return self.isolation == "auto" and sys.platform == "linux"


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("njt", "foreach and jagged op cases (pytest-njt)")
    group.addoption("--njt-ops", action="store_true", help="run the op cases; with no path given, only them")
    parser.addini("njt_ops", "add the op cases to every run", type="bool", default=False)
    group.addoption("--njt-watch", action="store_true", help="check your own tests' jagged and foreach calls")
    group.addoption("--njt-watch-all", action="store_true", help="the same, and check every call that repeats")
    parser.addini("njt_watch", "watch your own tests in every run", type="bool", default=False)
    for name, metavar, text in _LISTS:
        group.addoption(f"--njt-{name}", action="append", metavar=metavar, help=f"{text}; repeat it or use commas")
        parser.addini(_key(name), text, type="args")
    for name, metavar, text in _SCALARS:
        group.addoption(f"--njt-{name}", metavar=metavar, help=text)
        # Native TOML configuration, new in pytest 9, holds a value to its declared type.
        ini_type: Any = _NUMBERS.get(name, "string") if pytest.version_tuple >= (9,) else "string"
        parser.addini(_key(name), text, type=ini_type, default=None)


def ops_requested(config: pytest.Config) -> bool:
    return _asked_for_this_run(config) or bool(_ini(config, "ops"))


def watch_requested(config: pytest.Config) -> bool:
    return config.getoption("njt_watch") or config.getoption("njt_watch_all") or bool(_ini(config, "watch"))


def read(config: pytest.Config) -> Options:
    """Raises pytest.UsageError. The names of ops, checks and the like are checked later, by opdb."""
    _refuse_a_lost_ini_file(config)
    matches = [(arg, _CASE_ID.fullmatch(str(arg))) for arg in config.args]
    only_ops = config.args_source is not pytest.Config.ArgsSource.ARGS and _asked_for_this_run(config)
    only_ops = only_ops and not (config.getoption("njt_watch") or config.getoption("njt_watch_all"))
    return Options(
        ids=tuple(match[1] for _, match in matches if match),
        paths=() if only_ops else tuple(arg for arg, match in matches if not match),
        ops=_names(config, "op"),
        checks=_names(config, "check"),
        devices=_names(config, "device"),
        dtypes=_names(config, "dtype"),
        samples=_names(config, "sample"),
        tags=_names(config, "tag"),
        known=known_files(config),
        level=(_text(config, "level") or "default").lower(),
        seed=_integer(config, "seed"),
        fuzz=_integer(config, "fuzz"),
        backend=_text(config, "backend"),
        shard=_shard(config),
        durations=_path(config, "durations"),
        timeout=_timeout(config),
        isolation=_isolation(config),
        report=_path(config, "report"),
        html=_path(config, "html"),
        scripts=_path(config, "scripts"),
        update_known=_path(config, "update-known"),
    )


def known_files(config: pytest.Config) -> tuple[Path, ...]:
    """The user's known-issues files. The one to update is among them once it exists."""
    files = []
    for value in config.getoption("njt_known") or _ini(config, "known"):
        whole = _resolve(config, "known", value)
        files += [whole] if os.path.exists(whole) else [_resolve(config, "known", part) for part in _split(value)]
    if (updated := _path(config, "update-known")) is not None:
        files = [*files, updated] if os.path.exists(updated) else [file for file in files if file != updated]
    return tuple(dict.fromkeys(files))


def typed_options(config: pytest.Config) -> set[str]:
    """Those on the command line itself, and not in `addopts`."""
    return {str(arg).partition("=")[0] for arg in config.invocation_params.args}


def _asked_for_this_run(config: pytest.Config) -> bool:
    # Only typed options count: a level or a report in `addopts` is a preference, not a request.
    return (
        config.getoption("njt_ops")
        or not (_IMPLY_OPS - _OUTPUTS if watch_requested(config) else _IMPLY_OPS).isdisjoint(typed_options(config))
        or any(_CASE_ID.fullmatch(str(arg)) for arg in config.args)
    )


def _refuse_a_lost_ini_file(config: pytest.Config) -> None:
    """pytest looks for its ini file before it knows our options, starting from any argument that is an existing path.

    Without its `njt_backend` a run would test PyTorch in place of the user's kernel, and pass.
    """
    here, args = config.invocation_params.dir, [str(arg) for arg in config.invocation_params.args]
    outside = [
        (option, value)
        for option, value in itertools.pairwise(args)
        if option in _TAKE_PATHS and os.path.exists(here / value) and not (here / value).resolve().is_relative_to(here)
    ]
    if not outside or config.getoption("inifilename"):
        return
    for file in (folder / name for folder in (here, *here.parents) for name in _INI_FILES):
        if file == config.inipath:
            return
        if os.access(file, os.R_OK) and file.is_file() and _OUR_SETTING.search(file.read_text(errors="replace")):
            option, value = outside[0]
            raise pytest.UsageError(f"write {option}={value}: without the =, pytest takes that path and misses {file}")


def _key(name: str) -> str:
    return "njt_" + name.replace("-", "_")


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(_key(name))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"bad value for the ini key {_key(name)}: {error}") from None


def _bad(name: str, value: str, expected: str) -> pytest.UsageError:
    return pytest.UsageError(f"--njt-{name} takes {expected}, not {value!r}")


def _split(value: str) -> list[str]:
    return [part.strip() for part in value.split(",") if part.strip()]


def _names(config: pytest.Config, name: str) -> tuple[str, ...]:
    values = config.getoption(_key(name)) or _ini(config, name)
    names = tuple(dict.fromkeys(part for value in values for part in _split(str(value))))
    if values and not names:  # most likely an unset shell variable, which must not select everything
        raise _bad(name, values[0], "at least one name")
    return names


def _text(config: pytest.Config, name: str) -> str | None:
    typed = config.getoption(_key(name))
    if typed is not None and not typed.strip():
        raise _bad(name, typed, "a value")
    value = _ini(config, name) if typed is None else typed
    return None if value is None else str(value).strip() or None


def _integer(config: pytest.Config, name: str) -> int | None:
    if (text := _text(config, name)) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >= 2**63:
        raise _bad(name, text, "a whole number from 0 to 2**63 - 1")
    return int(text)


def _shard(config: pytest.Config) -> tuple[int, int] | None:
    if (text := _text(config, "shard")) is None:
        return None
    match = re.fullmatch(r"([0-9]{1,6}) */ *([0-9]{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise _bad("shard", text, "I/N with I from 1 to N, such as 1/4")
    return int(match[1]), int(match[2])


def _timeout(config: pytest.Config) -> float:
    if (text := _text(config, "timeout")) is None:
        return DEFAULT_TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise _bad("timeout", text, "a number of seconds, or 0 for no limit")
    return seconds or math.inf


def _isolation(config: pytest.Config) -> str:
    mode = (_text(config, "isolation") or "auto").lower()
    if mode not in ISOLATIONS:
        raise _bad("isolation", mode, f"one of {', '.join(ISOLATIONS)}")
    return mode if os.name == "posix" else "none"


def _path(config: pytest.Config, name: str) -> Path | None:
    text = _text(config, name)
    return None if text is None else _resolve(config, name, text)


def _resolve(config: pytest.Config, name: str, text: str) -> Path:
    """A typed path is relative to the current folder, and one in the ini file to that file."""
    base = config.invocation_params.dir
    if config.getoption(_key(name)) is None and config.inipath is not None:
        base = config.inipath.parent
    return Path(os.path.abspath(base / os.path.expanduser(text)))
