"""A sample: the recipe for one call, with its name and tags."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from opdb.model.recipes import Call, Dense, Jagged, Operand, Same, TensorList, by_argument, operands_in
from opdb.model.tags import operand_tags
from opdb.runtime.dtypes import INEXACT


@dataclass(frozen=True, eq=False)
class Sample:
    """The recipe for one call of an op. It holds no tensors, and `build` makes the same values from it each time.

    Get samples from `Op.samples`, `opdb.list_samples` or `opdb.strategies.samples`.

    Attributes:
        name: The family's name, and then each choice that differs from the simplest, as in "reduce:layout=holes".
        family: The name of the group of samples that it comes from, which is often one overload of the op.
        call: A description of each argument.
        dtype: The name of the dtype that it tests.
        picks: Every choice that was made for it, the check's too, such as `{"layout": "holes", ...}`.
        traits: Marks on those choices that decide how often they are run, such as that one is large.
        seed: The seed of the values in its tensors.
        check_picks: Only the check's own choices, such as which operands need a gradient.
        op: The name of the op that it was listed for. It is empty inside the engine, where ops share samples.

    Example:
        >>> sample = opdb.get("jagged.sum").samples(level="quick")[0]
        >>> sample.name, sample.dtype, "layout=contiguous" in sample.tags
        ('reduce', 'float32', True)
    """

    name: str
    family: str
    call: Call
    dtype: str
    picks: dict[str, str]
    traits: frozenset[str] = frozenset()
    seed: int = 0
    check_picks: dict[str, str] = field(default_factory=dict)
    op: str = ""

    def build(self, device: str | torch.device = "cpu") -> Any:
        """Return new tensors for one call of the sample's op: an `Operands`, with `args` and `kwargs`.

        Args:
            device: The device to put the tensors on.

        Example:
            >>> op = opdb.get("foreach.neg")
            >>> built = op.samples(level="quick")[0].build("cpu")
            >>> result = op(*built.args, **built.kwargs)
        """
        import opdb  # the code that makes tensors is built on this module

        return opdb.build(self, device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sample) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Sample({self.name!r}, {self.dtype})"

    @property
    def _identity(self) -> tuple[str, str, str, int]:
        return self.op, self.name, self.dtype, self.seed

    @property
    def values(self) -> str:
        """The kind of values that its tensors hold, such as "ordinary" or "nan"."""
        return self.picks.get("values", "ordinary")

    @property
    def differentiated(self) -> tuple[int, ...]:
        """Which of the call's operands need a gradient, by the `grad` pick: all, only-N or not-N of those that can."""
        able = [index for index, operand in enumerate(self.call.operands) if self._is_differentiable(operand)]
        mode, _, position = self.check_picks.get("grad", "all").partition("-")
        if not position.isdecimal():
            return tuple(able)
        if len(able) < max(int(position) + 1, 2 if mode == "only" else 3):  # it would repeat another pick
            return ()
        return tuple(index for index in able if (index == able[int(position)]) == (mode == "only"))

    def _is_differentiable(self, operand: Operand) -> bool:
        dtypes = operand.dtypes if isinstance(operand, TensorList) else (operand.dtype,)
        return operand.differentiable and all((dtype or self.dtype) in INEXACT for dtype in dtypes)

    @property
    def _involves_complex(self) -> bool:
        names = [self.dtype, *(operand.dtype for operand in self.call.operands if not isinstance(operand, TensorList))]
        arguments = (*self.call.args, *self.call.kwargs.values())
        return any("complex" in (name or "") for name in names) or any(isinstance(each, complex) for each in arguments)

    def _gradient_tags(self) -> Iterator[str]:
        chosen = [self.call.operands[index] for index in self.differentiated]
        for key, argument in by_argument(self.call.args, self.call.kwargs):
            recipe = self.call.args[argument.position] if isinstance(argument, Same) else argument
            if any(operand is each for operand in operands_in(recipe) for each in chosen):
                yield f"needs-grad={key}"
                if key in self.call.names:
                    yield f"needs-grad={self.call.names[key]}"
        if any(isinstance(operand, Dense) for operand in chosen):
            yield "dense-needs-grad"

    @cached_property
    def tags(self) -> frozenset[str]:
        """The words that select it: each choice, such as "layout=holes", and facts such as "nonfinite"."""
        tags = {f"family={self.family}", *self.call.labels, *(f"{axis}={label}" for axis, label in self.picks.items())}
        if self.values in ("nan", "inf", "masked"):
            tags.add("nonfinite")
        if any(isinstance(argument, Same) for argument in self.call.args):
            tags.add("aliased")
        for operand in self.call.operands:
            tags.update(operand_tags(operand))
        if "grad" in self.check_picks:
            tags.update(self._gradient_tags())
        if self._involves_complex:
            tags.add("complex")
        first = next((operand for operand in self.call.operands if isinstance(operand, Jagged)), None)
        if first is not None:
            tags.add(f"ndim={first.ndim}")
        return frozenset(tags)
