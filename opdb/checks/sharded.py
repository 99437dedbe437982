"""The `sharded` check: a call on DTensors gives the same full tensors on every rank, and the reference's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from opdb.checks.base import Check
from opdb.checks.call import check_call
from opdb.checks.eager import eager_call
from opdb.checks.trial import Trial
from opdb.checks.wrapper_errors import with_wrapper_errors_named
from opdb.model.families import SPECIAL, Axis, Rewrite, axis, option
from opdb.model.op import Op
from opdb.model.recipes import Call, Dense, operands_in, shapes_of
from opdb.model.sample import Sample
from opdb.model.verdicts import NoReference, Verdict
from opdb.runtime.devices import torch_release
from opdb.tensors.shards import PARTIAL, PLACEMENTS, on_shards

OLDEST_RELEASE = (2, 10)
# Each shard is a new, contiguous tensor on the case's device, so the samples with these tags would test nothing more.
_LOST_IN_SHARDS = ("transposed", "channels-last", "strided", "expanded", "negative", "aliased", "mixed-devices")
ALIKE = "alike"
# How the second operand may be spread, where it differs from the first. It is an optimizer's gradients.
SECONDS = ("replicated", "sharded", "last-dim", "partial", "partial-avg", "grid-partial")


def _is_partial(label: str) -> bool:
    return any(word in PARTIAL for item in PLACEMENTS[label] for word in item.split())


def _mesh_dims(label: str) -> set[int]:
    """Return the number of dims of each mesh that the placement uses."""
    return {len(item.split()) for item in PLACEMENTS[label] if item}


def _spreadable(call: Call) -> list[int]:
    """Return the positions of the arguments that hold a model's numbers, and not a count, a flag or a rate."""
    return [key for key, argument in enumerate(call.args) if any(each.differentiable for each in operands_in(argument))]


def labels_of(sample: Sample) -> dict[int, str]:
    """Return how each spreadable argument is spread, by position. Only the second may differ from the first."""
    first, second = sample.check_picks["placement"], sample.check_picks["second"]
    labels = dict.fromkeys(_spreadable(sample.call), first)
    for key in list(labels)[1:2]:
        is_scalar = isinstance(sample.call.args[key], Dense)
        labels[key] = second if second != ALIKE else "plain" if is_scalar else first
    return labels


def _shard_tags(label: str, call: Call) -> Iterator[str]:
    """Yield "empty-shard" and "uneven-shards" if the placement gives any tensor of the first list such shards."""
    items, first = PLACEMENTS[label], operands_in(call.args[_spreadable(call)[0]])[0]
    for index, shape in enumerate(shapes_of(first)):
        words = items[index % len(items)].split() if shape else []
        dims = [len(shape) - 1 if word == "columns" else 0 for word in words if word not in (*PARTIAL, "whole")]
        for dim in dims:
            ranks = 2 ** dims.count(dim)
            yield from ["uneven-shards"] * bool(shape[dim] % ranks) + ["empty-shard"] * (shape[dim] < ranks)


def _with_tags(label: str, call: Call) -> Call:
    tags = {*_shard_tags(label, call), *["partial"] * _is_partial(label)}
    tags.update(["plain-among-dtensors"] * ("" in PLACEMENTS[label]) + ["two-meshes"] * (len(_mesh_dims(label)) > 1))
    return replace(call, labels=(*call.labels, *sorted(tags)))


def _axes(op: Op) -> tuple[Axis, ...]:
    # A parameter is never partial, though its gradient may be.
    has_parameters = op.coverage.sharding is not None and op.coverage.sharding.steps_parameters
    firsts = (each for each in PLACEMENTS if each != "plain" and not (has_parameters and _is_partial(each)))
    return (
        axis("variant", *(each for each in op.variants if each != "out")),
        axis("placement", *(option(each, Rewrite(partial(_with_tags, each))) for each in firsts)),
        axis("second", ALIKE, *SECONDS),
    )


def _accepts(sample: Sample) -> bool:
    """Return whether the sample can be spread. A second operand with a placement of its own needs the first's mesh."""
    first, second = sample.check_picks["placement"], sample.check_picks["second"]
    # The shares of a partial tensor add up exactly only for ordinary values.
    if SPECIAL in sample.traits or not sample.tags.isdisjoint(_LOST_IN_SHARDS):
        return False
    if second == ALIKE:
        return True
    return len(_spreadable(sample.call)) > 1 and second != first and _mesh_dims(first) == _mesh_dims(second)


def _why_there_are_no_ranks() -> str | None:
    if not torch.distributed.is_available():
        return "this build of torch has no torch.distributed"
    if torch_release() < OLDEST_RELEASE:
        return f"the sharded check needs torch {'.'.join(map(str, OLDEST_RELEASE))} or later"
    return None


def check_sharded(trial: Trial) -> Verdict:
    """Make the call on DTensors, and compare the full tensors with the reference's, which never sees a shard."""
    if why := _why_there_are_no_ranks():
        return NoReference(why, by_design=True)
    spread = partial(on_shards, trial.function, labels_of(trial.sample))
    return with_wrapper_errors_named(check_call(trial.calling(spread), versions=False))


SHARDED = Check(
    "sharded",
    check_sharded,
    applies=lambda op: op.is_pytorchs and op.coverage.sharding is not None,
    axes=_axes,
    accepts=_accepts,
    dtypes=("float32",),
    builds_on=eager_call,
    telling_axis="placement",
)
