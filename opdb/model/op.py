"""An op: one row of the database."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from functools import cached_property, reduce
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

import torch

from opdb.model.families import Family
from opdb.model.routing import Routing
from opdb.model.sample import Sample
from opdb.model.types import Argument
from opdb.runtime import shared_memory, torch_private
from opdb.runtime.devices import torch_release, type_of

Function = Callable[..., Any]

# For `without_checks`.
NO_GRADIENT = ("backward",)
ONLY_EAGER = ("backward", "compile", "meta")  # what is done around a graph, and to real tensors

_ALL_KERNELS_SINCE = (2, 11)


class Accuracy(Enum):
    """How far a float result may be from the true value; see `opdb.comparison.tolerance`."""

    EXACT = "exact"
    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    MATMUL = "matmul"  # and whatever else mixes many inputs into each output through rounded steps


@dataclass(frozen=True)
class Torch:
    """Something in the `torch` namespace, looked up at each call so that a patch or a plugin is what runs."""

    path: str  # after "torch."; "{overload}" stands for the sample's

    def resolve(self, overload: str = "") -> Any:
        return attrgetter(self.path.format(overload=overload, overload_=overload and overload + "_"))(torch)

    def exists(self) -> bool:
        try:
            reduce(getattr, (part for part in self.path.split(".") if "{" not in part), torch)
        except AttributeError:
            return False
        return True

    def __call__(self, *args: Argument, **kwargs: Argument) -> Any:
        return self.resolve()(*args, **kwargs)


@dataclass(frozen=True)
class JaggedKernel:
    """A jagged kernel that the oldest releases lack. From `_ALL_KERNELS_SINCE` on, its absence is a failure."""

    overload: str  # after "aten."

    def exists(self) -> bool:
        return torch_release() >= _ALL_KERNELS_SINCE or torch_private.has_jagged_kernel(self.overload)


@dataclass(frozen=True)
class SharedMemory:
    """Room for tensors in shared memory, which a container may lack."""


@dataclass(frozen=True)
class InModule:
    """Something in a module that `import torch` doesn't load."""

    module: str
    name: str

    def exists(self) -> bool:
        return find_spec(self.module) is not None and hasattr(import_module(self.module), self.name)


class Defaults(NamedTuple):
    """An op's optional arguments. Passing their defaults has to be the same as leaving them out."""

    position: int  # of the first
    values: Mapping[str, Any]  # in the signature's order


def after(required: int, /, **values: Argument) -> Defaults:
    return Defaults(required, values)


class ByName(NamedTuple):
    """Positional arguments that a kernel gets only if it asks for them."""

    positions: Mapping[str, int]
    without: Mapping[str, str]  # the tag of the samples that a kernel can't take if it has a parameter of this name


class PerSample:
    """A function that has to know the sample, such as a backend's kernels for one variant."""

    def for_sample(self, sample: Sample) -> Function:
        raise NotImplementedError

    def kernel_for(self, sample: Sample) -> object:
        """The same object for the samples that the same code runs."""
        return self


@dataclass(frozen=True, eq=False)
class Op:
    """One op of the database: what is called, what it should give, and on which samples.

    `name` is like "mylib.scale". `call` is the function under test. `reference` takes the same arguments, with each
    jagged tensor as a list of its components, and gives the right answer. `families` make the samples, and `accuracy`
    says how far a float result may be from the true value. All other fields are keywords.

        opdb.register(opdb.Op("mylib.scale", scale, opdb.per_component(torch.mul), (scaled,)))

    `opdb.define` is the shorter way, wherever an op needs no samples of its own.
    """

    # What it means.
    name: str
    call: Function | None  # the functional variant
    reference: Function | None  # takes the same arguments, with each jagged tensor as `Components`
    families: tuple[Family, ...]
    accuracy: Accuracy = Accuracy.ELEMENTWISE

    _: KW_ONLY
    inplace: Function | None = None
    inplace_reference: Function | None = None  # None: the reference's result, copied into the first argument
    mutates: tuple[int, ...] = (0,)  # the positions that the in-place variant writes
    out: Function | None = None  # takes `out=`

    numpy: Function | None = None  # a second reference, which does its arithmetic in NumPy
    # Maps (result, *arguments), all as components, to what is compared. For results that are partly free: a tied index.
    observe: Function | None = None
    # The reference of a random op's gradient: takes (result, *arguments), and makes the result's choices again.
    replay: Function | None = None
    coarsest: torch.dtype | None = None  # it keeps some state in this dtype, so no result is more precise
    aliasing: str = "fresh"  # whether results share memory with the operands: fresh, view or either
    pointwise: bool = False
    keeps_ragged_size: bool = False  # a jagged result with an operand's lengths has to be combinable with it
    ties: bool = False  # which of two equal operands wins, and so the sign of a zero, is a choice
    several_outputs: bool = False  # they can get gradients one at a time
    routed: bool = False  # it has a fast and a slow route, and its results keep the reference's strides
    routing: Routing = Routing()  # what keeps a call off the fast route, besides the rules that all ops share
    # Picks the flags and counts out of the reference's result. They are held in floats, but get no tolerance.
    counts: Function | None = None
    # What autocast does to a float32 call: "keeps" its dtype, "lowers" it to half precision, or "either".
    autocast: str = "keeps"
    defaults: Defaults | None = None
    by_name: ByName | None = None
    # The families that a packed kernel takes, where those are ragged in dim 2 of a buffer that has its rows first.
    packed_families: tuple[str, ...] = ()
    conventions: tuple[str, ...] = ()  # those that a kernel may state, such as "empty"
    # References that take the same steps in other orders, as a device's kernels may, and so overflow elsewhere.
    other_orders: tuple[Function, ...] = ()
    # In samples with one of these tags, any value will do where the reference has NaN.
    undefined_at: tuple[str, ...] = ()
    # In these, a stated convention defines the whole result, so the op may not refuse the call as others may.
    defined_at: tuple[str, ...] = ()
    # In samples with one of these tags, an element may also be what a step that overflows leaves: not finite, or zero.
    may_overflow_at: tuple[str, ...] = ()
    # Its samples follow from a user's declaration, so a reference that refuses one doesn't make it invalid.
    is_declared: bool = False

    # Which cases it has, and how many samples they get.
    dtypes: tuple[str, ...] | None = None  # None: all, where those that the reference refuses have to be refused
    lead_dtype: str = "float32"  # the one that gets every pair of options below the full level
    dtype_blind: bool = False  # PyTorch has no code per dtype for it, so below the full level a few stand for all
    without_checks: tuple[str, ...] = ()  # those whose question makes no sense for it
    costs: Mapping[str, float] = field(default_factory=dict)  # by check: how many times longer than usual it takes
    light: bool = False  # one of many ops on one code path: below the full level, it gets each option but not each pair
    needs: tuple[Function | JaggedKernel | InModule | SharedMemory, ...] = ()  # without these, it can't be run here
    # Those that have to work; None: all that `dtypes` lists.
    promised_dtypes: tuple[str, ...] | None = None
    # The axes whose options its author listed. The reference has to answer each that the op does.
    promised_axes: tuple[str, ...] = ()
    # The only device types that PyTorch has a kernel for. They, and `needs`, don't bind a backend.
    torch_has_it_on: tuple[str, ...] | None = None
    accelerator_dtype: str | None = None  # leads there, where the kernels are its alone

    # What a backend's implementation leaves out of the op that it stands in for. PyTorch's own has none.
    backend: str | None = None
    devices: tuple[str, ...] | None = None
    default_checks: tuple[str, ...] | None = None  # the others run only when asked for; None leaves it to each check
    forward_only: bool = False  # it may have no gradients: the backward check then skips it
    accepts: Callable[[Sample], bool] | None = None
    stands_in_for: "Op | None" = None
    # Slow work, such as a build, that its cases in a dtype need first. It gets a function to tell of its progress.
    prepare: Callable[[str, Callable[[str], None]], None] | None = None

    samples: ClassVar[Callable[..., list[Sample]]]  # `opdb.list_samples`, bound by the library: the engine lies above

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.function(self.variants[0])(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Op({self.name!r})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis describes a strategy at each rejected draw, and would spend a second on an op's fields."""
        printer.text(repr(self))

    @property
    def shares_its_kernel(self) -> bool:
        """One of the pointwise ops that go down one fallback, where a few others stand for it."""
        return self.light and self.pointwise

    def promises(self, dtype: str) -> bool:
        """Whether its author says that it works in this dtype."""
        listed = self.dtypes if self.promised_dtypes is None else self.promised_dtypes
        return dtype == self.lead_dtype or dtype in (listed or ())

    def takes(self, sample: Sample) -> bool:
        return self.accepts is None or self.accepts(sample)

    @property
    def _functions(self) -> dict[str, Function | None]:
        return {"functional": self.call, "inplace": self.inplace, "out": self.out}

    @cached_property
    def variants(self) -> tuple[str, ...]:
        return tuple(name for name, function in self._functions.items() if function is not None)

    def function(self, variant: str, overload: str = "") -> Function:
        function = self._functions.get(variant)
        if function is None:
            raise ValueError(f"{self.name} has no {variant} variant, only {', '.join(self.variants)}")
        return function.resolve(overload) if isinstance(function, Torch) else function

    def variant_of(self, sample: Sample) -> str:
        return sample.check_picks.get("variant", self.variants[0])

    def kernel_for(self, sample: Sample) -> object:
        """The same object for the samples that the same code runs."""
        function = self._functions[self.variant_of(sample)]
        return function.kernel_for(sample) if isinstance(function, PerSample) else function

    def missing(self, device: str = "cpu") -> str | None:
        """Why the installed torch can't run it."""
        if self.torch_has_it_on is not None and type_of(device) not in self.torch_has_it_on:
            return f"torch has {self.name} only on {', '.join(self.torch_has_it_on)}"
        for needed in (*self._functions.values(), *self.needs):
            if isinstance(needed, Torch) and not needed.exists():
                return f"torch {torch.__version__} has no torch.{needed.path.partition('.{')[0]}"
            if isinstance(needed, InModule) and not needed.exists():
                return f"torch {torch.__version__} has no {needed.module}.{needed.name}"
            if isinstance(needed, JaggedKernel) and not needed.exists():
                return f"torch {torch.__version__} has no jagged kernel for aten.{needed.overload}"
        return shared_memory.lack_of_room() if SharedMemory() in self.needs else None
