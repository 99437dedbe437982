"""Sample families for what keeps state through a run: an optimizer, a loss scaler and an averaged model."""

from dataclasses import replace

import torch

from opdb.model.families import Family, Picks, axis, family, fragile, option, require
from opdb.model.recipes import Call, Dense, TensorList, Values
from opdb.samples.fused import number
from opdb.samples.hyperparameters import COUNTS, OPTIMIZERS, TINY, Optimizer

# Matrices, since Muon takes nothing else. They are too short for the CPU's vector loop, which fused SGD gets wrong.
_PARAMS = TensorList(((3, 4), (2, 3)), values=Values("ordinary", (2, 3)))
_TARGETS = replace(_PARAMS, values=Values("ordinary", (0.5, 1.5)))
# "file" loads a state dict into a new object, "in-place" into the same one, and "whole" pickles the object itself.
_SAVED = axis("saved", "file", "in-place", "whole")
# No half-precision dtype can hold the second count.
_COUNT = axis("count", 1, 2**16 + 1)
_RATE = axis("lr", option("float", 0.3), fragile("tensor", number(0.3)))


def _resumed(optimizer: Optimizer) -> Family:
    def make(p: Picks) -> Call:
        require(hasattr(torch.optim, optimizer.name))
        require(not p.dtype.is_complex or not (p.form.get("fused") or "only" in optimizer.forms))
        require(not p.dtype.is_complex or optimizer.name != "Adafactor")
        require(isinstance(p.lr, float) or not p.form.get("foreach"))
        options = {**optimizer.options, **p.form, "lr": p.lr, "count": p.count, "saved": p.saved}
        return Call((optimizer.name, _PARAMS, _TARGETS), options)

    return Family(optimizer.label, (optimizer.form_axis.without("differentiable"), _SAVED, _COUNT, _RATE), make)


_WITHOUT_FORMULA = (Optimizer("LBFGS", {"max_iter": 3}, ("only",)), Optimizer("Muon", {"momentum": 0.5}, ("only",)))
resumed = tuple(map(_resumed, (*OPTIMIZERS, *_WITHOUT_FORMULA)))

# Every number is a small multiple of a power of two, so that scaling rounds nothing.
_SCALER = {"init_scale": 1024.0, "growth_factor": 4.0, "backoff_factor": 0.25, "growth_interval": 2}
_SCALER_CHANGES = axis(
    "change",
    option("none", {}),
    option("scale-one", {"init_scale": 1.0}),
    option("scale-tiny", {"init_scale": TINY}),
    option("scale-subnormal", {"init_scale": 2.0**-130}),  # as after 146 overflows in a row, with the default factors
    option("scale-largest", {"init_scale": 2.0**127}),
    option("growth-huge", {"growth_factor": 1 / TINY}),
    option("backoff-tiny", {"backoff_factor": 2.0**-60}),
    option("interval-one", {"growth_interval": 1}),
    option("new_scale", {"new_scale": 8.0}),
    option("new_scale-tensor", {"new_scale": number(8.0)}),
    option("new_scale-one-dim", {"new_scale": number(8.0, (1,))}),
    *(
        option(f"{name}-tensor", {name: number(_SCALER[name])})
        for name in ("init_scale", "growth_factor", "backoff_factor")
    ),
    key=True,
)


@family("steps", _SCALER_CHANGES, axis("fused", False, True, key=True), axis("saved", "never", *_SAVED.options))
def grad_scaler(p: Picks) -> Call:
    param, gradient = (Dense((5,), values=Values(literal=each)) for each in ((8, 9, 10), (0.5, 0, -0.25, 0.75)))
    overflows = (False, False, False, False, True, False, False, False)
    return Call((param, gradient, overflows), {**_SCALER, **p.change, "fused": p.fused, "saved": p.saved})


_DECAYS = axis(
    "decay",
    None,
    option("zero", 0.0),
    option("one", 1.0),
    option("tiny", TINY),
    option("near-one", 1 - 2.0**-12),
    option("tensor", number(0.75)),
    option("tensor-near-one", number(1 - 2.0**-12)),
    key=True,
)


@family(
    "updates",
    _DECAYS,
    axis("function", "multi", "default", "single", key=True),
    axis("count", 1, *(option(label, count - 1) for label, count in COUNTS.items()), key=True),
    _SAVED.without("whole"),  # the averaging functions are closures, which can't be pickled
)
def late_average(p: Picks) -> Call:
    require(p.function != "default" or p.decay is None)
    # A late update is lost in the rounding of the average, except where that is zero.
    average, snapshot = (replace(_PARAMS, values=Values(kind, (64, 128))) for kind in ("zeros", "ordinary"))
    return Call((average, [snapshot] * 3, p.decay), {"count": p.count, "function": p.function, "saved": p.saved})
