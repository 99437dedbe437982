"""Corners: hand-picked inputs that are added to a case from the default level on.

Some bugs need a particular input together with a particular argument, such as very many rows with a sum over the ragged
dim. Covering the options in pairs would not reliably make those. So each corner is tried on every family that has its
axes, with each of the arguments that pick a code path.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from opdb.checks import BACKWARD, FORWARD, INPLACE
from opdb.checks.base import Check
from opdb.checks.chooser import Chooser, Labels
from opdb.model.families import Family, check_labels
from opdb.model.op import Accuracy, Op
from opdb.model.recipes import TensorList
from opdb.model.sample import Sample
from opdb.runtime.dtypes import DTYPES
from opdb.samples.numbers import NARROW_RANGE_KINDS

_EAGER = (FORWARD, INPLACE)
# Two components have more than 1,024 rows, and all three have more than 4,096. `_NARROW` keeps such a sample cheap:
# unless the longest length is cached, PyTorch pads each component to the total number of rows.
_MANY_ROWS = {"lengths": "1500_3_2700"}
_NARROW = {"shape": "narrow", "cache": "both"}
_POSITIVE = check_labels(cotangent="positive")
_AROUND_A_FUSED_STEP = {
    "lr": ("zero", "tensor-zero", "tiny", "one", "one-dim"),
    "weight_decay": ("one",),
    "eps": ("zero",),
    "betas": ("zero",),
    "grad_scale": ("one-dim",),
    "found_inf": ("0-one-dim", "1-one-dim"),
    "inv_scale": ("zero", "tiny"),
    "odd": ("steps-one-dim", "steps-late"),
}


def _has_own_kernel(op: Op) -> bool:
    return not op.shares_its_kernel


def takes_long_components(family: Family) -> bool:
    """Whether the family has components of a thousand rows. One that is too costly for that lacks the option."""
    return any(each.name == "lengths" and each.lists("around-1024") for each in family.axes)


def _is_users_pointwise(op: Op) -> bool:
    return op.pointwise and not op.is_pytorchs


def _has_documented_ties(op: Op) -> bool:
    return op.is_pytorchs and op.judging.ties and op.judging.documented is not None


def _is_users_optimizer(op: Op) -> bool:
    return op.arguments.optimizer is not None


def _takes_only_lists(family: Family) -> bool:
    """Whether no operand is a lone tensor, whose gradient would be a sum over all elements of the lists."""
    simplest = family.unrestricted().with_labels({}, "float32")
    return simplest is not None and all(isinstance(each, TensorList) for each in simplest.call.operands)


@dataclass(frozen=True)
class Corner:
    """One such input, and the cases that get it."""

    checks: tuple[Check, ...]
    picks: Labels
    preferred: Labels = field(default_factory=dict)  # further picks, used where the family has them
    dtypes: tuple[str, ...] = ()  # if empty, only the op's lead dtype
    ops: Callable[[Op], bool] = lambda op: True  # whether an op gets the corner
    families: Callable[[Family], bool] = lambda family: True  # whether a family of that op gets it


CORNERS = (
    Corner(_EAGER, _MANY_ROWS, _NARROW, ("bfloat16", "float32"), _has_own_kernel, takes_long_components),
    # Gradients that are summed over many rows.
    Corner(
        (BACKWARD,), _MANY_ROWS | _POSITIVE, _NARROW, ("bfloat16", "float32"), _has_own_kernel, takes_long_components
    ),
    Corner((BACKWARD,), {"sizes": "1500x2_4100x1"} | _POSITIVE, dtypes=("bfloat16",)),
    # PyTorch's foreach gradients are dense formulas, but a user's backward may be a kernel that works in chunks.
    Corner((BACKWARD,), {"sizes": "chunks"}, ops=_is_users_pointwise, families=_takes_only_lists),
    # An optimizer may have a kernel of its own for large parameters or late steps, which has to heed every option too.
    *(
        Corner((FORWARD,), picks | {"absent": "never", "gradients": "ordinary"}, {}, dtypes, _is_users_optimizer)
        for picks, dtypes in (
            ({"sizes": "chunks", "steps": "6"}, tuple(DTYPES)),
            ({"sizes": "million", "steps": "1"}, ()),
            ({"steps": "280"}, ()),
        )
    ),
    # A fused step at the limits of its numbers, late in a run, and with one dim where a number or a flag has none.
    *(
        Corner((INPLACE,), {name: label}, {"values": "zeros"}, ops=lambda op: op.call is None)
        for name, labels in _AROUND_A_FUSED_STEP.items()
        for label in labels
    ),
    # A long reduction that loses its first or last element.
    *(
        Corner((FORWARD,), {"values": "heavy-ends", **sizes}, _NARROW, ops=lambda op: op.accuracy is Accuracy.REDUCTION)
        for sizes in (_MANY_ROWS, {"sizes": "chunks"})
    ),
    # Each dtype, overload and variant has a kernel of its own, and only aligned tensors reach its vector loop.
    Corner(_EAGER, {"sizes": "loop-edges"}, dtypes=tuple(DTYPES), ops=lambda op: op.routed or op.call is None),
    # Attention has a kernel for each head size, and each has code of its own for its last tile.
    *(Corner((FORWARD, BACKWARD), {"lengths": "full-tiles", "head_size": size}) for size in ("24", "64")),
    # Values that overflow or underflow if the kernel does an intermediate step in 16 bits.
    *(Corner(_EAGER, {"values": kind}, dtypes=("float16",)) for kind in NARROW_RANGE_KINDS),
    *(Corner(_EAGER, {"values": kind, "scalar": "small"}, dtypes=("float16",)) for kind in NARROW_RANGE_KINDS[:2]),
    # Backward at special values.
    Corner((BACKWARD,), {"values": "zeros"}, {"sizes": "small"}),  # the third of these tensors is all zeros
    Corner((BACKWARD,), check_labels(cotangent="infinite")),
    Corner((FORWARD, BACKWARD), {"values": "masked", "lengths": "300_5_140"}),
    Corner((FORWARD, BACKWARD), {"values": "masked", "shape": "very-wide"}),
    # Lists whose first tensor differs from the others, in needing no gradient or in its dtype.
    Corner((BACKWARD,), check_labels(grad="frozen-first")),
    Corner((BACKWARD,), check_labels(grad="frozen-first", variant="inplace")),
    *(Corner(_EAGER, {"mix": mix}) for mix in ("wider-first", "narrower-first")),
    # Sizes at which `chunk` differs from an even split: 7 in three gives 3, 3 and 1, and 4 gives only two pieces.
    *(
        Corner((FORWARD, BACKWARD), {"chunks": "3", "shape": "coinciding", "lengths": lengths, "dim": dim})
        for lengths in ("2_1_7_1_3_4_1", "2_1_4_3")
        for dim in ("batch", "first", "last")
    ),
    # Many equal elements in long components, so that tied extremes lie in different tiles of a reduction.
    Corner((FORWARD,), {"values": "ties", "lengths": "around-256"}, _NARROW, ops=_has_documented_ties),
    # Where there is nothing to move, a kernel is tempted to return its input. The other ops meet these in pairs.
    *(
        Corner((FORWARD,), {"lengths": lengths}, ops=lambda op: op.coverage.light and not op.pointwise)
        for lengths in ("batch-1", "equal")
    ),
)


def _has_axes(chooser: Chooser, family: Family, picks: Labels) -> bool:
    names = {each.name for each in family.axes} | set(check_labels(**{each.name: "" for each in chooser.check_axes}))
    return names >= picks.keys()


def in_corners(chooser: Chooser) -> Iterator[Sample | None]:
    """Yield the samples of all corners that apply to the chooser's case. None stands for one that can't be made."""
    op = chooser.op
    for corner in CORNERS:
        if (
            chooser.check in corner.checks
            and chooser.dtype in (corner.dtypes or (op.coverage.lead_dtype,))
            and corner.ops(op)
        ):
            for family in filter(corner.families, chooser.families):
                if _has_axes(chooser, family, corner.picks):
                    yield from chooser.across_arguments(family, corner.picks, corner.preferred)
