"""The program's own lines: which one made a call, and keeping ours out of its warnings and tracebacks."""

import contextlib
import os
import runpy
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

Relay = Callable[[Callable[..., Any], Any, Any], Any]

_OURS = os.path.dirname(__file__) + os.sep
_NOT_THE_PROGRAMS = (_OURS, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__, runpy.__file__, "<frozen ")
_HANDING_OVER = torch.overrides.handle_torch_function.__code__
_RELAY = (lambda relayed, args, kwargs: relayed(*args, **kwargs)).__code__
_relays: dict[tuple[str, int], Relay] = {}


def programs_line(folder: str) -> str:
    """The innermost that is neither torch's nor ours, as `file:line`. A file within the folder is named from there."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_PROGRAMS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(folder + os.sep)}:{frame.f_lineno}"


def relay_from(frame: FrameType) -> Relay:
    """Makes a call as if from that frame's line, which is where Python then files the call's warnings."""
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
    """Leaves the traceback as it would be in an unwatched program."""
    kept, step = [], error.__traceback__
    is_within = False
    while step is not None:
        if not _is_ours(step.tb_frame.f_code):
            kept.append(step)
        elif not is_within and len(kept) > 2 and kept[-1].tb_frame.f_code is _HANDING_OVER:
            del kept[-2:]  # a function that has handed itself over to the mode runs again below
        is_within, step = _is_ours(step.tb_frame.f_code), step.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
