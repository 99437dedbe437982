"""A device called "toy", on PrivateUse1. It has one kernel of its own, and borrows the rest from the CPU.

A real device is written in C++, and has none of these private calls.
"""

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def alias(tensor, device):
    """The same memory, as a tensor of the other device."""
    memory = tensor.untyped_storage()
    is_cpu = device == "cpu"
    other = torch.empty(0, dtype=tensor.dtype) if is_cpu else torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), other.device, memory.nbytes())
    storage.owner = memory
    where = tensor.storage_offset(), tensor.shape, tensor.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNELS, other, storage, *where)
    torch._C._set_conj(other, tensor.is_conj())
    torch._C._set_neg(other, tensor.is_neg())
    return other


def on_cpu(operator, *args, **kwargs):
    def lower(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return value if value.is_cpu else alias(value, "cpu")

    written = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
    host_args, host_kwargs = tree_map_only((torch.Tensor, torch.device), lower, (args, kwargs))
    result = operator(*host_args, **host_kwargs)
    if written and result is not None:
        return kwargs.get(written[0], args[0])
    return tree_map_only(torch.Tensor, lambda tensor: alias(tensor, "toy"), result)


def neg(tensor):
    """The device's own kernel."""
    host = alias(tensor, "cpu")
    if host.dtype == torch.bool:
        raise RuntimeError("a bool has no negative")
    return alias(-host, "toy")


_setup_privateuseone_for_python_backend("toy")
fallback, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
fallback.fallback(on_cpu, "PrivateUse1")
kernels.impl("neg", neg, "PrivateUse1")
kernels.impl("_copy_from", lambda source, target, *_: on_cpu(aten.copy_.default, target, source), "PrivateUse1")
# PyTorch would compose these of other ops on the device, and never reach the fallback.
for whole in (aten.copy_.default, aten.clone.default, aten.cat.default, aten.mul.Tensor, aten.mul_.Tensor):
    kernels.impl(whole, lambda *args, op=whole, **kwargs: on_cpu(op, *args, **kwargs), "PrivateUse1")
for view in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default):
    kernels.impl(view, lambda *args, op=view: op.redispatch(CPU_KERNELS, *args), "PrivateUse1")
