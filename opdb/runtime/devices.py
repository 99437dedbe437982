"""The release and the devices that torch reports, and the settings under which results are compared."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from opdb.runtime import torch_private
from opdb.runtime.dtypes import DTYPES
from opdb.runtime.errors import DeviceLost


def torch_release() -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def count(device_type: str) -> int:
    """Counting devices, unlike `is_available`, leaves CUDA fit for a forked child."""
    module: Any = getattr(torch, device_type, None)
    if module is None:
        return 0
    return module.device_count() if hasattr(module, "device_count") else int(module.is_available())


def available() -> list[str]:
    return ["cpu", *filter(count, ("cuda", "xpu", "mps", torch_private.privateuse1_name()))]


def lacks_dtype(device: str, dtype: str) -> str | None:
    try:
        torch.zeros(1, dtype=DTYPES[dtype]).to(device).cpu()
    except (TypeError, NotImplementedError) as error:
        return f"{device} has no {dtype}: {error}"
    return None


def synchronize(device: str) -> None:
    if device != "cpu":
        wait = getattr(getattr(torch, device.partition(":")[0], None), "synchronize", None)
        if wait is not None:
            wait(*([device] if ":" in device else []))


def raise_if_lost(device: str, error: Exception) -> None:
    """After an error, find out whether the device can go on."""
    if isinstance(error, DeviceLost):
        raise error
    if isinstance(error, torch.OutOfMemoryError):
        raise DeviceLost(f"{type(error).__name__}: {error}") from error
    try:
        synchronize(device)
    except RuntimeError:
        raise DeviceLost(f"{type(error).__name__}: {error}") from error


@contextmanager
def watched(device: str) -> Iterator[None]:
    """A device can also be lost outside the op: memory runs out as operands are built, or as results are compared."""
    try:
        yield
    except RuntimeError as error:
        raise_if_lost(device, error)
        raise


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _precision_flags() -> list[tuple[Any, str, Any]]:
    backends: Any = torch.backends
    flags = [(backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction", False) for name in ("fp16", "bf16")]
    if hasattr(backends, "fp32_precision"):  # once a user has set these, the older switches raise when read
        mkldnn = backends.mkldnn
        holders = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, mkldnn.matmul, mkldnn.conv]
        return flags + [(h, "fp32_precision", "ieee") for h in holders if h.fp32_precision not in ("none", "ieee")]
    return [*flags, (backends.cuda.matmul, "allow_tf32", False), (backends.cudnn, "allow_tf32", False)]


@contextmanager
def comparable(device: str) -> Iterator[None]:
    """Full precision, NaN in unwritten memory and no warnings. Everything is put back afterwards, the RNG too."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)  # attention logs why each kernel declined; errors stay, for a failing case
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(default_dtype(torch.float32))
        stack.enter_context(torch.enable_grad())
        for holder, name, value in _precision_flags():
            stack.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        stack.callback(
            torch_private.set_deterministic,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch_private.set_deterministic(True, warn_only=True)
        for generator in generators(device):
            stack.push(partial(_restore, generator, generator.get_state()))
        yield


def _restore(generator: torch.Generator, state: torch.Tensor, error_type: type | None, *_: object) -> None:
    if error_type is not DeviceLost:  # a lost device would raise again, and hide that it is lost
        generator.set_state(state)


@cache
def generators(device: str) -> list[torch.Generator]:
    """The default generators that a case on this device can draw from."""
    if device == "cpu":
        return [torch.default_generator]
    index = torch.empty(0, device=device).device.index or 0  # which also initialises the device
    module = getattr(torch, device.partition(":")[0], None)
    return [torch.default_generator, *getattr(module, "default_generators", ())[index : index + 1]]
