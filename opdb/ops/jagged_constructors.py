"""The ways in which a jagged tensor comes to be: constructors, copies and inference mode."""

from typing import Any

import torch

from opdb.model.families import Family
from opdb.model.op import NO_GRADIENT, ONLY_EAGER, Accuracy, Function, Op, SharedMemory, Torch, after
from opdb.model.types import Argument, Result
from opdb.samples import jagged_constructors as samples
from reference_impls import jagged_constructors as reference

_FEW_DTYPES = ("bool", "int64", "bfloat16", "float32", "complex64")


def constructor(
    name: str, call: Function, expected: Function, *families: Family, light: bool = True, **fields: Any
) -> Op:
    return Op(f"jagged.{name}", call, expected, families, Accuracy.EXACT).having(light=light, **fields)


def pickled(x: torch.Tensor, way: str) -> Result:
    import io
    import pickle

    if way == "pickle":
        return pickle.loads(pickle.dumps(x))
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=way == "weights-only")


def deepcopy(x: torch.Tensor) -> torch.Tensor:
    import copy

    return copy.deepcopy(x)


def shallow_copy(x: torch.Tensor) -> torch.Tensor:
    import copy

    return copy.copy(x)


def in_shared_memory(x: torch.Tensor, way: str) -> tuple[torch.Tensor, bool]:
    """As a DataLoader's worker hands a batch over."""
    from multiprocessing.reduction import ForkingPickler

    shared = x.share_memory_() if way == "share" else ForkingPickler.loads(ForkingPickler.dumps(x))
    return shared, shared.values().is_shared()


def inference_mode(x: torch.Tensor, made_inside: bool, called_inside: bool, method: str, *args: Argument) -> Result:
    with torch.inference_mode(made_inside):
        operand = x.clone()
    with torch.inference_mode(called_inside):
        return getattr(operand, method)(*args)


jagged_constructor_db = [
    constructor(
        "nested_tensor",
        Torch("nested.nested_tensor"),
        reference.nested_tensor,
        samples.from_list,
        samples.BAD_LIST,
        without_checks=NO_GRADIENT,
    ),
    constructor(
        "as_nested_tensor",
        Torch("nested.as_nested_tensor"),
        reference.nested_tensor,
        samples.from_list,
        samples.from_scattered_dense,
        samples.BAD_LIST,
    ),
    # The same function, on the input that it promises not to copy.
    constructor(
        "as_nested_view",
        Torch("nested.as_nested_tensor"),
        reference.nested_tensor,
        samples.from_contiguous_dense,
        samples.from_jagged,
        aliasing="view",
    ),
    constructor(
        "nested_tensor_from_jagged",
        Torch("nested.nested_tensor_from_jagged"),
        reference.nested_tensor_from_jagged,
        samples.from_buffer,
        samples.BAD_BUFFER,
        defaults=after(1, offsets=None, lengths=None, jagged_dim=None, min_seqlen=None, max_seqlen=None),
        aliasing="view",
    ),
    constructor(
        "nested_narrow",
        Torch("nested.narrow"),
        reference.narrow,
        samples.narrow,
        samples.narrow_alike,
        samples.BAD_NARROW,
        light=False,
        aliasing="view",
        dtypes=_FEW_DTYPES,
    ),
    constructor(
        "nested_masked_select",
        Torch("nested.masked_select"),
        reference.masked_select,
        samples.masked_select,
        samples.BAD_MASK,
    ),
    constructor(
        "pickle",
        pickled,
        reference.unchanged,
        samples.pickle,
        without_checks=ONLY_EAGER,
        dtypes=_FEW_DTYPES,
    ),
    constructor(
        "deepcopy", deepcopy, reference.unchanged, samples.deepcopy, without_checks=ONLY_EAGER, dtypes=_FEW_DTYPES
    ),
    constructor(
        "shallow_copy",
        shallow_copy,
        reference.unchanged,
        samples.deepcopy,
        without_checks=ONLY_EAGER,
        dtypes=("float32",),
        aliasing="view",
    ),
    constructor(
        "shared_memory",
        in_shared_memory,
        reference.in_shared_memory,
        samples.shared_memory,
        without_checks=(*ONLY_EAGER, "conditions", "fuzz"),
        dtypes=("float32",),
        devices=("cpu",),
        aliasing="either",
        needs=(SharedMemory(),),
    ),
    Op(
        "jagged.inference_mode", inference_mode, reference.inference_mode, (samples.inference_mode,), Accuracy.REDUCTION
    ).having(
        without_checks=(*ONLY_EAGER, "conditions"),  # it is a condition itself
        dtypes=("float32",),
    ),
]
