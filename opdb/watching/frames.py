"""Finds the line of the program that made a call, and keeps the watch's frames out of warnings and tracebacks."""

import contextlib
import os
import re
import runpy
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch

from opdb.runtime import torch_hooks

Relay = Callable[[Callable[..., Any], Any, Any], Any]
Line = tuple[str, int]  # a file and a line number

_OURS = os.path.dirname(__file__) + os.sep, torch_hooks.__file__
_NOT_THE_PROGRAMS = (*_OURS, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__, runpy.__file__, "<frozen ")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_IN_A_TRACE = re.compile(r'File "(.*)", line (\d+)')
_HANDING_OVER = torch.overrides.handle_torch_function.__code__
_RELAY = (lambda relayed, args, kwargs: relayed(*args, **kwargs)).__code__
_relays: dict[Line, Relay] = {}
_replayed = threading.local()  # its `lines` are the source lines of the graph node that this thread is replaying


class Place(NamedTuple):
    """Where a call was made. Each is a file and a line, such as "model.py:41"."""

    where: str  # the innermost line that is neither torch's nor ours
    called_from: str | None = None  # if that is in an installed library: the innermost of the user's own lines


def lines_of(stack_trace: str) -> list[Line]:
    """Return the lines in a stack trace, such as a node of a compiled graph records, the innermost first."""
    return [(file, int(number)) for file, number in reversed(_IN_A_TRACE.findall(stack_trace))]


def current_lines() -> Iterator[Line]:
    """Yield the lines that this thread is at, the innermost first."""
    if (lines := getattr(_replayed, "lines", None)) is not None:
        yield from lines
        return
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def pretend_to_be_at(lines: list[Line]) -> None:
    """Make `current_lines` yield these lines in this thread, so that a replayed graph's ops get their source lines."""
    _replayed.lines = lines


def place_of(lines: Iterable[Line], folder: str) -> Place:
    """Return the place to report for a stack of lines, given innermost first. Paths are made relative to `folder`."""
    where = last = ""
    for file, number in lines:
        last = f"{file.removeprefix(folder + os.sep)}:{number}"
        if file.startswith(_NOT_THE_PROGRAMS):
            continue
        if not (file.startswith(_STANDARD_LIBRARY) or _INSTALLED.search(file)):
            return Place(where, last) if where else Place(last)
        where = where or last
    return Place(where or last)


def relay_from(frame: FrameType) -> Relay:
    """Return a function `relay(function, args, kwargs)` that makes a call as if from the line that `frame` is at.

    Python attributes a warning to the line of the caller. Without a relay, torch's warnings would point at the watch.
    """
    if frame.f_code is _HANDING_OVER and frame.f_back is not None:
        frame = frame.f_back.f_back or frame
    code = frame.f_code
    key = code.co_filename, frame.f_lineno or code.co_firstlineno
    if (relay := _relays.get(key)) is None:
        moved = _RELAY.replace(co_filename=key[0], co_firstlineno=key[1], co_name=code.co_name)
        relay = _relays[key] = FunctionType(moved, frame.f_globals)
    return relay


def _is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS) or code.co_varnames == _RELAY.co_varnames


def drop_our_frames(error: BaseException) -> None:
    """Remove the watch's frames from an error's traceback, so that it reads as it would in an unwatched program."""
    kept, step = [], error.__traceback__
    is_within = False
    while step is not None:
        if not _is_ours(step.tb_frame.f_code):
            kept.append(step)
        elif not is_within and len(kept) > 2 and kept[-1].tb_frame.f_code is _HANDING_OVER:
            del kept[-2:]  # drop the hand-over to the mode; the same function appears again further down
        is_within, step = _is_ours(step.tb_frame.f_code), step.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
