"""The errors that opdb raises."""

import difflib
import re
from collections.abc import Iterable

# How a failed assert in a kernel is reported. The last word matters, since torch ends the text of every CUDA error with
# a hint on how to "enable device-side assertions".
DEVICE_ASSERT = "device-side assert triggered"
# No call is refused in these words, whether or not the device seems to go on.
DEVICE_FAULT = re.compile(
    rf"illegal (memory access|instruction)|misaligned address|{DEVICE_ASSERT}|unspecified launch failure"
    r"|DEVICE_LOST|device (was )?lost|(CUDA error:|MPS backend) out of memory"
)


class UsageError(ValueError):
    """Raised for bad input, such as an unknown name or a wrong declaration. The message names the cause.

    Example:
        >>> try:
        ...     opdb.get("jagged.sofmax")
        ... except opdb.UsageError as error:
        ...     print(error)
        unknown op 'jagged.sofmax'; did you mean 'jagged.softmax'?
    """


class DeviceLost(RuntimeError):
    """A fault on the device, or an out-of-memory error, left this process unfit to run another sample."""


class EmulatorGap(Exception):
    """The emulator lacks something that a call needs, so the call shows nothing. The message names what."""


class BrokenReference(Exception):
    """A reference raised what is no refusal. That is its cause."""


class Unchecked(Exception):
    """A watched call can't be held to a reference. The message says why."""


def unknown_name(what: str, name: str, valid: Iterable[str]) -> UsageError:
    """The error for a misspelt name, with the nearest valid one."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.0)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
    choices = f" (choose from {', '.join(names)})" if 1 < len(names) <= 16 else ""
    return UsageError(f"unknown {what} {name!r}{hint}{choices}")
