"""A watched call in the form that `checks/answers.py` compares, with copies of the program's tensors as operands."""

import random
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from opdb.checks.answers import Answers
from opdb.comparison.compare import Comparison
from opdb.comparison.structure import map_tensors
from opdb.comparison.tolerance import LONGEST_RUNNING_SUM, Precision, running_sum_error
from opdb.known.wrong_references import Model, with_models
from opdb.model.families import SPECIAL
from opdb.model.findings import Finding
from opdb.model.op import Accuracy, Function, Op
from opdb.model.recipes import Call, Dense, TensorList, by_argument
from opdb.model.results import Case
from opdb.model.sample import Sample
from opdb.model.types import Result
from opdb.ops import scale
from opdb.runtime import devices
from opdb.runtime.dtypes import DTYPES, INEXACT
from opdb.tensors.builder import NeedsGrad, Operands, Shift
from opdb.tensors.reference_modes import ReferenceMode
from opdb.tensors.spread import Spread
from opdb.watching import parts
from opdb.watching.aside import same_random_numbers
from opdb.watching.copies import (
    Copy,
    JaggedCopy,
    dense_of,
    distinct_tensors,
    dtype_of,
    mapped,
    strided_copy,
    tensors_in,
)
from opdb.watching.facts import are_finite

WATCHED = "watched"  # the tag of every watched call
POOLED = "pooled"  # the tag of a call whose operands were put together from the shards of several ranks
OWN_REFERENCE = "own-reference"  # the tag of a call that is held to a reference which only the watch has
AS_CALLED = ReferenceMode("as-called")  # each operand on its own device, in its own dtype
_HALF = (torch.float16, torch.bfloat16)
_INDICES = ("int32", "int64")
_LONG_SUM = 1 << 20  # from so many terms on, a dense reduction in float32 may be a percent off


def recipe_of(value: Any, tracked: Collection[int] = ()) -> Any:
    """Describe an argument as a sample's recipe would. `tracked` has the ids of the copies that need a gradient."""
    if isinstance(value, JaggedCopy):
        return replace(value.recipe, differentiable=id(value) in tracked)
    if isinstance(value, torch.Tensor):
        return Dense(tuple(value.shape), dtype_of(value), differentiable=id(value) in tracked)
    if not isinstance(value, list | tuple):
        return value
    if value and all(isinstance(each, torch.Tensor) for each in value):
        shapes, dtypes = tuple(tuple(each.shape) for each in value), tuple(map(dtype_of, value))
        return TensorList(shapes, dtypes, differentiable=any(id(each) in tracked for each in value))
    return [recipe_of(each, tracked) for each in value]


def _recipes_of(kwargs: dict[str, Any], tracked: Collection[int] = ()) -> dict[str, Any]:
    return {name: recipe_of(value, tracked) for name, value in kwargs.items()}


def _product_precision(device: str) -> torch.dtype | None:
    """Return the dtype whose precision the program allows float32 matrix products. TF32 has float16's."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):
        precision = (backends.mkldnn if device == "cpu" else backends.cuda).matmul.fp32_precision
    else:
        precision = {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision())
    return {"tf32": torch.float16, "bf16": torch.bfloat16}.get(precision)


def _cloned(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    copy = type(value)(map(torch.clone, value), value.ragged_dim)
    vars(copy).update(vars(value))
    return copy


@dataclass(kw_only=True)
class RecordedCall(Answers):
    """A call that a program made, which can compute its own right answers. Make one with `RecordedCall.of`."""

    args: tuple[Any, ...]  # as the reference takes them, with copies for tensors
    kwargs: dict[str, Any]
    pick: Function | None = None  # takes the part of the reference's result that the program's function gives
    autocast: torch.dtype | None = None  # the dtype that autocast lowers to, if it was on
    casts: bool = False  # autocast or an `out=` argument chooses the result's dtype
    tracked: Collection[int] = ()  # the ids of the copies whose gradients are compared
    borrowed: Collection[int] = ()  # the ids of the operands that weren't copied, and so must not be written
    further_room: Function | None = None  # given the reference's result, returns extra tolerance for each element
    spread: Sequence[Sequence[Spread]] = ()  # for a pooled call: what the ranks hold of the tensors of each list

    @classmethod
    def of(
        cls, op: Op, args: Any, kwargs: Any, *, in_place: bool = False, tags: Collection[str] = (), **fields: Any
    ) -> "RecordedCall":
        """Record a call, and describe it as a `Sample`, so that tolerances and known issues apply as they do to one."""
        tensors = [dense_of(each) for each in tensors_in([args, kwargs])]
        lead = next((each for each in tensors if dtype_of(each) in INEXACT), tensors[0])  # not an embedding's indices
        device = next((str(each.device) for each in tensors if not each.is_cpu), "cpu")
        is_special = op.routed and not all(are_finite(tensors))
        picks = {"variant": "inplace" if in_place else "functional"}
        bits = {each.bit for each in tensors_in([args, kwargs]) if isinstance(each, JaggedCopy) and each.bit}
        labels = WATCHED, *tags, *(f"condition={bit}-bit" for bit in sorted(bits))
        call = Call(tuple(map(recipe_of, args)), _recipes_of(kwargs), labels=labels)
        sample = Sample("", WATCHED, call, dtype_of(lead), picks, frozenset([SPECIAL] * is_special), check_picks=picks)

        # The least precise dtype that the program's settings let the computation go through.
        rules, autocast = op.judging, fields.get("autocast")
        dtypes = [rules.coarsest, *([autocast, _product_precision(device)] if rules.autocast != "keeps" else [])]
        if autocast is not None and op.accuracy is not Accuracy.EXACT:
            dtypes += [each.dtype for each in tensors if each.dtype in _HALF]
        op = op.having(coarsest=max(filter(None, dtypes), key=lambda dtype: torch.finfo(dtype).eps, default=None))
        if rules.replay is not None:  # where dropout drops an infinity, both 0 and NaN are right
            op = op.having(undefined_at=(WATCHED,))
        return cls(op, sample, device, args=tuple(args), kwargs=kwargs, **fields)

    @cached_property
    def copies(self) -> list[Copy]:
        return distinct_tensors([self.args, self.kwargs])

    def case(self, check: str) -> Case:
        return Case(self.op.name, check, devices.type_of(self.device), self.sample.dtype)

    def tracking(self, tracked: Collection[int], tags: Collection[str]) -> "RecordedCall":
        """Return the call with gradients for these copies, and with further tags."""
        args = tuple(recipe_of(each, tracked) for each in self.args)
        call = Call(args, _recipes_of(self.kwargs, tracked), labels=(*self.sample.call.labels, *tags))
        sample = replace(self.sample, call=call, check_picks=self.sample.check_picks | {"grad": "all"})
        return replace(self, sample=sample, tracked=tracked)

    def tagged(self, *tags: str) -> "RecordedCall":
        call = replace(self.sample.call, labels=(*self.sample.call.labels, *tags))
        return replace(self, sample=replace(self.sample, call=call))

    def with_models(self, models: list[Model]) -> "RecordedCall":
        """Return the call with the models of known bugs in place of its reference."""
        return replace(self, op=with_models(self.op, self.sample, models, self.spread), modelled=True)

    @property
    def reference_mode(self) -> ReferenceMode:
        return AS_CALLED

    @property
    def widens(self) -> bool:
        """Whether the reference gets half precision as float32. Under autocast, a call may mix the two."""
        return self.autocast is not None and self.op.accuracy is not Accuracy.EXACT and not self.op.pointwise

    def reference_operands(
        self, mode: ReferenceMode, *, needs_grad: NeedsGrad | None = None, shift: Shift | None = None
    ) -> Operands:
        def convert(copy: Copy) -> torch.Tensor:
            own = dense_of(copy)
            dense = own.float() if self.widens and own.dtype in _HALF else own
            dense = dense if mode is AS_CALLED else self.converted(dense, mode)
            # The database's references write to no operand that the op only reads, but the model of a bug may.
            is_safe = dense.data_ptr() != own.data_ptr() or (id(copy) in self.borrowed and not self.modelled)
            return dense if is_safe else strided_copy(dense)

        def scalar(value: Any) -> Any:
            if type(value) is not float or not mode.nudge or not value % 1:
                return mode.argument(value)
            # A kernel may round a Python number to float32, which shows in 1 - 0.999.
            noise = random.Random(f"{value} {mode.trial}").gauss(0, 1)
            return value * (1 + min(mode.nudge, Precision.of(torch.float32).eps) * noise)

        return self._operands(convert, scalar, self.tracked if needs_grad else (), shift)

    def converted(self, dense: torch.Tensor, mode: ReferenceMode) -> torch.Tensor:
        """Return an operand or an output gradient as a run in another mode than `AS_CALLED` takes it."""
        return mode.convert(dense.cpu())

    def numpy_operands(self, convert: Callable[[torch.dtype], torch.dtype]) -> Operands:
        return self._operands(lambda copy: dense_of(copy).to("cpu", convert(dense_of(copy).dtype)), lambda value: value)

    def _operands(
        self, convert: Function, scalar: Function, tracked: Collection[int] = (), shift: Shift | None = None
    ) -> Operands:
        operands, made = Operands(), {}
        for key, value in by_argument(self.args, self.kwargs):
            for copy in (each for each in tensors_in(value) if id(each) not in made):
                dense = convert(copy)
                tensors = copy.pieces(dense) if isinstance(copy, JaggedCopy) else [dense]
                if id(copy) in tracked:
                    tensors = [(shift or torch.detach)(each).requires_grad_() for each in tensors]
                made[id(copy)] = copy.stored(tensors, dense) if isinstance(copy, JaggedCopy) else tensors[0]
                if id(copy) in tracked:
                    operands.leaves.append(made[id(copy)])
                    operands.leaf_arguments.append(key)
                    if key in self.written:  # autograd forbids writing a leaf
                        made[id(copy)] = _cloned(made[id(copy)])
        operands.args, operands.kwargs = mapped(
            lambda each: made[id(each)] if isinstance(each, Copy) else scalar(each), [list(self.args), self.kwargs]
        )
        return operands

    def call_reference(self, operands: Operands, mode: ReferenceMode) -> Any:
        is_random = self.op.judging.observe is not None
        generators = same_random_numbers([self.device]) if is_random else nullcontext()
        with generators, torch.set_grad_enabled(bool(operands.leaves)):
            result = super().call_reference(operands, mode)
        return result if self.pick is None else self.pick(result)

    @property
    def terms(self) -> int:
        return max(dense_of(each).numel() for each in self.copies)

    @property
    def is_portable(self) -> bool:
        """Whether the result is also compared with second opinions, such as NumPy's.

        That is only done for a foreach op, because its reference may be the very dense op that it calls.
        """
        return self.op.routed and super().is_portable

    @property
    def asks_numpy(self) -> bool:
        return True

    @property
    def is_reference_unreliable(self) -> bool:
        """Whether the dense ops are likely to go wrong on it too, as they do in the samples of `opdb.ops.scale`.

        That is so for squares that overflow, a norm or a bag of millions, and a look-up's half-precision gradient.
        """
        if self.has_overflowing_squares:
            return True
        indices = [each for each in self.copies if isinstance(each, JaggedCopy) and dtype_of(each) in _INDICES]
        if self.op.accuracy is Accuracy.REDUCTION:
            is_long_bag = any(max(each.lengths) >= _LONG_SUM // 2 for each in indices) and self.sample.dtype in INEXACT
            return self.terms >= _LONG_SUM if self.op.routed else is_long_bag
        return self.op.accuracy is Accuracy.EXACT and bool(indices) and self.sample.dtype in ("float16", "bfloat16")

    @cached_property
    def has_overflowing_squares(self) -> bool:
        """Whether the op squares its operands, and one of those squares is out of range.

        A jagged op takes them in float32. A foreach norm's gradient takes them in the operand's own dtype.
        """
        if not scale.gets(self.op.name, "squares-overflow") or self.sample.dtype not in scale.NARROWER:
            return False
        limit = torch.finfo(DTYPES[self.sample.dtype] if self.op.routed else torch.float32).max ** 0.5
        tensors = [each for each in map(dense_of, self.copies) if each.is_floating_point() and each.numel()]
        return all(are_finite(tensors)) and any(abs(end.item()) > limit for each in tensors for end in each.aminmax())

    def _room_for_cancellation(self) -> Result:
        """Return the error that a sum which is taken in parts may have, given the sizes of its terms."""
        operands = self._operands(lambda copy: dense_of(copy).abs(), lambda value: value)
        share = float(running_sum_error(np.ones(()), LONGEST_RUNNING_SUM, Precision.of(torch.float32)))
        return map_tensors(lambda sizes: sizes * share, self.call_reference(operands, AS_CALLED))

    def comparison(self, ref: Result, *, is_by_name: bool = False) -> Comparison:
        comparison = super().comparison(ref, is_by_name=is_by_name)
        comparison.opinions_terms = comparison.terms
        comparison.further_room = self.further_room and partial(self.further_room, ref)
        if comparison.held_to_truth and self.op.accuracy is Accuracy.REDUCTION and not self.op.routed:
            comparison.further_room = self._room_for_cancellation  # unlike a sample's terms, a program's may cancel
        return self.sized(comparison)

    def sized(self, comparison: Comparison) -> Comparison:
        """Return the comparison with a limit on how many elements it compares, since a program's call may be huge."""
        comparison.most_elements = 4 * parts.ELEMENTS
        return comparison

    def findings(self, got: Result, ref: Result) -> list[Finding]:
        """Return how `got`, which has its jagged tensors as components, differs from the reference's result."""

        def cast(theirs: torch.Tensor, ours: torch.Tensor) -> torch.Tensor:
            return theirs.to(ours.dtype) if self.autocast is None or ours.is_floating_point() else theirs

        return self.compare(got, map_tensors(cast, ref, got) if self.casts else ref)[1]
