"""Hypothesis strategies that draw samples from the database's families.

@given(opdb.strategies.samples("jagged.softmax"))
def test_my_softmax(sample):
    built = opdb.build(sample)
"""

from dataclasses import replace

import torch
from hypothesis import strategies as st

from opdb.checks import CHECKS
from opdb.engine import registry
from opdb.engine.drawing import checked_samples
from opdb.model.op import Op
from opdb.model.sample import Sample
from opdb.runtime.dtypes import dtype_name
from opdb.runtime.errors import UsageError, unknown_name

__all__ = ["samples"]


def samples(
    op: str | Op, dtype: str | torch.dtype = "float32", *, check: str | None = None, seed: int = 0
) -> st.SearchStrategy[Sample]:
    """Return a Hypothesis strategy for an op's samples, with free sizes and lengths. They shrink to the simplest.

    Some of the samples may be calls that have to raise.

    Args:
        op: An op, or its name.
        dtype: A `torch.dtype` or its name.
        check: The check to draw samples for. The default is "forward", or "inplace" for an op that only works in
            place.
        seed: The seed of the values in the samples' tensors.

    Example:
        >>> from hypothesis import given
        >>> @given(opdb.strategies.samples("foreach.neg"))
        ... def test_neg(sample):
        ...     assert opdb.check("foreach.neg", sample) == []
    """
    found = registry.get(op) if isinstance(op, str) else op
    name = check or ("forward" if found.call is not None else "inplace")
    if name not in CHECKS:
        raise unknown_name("check", name, CHECKS)
    if not CHECKS[name].suits(found):
        raise UsageError(f"the {name} check doesn't apply to {found.name}")
    questions = checked_samples(found, [CHECKS[name]], dtype_name(dtype), seed)
    return questions.map(lambda drawn: replace(drawn[1], op=found.name))
