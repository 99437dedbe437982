"""An exception as plain data, and what it says about the code that raised it."""

import re
import traceback
from dataclasses import dataclass

from opdb.runtime.errors import DEVICE_FAULT

_RAGGED_SIZE = re.compile(r"\bj\d+\b")
_DATA_DEPENDENT_SIZE = re.compile(r"\bu\d+\b")
_ADDRESS = re.compile(r"\b0x[0-9a-f]{9,}\b")
# Python source can't hold a NUL, UTF-8 a surrogate, or XML most of these; and a terminal obeys the rest.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

# Nobody raises these to turn a call down.
_ACCIDENTS = frozenset(
    ("AttributeError", "KeyError", "NameError", "ImportError", "SyntaxError", "RecursionError", "SystemError")
) | {"MemoryError", "OutOfMemoryError", "AcceleratorError", "DeviceLost", "StopIteration", "ZeroDivisionError"}
_FAULTS = re.compile(r"INTERNAL ASSERT|Internal error|CUDA error", re.I)
# A CUDA build on a machine with no GPU raises this where it looks for words for a refusal. No device was lost.
_NO_DRIVER = re.compile(r"driver version is insufficient|no CUDA-capable device")
# Python's own complaints about code, under the types that torch also refuses with.
_SLIPS = re.compile(
    r"takes no (keyword )?arguments|unexpected keyword argument|missing \d+ required|takes .*positional argument"
    r"|multiple values for|invalid combination of arguments|argument '\w+'.* must be \w+.*, not |unsupported operand"
    r"|is not (callable|subscriptable|iterable)|has no len\(\)|(list|tuple) ind(ex out of range|ices must)"
    r"|values to unpack|cannot unpack"
)
_MISSING_KERNEL = re.compile(r"not implemented for|Could not run '.*' with arguments from|not currently implemented")


@dataclass(frozen=True)
class Raised:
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
        """Whether Python found fault with the code, such as with a keyword that a function doesn't take."""
        return self.type in ("TypeError", "IndexError", "ValueError") and _SLIPS.search(self.text) is not None

    @property
    def is_device_fault(self) -> bool:
        return DEVICE_FAULT.search(self.text) is not None

    @property
    def is_accident(self) -> bool:
        """Whether it can't be meant as a refusal."""
        is_fault = not _ACCIDENTS.isdisjoint(self.types) or _FAULTS.search(self.text) is not None
        return self.is_slip or self.is_device_fault or (is_fault and _NO_DRIVER.search(self.text) is None)

    @property
    def is_refusal(self) -> bool:
        """Whether it looks deliberate. An assert or a bad index is as a rule code that didn't foresee the call."""
        return not self.is_accident and self.type not in ("AssertionError", "IndexError")

    @property
    def is_missing_kernel(self) -> bool:
        """A dtype or device that nobody wrote a kernel for, as opposed to a call that has no answer."""
        return _MISSING_KERNEL.search(self.text) is not None


def printable(text: str) -> str:
    """With escapes such as `\\x00` for what can't be written everywhere."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _stable_text(error: BaseException) -> str:
    """The same in every process: torch numbers its symbols by what ran before, so they are numbered anew."""
    text = _ADDRESS.sub("0x...", printable(" ".join(str(error).strip().splitlines()[:3])))
    text = _DATA_DEPENDENT_SIZE.sub("u*", text)  # listed in hash order, so no numbering of these would be stable
    numbers: dict[str, int] = {}
    return _RAGGED_SIZE.sub(lambda size: f"j{numbers.setdefault(size[0], len(numbers) + 1)}", text)[:400]
