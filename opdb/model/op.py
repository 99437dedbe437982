"""An op: one row of the database."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from enum import Enum
from functools import cached_property, reduce
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from opdb.model.families import Family
from opdb.model.routing import Routing
from opdb.model.sample import Sample
from opdb.model.types import Argument
from opdb.runtime import shared_memory, torch_private
from opdb.runtime.devices import torch_release, type_of

Function = Callable[..., Any]

# Values for `Coverage.without_checks`.
NO_GRADIENT = ("backward",)
ONLY_EAGER = ("backward", "compile", "meta")  # for code that runs outside any graph and needs real data, such as a step
# Values for `Coverage.stands_for`.
INDUCTOR, EXPORT, NUMBERS_IN_TENSORS, WRITTEN_VIEWS = "inductor", "export", "numbers in tensors", "written views"

_ALL_KERNELS_SINCE = (2, 11)


class Accuracy(Enum):
    """How far a float result may be from the true value. Each class allows more rounding than the one before.

    Attributes:
        EXACT: The op only moves or picks elements, so it may not round at all.
        ELEMENTWISE: Each element of the result comes from a few elements of the operands.
        REDUCTION: Each comes from a long sum, which has to be kept in float32 or better.
        MATMUL: Each mixes many inputs through several rounded steps, as in a matrix product or attention.

    Example:
        >>> opdb.get("jagged.sum").accuracy is opdb.Accuracy.REDUCTION
        True
    """

    EXACT = "exact"
    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    MATMUL = "matmul"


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
    """Describe the optional arguments that follow `required` others, as in `after(2, alpha=1)` for `torch.add`."""
    return Defaults(required, values)


class Feature(NamedTuple):
    """Something that only some kernels can do. Its name is a tag of the samples that need it, and their keyword."""

    parameters: tuple[str, ...] = ()  # a kernel asks for it with a parameter of one of these names, or declares it
    # What such a parameter gets from the other samples if it has no default. With `...`, the kernel gets no others.
    off: Any = ...


class ByName(NamedTuple):
    """Arguments that a kernel gets only if it asks for them."""

    positions: Mapping[str, int]
    without: Mapping[str, str]  # the tag of the samples that a kernel can't take if it has a parameter of this name
    features: Mapping[str, Feature] = {}
    families: tuple[Family, ...] = ()  # those whose samples need a feature; the op's own function gets none of them


class PerSample:
    """A function that has to know the sample, such as a backend's kernels for one variant."""

    def for_sample(self, sample: Sample) -> Function:
        raise NotImplementedError

    def kernel_for(self, sample: Sample) -> object:
        """Return an object that stands for the kernel that runs a sample. A backend may have several for one op.

        Args:
            sample: One of the op's samples.
        """
        return self


@dataclass(frozen=True)
class Judging:
    """The rules for an op's results, beyond their being close to the reference's."""

    numpy: Function | None = None  # a second reference, which does its arithmetic in NumPy
    # For a result that is partly a free choice, such as the index of a tied maximum. It takes the result and then the
    # arguments, with jagged tensors as components, and returns what has to agree with the reference.
    observe: Function | None = None
    # For the gradient of a random op. It takes the result and then the arguments, and makes the same choices again.
    replay: Function | None = None
    # Picks the flags and counts out of the reference's result. They are held in floats, but get no tolerance.
    counts: Function | None = None
    # References that take the same steps in other orders, as a device's kernels may, and so overflow elsewhere.
    other_orders: tuple[Function, ...] = ()
    coarsest: torch.dtype | None = None  # the op keeps some state in this dtype, so no result is more precise
    ties: bool = False  # the op may pick either of two equal operands, and so either sign of a zero
    fixed_shares: bool = False  # tied elements have to share a gradient just as the reference's do
    # The keywords that make a call random, such as a chance of dropout. It is {} if every call is, and None if none is.
    random_with: Mapping[str, Any] | None = None
    # For a choice that a user's kernel is free to make, but that PyTorch's documentation settles for PyTorch's own op.
    # It takes a sample, and returns the stricter values of the fields here.
    documented: Callable[[Sample], Mapping[str, Any]] | None = None
    aliasing: str = "fresh"  # whether results share memory with the operands: "fresh", "view" or "either"
    keeps_ragged_size: bool = False  # a jagged result that has an operand's lengths can be added to that operand
    # What autocast does to a float32 call: "keeps" its dtype, "lowers" it to half precision, or "either".
    autocast: str = "keeps"
    conventions: tuple[str, ...] = ()  # where a kernel may state an answer of its own, such as for "empty" sequences
    # In a sample with one of these tags, any value is accepted where the reference has NaN.
    undefined_at: tuple[str, ...] = ()
    # In a sample with one of these tags, a stated convention defines the result, so the op may not refuse the call.
    defined_at: tuple[str, ...] = ()
    # In a sample with one of these tags, an element may also be what an overflow leaves: NaN, infinite or zero.
    may_overflow_at: tuple[str, ...] = ()


@dataclass(frozen=True)
class DeclaredOptimizer:
    """What a user has told `define_optimizer`."""

    tested: Function  # both factories take the parameters or their groups, and then the options as keywords
    reference: Function
    state: tuple[str, ...] | None  # the names of the state entries to compare; None means all that both keep
    # Takes the tested optimizer and a parameter. It returns that parameter's state as numbers and plain, dequantised
    # tensors under the reference's names, or {} before there is any. The tensors may be the optimizer's own.
    read_state: Callable[[Any, torch.Tensor], dict[str, Any]]
    # How far quantising may move an element of the state, as a share of the largest in its tensor.
    state_error: float | None = None
    overwrites_grad: bool = False  # a step may use `.grad` as scratch space


@dataclass(frozen=True)
class DeclaredKernel:
    """A kernel that was declared by its shapes, with what it takes to check a program's own calls of it.

    The three other functions take the same arguments as `function`, however a call spells them. They raise `Unchecked`
    for a call that doesn't fit the declaration.
    """

    function: Function  # the author's own
    # Returns what `function` should return, and writes what it should write. It is differentiable, and takes each
    # jagged tensor as `Components`. It returns None if no result was declared, whatever `function` returns.
    reference: Function
    written: Function  # returns the list of the given tensors that the call updates
    scratch: Function  # returns the list of those that it may overwrite with anything; `reference` leaves them alone


@dataclass(frozen=True)
class Arguments:
    """What is known of an op's arguments, for the checks and kernels that spell a call in another way."""

    defaults: Defaults | None = None
    by_name: ByName | None = None
    # The families that a packed kernel takes, where those are ragged in dim 2 of a buffer that has its rows first.
    packed_families: tuple[str, ...] = ()
    optimizer: DeclaredOptimizer | None = None  # only for an op that `define_optimizer` made
    kernel: DeclaredKernel | None = None  # for an op that was declared by its shapes


@dataclass(frozen=True)
class Sharding:
    """How one of PyTorch's ops is called on DTensors."""

    families: tuple[str, ...]  # the names of the families whose calls are made
    # Picks that change what the ranks have to tell each other, such as the order of a norm.
    arguments: tuple[Mapping[str, str], ...] = ()
    # It gets every placement at the default level, since it reduces across ranks or stands for many like it.
    thorough: bool = False
    steps_parameters: bool = False  # its first list holds parameters, and its second their gradients


@dataclass(frozen=True)
class Coverage:
    """Which cases an op has, how many samples they get, and which of them have to compare something."""

    lead_dtype: str = "float32"  # the dtype that gets the most samples
    accelerator_dtype: str | None = None  # takes its place on a GPU, as float16 does for flash attention
    dtype_blind: bool = False  # PyTorch runs the same code for every dtype, so a few dtypes stand for all
    light: bool = False  # it shares its code path with many ops, so it gets each option but not each pair of them
    costs: Mapping[str, float] = field(default_factory=dict)  # by check: how many times longer than usual it takes
    without_checks: tuple[str, ...] = ()  # the checks that make no sense for it
    default_checks: tuple[str, ...] | None = None  # the others run only when asked for; None leaves it to the level
    accepts: Callable[[Sample], bool] | None = None  # false for a sample that it doesn't take
    forward_only: bool = False  # it needn't have gradients, and the backward check skips it if it has none
    promised_dtypes: tuple[str, ...] | None = None  # the dtypes that have to work; None means all of `Op.dtypes`
    # The axes whose options the op's author listed. The reference has to answer each option that the op answers.
    promised_axes: tuple[str, ...] = ()
    sharding: Sharding | None = None  # None if it isn't called on DTensors
    # The costly parts of the `compile` check that it gets at the default level, for all ops that share its code path.
    stands_for: tuple[str, ...] = ()


@dataclass(frozen=True)
class Setup:
    """What has to be there before an op can run."""

    needs: tuple[Function | JaggedKernel | InModule | SharedMemory, ...] = ()  # it is skipped without these
    torch_has_it_on: tuple[str, ...] | None = None  # the only device types that PyTorch has a kernel for
    # Slow work, such as a build. It is called with a dtype's name, and a function that takes lines of progress.
    prepare: Callable[[str, Callable[[str], None]], None] | None = None


@dataclass(frozen=True)
class PyTorch:
    """The owner of the ops that ship in the database."""


@dataclass(frozen=True)
class User:
    """The owner of an op that a user has added, with a reference of their own."""

    # Its samples were made from a declaration of its arguments, so nobody has said which of them are invalid.
    is_declared: bool = False


@dataclass(frozen=True)
class Backend:
    """The owner of kernels that run in place of an op's own, and are held to that op's reference."""

    name: str
    original: "Op"


Owner = PyTorch | User | Backend

_PARTS = {"judging": Judging, "arguments": Arguments, "coverage": Coverage, "setup": Setup}
_PART_OF_FIELD = {each.name: name for name, part in _PARTS.items() for each in fields(part)}


@dataclass(frozen=True, eq=False)
class Op:
    """One op of the database: what is called, what it should give, and on which samples.

    `opdb.define` is the shorter way to make one, wherever it needs no samples of its own.

    Attributes:
        name: A namespace and a name, such as "mylib.scale".
        call: The function under test, or None if the op only works in place.
        reference: A slow function that is plainly right. It takes the same arguments, with each jagged tensor as a
            list of its components.
        families: The sample families, which make its calls.
        accuracy: How far a float result may be from the true value. All fields after this one are keywords.
        inplace: The in-place variant of `call`.
        inplace_reference: The reference of that variant. By default, the result of `reference` is copied into the
            first argument.
        mutates: The positions of the arguments that the in-place variant writes.
        out: The variant that takes `out=`.
        dtypes: The names of the dtypes to run it in. With None it runs in all, and has to refuse those that the
            reference refuses.
        devices: The device types to run it on. None means all.
        pointwise: Whether each element of the result depends only on the operands' elements at the same place.
        several_outputs: Whether the result is a list whose items can get gradients one at a time.
        routing: For a foreach op, what keeps a call off the fast route.
        owner: Whose op it is: PyTorch's, a backend's, or a user's own.
        judging: The rules for its results, such as whether ties may fall either way.
        arguments: Its optional arguments, and others that a kernel may take by name.
        coverage: Which cases it has, and how many samples they get.
        setup: What has to be there before it can run.

    Example:
        >>> families = opdb.get("foreach.neg").families
        >>> opdb.Op("mylib.neg", torch._foreach_neg, opdb.per_tensor(torch.neg), families, dtypes=("float32",))
        Op('mylib.neg')
    """

    name: str
    call: Function | None
    reference: Function | None
    families: tuple[Family, ...]
    accuracy: Accuracy = Accuracy.ELEMENTWISE

    _: KW_ONLY
    inplace: Function | None = None
    inplace_reference: Function | None = None
    mutates: tuple[int, ...] = (0,)
    out: Function | None = None
    dtypes: tuple[str, ...] | None = None
    devices: tuple[str, ...] | None = None
    pointwise: bool = False
    several_outputs: bool = False
    routing: Routing | None = None

    owner: Owner = User()
    judging: Judging = Judging()
    arguments: Arguments = Arguments()
    coverage: Coverage = field(default_factory=Coverage)
    setup: Setup = Setup()

    def having(self, **changes: Any) -> "Op":
        """Return a copy of the op with some fields changed, whichever of its parts they belong to.

        Args:
            **changes: New values for fields of the op, or of its `judging`, `arguments`, `coverage` or `setup`.

        Example:
            >>> opdb.get("foreach.neg").having(ties=True).judging.ties
            True
        """
        own = {name: value for name, value in changes.items() if name not in _PART_OF_FIELD}
        for name in changes.keys() - own.keys():
            part = _PART_OF_FIELD[name]
            own[part] = replace(own.get(part, getattr(self, part)), **{name: changes[name]})
        return replace(self, **own)

    def samples(self, dtype: str | torch.dtype | None = None, **choices: Any) -> list[Sample]:
        """Return the samples that a check runs for this op. Some of them may be calls that have to raise.

        Args:
            dtype: A `torch.dtype` or its name. The default is the op's main dtype, which is float32 for most ops.
            **choices: `check`, `level` and `seed`, as `opdb.list_samples` takes them.

        Example:
            >>> opdb.get("foreach.neg").samples("int64", level="quick")[0].dtype
            'int64'
        """
        import opdb  # the engine, which plans samples, is built on this module

        return opdb.list_samples(self, dtype, **choices)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Call the function under test, or its in-place variant if it has no other.

        Args:
            *args: Its positional arguments, such as those that `Sample.build` makes.
            **kwargs: Its keyword arguments.
        """
        return self.function(self.variants[0])(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Op({self.name!r})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis describes a strategy at each rejected draw, and would spend a second on an op's fields."""
        printer.text(repr(self))

    @property
    def is_pytorchs(self) -> bool:
        """Whether it ships in the database and calls PyTorch's own code."""
        return isinstance(self.owner, PyTorch)

    @property
    def backend(self) -> str | None:
        """The name of the backend whose kernels it calls, if any."""
        return self.owner.name if isinstance(self.owner, Backend) else None

    @property
    def original(self) -> "Op":
        """The op that its reference and samples were written for: itself, unless it is a backend's."""
        return self.owner.original if isinstance(self.owner, Backend) else self

    @property
    def with_features(self) -> "Op":
        """The op as a backend's kernel may implement it: with the samples that need a feature too."""
        further = self.arguments.by_name.families if self.arguments.by_name else ()
        return replace(self, families=tuple(dict.fromkeys((*self.families, *further)))) if further else self

    @property
    def is_declared(self) -> bool:
        """Whether a user made it, or the op that it stands in for, from a declaration of its arguments."""
        return isinstance(self.original.owner, User) and self.original.owner.is_declared

    @property
    def is_raw_kernel(self) -> bool:
        """Whether it may take calls that PyTorch would refuse, since nobody has promised that it checks its input."""
        return self.backend is not None or self.is_declared

    @property
    def routed(self) -> bool:
        """Whether it has a fast and a slow route, as a foreach op has."""
        return self.routing is not None

    @property
    def shares_its_kernel(self) -> bool:
        """Whether it is one of the many pointwise jagged ops that PyTorch sends down a single fallback."""
        return self.coverage.light and self.pointwise

    def promises(self, dtype: str) -> bool:
        """Whether its author says that it works in a dtype.

        Args:
            dtype: The dtype's name.
        """
        listed = self.dtypes if self.coverage.promised_dtypes is None else self.coverage.promised_dtypes
        return dtype == self.coverage.lead_dtype or dtype in (listed or ())

    def takes(self, sample: Sample) -> bool:
        """Whether a sample is run for it.

        Args:
            sample: A sample from one of its families.
        """
        return self.coverage.accepts is None or self.coverage.accepts(sample)

    @property
    def _functions(self) -> dict[str, Function | None]:
        return {"functional": self.call, "inplace": self.inplace, "out": self.out}

    @cached_property
    def variants(self) -> tuple[str, ...]:
        """Which of "functional", "inplace" and "out" it has."""
        return tuple(name for name, function in self._functions.items() if function is not None)

    def function(self, variant: str, overload: str = "") -> Function:
        """Return the function of one of its variants.

        Args:
            variant: "functional", "inplace" or "out".
            overload: ATen's name for the overload, where a call has to spell that out.
        """
        function = self._functions.get(variant)
        if function is None:
            raise ValueError(f"{self.name} has no {variant} variant, only {', '.join(self.variants)}")
        return function.resolve(overload) if isinstance(function, Torch) else function

    def variant_of(self, sample: Sample) -> str:
        """Return the name of the variant that a sample calls.

        Args:
            sample: One of its samples.
        """
        return sample.check_picks.get("variant", self.variants[0])

    def kernel_for(self, sample: Sample) -> object:
        """Return an object that stands for the kernel that runs a sample. A backend may have several for one op.

        Args:
            sample: One of the op's samples.
        """
        function = self._functions[self.variant_of(sample)]
        return function.kernel_for(sample) if isinstance(function, PerSample) else function

    def missing(self, device: str = "cpu") -> str | None:
        """Return why the installed torch can't run the op, or None if it can.

        Args:
            device: The name of the device to run it on.
        """
        if self.setup.torch_has_it_on is not None and type_of(device) not in self.setup.torch_has_it_on:
            return f"torch has {self.name} only on {', '.join(self.setup.torch_has_it_on)}"
        for needed in (*self._functions.values(), *self.setup.needs):
            if isinstance(needed, Torch) and not needed.exists():
                return f"torch {torch.__version__} has no torch.{needed.path.partition('.{')[0]}"
            if isinstance(needed, InModule) and not needed.exists():
                return f"torch {torch.__version__} has no {needed.module}.{needed.name}"
            if isinstance(needed, JaggedKernel) and not needed.exists():
                return f"torch {torch.__version__} has no jagged kernel for aten.{needed.overload}"
        return shared_memory.lack_of_room() if SharedMemory() in self.setup.needs else None
