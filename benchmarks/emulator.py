"""The emulator's speed, beside torch's CPU kernels: `pytest-njt emulate python -m benchmarks.emulator [--level L]`."""

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

from opdb.engine.levels import LEVELS
from opdb.runtime.emulation import is_emulated

ELEMENTS = 1 << 20


def fused_adam(x: torch.Tensor) -> Callable[[], object]:
    x.grad = x.clone()
    return torch.optim.Adam([x], fused=True).step


def attention(x: torch.Tensor) -> Callable[[], object]:
    heads = x[: 2 * 128 * 64].view(1, 2, 128, 64).half()
    return lambda: scaled_dot_product_attention(heads, heads, heads)


# Each job's unit, how many of those make a second of one call, and what makes the call from a tensor of ELEMENTS.
PER_ELEMENT = ("ns per element", 1e9 / ELEMENTS)
JOBS: dict[str, tuple[str, float, Callable[[torch.Tensor], Callable[[], object]]]] = {
    "`add` of 16 elements": ("µs", 1e6, lambda x: lambda small=x[:16]: small + small),
    "`sum`": (*PER_ELEMENT, lambda x: x.sum),
    "`add`": (*PER_ELEMENT, lambda x: lambda: x + x),
    "`exp`": (*PER_ELEMENT, lambda x: x.exp),
    "fused Adam": (*PER_ELEMENT, fused_adam),
    "`randn`": (*PER_ELEMENT, lambda x: x.normal_),
    "`sort`": (*PER_ELEMENT, lambda x: x.sort),
    "flash attention, 2 x 128 x 64": ("ms", 1e3, attention),
}


def seconds_per_call(call: Callable[[], object]) -> float:
    """The least of five rounds, after a first call that loads the kernel."""
    call()
    rounds = []
    for _ in range(5):
        started, calls = time.process_time(), 0
        while time.process_time() - started < 0.1:
            call()
            calls += 1
        rounds.append((time.process_time() - started) / calls)
    return min(rounds)


def cpu_seconds_of_run(level: str, device: str) -> float:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent()
    command = [sys.executable, "-m", "pytest", "--njt-level", level, "--njt-device", device, "-n", "auto", "-q"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return spent() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--level", choices=LEVELS, help="also time a whole run of this level on each device")
    level = parser.parse_args().level
    if not is_emulated("cuda"):
        parser.error("run it under `pytest-njt emulate`")
    torch.set_num_threads(1)
    print("| | emulator | CPU kernel | ratio |\n| --- | --- | --- | --- |")
    for name, (unit, scale, prepare) in JOBS.items():
        emulated, native = (scale * seconds_per_call(prepare(torch.randn(ELEMENTS).to(d))) for d in ("cuda", "cpu"))
        print(f"| {name} | {emulated:.3g} {unit} | {native:.3g} | {emulated / native:.1f}x |", flush=True)
    if level is not None:
        emulated, native = (cpu_seconds_of_run(level, device) for device in ("cuda", "cpu"))
        print(f"| the `{level}` level | {emulated:.0f} CPU seconds | {native:.0f} | {emulated / native:.1f}x |")


if __name__ == "__main__":
    main()
