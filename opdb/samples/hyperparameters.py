"""Sample families for every form of each optimizer's step: at the limits of its hyperparameters, with tensors for its
numbers, and late in a run.

Each op has a family for each optimizer. The usual numbers are exact in float32, so a tensor can stand for any of them.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from opdb.model.families import HUGE, MINOR, Axis, Family, Option, Picks, axis, family, fragile, option, require
from opdb.model.recipes import Call, TensorList, Values, operands_in
from opdb.runtime.inductor import why_inductor_cannot_run
from opdb.samples.fused import HALVES, number

TINY = 2.0**-100
_EPS = 2.0**-10  # float16 can hold it, so a gradient of zero gives no 0 / 0
_ADAM = {"betas": (0.625, 0.9375), "eps": _EPS}

# The keywords that choose each form of a step. On the CPU, which has no graphs to capture, `capturable` is left out.
FORMS: Mapping[str, Mapping[str, bool]] = {
    "single": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
    "single-capturable": {"foreach": False, "capturable": True},
    "foreach-capturable": {"foreach": True, "capturable": True},
    "differentiable": {"foreach": False, "differentiable": True},
    "only": {},
}
_UNFUSED = ("single", "foreach", "single-capturable", "foreach-capturable", "differentiable")
_UNCAPTURED = ("single", "foreach", "fused", "differentiable")


@dataclass(frozen=True)
class Optimizer:
    """One of PyTorch's optimizers, and the numbers that it takes besides `lr` and `weight_decay`."""

    name: str
    usual: Mapping[str, Any]
    forms: tuple[str, ...] = _UNFUSED
    limits: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # those that `_LIMITS` lacks or has otherwise
    has_weight_decay: bool = True
    steps: int = 3
    variant: str = ""  # tells two rows of one optimizer apart

    @property
    def label(self) -> str:
        return "-".join(filter(None, (self.name.lower(), self.variant)))

    @property
    def options(self) -> dict[str, Any]:
        return {"lr": 0.25, **self.usual}

    @property
    def numbers(self) -> dict[str, Any]:
        """Each number that it takes, with a value at which it has an effect."""
        given = self.options | ({"weight_decay": 0.25} if self.has_weight_decay else {})
        return {name: value for name, value in given.items() if not isinstance(value, bool)}

    @property
    def form_axis(self) -> Axis:
        """The rarer forms meet every option only in the lead dtype."""
        usual = ("single", "foreach", "fused", "only")
        return axis(
            "form", *(option(each, FORMS[each], *[MINOR] * (each not in usual)) for each in self.forms), key=True
        )


_ZERO_TO_ONE = {"zero": 0.0, "one": 1.0}
_LIMITS: Mapping[str, Mapping[str, Any]] = {
    "lr": {**_ZERO_TO_ONE, "tiny": TINY},
    "eps": {**_ZERO_TO_ONE, "tiny": TINY},
    "weight_decay": {"one": 1.0},  # without one, it is 0
    "betas": {"zero": (0.0, 0.0), "first-zero": (0.0, 0.9375), "first-near-one": (1 - 2.0**-8, 0.9375)},
    **dict.fromkeys(("momentum", "dampening", "momentum_decay", "lr_decay", "rho", "alpha", "lambd"), _ZERO_TO_ONE),
    "t0": {"zero": 0.0},
    "initial_accumulator_value": {"one": 1.0},
    "beta2_decay": {"zero": 0.0},
    "d": {"one": 1.0},
    "etas": {"near-one": (1 - 2.0**-6, 1 + 2.0**-6), "tiny": (2.0**-20, 1.25)},
    "step_sizes": {"zero": (0.0, 0.0), "unbounded": (0.0, math.inf)},
}

OPTIMIZERS = (
    Optimizer("SGD", {"momentum": 0.5, "dampening": 0.25}, _UNCAPTURED),
    Optimizer("Adam", _ADAM, (*_UNFUSED, "fused")),
    Optimizer("AdamW", {**_ADAM, "amsgrad": True, "weight_decay": 0.25}, (*_UNFUSED, "fused")),
    Optimizer("Adamax", _ADAM),
    Optimizer("NAdam", {**_ADAM, "momentum_decay": 4.0}),
    Optimizer("RAdam", _ADAM, steps=7),  # its first five steps aren't adaptive
    Optimizer("Adagrad", {"eps": _EPS, "lr_decay": 0.25, "initial_accumulator_value": 0.0}, _UNCAPTURED),
    Optimizer("Adadelta", {"rho": 0.75, "eps": 0.25}),
    Optimizer("RMSprop", {"alpha": 0.75, "eps": _EPS}),
    Optimizer("RMSprop", {"alpha": 0.75, "eps": _EPS, "momentum": 0.5}, variant="momentum"),
    Optimizer("Rprop", {"etas": (0.5, 1.25), "step_sizes": (0.1875, 0.28125)}, has_weight_decay=False),
    Optimizer("ASGD", {"lambd": 0.125, "alpha": 0.75, "t0": 0.5}),
    Optimizer(
        "Adafactor",
        {"beta2_decay": -0.75, "eps": (2.0**-6, _EPS), "d": 2.0},
        ("single", "foreach"),
        {"eps": {"second-zero": (2.0**-6, 0.0), "one": (1.0, 1.0)}},
    ),
    Optimizer(  # it refuses 0 for `lr` and `eps`
        "SparseAdam",
        _ADAM,
        ("only",),
        {name: {"one": 1.0, "tiny": TINY} for name in ("lr", "eps")},
        has_weight_decay=False,
    ),
)

# The parameters stay clear of zero, where the rounding errors of the steps would be all that is left of them.
PARAMS = TensorList(((3, 4), (7,), (2, 3)), values=Values("ordinary", (8, 12)))
# Half of the first gradient is zero, one element of the second, and all of the third.
_GRADIENT_VALUES = Values("zeros", (0.5, 1.5))


def gradients_for(optimizer: Optimizer, params: TensorList) -> list[TensorList]:
    """Return the gradients of each step. They have one sign, but for Rprop, which heeds nothing else."""
    values = replace(_GRADIENT_VALUES, domain=None) if optimizer.name == "Rprop" else _GRADIENT_VALUES
    return [replace(params, values=values)] * optimizer.steps


def _limits(optimizer: Optimizer) -> Iterator[Option]:
    for name in optimizer.numbers:
        for label, value in optimizer.limits.get(name, _LIMITS[name]).items():
            # In float16 a tiny `eps` is 0, which has a sample of its own.
            dtypes = ("float32", "bfloat16") if (name, label) == ("eps", "tiny") else None
            yield option(f"{name}-{label}", {name: value}, dtypes=dtypes)


def _tensor(value: Any, shape: tuple[int, ...] = ()) -> Any:
    return tuple(number(each, shape) for each in value) if isinstance(value, tuple) else number(value, shape)


_TAKE_TENSOR_BETAS = ("Adam", "AdamW")  # only these say that a beta may be any tensor of one element
_NEAR_ONE = {"betas": (1 - 2.0**-12, 0.9375), "rho": 1 - 2.0**-12, "alpha": 1 - 2.0**-12}


def _tensors(optimizer: Optimizer) -> Iterator[Option]:
    """Yield an option for each number that is given as a tensor. Where a fused step takes tensors, they get one dim."""
    numbers = optimizer.numbers
    for name, value in numbers.items():
        yield option(name, {name: _tensor(value)})
    # Half precision would round these to 1. In float32, the rounding of their powers alone would exceed the tolerance.
    for name in sorted(numbers.keys() & _NEAR_ONE.keys()):
        yield option(f"{name}-near-one", {name: _tensor(_NEAR_ONE[name])}, dtypes=HALVES)
    yield option("lr-on-cpu", {"lr": replace(number(numbers["lr"]), on_cpu=True)})
    yield option("lr-from-zero", {"lr": number(numbers["lr"] / 4), "warm_up": True})
    yield option("lr-one-dim", {"lr": number(numbers["lr"], (1,))})
    if optimizer.name in _TAKE_TENSOR_BETAS:
        yield option("betas-one-dim", {"betas": _tensor(numbers["betas"], (1,))})
    if "fused" in optimizer.forms:
        yield option("grad_scale-one-dim", {"grad_scale": number(0.5, (1,))})
        yield option("found_inf-one-dim", {"found_inf": _tensor((0, 1, 0), (1,))})
    if optimizer.name not in ("SGD", "SparseAdam"):  # the one counts no steps, and the other counts them in an int
        yield option("step-one-dim", {"count_shape": (1,)})


def _family(optimizer: Optimizer, *axes: Axis, params: TensorList = PARAMS) -> Family:
    """Return a family in which the value of every option is a dict of keywords for the call."""

    def make(p: Picks) -> Call:
        options = optimizer.options
        for each in axes:
            options |= getattr(p, each.name)
        require(options.get("fused") or options.keys().isdisjoint(("grad_scale", "found_inf")))
        if options.get("compiler") == "inductor":  # it takes seconds to build a step, so it gets only the usual one
            require(options["foreach"] and options.get("warm_up") and not why_inductor_cannot_run("cpu"))
        # Dynamo makes every step capturable, on any device. Adam has to be told so before it takes these tensors.
        if "compiler" in options and options["foreach"] and optimizer.name in _TAKE_TENSOR_BETAS:
            options |= {"capturable": True} if operands_in([options["lr"], options["betas"]]) else {}
        return Call((optimizer.name, params, gradients_for(optimizer, params)), options)

    return Family(optimizer.label, axes, make)


def _each_form_with(name: str, options: Callable[[Optimizer], Iterator[Option]]) -> tuple[Family, ...]:
    return tuple(_family(each, each.form_axis, axis(name, *options(each), key=True)) for each in OPTIMIZERS)


at_limits = _each_form_with("limit", _limits)
with_tensors = _each_form_with("tensor", _tensors)

# The whole numbers that each dtype can hold end at these, and float16's range ends before the third.
COUNTS = {"past-bfloat16": 2**8, "past-float16": 2**11, "past-65504": 2**16, "past-float32": 2**24}


def _late_counts(optimizer: Optimizer) -> Iterator[Option]:
    """Yield each count with schedules that are slow enough for it to matter."""
    for label, count in COUNTS.items():
        slow = {"betas": (0.625, 1 - 2.0**-8), "lr_decay": 1 / count, "momentum_decay": 16 / count, "lambd": 4 / count}
        yield option(label, {"count": count - 1} | {name: slow[name] for name in slow if name in optimizer.usual})


_DEFAULT_DTYPES = axis(
    "default_dtype",
    option("float32", {}),
    *(fragile(name, {"default_dtype": name}, dtypes=(name,)) for name in ("bfloat16", "float16")),
)
late = tuple(
    _family(each, replace(each.form_axis, key=False), axis("count", *_late_counts(each), key=True), _DEFAULT_DTYPES)
    for each in OPTIMIZERS
    if each.name != "SGD" and not each.variant
)


_INDUCTOR = fragile("inductor", {"compiler": "inductor"}, HUGE)


def _compiled(optimizer: Optimizer) -> Family:
    """Return the family of a compiled step. A trace is slow, so most single changes are left to the full level."""
    tensors = {each.label: each.value for each in _tensors(optimizer)}
    others = {name: tensors[name][name] for name in optimizer.numbers if name != "lr"}
    # The first two share their code with another row, Dynamo leaves most of Adafactor to run eagerly, and Rprop reads
    # its rate only before the first step.
    later = [HUGE] * (optimizer.label in ("adamw", "rmsprop-momentum", "adafactor", "rprop"))
    changes = axis(
        "change",
        option("lr-from-zero", tensors["lr-from-zero"], *later),
        fragile("other-tensors", others, *[HUGE] * (optimizer.label not in ("sgd", "adam", "nadam"))),
        *(fragile(f"{name}-tensor", tensors[name], HUGE) for name in others),
        *(fragile(each.label, each.value, HUGE) for each in _limits(optimizer)),
        key=True,
    )
    forms = optimizer.form_axis.only("single", "foreach")
    compilers = axis("compiler", option("aot_eager", {"compiler": "aot_eager"}), _INDUCTOR)
    return _family(optimizer, forms, changes, compilers, params=replace(PARAMS, shapes=PARAMS.shapes[:1]))


compiled = tuple(_compiled(each) for each in OPTIMIZERS if each.name != "SparseAdam")


@family(
    "gradients",
    axis(
        "limit",
        option("tensor", number(1.5)),
        option("one-dim", number(1.5, (1,))),
        *(option(label, value) for label, value in (*_LIMITS["lr"].items(), ("infinite", math.inf))),
        key=True,
    ),
    axis("norm_type", 2.0, option("by-value", None), math.inf, option("tensor", number(3)), key=True),
    axis("foreach", True, False),
    axis("gradients", option("some-zeros", _GRADIENT_VALUES), fragile("all-zeros", Values(literal=(0,))), key=True),
    axis("compiler", None, fragile("aot_eager", ..., MINOR, dtypes=("float32",))),
)
def clipping(p: Picks) -> Call:
    gradients = replace(PARAMS, values=replace(p.gradients, domain=None))
    return Call((gradients, p.limit, p.norm_type), {"foreach": p.foreach, "compiler": p.compiler})
