"""Adds the samples of `opdb.ops.scale` to a case: those of the sizes that only a real training run has.

They cost up to a second each. So the default level runs each on the few ops that stand for a code path, and the full
level on the others too. A user's op or kernel may be a loop in Python, or run in an interpreter, and gets them only at
the full level.
"""

from collections.abc import Iterator
from itertools import product

from opdb.checks.chooser import Chooser, Labels
from opdb.checks.conditions import BY_LABEL
from opdb.engine.levels import FULL, QUICK
from opdb.model.sample import Sample
from opdb.ops import scale

# Without a cached longest length, PyTorch pads every component to the rows of the whole batch, which takes gigabytes.
_CACHED = {"cache": "both"}


def _is_run(row: scale.Row, chooser: Chooser, level: str) -> bool:
    op = chooser.op
    if chooser.check.name not in row.checks or chooser.dtype not in (row.dtypes or (op.coverage.lead_dtype,)):
        return False
    if row.on_accelerator and op.coverage.lead_dtype != op.coverage.accelerator_dtype:
        return False
    if not op.original.is_pytorchs:
        # An optimizer takes several steps, each with a loop over its parameters, which would take minutes.
        return level == FULL and row.fits_any_op and op.arguments.optimizer is None
    return row.names(op.name, at_full=level == FULL) and (op.is_pytorchs or level == FULL)


def _choices(words: str) -> list[dict[str, str]]:
    """Return the picks that a text such as "shape=narrow dim=ragged|none" stands for, in every combination."""
    labels = {name: either.split("|") for name, _, either in (word.partition("=") for word in words.split())}
    return [dict(zip(labels, picked, strict=True)) for picked in product(*labels.values())]


def _first_sample(chooser: Chooser, picks: Labels, preferred: Labels) -> Sample | None:
    """Return the sample with these picks from the first family that has one. A pick "family" names that family."""
    if "condition" in picks and BY_LABEL[picks["condition"]].place in chooser.check.without:
        return None
    for family in chooser.families:
        axes = {"family", *family.axis_names(chooser.check_axes)}
        fits = axes >= picks.keys() and picks.get("family", family.name) == family.name
        if fits and (sample := chooser.sample(family, picks, preferred)) is not None:
            return sample
    return None


def samples(chooser: Chooser, level: str) -> Iterator[Sample | None]:
    """Yield the samples at scale that `level` runs in the chooser's case. None stands for one that can't be made."""
    for row in () if level == QUICK else scale.ROWS:
        if _is_run(row, chooser, level):
            [preferred] = _choices(row.preferred)
            yield from (_first_sample(chooser, picks, _CACHED | preferred) for picks in _choices(row.picks))
