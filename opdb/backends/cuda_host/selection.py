"""Which samples reach the code in the headers: those that CUDA would send down the fast route."""

from dataclasses import replace
from itertools import cycle

import torch

from opdb.checks import routes
from opdb.model.families import HUGE, RARE, Axis, Family, Picks, axis
from opdb.model.op import Op
from opdb.model.recipes import CONVENTION, MAY_REFUSE, Call, Dense, Same, TensorList
from opdb.model.routing import KernelCall
from opdb.model.sample import Sample
from opdb.model.types import Argument
from opdb.runtime.dtypes import DTYPES
from opdb.tensors.memory import strides_for

CUDA_RELEASES = (12, 13)
_LIMITS = replace(axis("cuda", *CUDA_RELEASES), crossed=True)
# These are resolved into copies before a kernel sees them.
LAZY_VIEWS = ("conjugate", "negative")


def for_host(family: Family, *, fills_blocks: bool) -> Family:
    """Return the family with an axis for the CUDA release, whose launch limits decide how long lists are split.

    Those lists are what this backend is for, so most of them move from the full level to the default one.
    """

    def sooner(sizes: Axis) -> Axis:
        costly = ("2240-blocks", *(() if fills_blocks else ("block-limit", "chunk-edges", "thousand-empty")))
        options = (
            replace(each, traits=each.traits - {HUGE} | {RARE})
            if HUGE in each.traits and each.label not in costly
            else each
            for each in sizes.options
        )
        return replace(sizes, options=tuple(options))

    def make(picks: Picks) -> Call:
        """Let the kernel answer calls that the CPU refuses, since CUDA's own refusals are not in the headers."""
        call = family.make(picks)
        return replace(call, labels=(*call.labels, CONVENTION))

    axes = (*(sooner(each) if each.name == "sizes" else each for each in family.axes), _LIMITS)
    return replace(family, axes=axes, make=make)


def _without_data(sample: Sample) -> list[Argument]:
    """Return the sample's positional arguments, with meta tensors in place of a GPU's, to work out its route.

    A position in the lists that repeats an earlier one is dropped, since it can't change the route.
    """
    args = [sample.call.args[each.position] if isinstance(each, Same) else each for each in sample.call.args]
    lists = [each for each in args if isinstance(each, TensorList)]
    rows = (zip(each.shapes, *map(cycle, (each.dtypes, each.layouts, each.on_cpu)), strict=False) for each in lists)
    columns = iter(zip(*dict.fromkeys(zip(*rows, strict=True)), strict=True))

    def tensor(shape: tuple[int, ...], dtype: str | None, layout: str, on_cpu: bool) -> torch.Tensor:
        strides, device = strides_for(shape, layout), "cpu" if on_cpu else "meta"
        return torch.empty_strided(shape, strides, dtype=DTYPES[dtype or sample.dtype], device=device)

    def built(argument: Argument) -> Argument:
        if isinstance(argument, TensorList):
            return [tensor(*each) for each in next(columns)]
        if not isinstance(argument, Dense):
            return argument
        literal = argument.values.literal
        return list(literal) if literal else tensor(argument.shape, argument.dtype, argument.layout, argument.on_cpu)

    return list(map(built, args))


def takes_fast_route(op: Op, sample: Sample) -> bool:
    arguments = {str(position): each for position, each in enumerate(_without_data(sample)) if each is not None}
    call = KernelCall(None, arguments | sample.call.kwargs)
    assert op.routing is not None
    return routes.obstacle(call, replace(op.routing, converts=False, reads_cpu_scalar=False)) is None


def has_zero_dim_factors(op: Op, sample: Sample) -> bool:
    """Whether it would take the fast route but for a first factor without dims, which has a functor of its own."""
    if sample.family != "Scalar" or sample.picks.get("other") != "zero-dim":
        return False
    target, factors, *rest = sample.call.args
    alike = replace(sample.call, args=(target, replace(factors, shapes=target.shapes), *rest))
    return takes_fast_route(op, replace(sample, call=alike))


def is_flat(sample: Sample) -> bool:
    """Whether the sample's tensors are laid out as a fused kernel needs, which reads each as flat memory."""
    return MAY_REFUSE not in sample.tags


def has_bfloat16_state(sample: Sample) -> bool:
    return (sample.dtype, sample.picks["odd"], sample.picks["mix"]) == ("float32", "state-bfloat16", "none") and (
        "gaps" not in sample.tags
    )
