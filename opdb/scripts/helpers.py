"""Functions that a script gets a copy of if it needs them. They use only torch and each other."""

# `Tensor` declares none of a jagged tensor's methods.
# mypy: disable-error-code="attr-defined"

import torch


# Returns `data` with these strides, at `offset` in a larger buffer that is filled with `filler`.
def in_buffer(data: torch.Tensor, strides: tuple, offset: int, filler: list) -> torch.Tensor:
    end = offset + sum(max(size - 1, 0) * stride for size, stride in zip(data.shape, strides, strict=True))
    buffer = torch.tensor(filler, dtype=data.dtype, device=data.device).repeat(end // len(filler) + 32)
    return buffer.as_strided(data.shape, strides, offset).copy_(data).data


def ragged_dim_of(jagged: torch.Tensor) -> int:
    return next(dim for dim, size in enumerate(jagged.shape) if not isinstance(size, int))


def lengths_of(jagged: torch.Tensor) -> list:
    return (jagged.offsets().diff() if jagged.lengths() is None else jagged.lengths()).tolist()


def components_of(jagged: torch.Tensor) -> list:
    values, rows = jagged.detach().values(), zip(jagged.offsets().tolist(), lengths_of(jagged), strict=False)
    return [values.narrow(ragged_dim_of(jagged) - 1, start, length) for start, length in rows]


# Returns a jagged tensor with the offsets of `jagged` and the components `parts`, for use as an output gradient.
def jagged_like(jagged: torch.Tensor, parts: list, layout: str = "contiguous") -> torch.Tensor:
    like = jagged.detach().values()
    # Its storage is rounded up as the check's is: some backward kernels go by the storage's size.
    values = like.new_full((-(-like.numel() // 16) * 16,), torch.nan)[: like.numel()].view(like.shape)
    if layout == "strided":
        values = torch.stack([values, values], -1)[..., 0]
    elif layout == "transposed":
        values = values.transpose(0, -1).contiguous().transpose(0, -1)
    for start, part in zip(jagged.offsets().tolist(), parts, strict=False):
        values.narrow(ragged_dim_of(jagged) - 1, start, part.shape[ragged_dim_of(jagged) - 1]).copy_(part)
    if layout == "expanded":
        values = torch.cat([part.flatten() for part in parts])[0].expand(values.shape)
    return torch.nested.nested_tensor_from_jagged(values, jagged.offsets(), jagged.lengths(), ragged_dim_of(jagged))


def tensors_in(value: object) -> list:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def dense_tensors_in(value: object) -> list:
    return [part for each in tensors_in(value) for part in (components_of(each) if each.is_nested else [each.detach()])]


def differing(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a != b) & ~(a.isnan() & b.isnan())


def whole_buffer(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().values() if tensor.is_nested else tensor.detach()
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def shares_memory(tensor: torch.Tensor, operands: object) -> bool:
    others = (each.values() if each.is_nested else each for each in tensors_in(operands))
    return any(tensor.untyped_storage() is each.untyped_storage() for each in others)


def second_gradients(first: list, inputs: list, grad_outputs: list) -> tuple:
    tracked = [(output, grad) for output, grad in zip(first, grad_outputs, strict=True) if output.requires_grad]
    if not tracked:
        return tuple(map(torch.zeros_like, inputs))
    outputs, grads = zip(*tracked, strict=True)
    return torch.autograd.grad(outputs, inputs, grads, materialize_grads=True)


def ops_under_foreach(profile: torch.autograd.profiler.profile) -> list:
    """Return the per-tensor ops that foreach calls ran. Only the slow path runs any."""
    calls = [event for event in profile.function_events if event.name.startswith("aten::_foreach_")]
    harmless = ("empty", "zeros", "_foreach", "select", "as_strided", "view", "result_type", "item", "resolve", "can_")
    return [op.name for call in calls for op in call.cpu_children if not op.name[len("aten::") :].startswith(harmless)]
