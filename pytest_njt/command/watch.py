"""`pytest-njt watch`: runs a program as a child process, and reports what the watch finds in each of its processes.

This process is the supervisor. Each watched process keeps a journal, a JSON file in a temporary folder, which the
supervisor polls. So the findings survive a crash of the program.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from pytest_njt.reporting import watched as reporting
from pytest_njt.reporting.html import write_html
from pytest_njt.reporting.merge import merge_shards, read_shards
from pytest_njt.reporting.records import Report
from pytest_njt.reporting.report import ReportError, check_writable, printable, write_report

_STARTUP = Path(__file__).with_name("startup")
_SECONDS_BETWEEN_READS = 0.1
_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGQUIT")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")


def _name_of(program: list[str]) -> list[str]:
    """Return the words that name the program. Its arguments may hold tokens, so they go into no report."""
    if not program or program == ["-m"]:
        raise ReportError("name a program to watch: watch train.py [ARGS], or watch -m MODULE [ARGS]")
    if not program[0].startswith("-m"):
        if not os.path.exists(program[0]):
            raise ReportError(f"can't open {program[0]}: no such file")
        return program[:1]
    module = program[0][2:] or program[1]
    _require_module(module)
    return ["-m", module]


def _require_module(name: str) -> None:
    top = name.partition(".")[0]
    if not top or not (PathFinder.find_spec(top, [os.getcwd()]) or find_spec(top)):
        raise ReportError(f"no module named {name}")


def _say(lines: Iterable[str]) -> None:
    with suppress(OSError, ValueError):  # with stderr closed, the reports and the exit code still stand
        print(printable("\n".join(lines)), file=sys.stderr, flush=True)


class _Journals:
    """Reads the journals, and keeps the latest record of each watched process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Path, tuple[tuple[int, ...], reporting.WatchRecord]] = {}
        self._told: set[object] = set()
        self.torch_version = metadata.version("torch")

    @property
    def records(self) -> list[reporting.WatchRecord]:
        return [record for _, (_, record) in sorted(self._read.items())]

    def read(self) -> None:
        """Read the journals that have changed, and print the findings that are new."""
        for path in self._folder.glob("*.json"):
            status = path.stat()
            stamp = status.st_mtime_ns, status.st_ino, status.st_size
            if path not in self._read or self._read[path][0] != stamp:
                journal = json.loads(path.read_text())
                self._read[path], self.torch_version = (stamp, journal["record"]), journal["torch"]
        for key, found in reporting.by_line(self.records).items():
            if key not in self._told:
                self._told.add(key)
                _say(["", f"pytest-njt watch: {reporting.described(found)}"])


def _run(program: list[str], environment: dict[str, str], journals: _Journals) -> int:
    """Run the program to its end, and return its exit code as a shell gives it."""
    child = subprocess.Popen([sys.executable, *program], env=environment, close_fds=False)

    def pass_on(number: int, frame: object) -> None:
        # A terminal sends Ctrl-C and Ctrl-\ to the child too, which must not get them twice.
        if not (signal.Signals(number).name in _FROM_THE_KEYBOARD and os.isatty(0)):
            child.send_signal(number)

    for name in (each for each in _PASSED_ON if hasattr(signal, each)):
        signal.signal(getattr(signal, name), pass_on)
    while child.returncode is None:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS_BETWEEN_READS)
        journals.read()
    if child.returncode >= 0:
        return child.returncode
    _say([f"pytest-njt watch: the program was ended by a signal: {signal.strsignal(-child.returncode)}"])
    return 128 - child.returncode


def _of_rank(path: Path, rank: object) -> Path:
    return path.with_name(f"{path.name}.rank{rank}.json")


def _write(report: Report, json_path: Path | None, html_path: Path | None, rank: str | None) -> None:
    """Write the reports. Where each rank has a supervisor of its own, each adds its report to the others'."""
    if (first := json_path or html_path) is None:
        return
    if rank is None:
        return _write_both(report, json_path, html_path)
    write_report(_of_rank(first, rank), report)
    size = os.environ.get("WORLD_SIZE", "")
    with FileLock(first.with_name(f".{first.name}.lock")):
        ranks = (_of_rank(first, each) for each in range(int(size) if size.isdecimal() else 1024))
        _write_both(merge_shards(read_shards([str(each) for each in ranks if each.exists()])), json_path, html_path)


def _write_both(report: Report, json_path: Path | None, html_path: Path | None) -> None:
    for path, write in ((json_path, write_report), (html_path, write_html)):
        if path is not None:
            write(path, report)


def watch_program(arguments: argparse.Namespace) -> int:
    """Run `pytest-njt watch`. Return the program's exit code if it failed, and otherwise that of the findings."""
    command = ["pytest-njt", "watch", *_name_of(arguments.program)]
    json_path, html_path, scripts = (
        each and Path(each).absolute() for each in (arguments.report, arguments.html, arguments.scripts)
    )
    for path in filter(None, (json_path, html_path, scripts and scripts / "script.py")):
        check_writable(path)
    for module in arguments.modules:
        _require_module(module)
    if arguments.known:
        from opdb import UsageError, known  # this imports torch, which otherwise isn't needed until the end

        try:
            known.load(arguments.known)
        except UsageError as error:
            raise ReportError(str(error)) from None
    rank = os.environ["RANK"] if os.environ.get("RANK", "").isdecimal() else None
    if rank is not None and (first := json_path or html_path):
        _of_rank(first, rank).unlink(missing_ok=True)  # an earlier run's report must not be merged

    with tempfile.TemporaryDirectory(prefix="pytest-njt-", ignore_cleanup_errors=True) as folder:
        settings = {
            "journals": folder,
            "command": command,
            "check_all": arguments.all,
            "known": [str(Path(each).expanduser().absolute()) for each in arguments.known],
            "scripts": scripts and str(scripts),
            "modules": arguments.modules,
            "folder": os.getcwd(),
            "prefix": sys.prefix,
            "import_path": [
                *(each for each in sys.path if each not in ("", os.getcwd())),
                str(Path(__file__).parents[2]),
            ],
        }
        python_path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTEST_NJT_WATCH": json.dumps(settings), "PYTHONPATH": python_path}
        journals = _Journals(Path(folder))
        status = _run(arguments.program, environment, journals)
    records = journals.records
    _say(["", f"pytest-njt watch: torch {journals.torch_version}", *reporting.summary(records, "--all")])
    if json_path or html_path:
        _write(reporting.report_of(records, journals.torch_version, partial=status != 0), json_path, html_path, rank)
    return status or reporting.exit_code(records)
