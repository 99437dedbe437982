"""Which of PyTorch's ops are also called on DTensors, and with which of their samples."""

from fnmatch import fnmatchcase

from opdb.model.op import Sharding

_OVERLOADS = ("list", "List", "Scalar", "ScalarList", "Tensor", "ScalarAndTensor")
_FORMS = ("foreach", "fused")
_ORDERS = tuple({"ord": each} for each in ("1", "inf", "3", "0", "-inf"))
_NORM_TYPES = ({"norm_type": "1.0"}, {"norm_type": "inf"}, {"foreach": "False"})
_INTERRUPTIONS = ({"scaler": "overflow"}, {"event": "reloaded"})

# By a glob over the op's name. The first row that matches applies.
_ROWS = {
    "foreach.norm": Sharding(_OVERLOADS, (*_ORDERS, {"result": "wider"}), thorough=True),
    "foreach.powsum": Sharding(_OVERLOADS, _ORDERS, thorough=True),
    "foreach.max": Sharding(_OVERLOADS, thorough=True),
    "foreach.*": Sharding(_OVERLOADS),
    "fused.adamw": Sharding(("plain",), steps_parameters=True, thorough=True),
    "fused.*": Sharding(("plain", "amsgrad", "momentum"), steps_parameters=True),
    "amp.unscale": Sharding(("list", "lone"), ({"where": "first"},), thorough=True),
    "optim.sgd": Sharding(_FORMS, steps_parameters=True, thorough=True),
    "optim.*": Sharding(_FORMS, steps_parameters=True),
    "train.clip_grad_norm": Sharding(("gradients",), _NORM_TYPES, thorough=True),
    "train.clip_grad_value": Sharding(("gradients",), ({"foreach": "False"},)),
    "train.total_norm": Sharding(("tensors",)),
    "train.adamw": Sharding(_FORMS, _INTERRUPTIONS, steps_parameters=True),
}


def sharding_of(name: str) -> Sharding | None:
    return next((row for glob, row in _ROWS.items() if fnmatchcase(name, glob)), None)
