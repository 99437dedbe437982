"""`implements`: another implementation of an op, which then runs in place of PyTorch's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from opdb.backends import conventions as stating
from opdb.backends import packed as packing
from opdb.backends.kernel import LAYOUTS, Kernel
from opdb.backends.parameters import Parameters
from opdb.backends.restriction import Restricted, first_sample, restrict
from opdb.backends.tiles import LARGEST_TILE, check_are_crossed, with_tiles
from opdb.backends.unset import check_all_are_set
from opdb.checks.answers import REFUSALS
from opdb.comparison.structure import to_components
from opdb.engine import registry
from opdb.model.op import Backend, Function, Op, PerSample
from opdb.model.recipes import Call, Dense, Jagged, TensorList
from opdb.model.results import CHECKS
from opdb.model.sample import Sample
from opdb.model.tags import alternatives
from opdb.model.types import Argument, Result
from opdb.runtime import devices as device_settings
from opdb.runtime import torch_private
from opdb.runtime.dtypes import DTYPES, dtype_name
from opdb.runtime.errors import UsageError, unknown_name
from opdb.tensors.builder import Builder

F = TypeVar("F", bound=Function)
Names = str | Iterable[str]

_CHECKS = tuple(name for name in CHECKS if name != "path")  # "path" is about PyTorch's own fast and slow paths
_EAGER_CHECKS = ("forward", "inplace", "backward")


@dataclass(frozen=True, eq=False, repr=False)
class Kernels(PerSample):
    """A backend's kernels for one variant of an op. Where two take a sample, the later one gets it."""

    original: Op
    families: tuple[Restricted, ...]
    kernels: tuple[Kernel, ...]

    def kernel_for(self, sample: Sample) -> Kernel:
        for family in self.families:
            if family.name == sample.family and (kernel := family.kernel_for(sample)) in self.kernels:
                assert kernel is not None
                return kernel
        raise UsageError(f"{self.kernels[-1].name} doesn't take the sample {sample.name} in {sample.dtype}")

    def plan(self, sample: Sample) -> Result:
        """Return which results of a packed kernel are the buffers of jagged tensors, as `packed.plan_of` does."""
        operands = Builder(sample, for_reference=True).build()
        recipes = packing.recipes_of(sample.call)
        structures = [each.ragged.offsets if isinstance(each, Jagged) else None for each in recipes]
        return self._plan(
            operands.args, operands.kwargs, structures, self.kernel_for(sample).has_rows_first(sample.family)
        )

    def _plan(
        self,
        args: Sequence[Argument],
        kwargs: dict[str, Argument],
        structures: list[tuple[int, ...] | None],
        rows_first: bool,
    ) -> Result:
        if self.kernels[0].variant != "functional" or self.original.reference is None:
            return None
        try:
            with torch.no_grad():
                return packing.plan_of(self.original.reference(*args, **kwargs), structures, rows_first)
        except REFUSALS:  # the call has no right result
            return None

    def for_sample(self, sample: Sample) -> Function:
        kernel = self.kernel_for(sample)
        return _as_torch_calls_it(kernel, self.plan(sample) if kernel.packed else None)

    def __call__(self, *args: Any, **kwargs: Argument) -> Result:
        if len(self.kernels) > 1:
            raise UsageError(f"{self.original.name} has several kernels here, and only a sample tells which to call")
        [kernel] = self.kernels
        if not kernel.packed:
            return _as_torch_calls_it(kernel, None)(*args, **kwargs)
        structures = [tuple(each.offsets().tolist()) if torch_private.is_jagged(each) else None for each in args]
        components = to_components(args), {name: to_components(value) for name, value in kwargs.items()}
        plan = self._plan(*components, structures, bool(self.original.arguments.packed_families))
        return _as_torch_calls_it(kernel, plan)(*args, **kwargs)


def _call_arranged(kernel: Kernel, *args: Any, **kwargs: Any) -> Result:
    positional, keywords = kernel.arranged(args, kwargs)
    return kernel.function(*positional, **keywords)


def _as_torch_calls_it(kernel: Kernel, plan: object) -> Function:
    """Return a function that takes the op's own arguments, and calls the kernel in the way that it expects."""
    if kernel.packed:
        return packing.with_jagged_arguments(kernel.function, plan, kernel.arranged if kernel.is_arranged else None)
    return partial(_call_arranged, kernel) if kernel.is_arranged else kernel.function


def implements(
    name: str,
    *,
    backend: str,
    variant: str | None = None,
    packed: bool = False,
    dtypes: str | torch.dtype | Iterable[str | torch.dtype] | None = None,
    devices: str | torch.device | Iterable[str | torch.device] | None = None,
    layouts: Names | None = None,
    tiles: int | Iterable[int] = (),
    checks: Names | None = None,
    families: Names | None = None,
    tags: Names = (),
    without: Names = (),
    accepts: Callable[[Sample], bool] | None = None,
    second_order: bool = False,
    max_elements: int | None = None,
    conventions: Mapping[str, float | bool] | None = None,
    rename: Mapping[str, str] | None = None,
    fixed: Names | Mapping[str, Any] = (),
    features: Names = (),
) -> Callable[[F], F]:
    """Return a decorator that registers a function as your kernel for an op, and leaves the function unchanged.

    Put it in `conftest.py`, and `pytest --njt-backend NAME` tests the kernel in place of PyTorch's. The kernel is
    called with torch's own arguments. A sample is left out if the kernel's signature can't take it, or if an option
    below rules it out. `pytest-njt show OP` prints how an op is called, with its families and tags.

    An op can have several kernels in one backend. Where two take a sample, the later one gets it.

    Args:
        name: The name of an op in the database, such as "jagged.softmax".
        backend: A name of your choice for the set of kernels that this one belongs to.
        variant: "functional", "inplace" or "out". The default is the first of these that the op has.
        packed: Pass each jagged operand as two arguments, `values, offsets`, where `values` has the rows of all
            sequences. A `dim` still counts the batch as 0, so it is dim `dim - 1` of `values`. For a jagged result,
            return its `values`. A parameter named `max_seqlen` gets the longest length.
        dtypes: The dtypes that the kernel takes. It then gets no call that mixes dtypes. The default is the op's.
        devices: The device types that it runs on. It then gets no call that mixes devices. The default is all.
        layouts: The memory layouts that it takes, of "contiguous", "transposed", "channels-last", "strided",
            "expanded", "conjugate", "negative", "holes" and "offset-start". The default is all, or only "contiguous"
            if it is packed.
        tiles: Its block sizes. Each N adds samples with sizes of N - 1, N, N + 1 and 2N + 1.
        checks: Run these checks and no others. The default is "forward", "inplace", "backward", "conditions" and
            "fuzz", where they apply, and "errors" too unless the kernel is packed or has `tags`. "backward" is
            skipped for a kernel that autograd never tracks, unless it is listed here.
        families: The overloads that it takes, such as "List" or "Scalar". The default is all.
        tags: Use only the samples that have all of these tags, such as "dim=ragged". "a|b" stands for either.
        without: Leave out the samples that have any of these tags, such as "nonfinite".
        accepts: A function that gets a `Sample`, and returns whether the kernel takes it.
        second_order: Check the gradients of its gradients too. A packed kernel can't ask for this.
        max_elements: Leave out the samples whose operands have more elements than this in all.
        conventions: Its answer where libraries differ. `{"empty": 0}` says what an empty sequence reduces to.
            `{"masked": 0}` gives the softmax of a slice that holds only minus infinity. `{"overflow": True}` lets a
            step of its formula overflow on huge values.
        rename: The op's names for parameters that the kernel spells otherwise, such as `{"is_causal": "causal"}`.
        fixed: The parameters that no sample is to set. Either their names, and they keep their defaults, or a dict
            of their values, such as `{"dropout_p": 0.0}`.
        features: What it can do that its signature doesn't show, such as "value_head_size" for "varlen.attention".

    Raises:
        UsageError: A name is unknown, the signature and the options leave no sample or none that is larger than a
            tile, or the kernel has a parameter that no sample sets and that isn't fixed.

    Example:
        >>> @opdb.implements("jagged.softmax", backend="mine", packed=True, dtypes="float32")
        ... def softmax(values, offsets, dim):
        ...     return torch.cat([rows.softmax(dim - 1) for rows in values.split(offsets.diff().tolist())])
        >>> opdb.list_ops(backend="mine")
        [Op('jagged.softmax')]
    """
    if not isinstance(name, str):
        raise UsageError('opdb.implements takes the name of an op: @opdb.implements("foreach.neg", backend="mine")')
    if not isinstance(backend, str) or not backend.strip() or backend != backend.strip():
        raise UsageError(f'backend takes a name, such as "mine", not {backend!r}')
    op = registry.get(name).with_features
    variant = _one_of(f"variant of {name}:", [variant or op.variants[0]], op.variants)[0]
    valid_families = [family.name for family in op.families if not family.invalid]
    if packed and second_order:
        raise UsageError("second_order needs packed=False: PyTorch can't differentiate a jagged tensor's values twice")
    packed = packed and op.arguments.by_name is None  # such an op's arguments are packed as they are
    if layouts is None and packed:
        layouts = "contiguous"
    declared: dict[str, Any] = {
        "variant": variant,
        "packed": packed,
        "dtypes": None if dtypes is None else _dtypes(op, dtypes),
        "checks": None if checks is None else listed_checks(checks),
        "families": None
        if families is None
        else _one_of(f"family of {name}:", _nonempty("families", families), valid_families),
        "accepts": accepts,
        "second_order": second_order,
        "conventions": stating.checked(name, conventions, op.judging.conventions),
        "op": op,
        "features": _features(op, features),
        **_limits(packed, devices, layouts, tiles, tags, without, max_elements),
    }

    def register(function: F) -> F:
        if not callable(function):
            raise UsageError(f"opdb.implements decorates a function, not {function!r}")
        kernel = Kernel(function, parameters=Parameters.of(function, op, rename, fixed), **declared)
        _check_tags(op, kernel)
        _check_takes_features(kernel)
        check_all_are_set(op, kernel)
        _check_has_samples(op, kernel)
        if kernel.tiles:
            check_are_crossed(stand_in(op, backend, (kernel,)), kernel.tiles)
        # A module that is imported again brings the same kernels again.
        others = [each for each in _registered(name, backend) if each.identity != kernel.identity]
        for what in ("devices", "conventions"):
            if any(repr(getattr(each, what)) != repr(getattr(kernel, what)) for each in others):
                raise UsageError(f"the kernels of backend {backend!r} for {name} have to declare the same {what}")
        registry.register(stand_in(stating.under(op, kernel.conventions), backend, (*others, kernel)))
        return function

    return register


def _limits(
    packed: bool = False,
    devices: object = None,
    layouts: object = None,
    tiles: object = (),
    tags: object = (),
    without: object = (),
    max_elements: object = None,
) -> dict[str, Any]:
    """Check the options that `implements` and `define` share, and return them as fields of a `Kernel`."""
    if max_elements is not None and not (type(max_elements) is int and max_elements > 0):
        raise UsageError(f"max_elements takes a whole number above 0, not {max_elements!r}")
    return {
        "devices": None if devices is None else tuple(sorted(map(_device_type, _nonempty("devices", devices)))),
        "layouts": None if layouts is None else _layouts(layouts, packed),
        "tiles": _tiles(tiles),
        "tags": _listed(tags),
        "without": _listed(without),
        "max_elements": max_elements,
    }


def restricted(op: Op, *, second_order: bool = False, **limits: Any) -> Op:
    """Return a user's own op with only the samples that these options allow. They are those of `implements`."""
    declared = {"checks": CHECKS, "second_order": second_order, **_limits(**limits)}
    kernels = tuple(Kernel(lambda *args, **kwargs: None, variant, **declared) for variant in op.variants)
    _check_tags(op, kernels[0])
    families = tuple(restrict(family, kernels, op.coverage.lead_dtype) for family in op.families)
    if not any(first_sample(family, op.variants[0], op.coverage.lead_dtype) for family in families):
        raise UsageError(f"{op.name} has no sample: its layouts, tags, without and max_elements leave nothing")
    op = replace(op, families=families, devices=kernels[0].devices)
    check_are_crossed(op, kernels[0].tiles)
    return op


def _registered(name: str, backend: str) -> tuple[Kernel, ...]:
    op = registry.registered(name, backend)
    return op.families[0].kernels if op is not None and isinstance(op.families[0], Restricted) else ()


def stand_in(op: Op, backend: str, kernels: tuple[Kernel, ...]) -> Op:
    """Return a copy of `op` that calls the backend's kernels, and has only the samples and checks that fit them."""
    families = tuple(restrict(family, kernels, op.coverage.lead_dtype) for family in op.families)

    def function(variant: str) -> Kernels | None:
        own = tuple(kernel for kernel in kernels if kernel.variant == variant)
        return Kernels(op, families, own) if own else None

    dtypes = tuple(name for name in op.dtypes or DTYPES if any(name in (each.dtypes or DTYPES) for each in kernels))
    possible = {name for kernel in kernels for name in kernel.checks or _CHECKS}
    usual = {name for kernel in kernels for name in kernel.checks or _default_checks(kernel)}
    if not any(kernel.variant == "functional" or "backward" in (kernel.checks or ()) for kernel in kernels):
        possible.discard("backward")
    return op.having(
        owner=Backend(backend, op),
        call=function("functional"),
        inplace=function("inplace"),
        out=function("out"),
        families=families,
        dtypes=dtypes,
        lead_dtype=next(name for name in (op.coverage.lead_dtype, "float32", *reversed(dtypes)) if name in dtypes),
        devices=kernels[0].devices,
        promised_dtypes=tuple(name for name in dtypes if any(name in (each.dtypes or ()) for each in kernels)),
        needs=op.setup.needs if op.setup.torch_has_it_on is None else (),
        torch_has_it_on=None,
        light=False,
        without_checks=(*op.coverage.without_checks, *(name for name in CHECKS if name not in possible)),
        default_checks=tuple(name for name in CHECKS if name in usual),
        forward_only=not any("backward" in (kernel.checks or ()) for kernel in kernels),
    )


def _default_checks(kernel: Kernel) -> tuple[str, ...]:
    """Return the checks that a kernel gets unless it lists its own.

    `meta` and `compile` are left out, because few kernels can be traced. `errors` is left out for a kernel that is
    packed or has tags, because such a kernel relies on its caller to refuse invalid input.
    """
    return (*_EAGER_CHECKS, "conditions", "fuzz", *([] if kernel.packed or kernel.tags else ["errors"]))


def _check_has_samples(op: Op, kernel: Kernel) -> None:
    """Raise `UsageError` if the kernel takes no sample, and show how it would be called."""
    dtypes = kernel.dtypes or (op.coverage.lead_dtype,)
    offered = [s for f in op.families if (s := first_sample(f, kernel.variant, dtypes[0])) is not None]
    if kernel.packed and not any(isinstance(each, Jagged) for sample in offered for each in sample.call.operands):
        raise UsageError(f"packed=True is for ops that take a jagged tensor, and {op.name} takes none")
    restricted = [restrict(family, (kernel,), op.coverage.lead_dtype) for family in op.families]
    if not any(first_sample(family, kernel.variant, dtype) for dtype in dtypes for family in restricted):
        calls = " or ".join(dict.fromkeys(_call_in_words(sample.call, kernel) for sample in offered))
        raise UsageError(
            f"{kernel.name}{kernel.signature or ''} takes no sample of {op.name}. It would be called with {calls};"
            " if that fits, then its dtypes, layouts, families, tags, without, max_elements and accepts leave nothing."
            " If it needs a further argument, give its value with fixed=, or the op's name for it with rename="
        )


def _features(op: Op, given: object) -> tuple[str, ...]:
    offered = list(op.arguments.by_name.features if op.arguments.by_name else ())
    if _listed(given) and not offered:
        raise UsageError(f"{op.name} has no features to declare")
    return _one_of(f"feature of {op.name}:", _listed(given), offered)


def _check_takes_features(kernel: Kernel) -> None:
    """Raise `UsageError` if the kernel can't take the keyword of a feature that it declares.

    That feature would otherwise get no sample, and nobody would notice.
    """
    if kernel.by_name is None or kernel.signature is None:
        return
    for name in (name for name in kernel.features if kernel.by_name.features[name].parameters):
        try:
            kernel.signature.bind_partial(**{name: None})
        except TypeError:
            raise UsageError(f"{kernel.name} declares the feature {name!r}, but takes no such keyword") from None


def _call_in_words(call: Call, kernel: Kernel) -> str:
    """Describe a call's arguments for an error message, as in "(values, offsets, 1)"."""

    def word(value: object) -> str:
        words = {Dense: "tensor", TensorList: "tensors", Jagged: "values" if kernel.packed else "jagged"}
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(word, value[:2]))}{', ...' * (len(value) > 2)}]"
        return "offsets" if value is packing.OFFSETS else words.get(type(value), repr(value))

    args, kwargs = packing.spread_recipes(call) if kernel.packed else (packing.recipes_of(call), call.kwargs)
    keywords = [f"{name}={word(value)}" for name, value in kwargs.items()] + ["out=..."] * (kernel.variant == "out")
    return f"({', '.join([*map(word, args), *keywords])})"


def _check_tags(op: Op, kernel: Kernel) -> None:
    """Raise `UsageError` for a misspelt tag such as "dim=raged", which would silently select or exclude nothing."""
    axes = [with_tiles(axis, kernel.tiles) for family in op.families for axis in family.axes]
    for tag in (each for either in (*kernel.tags, *kernel.without) for each in alternatives(either)):
        name, equals, label = tag.partition("=")
        same = [axis for axis in axes if axis.name == name]
        if equals and same and not any(axis.find(label) for axis in same):
            raise unknown_name("tag", tag, {f"{name}={each.label}" for axis in same for each in axis.options})


def _listed(given: object) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def _nonempty(what: str, given: object) -> tuple[Any, ...]:
    if not (listed := _listed(given)):
        raise UsageError(f"{what} is empty, so nothing would run; leave it out to get all of them")
    return listed


def _one_of(what: str, given: Iterable[Any], valid: Sequence[str]) -> tuple[str, ...]:
    for name in given:
        if name not in valid:
            raise unknown_name(what, str(name), set(valid))
    return tuple(given)


def _dtypes(op: Op, given: object) -> tuple[str, ...]:
    names = tuple(map(dtype_name, _nonempty("dtypes", given)))
    sampled = tuple(name for name in names if name in (op.dtypes or DTYPES))
    if not sampled:
        raise UsageError(f"{op.name} has samples in {', '.join(op.dtypes or ())}, and none in {', '.join(names)}")
    return sampled


def _device_type(device: object) -> str:
    name = str(device).lower().partition(":")[0]
    try:
        return torch.device(name).type
    except RuntimeError:
        raise unknown_name("device", str(device), {"cpu", "cuda", "xpu", "mps", *device_settings.available()}) from None


def _layouts(given: object, packed: bool) -> tuple[str, ...]:
    names = _one_of("layout", _nonempty("layouts", given), LAYOUTS)
    if packed and "holes" in names:
        raise UsageError("values and offsets can't describe holes; for those, take the jagged tensor: packed=False")
    return names


def _tiles(given: object) -> tuple[int, ...]:
    tiles = _listed(given)
    if not all(type(tile) is int and 0 < tile <= LARGEST_TILE for tile in tiles):
        raise UsageError(f"tiles takes whole numbers from 1 to {LARGEST_TILE}, not {given!r}")
    return tiles


def listed_checks(given: object) -> tuple[str, ...]:
    names = _one_of("check for a kernel:", _nonempty("checks", given), _CHECKS)
    if "fuzz" in names and set(names).isdisjoint(_EAGER_CHECKS):
        raise UsageError(f"the fuzz check draws samples for {', '.join(_EAGER_CHECKS)}, so list one of those too")
    return names
