"""One function of a backend, and which samples it takes."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from opdb.backends import packed, signatures
from opdb.backends.parameters import Parameters, defaults_of
from opdb.model.families import Family
from opdb.model.op import ByName, Function, Op
from opdb.model.recipes import Call, Dense, Jagged, Operand, TensorList
from opdb.model.sample import Sample
from opdb.model.tags import alternatives, has_tags
from opdb.model.types import Result
from opdb.runtime.dtypes import DTYPES

LAYOUTS = (
    *("contiguous", "transposed", "channels-last", "strided", "expanded", "conjugate", "negative"),
    *("holes", "offset-start"),
)
# The tags of samples that add nothing for a packed kernel. It can't see a jagged tensor's cached lengths or whether
# that is a view, and its caller makes dims non-negative.
_NOT_FOR_PACKED = frozenset({"spelling=negative", "cache=max", "cache=min", "make=view"})


def _layouts(operand: Operand, rows_first: bool) -> Iterator[str]:
    """Yield the names in `LAYOUTS` that a kernel has to accept in order to get this operand."""
    if isinstance(operand, Dense):
        yield operand.layout
    elif isinstance(operand, TensorList):
        yield from operand.layouts
    else:
        if rows_first:  # as the kernel sees it
            yield {"transposed": "contiguous", "contiguous": "transposed"}.get(operand.layout, operand.layout)
        else:
            yield operand.layout if operand.ragged_dim == 1 else "transposed"
        if operand.ragged.gaps is not None:
            yield "holes"
        elif operand.ragged.start:
            yield "offset-start"


def _other_dtypes(call: Call) -> set[str]:
    """Return the dtypes that a call names itself, for an operand or as an argument, beside the sample's dtype."""
    names: set[str | None] = set()
    for operand in call.operands:
        if operand.values.literal is None:
            names.update(operand.dtypes if isinstance(operand, TensorList) else (operand.dtype,))
    arguments = (*call.args, *call.kwargs.values())
    names.update(str(each).removeprefix("torch.") for each in arguments if isinstance(each, torch.dtype))
    return {name for name in names if name is not None}


@cache
def _usual_dtypes(family: Family, dtype: str) -> set[str]:
    """Return the dtypes that don't make a call a mixed one: the sample's, and those of its masks and indices."""
    simplest = family.with_labels({}, dtype)
    return {dtype, *(("bool", "int64") if simplest is None else _other_dtypes(simplest.call))}


def _fingerprint(value: object, depth: int = 8) -> Result:
    """Return a value that tells whether two functions have the same code, defaults and closure.

    It is equal for a function whose module was imported again, and differs for closures over different values.
    """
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
    """A function that was registered with `implements`, and the options that it was registered with."""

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
    max_elements: int | None = None
    conventions: dict[str, Any] = field(default_factory=dict)
    op: Op | None = None  # the op that it implements
    features: tuple[str, ...] = ()  # the op's optional features that it declares with `features=`
    parameters: Parameters | None = None  # None if it takes any call

    @property
    def name(self) -> str:
        named = self.function if hasattr(self.function, "__qualname__") else type(self.function)
        return f"{named.__module__}.{named.__qualname__}"

    @property
    def identity(self) -> tuple[Any, ...]:
        """A key that is equal for two registrations of the same kernel, of which the later replaces the earlier."""
        apart = ("function", "accepts", "op", "parameters")
        declared = [getattr(self, each.name) for each in fields(self) if each.name not in apart]
        return self.name, declared, str(self.signature), _fingerprint(self.accepts)

    @cached_property
    def signature(self) -> inspect.Signature | None:
        """The function's signature in the op's names, and without the parameters that are fixed."""
        return None if self.parameters is None else self.parameters.signature

    @cached_property
    def by_name(self) -> ByName | None:
        return None if self.op is None else self.op.arguments.by_name

    @cached_property
    def lacks(self) -> tuple[str, ...]:
        """The op's features that it neither declares nor has a parameter for."""
        named = self.signature.parameters if self.signature else ()
        offered = self.by_name.features if self.by_name else {}
        return tuple(
            name
            for name, each in offered.items()
            if name not in self.features and not (each.parameters and name in named)
        )

    @cached_property
    def _tags_ruled_out(self) -> frozenset[str]:
        """The tags of the samples that one of its parameters rules out."""
        if self.by_name is None or self.signature is None:
            return frozenset()
        return frozenset(tag for name, tag in self.by_name.without.items() if name in self.signature.parameters)

    @cached_property
    def is_arranged(self) -> bool:
        """Whether its arguments differ from the op's: it asks for some by name, or has renamed or fixed some."""
        if self.parameters is None:
            return False
        return self.by_name is not None or self._asks_for_longest or not self.parameters.are_the_ops

    @property
    def _asks_for_longest(self) -> bool:
        return self.packed and self.signature is not None and signatures.MAX_SEQLEN in self.signature.parameters

    def arranged(
        self, args: Sequence[Any], kwargs: dict[str, Any], longest: object = None, spell: Function = lambda value: value
    ) -> signatures.Arguments:
        """Return the function's arguments for a call of the op. Raises TypeError if they don't fit.

        `spell` is applied to each default or fixed value that is added. A script uses it to turn those into source.
        """
        assert self.parameters is not None
        return self.parameters.for_function(self._bound(args, kwargs, longest, spell), spell)

    def _bound(
        self, args: Sequence[Any], kwargs: dict[str, Any], longest: object = None, spell: Function = lambda value: value
    ) -> inspect.BoundArguments:
        assert self.signature is not None
        if self.by_name is not None:
            defaults = {name: spell(value) for name, value in defaults_of(self.op).items()}
            args, kwargs = signatures.as_named(self.signature, args, kwargs, self.by_name, defaults)
        elif self._asks_for_longest:
            args, kwargs = signatures.with_offered(self.signature, args, kwargs, {signatures.MAX_SEQLEN: longest})
        return self.signature.bind(*args, **kwargs)

    def bound(self, call: Call) -> inspect.BoundArguments | None:
        """Return which of the call's recipes each parameter gets, or None if the signature can't take the call."""
        assert self.parameters is not None
        args, kwargs = packed.spread_recipes(call) if self.packed else (list(call.args), call.kwargs)
        if not self.parameters.hidden.isdisjoint(kwargs):  # `**kwargs` would take them
            return None
        try:
            bound = self._bound(args, {**kwargs, "out": None} if self.variant == "out" else kwargs)
        except TypeError:
            return None
        return bound if not self.packed or packed.offsets_line_up(bound) else None

    def has_rows_first(self, family: str) -> bool:
        """Whether it gets this family's buffers with the ragged dim moved to the front, as attention kernels do."""
        return self.packed and self.op is not None and family in self.op.arguments.packed_families

    def rules_out(self, axis: str, label: str) -> bool:
        """Whether no sample with this pick is for this kernel."""
        tag = f"{axis}={label}"
        if tag in self.without or tag in self._tags_ruled_out or (self.packed and tag in _NOT_FOR_PACKED):
            return True
        if axis in self.lacks and label != "absent":
            return True
        choices = map(alternatives, self.tags)
        return any(tag not in tags and all(each.startswith(f"{axis}=") for each in tags) for tags in choices)

    def restriction_on(self, family: Family, sample: Sample) -> str | None:
        """Return the name of what keeps the sample from this kernel, such as "dtypes", or None if it takes it."""
        if sample.check_picks.get("variant", "functional") != self.variant:
            return "variant"
        return (
            next((f"no {feature}" for feature in self.lacks if feature in sample.call.labels), None)
            or self._restriction_by_selection(family, sample)
            or (
                None
                if self._takes_its_gradients(sample)
                else "second_order"
                if "order=2" in sample.tags
                else "gradients"
            )
            or self._restriction_by_operands(family, sample)
            or (None if self.parameters is None or self.bound(sample.call) else "signature")
            or (None if self.accepts is None or self.accepts(sample) else "accepts")
        )

    def _restriction_by_selection(self, family: Family, sample: Sample) -> str | None:
        if not sample.tags.isdisjoint(self.without):
            return "without"
        if not sample.tags.isdisjoint(self._tags_ruled_out):
            return "signature"
        is_named = (sample.call.overload if family.invalid else family.name) in (self.families or ())
        if self.families is not None and not is_named:
            return "families"
        is_unfit = (
            self.op is not None
            and self.op.arguments.packed_families
            and not (self.has_rows_first(family.name) or is_named)
        )
        if self.packed and (is_unfit or not sample.tags.isdisjoint(_NOT_FOR_PACKED)):
            return "packed"
        # A kernel with `tags` takes only some of the valid calls, so it isn't expected to refuse invalid ones.
        return None if (not self.tags if family.invalid else has_tags(sample.tags, self.tags)) else "tags"

    def _takes_its_gradients(self, sample: Sample) -> bool:
        """Whether the kernel can give the gradients that the sample asks for, if it asks for any."""
        if sample.check_picks.get("grad", "none") == "none":
            return True
        if self.packed and DTYPES[sample.dtype].is_complex:  # autograd has no complex jagged view
            return False
        # A write through a pointer leaves no trace in autograd, and so looks like a wrong gradient.
        is_tracked = self.variant == "functional" or "backward" in (self.checks or ())
        return is_tracked and (self.second_order or sample.check_picks.get("order") != "2")

    def _restriction_by_operands(self, family: Family, sample: Sample) -> str | None:
        operands, rows_first = sample.call.operands, self.has_rows_first(family.name)
        layouts = {name for each in operands for name in _layouts(each, rows_first)} | {
            *["strided"] * sample.call.joined
        }
        if self.layouts is not None and not layouts <= set(self.layouts):
            return "layouts"
        if self.packed and any(isinstance(each, Jagged) and each.ragged_dim != 1 + rows_first for each in operands):
            return "packed"
        if self.devices is not None and not sample.tags.isdisjoint(
            ("mixed-devices", "where=cpu", "other=cpu-zero-dim")
        ):
            return "devices"
        if self.max_elements is not None and sample.call.elements > self.max_elements:
            return "max_elements"
        if self.dtypes is None:
            return None
        return (
            None
            if sample.dtype in self.dtypes and _other_dtypes(sample.call) <= _usual_dtypes(family, sample.dtype)
            else "dtypes"
        )
