"""The child's side: run each case that arrives, until the socket closes."""

import faulthandler
import gc
import logging
import os
import resource
import signal
import sys
import traceback
import warnings
from functools import cache
from multiprocessing.connection import Connection
from typing import NoReturn

import torch

from opdb.errors import DeviceLost
from opdb.results import Case, Finding
from opdb.runner import run_case
from pytest_njt.imports import import_compiler
from pytest_njt.isolation.channel import Board, Descriptors, Interrupted, Lost, Raised, Ready
from pytest_njt.plan import Plan

STACK_SIGNAL = signal.SIGUSR2  # asks a child that hangs where it is

Request = str | tuple[Case, dict[str, Finding]]  # a device to try out, or a case and its fatal steps


def serve(descriptors: Descriptors, plan: Plan) -> NoReturn:
    """Never returns: the frames above belong to a pytest session that must not finish in this process."""
    status = 1
    try:
        _settle_in(descriptors)
        connection, board = Connection(descriptors.socket), Board(descriptors.board)
        connection.send(Ready())
        while True:
            try:
                request = connection.recv()
            except EOFError:
                status = 0
                break
            reply = _answer(request, plan, board, descriptors.trail)
            sys.stdout.flush()
            sys.stderr.flush()
            connection.send(reply)
    except SystemExit as exit_request:
        status = exit_request.code if isinstance(exit_request.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _settle_in(descriptors: Descriptors) -> None:
    # First of all: a fork has none of OpenMP's threads, and a parallel op would wait for them for ever.
    torch.set_num_threads(1)
    gc.freeze()  # the parent's garbage is not ours to finalize, and scanning its objects would copy their pages
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "16")  # oneDNN would keep a kernel for each of 1,024 shapes, in 175 MB
    warnings.simplefilter("ignore")  # under -W error, a warning from torch would pass for the op's own exception

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(descriptors.stdout, 1)
    os.dup2(descriptors.stderr, 2)
    sys.stdout, sys.stderr = (
        open(number, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )

    # pytest's handlers would keep every record, for a report that this process never makes.
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            logger.handlers = [each for each in logger.handlers if not type(each).__module__.startswith("_pytest.")]

    faulthandler.enable(descriptors.stack, all_threads=False)
    faulthandler.register(STACK_SIGNAL, descriptors.stack, all_threads=False)
    # Linux ignores a limit of 0 when it pipes cores to a crash reporter, but takes 1 to mean none.
    _, hard = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (1 if sys.platform == "linux" and hard else 0, hard))


def _answer(request: Request, plan: Plan, board: Board, trail: int) -> object:
    def post_and_log(key: str) -> None:
        board.post(key)
        os.write(trail, f"{key}\0".encode())

    try:
        if isinstance(request, str):
            _try_out(request)
            return Ready()
        case, fatal = request
        if case.family == "jagged":
            _load_compiler()
        return run_case(case, plan.settings, plan.known, on_step=post_and_log if fatal else board.post, fatal=fatal)
    except DeviceLost as error:
        return Lost(str(error))
    except KeyboardInterrupt:
        return Interrupted()
    except SystemExit:
        raise
    except BaseException:  # pytest.fail and pytest.skip raise no Exception
        return Raised(traceback.format_exc())


@cache
def _load_compiler() -> None:
    """Ahead of the first jagged tensor, whose sample would have to do it within its timeout."""
    gc.collect()  # what earlier cases left must not be frozen
    import_compiler()
    gc.freeze()


def _try_out(device: str) -> None:
    """Raises in a fork of a process that had started the device's driver, or autograd's threads."""
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).clone().backward()
    torch.ones(1, dtype=torch.float32, device="cpu").to(device).cpu()
