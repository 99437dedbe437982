"""One function of a backend, and which samples it takes."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cache, cached_property, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from opdb.backends import packed
from opdb.model.families import Family
from opdb.model.op import Function
from opdb.model.recipes import Call, Dense, Jagged, Operand, TensorList
from opdb.model.sample import Sample
from opdb.model.tags import alternatives, has_tags
from opdb.model.types import Result
from opdb.runtime.dtypes import DTYPES

LAYOUTS = (
    *("contiguous", "transposed", "channels-last", "strided", "expanded", "conjugate", "negative"),
    *("holes", "offset-start"),
)
# A raw kernel sees none of these but the spelling of its dims, which its caller makes non-negative.
_NOT_FOR_PACKED = frozenset({"spelling=negative", "cache=max", "cache=min", "make=view"})


def _layouts(operand: Operand) -> Iterator[str]:
    if isinstance(operand, Dense):
        yield operand.layout
    elif isinstance(operand, TensorList):
        yield from operand.layouts
    else:
        yield operand.layout if operand.ragged_dim == 1 else "transposed"
        if operand.ragged.gaps is not None:
            yield "holes"
        elif operand.ragged.start:
            yield "offset-start"


def _other_dtypes(call: Call) -> set[str]:
    """The dtypes that don't follow the sample's."""
    names: set[str | None] = set()
    for operand in call.operands:
        if operand.values.literal is None:
            names.update(operand.dtypes if isinstance(operand, TensorList) else (operand.dtype,))
    arguments = (*call.args, *call.kwargs.values())
    names.update(str(each).removeprefix("torch.") for each in arguments if isinstance(each, torch.dtype))
    return {name for name in names if name is not None}


@cache
def _usual_dtypes(family: Family, dtype: str) -> set[str]:
    """A mask or an index has a dtype of its own in the simplest call too."""
    simplest = family.with_labels({}, dtype)
    return {dtype, *(("bool", "int64") if simplest is None else _other_dtypes(simplest.call))}


def _fingerprint(value: object, depth: int = 8) -> Result:
    """Equal for what a module makes each time that it is imported, and not for two products of one factory."""
    parts: Iterable[Any]
    if isinstance(value, FunctionType):
        cells = inspect.getclosurevars(value).nonlocals
        parts = (value.__code__, cells, value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, CodeType):
        parts = (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, partial):
        parts = (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        parts = (value.__func__, value.__self__)
    elif isinstance(value, dict | list | tuple):
        parts = value.items() if isinstance(value, dict) else value
    else:
        return repr(value)
    return [_fingerprint(part, depth - 1) for part in parts] if depth else id(value)


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Function
    variant: str
    packed: bool = False
    dtypes: tuple[str, ...] | None = None
    devices: tuple[str, ...] | None = None
    layouts: tuple[str, ...] | None = None
    tiles: tuple[int, ...] = ()
    checks: tuple[str, ...] | None = None
    families: tuple[str, ...] | None = None
    tags: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    accepts: Callable[[Sample], bool] | None = None
    second_order: bool = False

    @property
    def name(self) -> str:
        named = self.function if hasattr(self.function, "__qualname__") else type(self.function)
        return f"{named.__module__}.{named.__qualname__}"

    @property
    def identity(self) -> tuple[Any, ...]:
        """A later kernel with the same one takes the same samples, so it replaces this one."""
        declared = [getattr(self, each.name) for each in fields(self) if each.name not in ("function", "accepts")]
        return self.name, declared, str(self.signature), _fingerprint(self.accepts)

    @cached_property
    def signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self.function)
        except (TypeError, ValueError):  # a function from an extension module may have none
            return None

    def rules_out(self, axis: str, label: str) -> bool:
        """Whether no sample with this pick is for this kernel."""
        tag = f"{axis}={label}"
        if tag in self.without or (self.packed and tag in _NOT_FOR_PACKED):
            return True
        choices = map(alternatives, self.tags)
        return any(tag not in tags and all(each.startswith(f"{axis}=") for each in tags) for tags in choices)

    def takes(self, family: Family, sample: Sample) -> bool:
        return (
            sample.check_picks.get("variant", "functional") == self.variant
            and self._is_selected(family, sample)
            and self._has_gradients(sample)
            and self._takes_operands(family, sample)
            and self._binds(sample.call)
            and (self.accepts is None or self.accepts(sample))
        )

    def _is_selected(self, family: Family, sample: Sample) -> bool:
        if not has_tags(sample.tags, without=(*self.without, *(_NOT_FOR_PACKED if self.packed else ()))):
            return False
        if family.invalid:  # a kernel for some calls only is never asked to tell that another one is invalid
            return not self.tags and (self.families is None or sample.call.overload in self.families)
        return has_tags(sample.tags, self.tags) and (self.families is None or family.name in self.families)

    def _has_gradients(self, sample: Sample) -> bool:
        if sample.check_picks.get("grad", "none") == "none":
            return True
        if self.packed and DTYPES[sample.dtype].is_complex:  # autograd has no complex jagged view
            return False
        # A write through a pointer leaves no trace in autograd, and so looks like a wrong gradient.
        is_tracked = self.variant == "functional" or "backward" in (self.checks or ())
        return is_tracked and (self.second_order or sample.check_picks.get("order") != "2")

    def _takes_operands(self, family: Family, sample: Sample) -> bool:
        operands = sample.call.operands
        if self.layouts is not None and any(name not in self.layouts for o in operands for name in _layouts(o)):
            return False
        if self.packed and any(isinstance(each, Jagged) and each.ragged_dim != 1 for each in operands):
            return False
        if self.devices is not None and not sample.tags.isdisjoint(
            ("mixed-devices", "where=cpu", "other=cpu-zero-dim")
        ):
            return False
        if self.dtypes is None:
            return True
        usual = _usual_dtypes(family, sample.dtype)
        return sample.dtype in self.dtypes and _other_dtypes(sample.call) <= usual

    def _binds(self, call: Call) -> bool:
        if self.signature is None:
            return True
        args, kwargs = packed.spread_recipes(call) if self.packed else (list(call.args), call.kwargs)
        try:
            bound = self.signature.bind(*args, **kwargs, **({"out": None} if self.variant == "out" else {}))
        except TypeError:
            return False
        return not self.packed or packed.offsets_line_up(bound)
