"""`pytest-njt watch`: runs a program as Python would, with its calls checked."""

import argparse
import importlib.util
import os
import runpy
import signal
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

import opdb
from pytest_njt.reporting import watched as reporting
from pytest_njt.reporting.html import write_html
from pytest_njt.reporting.report import ReportError, check_writable, write_report


def _program(arguments: argparse.Namespace) -> Callable[[], object]:
    """Sets the arguments and the import path that the program would have."""
    name, *rest = arguments.module or arguments.program or [""]
    if not name:
        raise ReportError("name a program to watch: watch train.py [ARGS], or watch -m MODULE [ARGS]")
    sys.argv = [name, *rest, *arguments.program * bool(arguments.module)]
    if arguments.module:
        sys.path[0] = os.getcwd()
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            raise ReportError(f"no module named {name}")
        return partial(runpy.run_module, name, run_name="__main__", alter_sys=True)
    if not os.path.exists(name):
        raise ReportError(f"can't open {name}: no such file")
    sys.path[0] = os.path.dirname(os.path.realpath(name))
    return partial(_run_file, name)


def _run_file(name: str) -> None:
    """As Python does: `__file__` is absolute, and the module stays `__main__` to the end, for `atexit` and pickle."""
    path = os.path.abspath(name)
    if os.path.isdir(path) or zipfile.is_zipfile(path):
        runpy.run_path(name, run_name="__main__")
        return
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))


def _status_of(error: BaseException) -> int:
    """Says what Python would of the exception that has ended the program."""
    if isinstance(error, SystemExit):
        if error.code is not None and not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    step = error.__traceback__
    while step is not None and step.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        step = step.tb_next
    sys.excepthook(type(error), error.with_traceback(step), step)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def watch_program(arguments: argparse.Namespace) -> int:
    writers = ((arguments.report, write_report), (arguments.html, write_html))
    outputs = [(Path(path).absolute(), write) for path, write in writers if path]  # the program may change folder
    for path in (
        *(path for path, _ in outputs),
        *([Path(arguments.scripts, "script.py")] if arguments.scripts else []),
    ):
        check_writable(path)
    watch = opdb.watch(check_all=arguments.all, known=arguments.known, scripts=arguments.scripts)
    run = _program(arguments)
    command, status, process = ["pytest-njt", "watch", *["-m"] * bool(arguments.module), *sys.argv], 0, os.getpid()
    try:
        with watch as watched:
            run()
    except BaseException as error:
        status = _status_of(error)
        if watched.note and sys.version_info < (3, 11):
            print(watched.note, file=sys.stderr)
    if os.getpid() != process:  # a fork of the program has run to its end
        return status
    record = reporting.watch_record(watched, command)
    sys.stdout.flush()
    lines = [f"pytest-njt watch: torch {torch.__version__}", *reporting.summary([record], "--all")]
    print("\n" + "\n".join(lines), file=sys.stderr)
    for path, write in outputs:
        write(path, reporting.report_of([record], str(torch.__version__), partial=status != 0))
    return status or int(bool(watched.findings))
