"""What a watched call should give: its reference, run on the copies in each way that a comparison asks for."""

import random
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from opdb.checks.trial import REFUSALS
from opdb.comparison.compare import Comparison
from opdb.comparison.structure import Malformed, map_tensors, pair_up
from opdb.comparison.tolerance import Precision
from opdb.known.wrong_references import Model, Reference
from opdb.model.findings import Finding
from opdb.model.op import Accuracy, Function, Op
from opdb.model.types import Result
from opdb.runtime import devices
from opdb.runtime.dtypes import is_inexact
from opdb.tensors.builder import Shift
from opdb.tensors.reference_modes import ReferenceMode
from opdb.watching.aside import same_random_numbers
from opdb.watching.copies import Copy, JaggedCopy, dense_of, mapped, strided_copy, tensors_in
from reference_impls.inplace import store

AS_CALLED = ReferenceMode("as-called")  # each operand on its own device, in its own dtype
_HALF = (torch.float16, torch.bfloat16)


@dataclass
class _Operands:
    """For one run of the reference."""

    mode: ReferenceMode
    widens: bool  # half precision to float32
    tracked: Collection[int] = ()
    shift: Shift | None = None
    made: dict[int, Any] = field(default_factory=dict)  # by the id of the copy
    leaves: dict[int, Any] = field(default_factory=dict)

    def of(self, value: Any) -> Any:
        if not isinstance(value, Copy):
            return self._scalar(value)
        if id(value) not in self.made:
            self.made[id(value)] = self._tensor(value)
        return self.made[id(value)]

    def _scalar(self, value: Any) -> Any:
        """A kernel may round a Python number to float32, which shows in 1 - 0.999."""
        if type(value) is float and self.mode.nudge and value % 1:
            noise = random.Random(f"{value} {self.mode.trial}").gauss(0, 1)
            return value * (1 + min(self.mode.nudge, Precision.of(torch.float32).eps) * noise)
        return self.mode.argument(value)

    def _tensor(self, copy: Copy) -> Any:
        dense = strided_copy(dense_of(copy))
        dense = dense.float() if self.widens and dense.dtype in _HALF else dense
        dense = dense if self.mode is AS_CALLED else self.mode.convert(dense.cpu())
        tensors = copy.pieces(dense) if isinstance(copy, JaggedCopy) else [dense]
        if id(copy) in self.tracked:
            tensors = [(self.shift or torch.detach)(each).requires_grad_() for each in tensors]
        made = copy.stored(tensors, dense) if isinstance(copy, JaggedCopy) else tensors[0]
        if id(copy) in self.tracked:
            self.leaves[id(copy)] = made
        return made


@dataclass(frozen=True)
class Answers:
    op: Op
    reference: Function
    args: tuple[Any, ...]  # with copies for tensors
    kwargs: dict[str, Any]
    written: tuple[int, ...] = ()  # the positions that the call writes
    stores: bool = False  # the reference gives a result, which has yet to be stored in the target
    pick: Function | None = None
    autocast: torch.dtype | None = None  # the dtype that it lowers to, if it is on
    casts: bool = False  # the result's dtype is autocast's or `out=`'s to choose
    is_modelled: bool = False

    @cached_property
    def copies(self) -> list[Copy]:
        return list({id(each): each for each in tensors_in([self.args, self.kwargs])}.values())

    @cached_property
    def devices(self) -> set[str]:
        return {str(dense_of(each).device) for each in self.copies}

    def with_models(self, models: Sequence[Model], tags: frozenset[str]) -> "Answers":
        reference = self.reference
        for each in reversed(models):
            reference = partial(each, Reference(reference, tags))
        return replace(self, reference=reference, is_modelled=True)

    def operands(self, mode: ReferenceMode, tracked: Collection[int] = (), shift: Shift | None = None) -> _Operands:
        widens = self.autocast is not None and self.op.accuracy is not Accuracy.EXACT and not self.op.pointwise
        return _Operands(mode, widens, tracked, shift)

    def run(self, operands: _Operands) -> Any:
        args, kwargs = mapped(operands.of, [list(self.args), self.kwargs])
        if operands.leaves:  # autograd forbids writing a leaf
            copies = {id(each): _cloned(each) for position in self.written for each in tensors_in(args[position])}
            args = mapped(lambda each: copies.get(id(each), each), args)
        # Integers promote to the default dtype.
        is_promoted = operands.mode.wide and not all(is_inexact(dense_of(each).dtype) for each in self.copies)
        with (
            devices.default_dtype(torch.float64) if is_promoted else nullcontext(),
            nullcontext() if self.op.judging.observe is None else same_random_numbers(self.devices),
            torch.set_grad_enabled(bool(operands.leaves)),
        ):
            result = self.reference(*args, **kwargs)
            if self.stores:
                store(args[0], result)
        if self.written:
            return args[0] if len(self.written) == 1 else [args[position] for position in self.written]
        return result if self.pick is None else self.pick(result)

    def _observed(self, result: Result, mode: ReferenceMode) -> Result:
        if self.op.judging.observe is None:
            return result
        args, kwargs = mapped(self.operands(mode).of, [self.args, self.kwargs])
        return self.op.judging.observe(result, *args, **kwargs)

    def _expected(self, mode: ReferenceMode) -> Result:
        try:
            return self._observed(self.run(self.operands(mode)), mode)
        except REFUSALS:
            return None

    @property
    def coarsest(self) -> torch.dtype | None:
        """The least precise dtype that the program's settings let the computation go through."""
        dtypes = [self.op.judging.coarsest]
        if self.op.judging.autocast != "keeps":
            dtypes += [self.autocast, *map(_of_float32_products, self.devices)]
        if self.autocast is not None and self.op.accuracy is not Accuracy.EXACT:
            dtypes += [dense_of(each).dtype for each in self.copies if dense_of(each).dtype in _HALF]
        return max(filter(None, dtypes), key=lambda dtype: torch.finfo(dtype).eps, default=None)

    def in_dtypes_of(self, got: Result, ref: Result) -> Result:
        def cast(theirs: torch.Tensor, ours: torch.Tensor) -> torch.Tensor:
            return theirs.to(ours.dtype) if self.autocast is None or ours.is_floating_point() else theirs

        return map_tensors(cast, ref, got) if self.casts else ref

    def findings(self, got: Result, ref: Result, name: str) -> list[Finding]:
        """`got` has its jagged tensors as components, and `ref` is the run on the operands as they were."""
        op, ref = self.op, self.in_dtypes_of(got, ref)
        if op.judging.observe is not None:
            try:
                pair_up(got, ref, (name,))
            except Malformed as malformed:
                return [malformed.finding]
        comparison = Comparison(
            self._expected, op.accuracy, name, op.pointwise, op.judging.ties, coarsest=self.coarsest
        )
        comparison.is_modelled = self.is_modelled
        comparison.nan_is_undefined = op.judging.replay is not None  # dropping an infinity gives 0 or NaN
        if len(self.written) > 1:
            comparison.arguments = self.written
            comparison.exact = op.judging.counts(ref) if op.judging.counts else ()
        if op.accuracy is Accuracy.REDUCTION:
            comparison.terms = max(dense_of(each).numel() for each in self.copies)
        return comparison.findings(self._observed(got, AS_CALLED), self._observed(ref, AS_CALLED))


def _cloned(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    copy = type(value)(map(torch.clone, value), value.ragged_dim)
    vars(copy).update(vars(value))
    return copy


def _of_float32_products(device: str) -> torch.dtype | None:
    """TF32 has float16's precision."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):
        flags = backends.mkldnn if device == "cpu" else backends.cuda
        precision = flags.matmul.fp32_precision
    else:
        precision = {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision())
    return {"tf32": torch.float16, "bf16": torch.bfloat16}.get(precision)
