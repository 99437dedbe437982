"""A finding: one thing that went wrong, with its facts as fields and a message that is made from them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opdb.model.raised import Raised, printable
from opdb.model.types import Number

Path = tuple[int | str, ...]  # indices and words that lead to a tensor, such as ("result", "component", 2)
Fact = Number | str | tuple[Any, ...] | None

KINDS = (
    "wrong-value",
    "wrong-metadata",
    "input-changed",
    "out-of-bounds",
    "unexpected-error",
    "missing-error",
    "wrong-path",
    "crash",
    "timeout",
)
FATAL_KINDS = ("crash", "timeout")  # these end the process that runs the case
# These kinds mean that the op went untested, so no known issue can excuse them.
UNTESTED_KINDS = ("broken-reference", "nothing-compared")

# The aspect of a read outside a tensor, which only the emulator sees. Its `argument` is the kernel's name.
STRAY_READ = "stray-read"
ERROR_ASPECTS = ("call", "backward")  # whether the forward call or the backward pass raised
UNREPEATED = "unrepeated"  # the aspect of a crash that didn't happen again in a fresh process
INPUT_STATE = "input-state"  # something other than its elements has changed of an argument, such as its `.grad`
GENERATOR = "generator"  # a random generator was used in the wrong way
# What is wrong, more finely than the kind says it.
ASPECTS = (
    *("values", "gradient", "bias", "truncation", "ranks"),
    *("type", "dtype", "shape", "device", "strides", "aliasing", "version-counter", "requires-grad", "sequence-number"),
    *("ragged-dim", "ragged-size", "offsets", "cached-length"),
    *("input", "input-offsets", "input-cache", "early-write", "output-gradient", INPUT_STATE, GENERATOR),
    *("unused-rows", "gaps", "outside", STRAY_READ),
    *(*ERROR_ASPECTS, "refusal", "route", "recompile", UNREPEATED),
)


class Span(NamedTuple):
    """Where the wrong elements of a result lie along one unit, such as rows 64 to 70 of components of 71 rows."""

    unit: str  # "tensor" of a list, "component" or packed "sequence"; within one, "element", "row" or "column"
    first: int  # the lowest position that has a wrong element
    last: int  # the highest
    from_end: int  # all wrong elements are among this many last positions
    size: int  # the number of positions in the largest list or tensor that has a wrong element


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong. `opdb.check` returns these, and a `CaseResult` lists them.

    The first six fields are the ones to read first. The others hold the message's facts as data, where they apply,
    and don't count when findings are compared for equality.

    Attributes:
        kind: What sort of fault it is, such as "wrong-value", "wrong-metadata", "unexpected-error" or "crash".
        message: The fault in words.
        check: The check that got the wrong answer. It may be "forward" in a backward, compile or fuzz case.
        sample: The sample's name. It is empty if the finding is about a case as a whole.
        tags: The sample's tags.
        known: The id of the known bug that explains it, or None.
        aspect: What is wrong, more finely than `kind` says it, such as "gradient" or "dtype".
        argument: The position or keyword of the operand concerned.
        operand: That operand's name, if the op was declared by its shapes.
        path: The way to the wrong tensor, such as `("result", "component", 2)`.
        index: The index of the wrong element in that tensor.
        attribute: What was read of the tensor, where `aspect` leaves a choice.
        got: What the op gave.
        expected: What it should have given.
        allowed: How far `got` may be from `expected`. None means that they have to be equal.
        error: The exception that was raised.
        follows: Whether it may be a mere effect of wrong metadata in the same sample.
        incidental: Whether it is the true gradient of a wrong result, and so no second bug.
        second_batch: Whether it took a second call of a compiled function to show it.
        spans: Where all of the wrong elements lie.
        near: The known issues that would explain this error but for its message: each id, and the message it expects.

    Example:
        >>> @opdb.implements("foreach.neg", backend="mine")
        ... def wrong_neg(tensors):
        ...     return [t.abs() for t in tensors]
        >>> op = opdb.get("foreach.neg", backend="mine")
        >>> finding = opdb.check(op, op.samples(level="quick")[0])[0]
        >>> finding.kind, finding.got == -finding.expected
        ('wrong-value', True)
    """

    kind: str
    message: str
    check: str = ""
    sample: str = ""
    tags: tuple[str, ...] = ()
    known: str | None = None

    aspect: str = field(default="", compare=False)
    argument: int | str | None = field(default=None, compare=False)
    operand: str = field(default="", compare=False)
    path: Path = field(default=(), compare=False)
    index: tuple[int, ...] | None = field(default=None, compare=False)
    attribute: str = field(default="", compare=False)
    got: Fact = field(default=None, compare=False)
    expected: Fact = field(default=None, compare=False)
    allowed: float | None = field(default=None, compare=False)
    error: Raised | None = field(default=None, compare=False)
    follows: bool = field(default=False, compare=False)
    incidental: bool = field(default=False, compare=False)
    second_batch: bool = field(default=False, compare=False)
    spans: tuple[Span, ...] = field(default=(), compare=False)
    near: tuple[tuple[str, str], ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", printable(self.message))

    @property
    def subject(self) -> tuple[str, str, int | str | None]:
        """What the finding is about. Two findings with the same subject differ only in where and by how much."""
        return self.kind, self.aspect, self.argument


def describe(path: Path) -> str:
    """Return a path in words, such as "result component[2]"."""
    return "".join(f"[{step}]" if isinstance(step, int) else f" {step}" for step in path).strip()


def describe_argument(argument: int | str) -> str:
    return f"argument {argument!r}"


def wrong_element(
    path: Path, index: tuple[int, ...], got: Number, expected: Number, allowed: float | None, remark: str
) -> Finding:
    """Return the finding for a wrong value at `index` of the tensor at `path`. `remark` ends its message."""
    room = "exactly" if allowed is None else f"allowed error {allowed:.3g}"
    message = f"{describe(path)} at index {index}: got {got!r}, expected {expected!r} ({room}); {remark}"
    aspect = "gradient" if path[0] == "gradient" else "values"
    return Finding(
        "wrong-value", message, aspect=aspect, path=path, index=index, got=got, expected=expected, allowed=allowed
    )


def wrong_metadata(aspect: str, path: Path, problem: str, got: Fact = None, expected: Fact = None) -> Finding:
    """Return the finding for a wrong shape, dtype or the like of the tensor at `path`.

    The message is the tensor's name and then `problem`, such as "has strides {got}, expected {expected}".
    """
    message = f"{describe(path)} {problem.format(got=got, expected=expected)}"
    return Finding("wrong-metadata", message, aspect=aspect, path=path, got=got, expected=expected)


def stray_read(kernel: str, message: str) -> Finding:
    return Finding("out-of-bounds", message, aspect=STRAY_READ, argument=kernel)


def unexpected(error: BaseException, doing: str = "", aspect: str = "call") -> Finding:
    """Return the finding for an op that raised `error`. `doing` starts its message, as in "backward "."""
    raised = Raised.of(error)
    return Finding("unexpected-error", f"{doing}raised {raised}", aspect=aspect, error=raised)


def broken_reference(error: Raised) -> Finding:
    return Finding("broken-reference", f"the reference is broken: it raised {error}", error=error)


UNTRACKED = Finding(
    "wrong-metadata", "the result doesn't require a gradient, though its operands do", aspect="requires-grad"
)


def of_ended_process(kind: str, message: str) -> Finding:
    """Return the finding for a sample that crashed, hung or lost the device.

    For the last, `message` is "ItsType: its text". It becomes the error, so that an entry can pin it with `raises`.
    """
    name, _, text = message.partition(": ")
    error = Raised((name, "DeviceLost", "RuntimeError", "Exception"), text) if kind == "unexpected-error" else None
    return Finding(kind, message, error=error)
