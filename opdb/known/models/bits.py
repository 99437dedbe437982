"""Bugs of tensors that store their elements negated or conjugated, and have a bit that says so."""

from functools import reduce
from typing import Any

import torch

from opdb.known.wrong_references import Reference, model
from opdb.model.types import Argument, Result
from reference_impls.components import Components


def _as_stored(value: Any, tags: frozenset[str], dtype: torch.dtype | None) -> Any:
    """Return an argument with the elements of each jagged tensor in `dtype` as they lie in memory. None means any."""
    if not isinstance(value, Components):
        return [_as_stored(item, tags, dtype) for item in value] if isinstance(value, list) else value
    if dtype not in (None, value[0].dtype):
        return value
    if any(tag.endswith("condition=conjugate-bit") for tag in tags):
        return value.like(map(torch.conj_physical, value))
    return value.like(-c for c in value) if value[0].is_floating_point() or value[0].is_complex() else value


@model
def reads_jagged_operands_as_stored(right: Reference, *args: Argument, **kwargs: Argument) -> Result:
    """The target of an in-place call has no bit. Promotion copies the narrower operand, and that copy is right."""
    written = int("variant=inplace" in right.tags)
    dtypes = [each[0].dtype for each in args[written:] if isinstance(each, Components)]
    promoted = reduce(torch.promote_types, dtypes) if dtypes else None
    return right(*args[:written], *_as_stored(list(args[written:]), right.tags, promoted), **kwargs)
