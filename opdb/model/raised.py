"""An exception as plain data, and rules that tell a deliberate refusal from an accident."""

import re
import traceback
from dataclasses import dataclass

from opdb.runtime.errors import DEVICE_FAULT

_RAGGED_SIZE = re.compile(r"\bj\d+\b")
_DATA_DEPENDENT_SIZE = re.compile(r"\bu\d+\b")
_ADDRESS = re.compile(r"\b0x[0-9a-f]{9,}\b")
# Characters that get escaped. Python source can't hold a NUL, UTF-8 can't hold a surrogate, XML can't hold most of
# these, and a terminal would act on the rest.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

# These types always mean that something went wrong. Code that rejects a call on purpose raises others.
_ACCIDENTS = frozenset(
    ("AttributeError", "KeyError", "NameError", "ImportError", "SyntaxError", "RecursionError", "SystemError")
) | {"MemoryError", "OutOfMemoryError", "AcceleratorError", "DeviceLost", "StopIteration", "ZeroDivisionError"}
_FAULTS = re.compile(r"INTERNAL ASSERT|Internal error|CUDA error", re.I)
# On a machine with no GPU, a CUDA build can raise this while it composes the message of a refusal. It looks like a
# device fault, but is none.
_NO_DRIVER = re.compile(r"driver version is insufficient|no CUDA-capable device")
# The messages of programming mistakes, such as an unknown keyword. They come as a TypeError, IndexError or ValueError,
# as torch's refusals do, so only the text tells them apart.
_SLIPS = re.compile(
    r"takes no (keyword )?arguments|unexpected keyword argument|missing \d+ required|takes .*positional argument"
    r"|multiple values for|invalid combination of arguments|argument '\w+'.* must be \w+.*, not |unsupported operand"
    r"|is not (callable|subscriptable|iterable)|has no len\(\)|(list|tuple) ind(ex out of range|ices must)"
    r"|values to unpack|cannot unpack"
)
_MISSING_KERNEL = re.compile(r"not implemented for|Could not run '.*' with arguments from|not currently implemented")


@dataclass(frozen=True)
class Raised:
    """An exception that can be stored and sent between processes, and that reads the same in each of them."""

    types: tuple[str, ...]  # the name of its class, then those of the bases
    text: str
    frames: tuple[tuple[str, int, str], ...] = ()  # file, line and function, outermost first

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        types = tuple(each.__name__ for each in type(error).__mro__[:-2])
        steps = traceback.walk_tb(error.__traceback__)
        frames = tuple((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in steps)
        return cls(types or (type(error).__name__,), _stable_text(error), frames)

    def __str__(self) -> str:
        return f"{self.type}: {self.text}"

    @property
    def type(self) -> str:
        return self.types[0]

    @property
    def traceback(self) -> str:
        frames = [traceback.FrameSummary(*frame) for frame in self.frames]
        return "".join(traceback.format_list(frames)) + str(self)

    @property
    def is_slip(self) -> bool:
        """Whether it is a programming mistake, such as passing a keyword that the function doesn't take."""
        return self.type in ("TypeError", "IndexError", "ValueError") and _SLIPS.search(self.text) is not None

    @property
    def is_device_fault(self) -> bool:
        return DEVICE_FAULT.search(self.text) is not None

    @property
    def is_accident(self) -> bool:
        """Whether it can't be a deliberate refusal, as with a `KeyError`, an internal assert or a lost device."""
        is_fault = not _ACCIDENTS.isdisjoint(self.types) or _FAULTS.search(self.text) is not None
        return self.is_slip or self.is_device_fault or (is_fault and _NO_DRIVER.search(self.text) is None)

    @property
    def is_refusal(self) -> bool:
        """Whether it looks deliberate. A failed assert or a bad index usually means that the call wasn't foreseen."""
        return not self.is_accident and self.type not in ("AssertionError", "IndexError")

    @property
    def is_missing_kernel(self) -> bool:
        """Whether it says that the dtype or device has no kernel, as opposed to the call being invalid."""
        return _MISSING_KERNEL.search(self.text) is not None


def printable(text: str) -> str:
    """Return `text` with control characters and lone surrogates written as escapes, such as `\\x00`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _stable_text(error: BaseException) -> str:
    """Return the start of the error's message, in a form that is the same in every process.

    Addresses are masked. Torch numbers symbolic sizes such as `j7` by what ran before, so they are renumbered from 1.
    """
    text = _ADDRESS.sub("0x...", printable(" ".join(str(error).strip().splitlines()[:3])))
    # Torch lists these sizes in hash order, so even renumbering them wouldn't be stable.
    text = _DATA_DEPENDENT_SIZE.sub("u*", text)
    numbers: dict[str, int] = {}
    return _RAGGED_SIZE.sub(lambda size: f"j{numbers.setdefault(size[0], len(numbers) + 1)}", text)[:400]
