"""Sample families for what a training loop calls: clipping, averaged models, and optimizers that are interrupted."""

import math
import os
import shutil
from dataclasses import replace
from typing import Any

from opdb.model.families import HUGE, LARGE, RARE, Family, Picks, aimed, axis, family, fragile, once, option, require
from opdb.model.recipes import MAY_REFUSE, Call, TensorList, Values
from opdb.model.tags import CHUNK
from opdb.samples.fused import FLOAT_MIXTURES, WRITABLE_LAYOUTS, number
from opdb.samples.lists import sizes, tensor_list
from opdb.samples.numbers import DRIFTING, OUT_OF_RANGE, VALUES

_SIZES = (
    sizes()
    .only("small", "vector-tails", "one-tensor", "zero-dim")
    .plus(
        fragile("empty-first", ((0,), (3, 6), (5,))),
        fragile("all-empty", ((0,), (2, 0))),
        option("chunks", ((3,), (CHUNK + 5,), (5,)), LARGE, RARE),
        option("long-list", tuple((1 + index % 7,) for index in range(113)), LARGE, RARE),
    )
)
_LISTS = (_SIZES, WRITABLE_LAYOUTS.without("assorted", "last-strided"), FLOAT_MIXTURES.without("float32-last"))
_GRADIENT_VALUES = VALUES.only("ordinary", "zeros", "nan", "inf", "large").plus(*DRIFTING, *OUT_OF_RANGE)
_MAX_NORMS = axis("max_norm", 1.5, 1e4, aimed("0.001", 0.001))
_FOREACH = axis("foreach", True, None, False)
_NORM_TYPES = axis("norm_type", 2.0, 1.0, math.inf, 3.0, key=True)
# The positions of the parameters that have no gradient.
_ABSENT = axis("absent", option("none", ()), option("first", (0,)), once("all", range(200)))
# How the parameters are passed.
_GIVEN = axis("given", "list", "generator", fragile("tensor"))


def _tensors(p: Picks, values: Values = Values()) -> TensorList:
    return tensor_list(Picks(**vars(p), align=(0,)), values)


def _clipping(p: Picks, *args: float) -> Call:
    require(p.given != "tensor" or len(p.sizes) == 1)
    absent = tuple(index for index in p.absent if index < len(p.sizes))
    labels = ("no-gradients",) * (len(absent) == len(p.sizes))
    return Call((_tensors(p), *args), {"foreach": p.foreach, "absent": absent, "given": p.given}, labels=labels)


@family("gradients", *_LISTS, _GRADIENT_VALUES, _NORM_TYPES, _MAX_NORMS, _FOREACH, _ABSENT, _GIVEN)
def clip_grad_norm(p: Picks) -> Call:
    return _clipping(p, p.max_norm, p.norm_type)


@family("gradients", *_LISTS, _GRADIENT_VALUES, axis("limit", 1.5, 0.0), _FOREACH, _ABSENT, _GIVEN)
def clip_grad_value(p: Picks) -> Call:
    return _clipping(p, p.limit)


@family("tensors", *_LISTS, _GRADIENT_VALUES, _NORM_TYPES, _FOREACH)
def total_norm(p: Picks) -> Call:
    return Call((_tensors(p), p.norm_type), {"foreach": p.foreach})


@family(
    "snapshots",
    _SIZES.without("one-tensor"),
    *_LISTS[1:],
    axis("decay", 0.75, None, 0.0),
    axis("use_buffers", False, True),
    axis("function", "multi", "default", "single"),
    axis("updates", 3, 1),
)
def averaged_model(p: Picks) -> Call:
    require(p.function != "default" or p.decay is None)
    require(len(p.sizes) > 1)
    snapshots = [_tensors(p, Values("ordinary", (1, 4)))] * p.updates
    return Call((snapshots, p.decay, p.use_buffers), {"function": p.function})


_PARAMS = TensorList(((4, 5), (7,), (3, 1, 2), (2, 3)), values=Values("ordinary", (4, 6)))
# The gradients have one sign and similar sizes, so that no adaptive step divides by a moment near zero.
_GRADIENTS = replace(_PARAMS, values=Values("ordinary", (0.5, 1.5)))
_STEPS = 4
# What happens to the optimizer halfway through its steps.
_EVENTS = axis(
    "event",
    "none",
    *map(fragile, ("reloaded", "loaded-in-place", "step-as-number", "integer-step", "float64-step")),
    *map(fragile, ("state-transposed", "state-dropped", "state-doubled", "lr-changed", "group-added")),
)
# The steps at which the first parameter has no gradient.
_FIRST_ABSENT = axis("absent", option("never", ()), option("always", (0, 1, 2, 3)), fragile("at-first", (0,)))
# Whether the steps go through a `GradScaler`, and if so, the steps at which the gradients overflow.
_SCALERS = axis(
    "scaler",
    option("none", None),
    *(fragile(label, steps, dtypes=("float32",)) for label, steps in (("no-overflow", ()), ("overflow", (1,)))),
)


def interrupted(name: str, form: str, *, sparse: bool = False, **options: Any) -> Family:
    """Return the family for a few steps of the optimizer `name`, with one of `_EVENTS` halfway.

    `form` is the keyword that picks the implementation, "foreach" or "fused". `sparse` adds sparse gradients, and
    `options` go to the optimizer.
    """
    events = _EVENTS.plus(fragile("lr-changed-in-place")) if form == "fused" else _EVENTS
    kinds = axis("gradients", "dense", *[fragile("sparse")] * sparse)

    def make(p: Picks) -> Call:
        require(form != "fused" or not p.dtype.is_complex)
        given = {"lr": 0.125, form: True, **options, "event": p.event, "groups": p.groups, "absent": p.absent}
        if p.event == "lr-changed-in-place":
            given["lr"] = number(given["lr"])
        if p.scaler is not None:
            given["overflows"] = p.scaler
        if p.gradients == "sparse":
            require(not p.dtype.is_complex)
            given["sparse"] = True
        # In these samples, one step sees some parameters that have momentum already and others that have none yet.
        is_late = p.absent == (0,) or (p.event == "state-dropped" and p.absent == ())
        labels = ("late-gradient",) * is_late + (MAY_REFUSE,) * (form == "fused" and p.event == "state-transposed")
        return Call((name, _PARAMS, [_GRADIENTS] * _STEPS), given, labels=labels)

    label = f"{form}-nesterov" if options.get("nesterov") else form
    return Family(label, (events, axis("groups", 1, 2), _FIRST_ABSENT, _SCALERS, kinds), make)


_RARER_OPTIMIZERS = ("AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop")


@family(
    "step",
    axis(
        "optimizer", "SGD", option("Adam", ..., LARGE, RARE), *(option(n, ..., LARGE, HUGE) for n in _RARER_OPTIMIZERS)
    ),
    # Inductor is slow to compile its C++ for real dtypes, so that runs only at the full level. For complex dtypes it
    # generates no C++.
    axis(
        "compiler",
        "aot_eager",
        option("inductor", ..., LARGE, dtypes=("complex64",)),
        option("inductor-cpp", "inductor", LARGE, HUGE),
    ),
)
def compiled_step(p: Picks) -> Call:
    require(p.compiler != "inductor" or shutil.which(os.environ.get("CXX", "g++")))
    params, gradients = (replace(each, shapes=each.shapes[:2]) for each in (_PARAMS, _GRADIENTS))
    return Call((p.optimizer, params, [gradients] * 2), {"lr": 0.125, "foreach": True, "compiler": p.compiler})
