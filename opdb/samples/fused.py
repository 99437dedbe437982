"""Sample families for the fused optimizer kernels and AMP's unscaling.

The rates and decays are far larger than in training, so that each term moves a bfloat16 result by many ulps.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

from opdb.model.families import (
    HUGE,
    RARE,
    SPECIAL,
    Axis,
    Family,
    Picks,
    aimed,
    axis,
    family,
    invalid,
    once,
    option,
    require,
)
from opdb.model.recipes import MAY_REFUSE, ORDINARY, Call, Dense, TensorList, Values
from opdb.model.tags import CHUNK
from opdb.runtime.dtypes import dtype_name
from opdb.samples.lists import ALIGNMENTS, LAYOUTS, MIXTURES, related_list, sizes, tensor_list
from opdb.samples.numbers import VALUES
from opdb.tensors.memory import strides_for

HALVES = ("float16", "bfloat16")
WRITABLE_LAYOUTS = LAYOUTS.without("strided", "expanded", "conjugate", "negative").plus(once("strided", ("strided",)))
FLOAT_MIXTURES = MIXTURES.without("wider-last", "int32-last", "first-twice").plus(once("wider-last"))
MAXIMIZE = axis("maximize", False, True)

_PARAMS = Values("ordinary", (-2, 2))
_SQUARES = Values("ordinary", (0.25, 9))
_STEPS = Values(literal=(1, 2, 7, 3, 40, 1, 5))  # each parameter's step count; the period divides no launch limit
_LATE_STEPS = Values(literal=(2**8 + 1, 2**16 + 1, 2**24, 2**31))  # past bfloat16, 16 bits, float32 and int32
_HALVES_PER_CPU_VECTOR = 16


def number(value: float, shape: tuple[int, ...] = ()) -> Dense:
    """Return a float32 tensor that holds `value` and needs no gradient, such as a learning rate."""
    return Dense(shape, "float32", values=Values(literal=(value,)), differentiable=False)


# Which lists differ from the parameters (the gradients or the state), and how.
_ODD_LISTS = axis(
    "odd",
    option("none", ("grads", "alike")),
    *(
        (option if how == "unaligned" else once)(f"{which}-{how}", (which, how))
        for which in ("grads", "state")
        for how in ("unaligned", "transposed", "last-transposed", "strided", "bfloat16")
    ),
    # Or how the step counts differ from the usual ones.
    *(aimed(f"steps-{how}", ("steps", how)) for how in ("one-dim", "late")),
)
_COMMON = (
    WRITABLE_LAYOUTS,
    ALIGNMENTS,
    FLOAT_MIXTURES,
    # The values of the gradients. Infinities are left out, since what becomes of them depends on the formula.
    VALUES.only("ordinary", "zeros").plus(once("nan", ..., SPECIAL), *VALUES.only("above-root").options),
    _ODD_LISTS,
    axis(
        "lr",
        option("float", 0.7),
        option("tensor", number(0.6)),
        option("cpu-tensor", replace(number(0.6), on_cpu=True)),
        aimed("zero", 0.0),
        aimed("tensor-zero", number(0)),
        aimed("tiny", 2.0**-100),
        aimed("one", 1.0),
        aimed("one-dim", number(0.6, (1,))),
    ),
    axis("weight_decay", 0.0, 0.4, aimed("one", 1.0)),
    MAXIMIZE,
    axis("grad_scale", option("absent", None), option("3", number(3)), aimed("one-dim", number(3, (1,)))),
    axis(
        "found_inf",
        option("absent", None),
        option("0", number(0)),
        once("1", number(1)),
        *(aimed(f"{flag}-one-dim", number(flag, (1,))) for flag in (0, 1)),
    ),
)
_FORMS = axis("form", "plain", "dampened", "nesterov")
_EPS = axis("eps", 1e-8, 0.5, aimed("zero", 0.0))
# The usual betas are tried only in half precision. In a wider dtype, the rounding of 0.999 ** step alone would put a
# correct kernel hundreds of ulps off.
_BETAS = axis(
    "betas",
    option("low", (0.6, 0.8)),
    option("no-momentum", (0.0, 0.5)),
    option("usual", (0.9, 0.999), dtypes=HALVES),
    aimed("zero", (0.0, 0.0)),
)


def memory_labels(p: Picks, lists: Sequence[TensorList]) -> tuple[str, ...]:
    """Return tags for what may break a kernel that walks these lists as flat memory.

    They are "gaps" between elements, "strides-differ" between lists, and "half-precision-vector" for a half-precision
    tensor that is long enough for the CPU's vector loop.
    """
    labels = set()
    rows = zip(lists[0].shapes, cycle(lists[0].dtypes), *(cycle(each.layouts) for each in lists), strict=False)
    for shape, dtype, *layouts in set(rows):
        if math.prod(shape) >= _HALVES_PER_CPU_VECTOR and (dtype or dtype_name(p.dtype)) in HALVES:
            labels.add("half-precision-vector")
        if set(layouts) == {"contiguous"}:
            continue
        if "strided" in layouts and math.prod(shape) > 1:
            labels.add("gaps")
        strides = {tuple(s for s, n in zip(strides_for(shape, each), shape, strict=True) if n != 1) for each in layouts}
        if len(strides) > 1:
            labels.add("strides-differ")
    return tuple(sorted(labels))


def _step(p: Picks, state: Sequence[Values], arrange: Callable[..., tuple[Any, ...]], **options: Any) -> Call:
    """Return the call of one optimizer step. `state` has the values of each state list.

    `arrange` takes the step counts, the parameters, the gradients and the state lists, and returns the kernel's
    positional arguments.
    """
    odd, how = p.odd
    require(odd == "grads" or state)
    counts = _LATE_STEPS if how == "late" else _STEPS
    p = Picks(**vars(p), other=how)
    params = tensor_list(p, _PARAMS)
    grads = related_list(p, params) if odd == "grads" else replace(params, values=Values())
    states = [related_list(p, params, each) if odd == "state" else replace(params, values=each) for each in state]
    steps = TensorList(
        ((1,) if how == "one-dim" else (),) * len(p.sizes), ("float32",), values=counts, differentiable=False
    )
    options |= {"lr": p.lr, "weight_decay": p.weight_decay, "maximize": p.maximize}
    options |= {name: getattr(p, name) for name in ("grad_scale", "found_inf") if getattr(p, name) is not None}
    labels = memory_labels(p, [params, grads, *states])
    # A fused kernel has no slow route. It may refuse what it can't walk as flat memory, but not get it wrong.
    if p.mix != "none" or how == "bfloat16" or {"gaps", "strides-differ"}.intersection(labels):
        labels += (MAY_REFUSE,)
    return Call(arrange(steps, params, grads, *states), options, labels=labels)


def _axes(lists: int, *own: Axis, at_full: Collection[str] | None = ()) -> tuple[Axis, ...]:
    """Return the axes for a kernel that takes so many `lists`, followed by its `own`.

    `at_full` names sizes that run only at the full level, because another family covers them below it. None stands for
    all rare sizes.
    """
    every = sizes(lists, in_place=True)
    later = {each for each in every.options if (RARE in each.traits if at_full is None else each.label in at_full)}
    options = tuple(replace(each, traits=each.traits | {HUGE}) if each in later else each for each in every.options)
    return replace(every, options=options), *_COMMON, *own


_COSTLIEST = ("chunk-edges", "thousand-empty")


def _adam(p: Picks, *, amsgrad: bool) -> Call:
    beta1, beta2 = p.betas
    require(p.mix == "none" or beta2 < 0.99)
    return _step(
        p,
        [ORDINARY, _SQUARES, *[_SQUARES] * amsgrad],
        lambda steps, *lists: (*lists, steps) if amsgrad else (*lists, [], steps),
        beta1=beta1,
        beta2=beta2,
        eps=p.eps,
        amsgrad=amsgrad,
    )


def adam(*, boundaries: bool) -> tuple[Family, Family]:
    """Return Adam's families without and with AMSGrad. Without `boundaries`, rare sizes run only at the full level."""
    usual = _axes(4, _BETAS, _EPS, at_full=() if boundaries else None)
    amsgrad = _axes(5, _BETAS, _EPS, at_full=_COSTLIEST if boundaries else None)
    return Family("plain", usual, partial(_adam, amsgrad=False)), Family(
        "amsgrad", amsgrad, partial(_adam, amsgrad=True)
    )


@family("plain", *_axes(2))
def sgd(p: Picks) -> Call:
    options = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "is_first_step": False}
    return _step(p, [], lambda steps, *lists: (*lists, []), **options)


@family("momentum", *_axes(3, _FORMS, axis("first_step", False, True), at_full=_COSTLIEST))
def momentum(p: Picks) -> Call:
    options = {"dampening": 0.3 * (p.form == "dampened"), "nesterov": p.form == "nesterov"}
    require(p.odd[0] != "steps")
    return _step(p, [ORDINARY], lambda steps, *lists: lists, momentum=0.6, is_first_step=p.first_step, **options)


@family("plain", *_axes(3, axis("lr_decay", 0.0, 0.3), _EPS))
def adagrad(p: Picks) -> Call:
    return _step(p, [_SQUARES], lambda steps, *lists: (*lists, steps), lr_decay=p.lr_decay, eps=p.eps)


def misuse(valid: Family) -> Family:
    """Return a family of invalid calls: the simplest call of `valid`, with gradients that don't fit the parameters."""
    simplest = valid.with_labels({}, "float32")
    assert simplest is not None
    params, grads, *rest = simplest.call.args
    shapes = grads.shapes
    wrong = {"too-many-grads": (*shapes, (3,)), "grad-too-short": (shapes[0], (5,), *shapes[2:])}
    return invalid(
        "invalid",
        {
            label: replace(simplest.call, args=(params, replace(grads, shapes=each), *rest))
            for label, each in wrong.items()
        },
    )


_INV_SCALES = axis("inv_scale", 0.3, 1.0, 8.0, aimed("zero", 0.0), aimed("tiny", 2.0**-100))
_FLAG_SHAPES = axis("flag_shape", option("zero-dim", ()), option("one-dim", (1,)))
_UNSCALED = (sizes(1, in_place=True), WRITABLE_LAYOUTS, ALIGNMENTS, FLOAT_MIXTURES, _INV_SCALES, _FLAG_SHAPES)


def _unscale(p: Picks, values: Values, found_before: float = 0) -> Call:
    args = tensor_list(p, values), number(found_before, p.flag_shape), number(p.inv_scale, p.flag_shape)
    return Call(args, labels=(MAY_REFUSE,) * (p.mix == "cpu-last"))


@family("list", *_UNSCALED, VALUES, axis("found_before", 0, once("1", 1)))
def unscale(p: Picks) -> Call:
    return _unscale(p, Values(), p.found_before)


@family("lone", *_UNSCALED, axis("where", "last", "first", "middle", key=True), axis("what", "inf", "-inf", "nan"))
def lone_nonfinite(p: Picks) -> Call:
    """Only one element of the whole list isn't finite, so a kernel that skips it fails to set `found_inf`."""
    count = sum(map(math.prod, p.sizes))
    require(0 < count < 8 * CHUNK)
    elements = [1.5] * count
    elements[{"first": 0, "middle": count // 2, "last": -1}[p.where]] = float(p.what)
    return _unscale(p, Values(literal=tuple(elements)))


_GRADS = TensorList(((3,), (2, 2)))
unscale_misuse = invalid(
    "invalid",
    {
        "two-flags": Call((_GRADS, number(0, (2,)), number(0.5))),
        "two-scales": Call((_GRADS, number(0), number(0.5, (2,)))),
        "integers": Call((replace(_GRADS, dtypes=("int32",)), number(0), number(0.5))),
    },
)
