"""The ops that stand for the others in the costly parts of the `compile` check, one for each code path in PyTorch.

The default level runs those parts for these ops alone. See `Coverage.stands_for`.
"""

from opdb.model.op import EXPORT, INDUCTOR, NUMBERS_IN_TENSORS, WRITTEN_VIEWS

_STANDING_FOR = {
    INDUCTOR: ("foreach.add", "jagged.add"),
    WRITTEN_VIEWS: ("jagged.transpose", "jagged.unbind", "jagged.sum"),
    EXPORT: (
        *("foreach.add", "foreach.norm", "fused.sgd", "jagged.sin", "jagged.sum", "jagged.transpose"),
        *("jagged.nested_tensor", "jagged.as_nested_tensor", "jagged.as_nested_view", "jagged.nested_narrow"),
        *("jagged.nested_tensor_from_jagged", "jagged.nested_masked_select", "jagged.nested_from_padded"),
    ),
    NUMBERS_IN_TENSORS: (
        *("foreach.add", "foreach.addcmul", "jagged.clamp", "jagged.addcmul", "jagged.leaky_relu"),
        *("jagged.add", "jagged.div"),  # the compiler turns the number of these back into a tensor
    ),
}


def stood_for_by(name: str) -> tuple[str, ...]:
    """Return the parts of the `compile` check in which the op with this name stands for others."""
    return tuple(part for part, names in _STANDING_FOR.items() if name in names)
