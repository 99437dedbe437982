"""The `conventions=` option, which gives a kernel's answer where libraries differ, as for an empty sequence."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from opdb.model.op import Op
from opdb.runtime.errors import UsageError, unknown_name
from reference_impls import conventions as reference

EMPTY, MASKED, OVERFLOW = "empty", "masked", "overflow"
# The samples in which a step of a formula can overflow though its result doesn't.
_OVERFLOWING = tuple(f"values={kind}" for kind in ("extreme", "big", "large", "inf", "near-max", "above-root"))


def checked(name: str, given: Mapping[str, Any] | None, possible: Collection[str]) -> dict[str, Any]:
    """Return the `given` conventions as a dict. Raise `UsageError` for a wrong value, or one that op `name` lacks."""
    if not isinstance(given, Mapping | None):
        raise UsageError(f'conventions takes a dict, such as {{"empty": 0}}, not {given!r}')
    for key, value in (given or {}).items():
        if key not in (*possible, OVERFLOW):
            raise unknown_name(f"convention for {name}:", str(key), (*possible, OVERFLOW))
        if not isinstance(value, bool if key == OVERFLOW else int | float):
            raise UsageError(f"the convention {key!r} takes {'True' if key == OVERFLOW else 'a number'}, not {value!r}")
    return dict(given or {})


def under(op: Op, stated: Mapping[str, Any]) -> Op:
    """Return `op` with a reference that follows the `stated` conventions.

    A changed reference is no longer compared with NumPy, which follows PyTorch's conventions.
    """
    if stated.get(OVERFLOW):
        op = op.having(may_overflow_at=_OVERFLOWING)
    if EMPTY in stated and EMPTY in op.judging.conventions and op.reference:
        observe = reference.with_empty_observed(op.judging.observe)
        op = op.having(reference=reference.with_empty(op.reference, stated[EMPTY]), observe=observe, numpy=None)
        op = op.having(defined_at=("reduces-ragged",))
    if MASKED in stated and op.reference:
        op = replace(op, reference=reference.with_masked(op.reference, stated[MASKED]))
        op = op.having(observe=reference.without_infinite_slices, numpy=None)
    return op
