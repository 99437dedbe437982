"""Checks the routines of a training loop as a whole: clipping by norm, unscaling, and loading an optimizer's state.

Each can go wrong though every foreach call in it is right, as when a norm is too large for the gradients' dtype.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import GeneratorType
from typing import Any, NamedTuple

import torch

from opdb.comparison.compare import Comparison
from opdb.model.findings import Finding
from opdb.model.op import Accuracy, Function, Op
from opdb.model.types import Result
from opdb.ops.spellings import Bound, op_named
from opdb.runtime import torch_hooks
from opdb.runtime.errors import Unchecked
from opdb.watching.calls import WatchedCall, require_apart
from opdb.watching.copies import dense_of, require_data
from opdb.watching.parts import Copier, Part, Windows
from opdb.watching.recorded import OWN_REFERENCE, WATCHED, RecordedCall
from opdb.watching.script import Repro
from reference_impls import routines as reference
from reference_impls.routines import single_numbers

_CLIPPING, _UNSCALING, _LOADING = "train.clip_grad_norm", "train.grad_scaler", "train.resumed"
_FLOAT32 = torch.finfo(torch.float32)


class RoutineCall(NamedTuple):
    """A call of a routine that is about to be made."""

    tensors: list[torch.Tensor]  # what it works on; without any, there is nothing to check
    record: Callable[[int], WatchedCall]  # copies what is needed to check it, given the count of such calls so far
    kind: Hashable = None  # a call of a new kind is checked, even if its line has been


@dataclass
class _WatchedRoutine(WatchedCall):
    read: Callable[[], Any] = field(kw_only=True)  # returns what the routine has written
    parameters: Sequence[torch.Tensor] = field(default=(), kw_only=True)  # the owner of each gradient

    def __post_init__(self) -> None:
        self.recorded = self.recorded.tagged(OWN_REFERENCE)

    @property
    def check(self) -> str:
        return "forward"

    def outputs(self, result: Any) -> Any:
        return self.read()

    def side_effects(self) -> Iterator[Finding]:
        return iter(())

    def for_user(self, finding: Finding) -> Finding:
        finding = super().for_user(finding)
        what = ("result", "the loaded state") if not self.parameters else ("result[", "afterwards, gradient[")
        return replace(finding, message=finding.message.replace(*what, 1))

    def concerns(self, finding: Finding) -> list[torch.Tensor]:
        return [self.parameters[int(finding.path[1])]] if self.parameters and finding.path[1:] else []


@dataclass(kw_only=True)
class _RecordedClipping(RecordedCall):
    longest: int  # the elements of the largest gradient

    @property
    def terms(self) -> int:
        """A drifting norm is reported by the check of the foreach call. Here it gets the room of a running sum."""
        return self.longest

    def comparison(self, ref: Result, *, is_by_name: bool = False) -> Comparison:
        return replace(super().comparison(ref), nan_is_undefined=not self.modelled)


def _op(name: str, function: Function, accuracy: Accuracy, **fields: Any) -> Op:
    """Return the database's op with a reference that takes what a watch can record of a call."""
    op = op_named(name)
    assert op is not None
    return op.having(reference=function, accuracy=accuracy, **{"coarsest": None} | fields)


def _with_gradients(parameters: Sequence[torch.Tensor]) -> list[Any]:
    return [each for each in parameters if each.grad is not None]


def _in_windows(gradients: list[torch.Tensor], turn: int) -> Copier:
    return Copier(Windows.of([[each] for each in gradients], turn))


# A finding's script holds a copy of each of the three functions whose names end in "as_given".
def clip_as_given(gradients: list, max_norm: float, norm_type: float, foreach: bool | None) -> list:
    params = [torch.zeros_like(each) for each in gradients]
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient
    torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type, foreach=foreach)
    return gradients


def unscale_as_given(gradients: list, scale: float) -> list:
    params = [torch.zeros_like(each) for each in gradients]
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient
    scaler = torch.amp.GradScaler(gradients[0].device.type, scale)
    scaler.scale(gradients[0].sum())  # its first call makes the tensor that holds the scale
    scaler.unscale_(torch.optim.SGD(params))
    return gradients


def load_as_given(name: str, states: list, dtypes: list) -> dict:
    params = [torch.zeros(1, 1, dtype=each) for each in dtypes]
    optimizer = getattr(torch.optim, name)(params)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(enumerate(states))})
    return single_numbers([optimizer.state[each] for each in params], dtypes)


def clipping(
    parameters: Any, max_norm: Any, norm_type: Any = 2.0, error_if_nonfinite: bool = False, foreach: Any = None
) -> RoutineCall:
    """Describe a call of `clip_grad_norm_`. The gradients have to come out scaled by their true norm."""
    params = _with_gradients([parameters] if torch.is_tensor(parameters) else parameters)
    gradients = [each.grad for each in params]

    def record(turn: int) -> WatchedCall:
        if any(map(torch_hooks.is_sharded, gradients)):
            raise Unchecked("no reference for DTensors, though its foreach calls are checked")
        if not float(norm_type) >= 1 or len({each.device for each in gradients}) > 1:
            raise Unchecked("no reference for an order below 1, or for several devices")
        for gradient in gradients:
            require_data(gradient)
        require_apart(gradients, [])
        norm, copier = reference.true_norm(gradients, float(norm_type)), _in_windows(gradients, turn)
        bound = Bound((gradients, float(max_norm), norm))
        copies = copier.copy(bound.args)
        coarsest = max((each.dtype for each in gradients), key=lambda dtype: torch.finfo(dtype).eps)
        limits, largest = torch.finfo(coarsest), _FLOAT32.max ** (1 / float(norm_type))
        facts = {"norm-overflows": norm > limits.max, "factor-underflows": float(max_norm) < norm * limits.tiny}
        facts["squares-overflow"] = 1 < largest < norm
        facts["norm-in-float16"] = all(each.dtype == torch.float16 for each in gradients)
        op = _op(_CLIPPING, reference.clipped, Accuracy.REDUCTION, coarsest=coarsest)
        longest, tags = max(each.numel() for each in gradients), [tag for tag, holds in facts.items() if holds]
        recorded = _RecordedClipping.of(op, copies, {}, tags=tags, longest=longest)
        # The windows of a large call don't have its norm.
        repro = (
            Repro(clip_as_given, (*copies[:2], float(norm_type), foreach), {}) if type(copier.part) is Part else None
        )
        return _WatchedRoutine(recorded, copier, bound, repro, read=lambda: gradients, parameters=params)

    return RoutineCall(gradients, record)


def unscaling(scaler: Any, optimizer: Any) -> RoutineCall:
    """Describe a call of `GradScaler.unscale_`. Each gradient has to come out divided by the scale, once."""
    is_checked = scaler.is_enabled() and type(scaler).__module__.startswith("torch.")
    params = _with_gradients([each for group in optimizer.param_groups * is_checked for each in group["params"]])
    scale = scaler.get_scale() if params else 1.0

    def values() -> list[torch.Tensor]:
        return [torch_hooks.stored_values(dense_of(each.grad)) for each in params]

    def record(turn: int) -> WatchedCall:
        gradients = values()
        for gradient in gradients:
            require_data(gradient)
        require_apart([own for own, param in zip(gradients, params, strict=True) if not param.grad.is_sparse], [])
        at_address = Counter(each.data_ptr() for each in gradients if each.numel())
        holders = [max(at_address[each.data_ptr()], 1) for each in gradients]
        copier, bound = _in_windows(gradients, turn), Bound((gradients, scale, holders))
        copies = copier.copy(bound.args)
        tags = ["shared-values"] * (max(holders) > 1) + ["scale-subnormal"] * (scale < _FLOAT32.tiny)
        # The scaler multiplies by a reciprocal that it keeps in float32.
        fields = {"coarsest": torch.float32, "undefined_at": (WATCHED,)}
        op = _op(_UNSCALING, reference.unscaled, Accuracy.ELEMENTWISE, **fields)
        # Copies share no memory.
        repro = Repro(unscale_as_given, copies[:2], {}) if max(holders) == 1 else None

        def read() -> list[torch.Tensor]:
            if [each.shape for each in values()] != [each.shape for each in gradients]:
                raise Unchecked("no reference where a sparse gradient is coalesced")
            return values()

        recorded = RecordedCall.of(op, copies, {}, tags=tags)
        return _WatchedRoutine(recorded, copier, bound, repro, read=read, parameters=params)

    return RoutineCall(values(), record, scale < _FLOAT32.tiny)


def loading(optimizer: Any, state_dict: Any) -> RoutineCall:
    """Describe a call of `Optimizer.load_state_dict`. Counts and other single numbers have to keep their values.

    The entries that have a number for each element are left out, since they take the parameter's dtype by design.
    """
    name, params = type(optimizer).__name__, [each for group in optimizer.param_groups for each in group["params"]]
    is_checked = type(optimizer) is getattr(torch.optim, name, None) and not torch_hooks.has_loading_hooks(optimizer)
    keys = [key for group in state_dict["param_groups"] for key in group["params"]] if is_checked else []
    states = [
        {entry: x for entry, x in state_dict["state"].get(key, {}).items() if type(x) is torch.Tensor and not x.dim()}
        if param.dim()
        else {}
        for key, param in zip(keys, params, strict=False)
    ]

    def read() -> Any:
        loaded = [
            {entry: optimizer.state[param][entry] for entry in own} for param, own in zip(params, states, strict=True)
        ]
        return single_numbers(loaded, ())

    def record(turn: int) -> WatchedCall:
        copier, bound = Copier(Part()), Bound((states, [each.dtype for each in params]))
        copies = copier.copy(bound.args)
        recorded = RecordedCall.of(_op(_LOADING, single_numbers, Accuracy.EXACT), copies, {})
        return _WatchedRoutine(recorded, copier, bound, Repro(load_as_given, (name, *copies), {}), read=read)

    return RoutineCall([each for state in states for each in state.values()], record)


def rereadable(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Return a call's arguments twice, as `(args, kwargs)`, where an iterator among them can be read in each.

    The first has lists in place of iterators. The second has generators, since torch warns of one that is empty.
    """
    lists = {id(each): list(each) for each in (*args, *kwargs.values()) if isinstance(each, Iterator)}

    def having(change: Callable[[Any, list[Any]], Any]) -> Any:
        def one(value: Any) -> Any:
            return change(value, lists[id(value)]) if id(value) in lists else value

        return tuple(map(one, args)), {name: one(value) for name, value in kwargs.items()}

    def again(value: Any, items: list[Any]) -> Any:
        return (each for each in items) if isinstance(value, GeneratorType) else iter(items)

    return having(lambda _, items: items), having(again)


# Where each routine is found, its name there, its op, and the function that describes a call from its arguments.
ROUTINES: Sequence[tuple[Any, str, str, Callable[..., RoutineCall]]] = (
    (torch.nn.utils, "clip_grad_norm_", _CLIPPING, clipping),
    (torch.nn.utils.clip_grad, "clip_grad_norm_", _CLIPPING, clipping),
    (torch.amp.GradScaler, "unscale_", _UNSCALING, unscaling),
    (torch.optim.Optimizer, "load_state_dict", _LOADING, loading),
)
