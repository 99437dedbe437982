"""Runs a few lines of plain torch in a process of their own, which nothing that other tests did can reach."""

import multiprocessing
import os
import sys
import tempfile
import types
import warnings
from unittest import mock

import torch

from opdb.model.raised import Raised

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "torch.nested._internal.ops", "torch.distributed.tensor", "opdb.model.raised", "pytest"]
)


def _run(source, folder, sender):
    os.chdir(folder)  # torch dumps a graph that it cannot partition into the current folder
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    # Some releases of Dynamo look a function's globals up in the module that it names.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        exec(compile(source, "<repro>", "exec"), vars(main))
    except Exception as error:
        causes = [error]
        while cause := causes[-1].__cause__ or causes[-1].__context__:
            causes.append(cause)
        sender.send([Raised.of(each) for each in causes])
    else:
        sender.send([])


def outcome(source):
    """The exception and its causes, or "crash"."""
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    # The variable keeps the server from starting CUDA, after which no fork could use it.
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        process = _CONTEXT.Process(target=_run, args=(source, folder, sender))
        process.start()
        sender.close()
        try:
            return receiver.recv()
        except EOFError:
            assert process.join() or process.exitcode < 0, "the process did not start"
            return "crash"
        finally:
            process.join()
