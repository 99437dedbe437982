"""Every private torch API that opdb uses. When a torch release moves one, this is the file to change."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nested._internal.nested_tensor import NestedTensor


class JaggedParts(NamedTuple):
    """What a jagged tensor is made of, read without dispatching or filling its cache."""

    values: torch.Tensor
    offsets: torch.Tensor
    lengths: torch.Tensor | None
    ragged_dim: int
    min_length: int | None
    max_length: int | None


def is_jagged(value: object) -> bool:
    return isinstance(value, NestedTensor)


def jagged_parts(tensor: Any) -> JaggedParts:
    cached = [tensor._metadata_cache.get(name) for name in ("min_seqlen", "max_seqlen")]
    shortest, longest = (None if holder is None else holder.shape[0] for holder in cached)
    return JaggedParts(tensor._values, tensor._offsets, tensor._lengths, tensor._ragged_idx, shortest, longest)


def make_jagged(parts: JaggedParts, *, requires_grad: bool = False) -> torch.Tensor:
    """A jagged tensor that is no view of its buffer. Several times cheaper than the public constructor."""
    extremes = {"min_seqlen": parts.min_length, "max_seqlen": parts.max_length}
    cache = {name: torch.zeros(length, 0) for name, length in extremes.items() if length is not None}
    return NestedTensor(
        parts.values,
        parts.offsets,
        lengths=parts.lengths,
        requires_grad=requires_grad,
        _ragged_idx=parts.ragged_dim,
        _metadata_cache=cache,
    )


def jagged_shape(tensor: Any) -> tuple[Any, ...]:
    return tuple(tensor._size)


@contextmanager
def plain_attributes() -> Iterator[None]:
    """Read a subclass's attributes without the round trip through its `__torch_function__`."""
    with torch._C.DisableTorchFunctionSubclass():
        yield


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def flatten_all(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """`cat` of the flattened tensors, with the loop in C++."""
    return torch._C._nn.flatten_dense_tensors(list(tensors))


def set_deterministic(enabled: bool, *, warn_only: bool) -> None:
    """The public setter imports the whole of inductor to tell it so."""
    torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


def privateuse1_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def import_compiler() -> None:
    """What the first jagged op or `torch.compile` would import anyway."""
    import torch._dynamo  # noqa: F401


def patched_dynamo_config(**settings: Any) -> Any:
    """A context manager."""
    import torch._dynamo

    return torch._dynamo.config.patch(**settings)


def compiler_trace_logger() -> Any:
    """The logger behind TORCH_TRACE."""
    import torch._logging._internal

    return torch._logging._internal.trace_log


def never_compile(package: str) -> None:
    """Dynamo runs this package's frames as they are, from now on."""
    import torch._dynamo.trace_rules

    torch._dynamo.trace_rules.add(package)
