"""The release and the devices that torch reports, and the settings under which results are compared."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from opdb.runtime import emulation, torch_private
from opdb.runtime.dtypes import DTYPES, FLOAT8
from opdb.runtime.errors import DEVICE_FAULT, DeviceLost, EmulatorGap
from opdb.runtime.precision import full_precision


def torch_release() -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def type_of(device: str) -> str:
    return device.partition(":")[0]


def module_of(device: str) -> Any:
    """Such as `torch.cuda`. None if there is none."""
    return getattr(torch, type_of(device), None)


def count(device: str) -> int:
    """How many there are of its type. Counting, unlike `is_available`, leaves CUDA fit for a forked child."""
    module = module_of(device)
    if module is None:
        return 0
    return module.device_count() if hasattr(module, "device_count") else int(module.is_available())


def available() -> list[str]:
    return ["cpu", *filter(count, ("cuda", "xpu", "mps", torch_private.privateuse1_name()))]


def has_started(device: str) -> bool:
    """Whether this process has started the device's driver, after which no fork of it can use the device."""
    is_initialized = getattr(module_of(device), "is_initialized", None)
    return is_initialized is not None and is_initialized()


def neighbour(device: str) -> str | None:
    """Another device of its type."""
    if device == "cpu" or count(device) < 2:
        return None
    index = torch.empty(0, device=device).device.index or 0
    return f"{type_of(device)}:{(index + 1) % count(device)}"


def free_memory(device: str) -> list[int]:
    """In bytes: of that device if it has an index, or else of each of its type. Nothing where torch can't tell."""
    ask = getattr(module_of(device), "mem_get_info", None)
    indices = [int(device.partition(":")[2])] if ":" in device else range(count(device))
    return [] if ask is None else [ask(index)[0] for index in indices]


@cache
def lacks_dtype(device: str, dtype: str) -> str | None:
    try:
        with emulation.raising_gaps(device):
            torch.zeros(1, dtype=(DTYPES | FLOAT8)[dtype]).to(device).cpu()
    except EmulatorGap as gap:  # an earlier call has left the emulator unusable
        return str(gap)
    except (TypeError, NotImplementedError) as error:
        return f"{device} has no {dtype}: {error}"
    return None


def synchronize(device: str) -> None:
    if device != "cpu" and (wait := getattr(module_of(device), "synchronize", None)) is not None:
        # A type with one device, such as MPS, takes no argument.
        wait(*([device] if ":" in device and count(device) > 1 else []))


def raise_if_lost(device: str, error: Exception) -> None:
    """After an error, find out whether the device can go on."""
    if isinstance(error, DeviceLost):
        raise error
    if isinstance(error, torch.OutOfMemoryError) or (device != "cpu" and DEVICE_FAULT.search(str(error))):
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
        stack.enter_context(torch_private.unfrozen_backend_flags())
        stack.enter_context(full_precision())
        stack.callback(
            torch_private.set_deterministic,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch_private.set_deterministic(True, warn_only=True)
        if emulation.is_emulated(device):  # it lacks cuDNN, and torch has convolutions and attention of its own
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
            stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
        for generator in generators(device):
            stack.push(partial(_restore, generator, generator.get_state()))
        yield


@dataclass(frozen=True)
class ModuleGenerator:
    """The default generator of a device whose module, like `torch.mps`, has only functions for it."""

    module: Any
    device: str

    def manual_seed(self, seed: int) -> None:
        (getattr(self.module, "manual_seed", None) or self.module.manual_seed_all)(seed)

    def get_state(self) -> torch.Tensor:
        return self.module.get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        self.module.set_rng_state(state, self.device)


Generator = torch.Generator | ModuleGenerator


def _restore(generator: Generator, state: torch.Tensor, error_type: type | None, *_: object) -> None:
    if error_type is not DeviceLost:  # a lost device would raise again, and hide that it is lost
        generator.set_state(state)


@cache
def generators(device: str) -> list[Generator]:
    """The default generators that a case on this device can draw from."""
    if device == "cpu":
        return [torch.default_generator]
    index = torch.empty(0, device=device).device.index or 0  # which also initialises the device
    module = module_of(device)
    if own := getattr(module, "default_generators", ())[index : index + 1]:
        return [torch.default_generator, *own]
    can_seed = hasattr(module, "manual_seed") or hasattr(module, "manual_seed_all")
    if can_seed and hasattr(module, "get_rng_state") and hasattr(module, "set_rng_state"):
        return [torch.default_generator, ModuleGenerator(module, device)]
    return [torch.default_generator]
