"""The child's side: answer each request that arrives, until the socket closes."""

import faulthandler
import gc
import logging
import os
import resource
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import NoReturn

import torch

from opdb.runtime.channel import Answer, Board, Descriptors, Failed, Interrupted, Lost, Ready
from opdb.runtime.errors import DeviceLost

STACK_SIGNAL = signal.SIGUSR2  # asks a child that hangs where it is


def serve(descriptors: Descriptors, answer: Answer) -> NoReturn:
    """Never returns: the frames above may belong to the parent, and must not finish in this process."""
    status = 1
    try:
        _settle_in(descriptors)
        connection, board = Connection(descriptors.socket), Board(descriptors)
        connection.send(Ready())
        while True:
            try:
                request = connection.recv()
            except EOFError:
                status = 0
                break
            reply = _reply(answer, request, board)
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
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in place of the parent's handlers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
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


def _reply(answer: Answer, request: object, board: Board) -> object:
    try:
        return answer(request, board)
    except DeviceLost as error:
        return Lost(str(error))
    except KeyboardInterrupt:
        return Interrupted()
    except SystemExit:
        raise
    except BaseException:  # pytest.fail and pytest.skip raise no Exception
        return Failed(traceback.format_exc())
