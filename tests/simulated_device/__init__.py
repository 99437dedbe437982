"""A simulation of a GPU, as a pytest plugin: `PYTHONPATH=tests pytest -p simulated_device --njt-ops`.

Its memory is the host's, and its dense ops are the CPU's. Its foreach kernels route, pack and launch as CUDA's do.
A process can't get rid of a device again, so tests load this only in a subprocess.
"""

import pytest
import torch

from . import device, faults, foreach


def pytest_addoption(parser):
    parser.addoption(
        "--simulated-fault",
        action="append",
        default=[],
        metavar="OP=FAULT",
        help=f"plant a fault in one foreach op of the simulated device: {', '.join(faults.FAULTS)}",
    )
    parser.addoption("--simulated-refusal", action="append", default=[], metavar="OP=TEXT", help="a dense op raises")
    parser.addoption("--simulated-memory", type=int, metavar="BYTES", help="the largest allocation that succeeds")
    parser.addoption("--simulated-free", default="1024", metavar="GB,...", help="the free memory of each device")
    parser.addoption("--simulated-lacks", action="append", default=[], metavar="DTYPE", help="as MPS lacks float64")


def pytest_configure(config):
    if (reason := device.unavailable()) is not None:
        raise pytest.UsageError(reason)
    kernels = dict.fromkeys(foreach.OPS, foreach.Kernel)
    for given in config.getoption("simulated_fault"):
        op, _, fault = given.partition("=")
        if op not in kernels or fault not in faults.FAULTS:
            raise pytest.UsageError(f"--simulated-fault {given}: ops are {[*kernels]}, faults are {[*faults.FAULTS]}")
        kernels[op] = faults.FAULTS[fault]
    device.runtime.largest_block = config.getoption("simulated_memory")
    device.runtime.refusals = dict(given.split("=", 1) for given in config.getoption("simulated_refusal"))
    device.runtime.free = [int(each) << 30 for each in config.getoption("simulated_free").split(",")]
    device.runtime.lacks = [getattr(torch, name) for name in config.getoption("simulated_lacks")]
    device.install()
    foreach.install(kernels)
