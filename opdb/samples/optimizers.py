"""Sample families for the `torch.optim` optimizers: a few steps, each with gradients of its own."""

import math
from dataclasses import replace
from typing import Any

from opdb.model.families import LARGE, RARE, Axis, Family, Picks, axis, fragile, once, option, require
from opdb.model.recipes import MAY_REFUSE, ORDINARY, Call, Values
from opdb.model.tags import CHUNK
from opdb.samples.fused import FLOAT_MIXTURES, MAXIMIZE, WRITABLE_LAYOUTS, memory_labels, number
from opdb.samples.lists import related_list, sizes, tensor_list

# Parameters stay clear of zero, where the rounding errors of the steps would be all that is left of them.
_PARAMS = Values("ordinary", (1.5, 2.5))
# An adaptive step has the sign of gradient + weight decay, so that sum must not come near zero either.
_DECAYED_GRADIENTS = (Values("ordinary", (1.75, 4)), Values("ordinary", (-4, -1.75)))
_SMALL = Values("ordinary", (0.02, 0.1))

_SIZES = (
    sizes()
    .only("small", "vector-tails", "block", "zero-dim")
    .plus(
        once("empty-tensor", ((3, 6), (0,), (5,))),
        option("chunks", ((3,), (CHUNK + 5,), (5,)), LARGE, RARE),
        option("long-list", tuple((1 + index % 7,) for index in range(113)), LARGE, RARE),
    )
)
_STEPS = axis("steps", 3, 1, 8)
_COMMON = (
    _SIZES,
    WRITABLE_LAYOUTS.without("assorted", "last-strided"),
    FLOAT_MIXTURES.without("float32-last"),
    axis("other", "alike", once("transposed")),
    # The steps at which the second parameter has no gradient.
    axis("absent", option("never", ()), option("always", range(8)), fragile("at-first", (0,)), option("once", (1,))),
    MAXIMIZE,
)
_FUSED = (
    axis("lr", "float", "tensor"),
    axis("grad_scale", option("absent", None), 4.0),
    # The steps at which the gradients have overflowed.
    axis("found_inf", option("absent", None), option("never", ()), option("once", (1,)), fragile("at-first", (0,))),
)

WEIGHT_DECAY = axis("weight_decay", 0.0, 0.25)
EPS = axis("eps", 1e-8, 0.5)
BETAS = axis("betas", option("low", (0.6, 0.9)), option("no-momentum", (0.0, 0.5)))
CAPTURABLE = axis("capturable", False, True)


def flag(name: str) -> Axis:
    return axis(name, False, True)


def _options(p: Picks, own: tuple[Axis, ...]) -> dict[str, Any]:
    """Return the optimizer's keywords for the picks on its `own` axes.

    Each axis is named after its keyword. A pick whose value is a dict gives several keywords instead.
    """
    options = {"maximize": p.maximize}
    for each in own:
        value = getattr(p, each.name)
        options |= value if isinstance(value, dict) else {each.name: value}
    require(not options.get("capturable") or p.mix != "wider-last")
    require(not options.get("decoupled_weight_decay") or options["weight_decay"])
    return options


def _call(p: Picks, name: str, options: dict[str, Any], undecayed: Values = ORDINARY) -> Call:
    """Return the call that runs the optimizer `name` for some steps, with a list of gradients for each.

    `undecayed` has the gradients' values for a sample without weight decay.
    """
    require(p.steps > 1 or p.absent != (1,))
    params = tensor_list(Picks(**vars(p), align=(0,)), _PARAMS)
    values: tuple[Values, ...] = _DECAYED_GRADIENTS if options.get("weight_decay") else (undecayed, undecayed)
    if options.get("grad_scale") and options.get("weight_decay"):
        scale = options["grad_scale"]
        values = tuple(replace(v, domain=(v.domain[0] * scale, v.domain[1] * scale)) for v in values if v.domain)
    gradients = [related_list(p, params, values[step % 3 == 2]) for step in range(p.steps)]
    if p.absent:
        require(len(p.sizes) > 1)
        options["absent"] = tuple((step, 1) for step in p.absent if step < p.steps)
    labels = memory_labels(p, [params, gradients[0]])
    if options.get("fused") and {"gaps", "strides-differ"}.intersection(labels):
        labels += (MAY_REFUSE,)
    if options.get("momentum"):
        labels += ("momentum",)
        if p.absent == (0,) and p.steps > 1:
            labels += ("late-gradient",)
    return Call((name, params, gradients), options, labels=labels)


def foreach(name: str, lr: float, *own: Axis, slow_start: bool = False, takes_empty: bool = True) -> Family:
    """Return the family for the optimizer `name` with `foreach=True`, and with its `own` axes of keywords.

    `slow_start` is for an optimizer whose first steps aren't adaptive. It gets more steps, and small gradients so that
    the first steps don't dwarf the rest. `takes_empty` says that it accepts empty parameters.
    """
    steps, gradients = (axis("steps", 8, 3), _SMALL) if slow_start else (_STEPS, ORDINARY)

    def make(p: Picks) -> Call:
        require(takes_empty or all(map(math.prod, p.sizes)))
        return _call(p, name, {"foreach": True, "lr": lr, **_options(p, own)}, gradients)

    return Family("foreach", (steps, *_COMMON, *own), make)


def fused(name: str, lr: float, *own: Axis) -> Family:
    """Return the family for the optimizer `name` with `fused=True`, and with its `own` axes of keywords."""

    def make(p: Picks) -> Call:
        require(not p.dtype.is_complex)
        options = {"fused": True, "lr": number(lr) if p.lr == "tensor" else lr, **_options(p, own)}
        require(p.lr == "float" or p.mix != "cpu-last")
        if p.grad_scale is not None:
            options["grad_scale"] = p.grad_scale
        if p.found_inf is not None:
            require(p.steps > 1 or not p.found_inf)
            options["found_inf"] = tuple(step in p.found_inf for step in range(p.steps))
        return _call(p, name, options)

    return Family("fused", (_STEPS, *_COMMON, *_FUSED, *own), make)
