"""The samples of a user's optimizer: its parameters, their gradients, and the plan of a short training run."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opdb.backends.shapes import option_axes
from opdb.backends.tiles import with_tiles
from opdb.model.families import APART, LARGE, RARE, Axis, Family, Picks, aimed, axis, fragile, once, option, require
from opdb.model.recipes import MAY_REFUSE, ORDINARY, Call, Shape, TensorList, Values
from opdb.model.sizes import require_room
from opdb.model.tags import CHUNK
from opdb.runtime.dtypes import DTYPES, dtype_name
from opdb.runtime.errors import UsageError

# Parameters stay away from zero. Near it, the rounding errors of the steps would be large beside the parameter.
_PARAMS = Values("ordinary", (1.5, 2.5))
_MOST_GRADIENTS = 12  # a longer run goes through them again
# A step counter in bfloat16 or in a byte gets stuck at 256, and one in float16 at 2,048, so some runs go past those.
# Such a "late" run has a learning rate of zero until its last 32 steps, so that no rounding errors pile up in the
# parameters. Those steps start 8 before the counter's limit.
_LATE_STEPS = 32
_LONG_LIST, _STEPS_OF_A_LONG_LIST = 200, 2
_TENSORS_PER_PARAMETER = 64  # about how many a sample holds at once: its gradients, and the state of each run

# Matrices come first, since some optimizers take nothing else.
_SIZES = axis(
    "sizes",
    option("matrices", ((4, 5), (7, 3), (2, 6))),
    option("small", ((4, 5), (7,), (3, 1, 2), (2, 3, 2, 2))),
    option("vector-tails", tuple((size,) for size in (17, 1, 3, 4, 5, 33, 67))),
    option("block", ((7, 73), (32, 16), (27, 19))),
    option("chunks", ((3, 2), (CHUNK // 4 + 5, 4), (5, 3)), LARGE),
    option("long-list", tuple((2, 1 + index % 7) for index in range(113)), LARGE, RARE),
    option("block-edges", ((31, 33), (64, 64), (17, 241), (3, 683))),  # 1,023, 4,096, 4,097 and 2,049 elements
    once("zero-dim", ((3, 6), (), (5,), ())),
    once("empty-tensor", ((3, 6), (0, 4), (5, 2))),
    option("chunk-edges", ((255, 257), (CHUNK + 1, 1), (256, 256), (3, 43691)), LARGE, APART),  # the last: 2 chunks + 1
    fragile("past-a-chunk", ((257, 257), (3, 2))),  # large, but cheap enough to meet every other option
    aimed("million", ((3, 2), (1025, 1024)), LARGE),
    free="shapes",
)
# Tiny gradients are about as large as a usual eps, and fading ones are small after the first step. In float16 an
# average of their squares is 0.
_SMALL_GRADIENTS = ("tiny", "fading")
_NOT_FLOAT16 = tuple(name for name in DTYPES if name != "float16")
_AXES = (
    axis("layout", "contiguous", "transposed", once("channels-last"), once("strided")),
    axis("steps", 6, 1, 12, *(option(str(count), count, LARGE, APART) for count in (256 + 24, 2048 + 24))),
    # Two groups always differ in their learning rate. Where they are "differing", they do in every option too.
    axis("groups", 1, 2, "differing"),
    # The steps at which the second parameter has no gradient.
    axis("absent", option("never", ()), option("always", range(12)), option("at-first", (0, 1)), option("once", (2,))),
    axis("event", "none", "lr-changed", "reloaded", key=True),
    axis("gradients", "ordinary", "zeros", "huge", *(option(kind, dtypes=_NOT_FLOAT16) for kind in _SMALL_GRADIENTS)),
    axis("grad_layout", "alike", once("other")),
    axis("loop", "plain", "grad-reused", "group-added", "grad-scaler", once("closure")),
    axis("lr_type", "own", fragile("tensor")),
)


def _factors(count: int, ndim: int) -> Shape:
    """Return a shape with `count` elements and `ndim` dims, which are as even as they can be."""
    if ndim == 1 or count == 0:
        return (count, *[1] * (ndim - 1))
    first = next(size for size in range(round(count ** (1 / ndim)), 0, -1) if count % size == 0)
    return (first, *_factors(count // first, ndim - 1))


def _is_positive(number: object) -> bool:
    return type(number) is int and number > 0


@dataclass(frozen=True)
class ParameterShapes:
    """What an optimizer's author has said about the parameters that it takes."""

    listed: tuple[Shape, ...] | None
    ndim: int | None
    min_elements: int | None
    tiles: tuple[int, ...]

    @staticmethod
    def declared(shapes: Any, ndim: Any, min_elements: Any, tiles: tuple[int, ...]) -> "ParameterShapes":
        """Check the arguments of `define_optimizer` that have these names."""
        if ndim is not None and not (_is_positive(ndim) and ndim <= 8):
            raise UsageError(f"ndim takes a whole number from 1 to 8, not {ndim!r}")
        if min_elements is not None and not _is_positive(min_elements):
            raise UsageError(f"min_elements takes a whole number above 0, not {min_elements!r}")
        if shapes is None:
            require_room(f"min_elements={min_elements}", (min_elements or 0) * 8 * _TENSORS_PER_PARAMETER)
            return ParameterShapes(None, ndim, min_elements, tiles)
        if ndim is not None or min_elements is not None:
            raise UsageError("shapes lists the very shapes to use, so it doesn't go with ndim or min_elements")
        is_list = isinstance(shapes, list | tuple) and all(isinstance(each, list | tuple) for each in shapes)
        if not (is_list and shapes and all(_is_positive(size) for shape in shapes for size in shape)):
            raise UsageError(f"shapes takes a list of shapes, such as [(64, 64), (4096,)], not {shapes!r:.200}")
        listed = tuple(map(tuple, shapes))
        require_room(f"shapes={listed}", sum(map(math.prod, listed)) * 8 * _TENSORS_PER_PARAMETER)
        # The samples of `tiles` are like the listed shapes in these two ways.
        ndims = {len(shape) for shape in listed}
        return ParameterShapes(listed, ndims.pop() if len(ndims) == 1 else None, min(map(math.prod, listed)), tiles)

    def fitted(self, shape: Shape) -> Shape:
        """Return the nearest shape that the optimizer takes.

        A shape that is too small grows by whole tiles, so that its last, partial tile stays the same.
        """
        if shape in (self.listed or ()):
            return shape
        count, ndim = math.prod(shape), self.ndim or len(shape)
        if count < (self.min_elements or 0):
            assert self.min_elements is not None
            count += self.min_elements + -self.min_elements % max(self.tiles, default=1)
        return shape if (count, ndim) == (math.prod(shape), len(shape)) else _factors(count, max(ndim, 1))

    @property
    def axis(self) -> Axis:
        sizes = _SIZES
        if self.listed is not None:  # groups and missing gradients need several parameters
            sizes = axis("sizes", option("listed", self.listed * 2 if len(self.listed) == 1 else self.listed))
        if self.tiles:  # the samples that `tiles` adds by itself have only the first value of each option
            edges = (size for tile in self.tiles for size in (tile + 1, tile, tile - 1, 2 * tile + 1) if size)
            is_large = 2 * max(self.tiles) > CHUNK
            sizes = sizes.plus(option("tile-edges", tuple((size,) for size in edges), *[LARGE] * is_large))
        # The fuzzer draws no shapes where they are listed.
        return replace(with_tiles(replace(sizes, free="shapes"), self.tiles), free=sizes.free)


def own_axes(options: Mapping[str, Any] | None) -> dict[str, Axis]:
    """Return an axis for each of the optimizer's options, by keyword."""
    return option_axes(options, ["dtype", "values", "family", "sizes", "last_dtype", *(each.name for each in _AXES)])


def _gradient_values(kind: str, step: int, has_float16: bool) -> Values:
    largest = {
        "tiny": 1e-7,
        "huge": 200 if has_float16 else 1e6,  # its square stays finite
        "fading": None if step == 0 else 0.01,
    }.get(kind)
    if largest is None:
        return Values("zeros") if kind == "zeros" else ORDINARY
    return Values("ordinary", (-largest, largest))


def _next_value(own: Axis, value: object) -> tuple[str, Any]:
    """Return the tag and the value of the option that follows `value` on its axis, or of the first."""
    place = next(index for index, each in enumerate(own.options) if each.value is value)
    following = own.options[(place + 1) % len(own.options)]
    return f"{own.name}={following.label}", following.value


def family(own: Mapping[str, Axis], shared: Collection[str], shapes: ParameterShapes, dtypes: Sequence[str]) -> Family:
    """Return the sample family of an optimizer.

    `own` has the axes of its options. `shared` names the options that can't differ between parameter groups.
    """

    def parameters(p: Picks, groups: int) -> TensorList:
        sizes = tuple(map(shapes.fitted, p.sizes))
        if p.steps > _MOST_GRADIENTS:  # one parameter for each group keeps a late run short
            require(not p.absent)
            sizes = tuple(sorted(sizes, key=math.prod)[:groups])
        require(len(sizes) > 1 or (groups == 1 and not p.absent and p.last_dtype is None))
        require(any(map(math.prod, sizes)))
        require(p.last_dtype != dtype_name(p.dtype))
        require(p.last_dtype != "float16" or p.gradients not in _SMALL_GRADIENTS)
        require(p.layout != "channels-last" or any(len(shape) > 2 for shape in sizes))
        mixed = (None,) if p.last_dtype is None else (*[None] * (len(sizes) - 1), p.last_dtype)
        return TensorList(sizes, mixed, (p.layout,), values=_PARAMS)

    def gradients(p: Picks, params: TensorList, steps: int) -> list[TensorList]:
        layout = p.layout
        if p.grad_layout == "other":
            require(any(sum(size > 1 for size in shape) > 1 for shape in params.shapes))
            layout = "transposed" if layout == "contiguous" else "contiguous"
        has_float16 = p.dtype == torch.float16 or p.last_dtype == "float16"
        values = (_gradient_values(p.gradients, step, has_float16) for step in range(min(steps, _MOST_GRADIENTS)))
        return [replace(params, layouts=(layout,), values=each) for each in values]

    def make(p: Picks) -> Call:
        groups = 1 if p.groups == 1 else 2
        require(groups == 2 or p.loop != "group-added")
        params = parameters(p, groups)
        steps = min(p.steps, _STEPS_OF_A_LONG_LIST) if len(params.shapes) > _LONG_LIST else p.steps
        require(steps > 1 or (p.loop in ("plain", "closure") and p.gradients != "fading"))
        options = {name: getattr(p, each.name) for name, each in own.items()}
        differing = [name for name in own if name not in shared and p.groups == "differing"]
        second = {name: _next_value(own[name], options[name]) for name in differing}
        plan = {
            "steps": steps,
            "warm_up": steps - _LATE_STEPS if steps > _MOST_GRADIENTS else 0,
            "groups": groups,
            "second_group": {name: value for name, (_, value) in second.items()},
            "absent": tuple(p.absent),
            "event": p.event,
            "loop": p.loop,
            "tensor_lr": p.lr_type == "tensor",
        }
        first_step = steps // 2 if p.loop == "group-added" else 0  # of the second group
        is_skipped = any(first_step <= step < steps and (step, p.loop) != (1, "grad-scaler") for step in p.absent)
        facts = {
            "group-without-gradients": groups == 2 and len(params.shapes) < 4 and is_skipped,
            "late-steps": steps > _MOST_GRADIENTS,
            # No optimizer has promised to take these, but one that does has to get them right.
            MAY_REFUSE: p.layout == "strided" or p.grad_layout == "other" or plan["tensor_lr"],
        }
        labels = (*(tag for tag, holds in facts.items() if holds), *(tag for tag, _ in second.values()))
        return Call((params, gradients(p, params, steps), plan), options, labels=labels)

    last_dtype = axis("last_dtype", option("same", None), *(map(once, dtypes) if len(dtypes) > 1 else ()))
    return Family("steps", (shapes.axis, *_AXES, last_dtype, *own.values()), make)
