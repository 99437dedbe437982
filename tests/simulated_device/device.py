"""The device itself: tensors that say they are on it, in host memory, and the CPU's kernels for dense ops."""

import contextlib
import ctypes
import types

import torch
from torch.utils import backend_registration

NAME = "simulated"
CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten

# These only make new metadata for the same memory, so the CPU's kernels serve any device.
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_ACROSS_DEVICES = ("copy_", "_to_copy", "index", "_index_put_impl_")
_COMPOSITES = ("copy_", "_to_copy", "clone")  # they would call back for each of their steps
_DLPACK_EXTENSION_DEVICE = 12

_libraries = []  # a registration lasts as long as its library


class Runtime:
    """What `torch.cuda` is to CUDA."""

    error = None  # once a kernel has asserted, every later call of this process raises it
    largest_block = None  # the most bytes that one allocation can have
    refusals = types.MappingProxyType({})  # by the name of a dense op: the error that it raises
    lacks = ()  # dtypes, as MPS lacks float64
    free = (1 << 40,)  # bytes, for each device
    current = 0
    queued = None  # the copies that wait behind other work on a side stream

    def synchronize(self, *device):
        if device and len(self.free) == 1:
            raise TypeError("synchronize() takes 0 positional arguments, as that of MPS does")
        queued, self.queued = self.queued or (), None
        for operator, args in queued:
            _run_on_host(operator, *args)
        if self.error is not None:
            raise RuntimeError(self.error)

    def Stream(self, device):
        """The one side stream."""

    def stream(self, stream):
        return contextlib.nullcontext()

    def _sleep(self, cycles):
        self.queued = []

    def set_device(self, index):
        self.current = index

    def mem_get_info(self, index):
        return self.free[index], 1 << 40

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def device_count(self):
        return len(self.free)

    def current_device(self):
        return self.current

    def manual_seed_all(self, seed):
        """It draws from the CPU's generator."""

    def _is_in_bad_fork(self):
        return False


runtime = Runtime()


def unavailable():
    if hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        return None
    return f"torch {torch.__version__} can't define a device in Python"


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def to_host(tensor):
    """A CPU tensor on the same memory."""
    host = torch.empty(0, dtype=tensor.dtype)
    host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _with_bits_of(tensor, host)


def _empty(dtype, index):
    if index == 0:
        return torch._C._acc.create_empty_tensor((0,), dtype)
    # Only through DLPack can Python give a tensor another index: its struct has a pointer, and then the device.
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(1, dtype=dtype))
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    place = address(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor") + 8
    (ctypes.c_int32 * 2).from_address(place)[:] = _DLPACK_EXTENSION_DEVICE, index
    return torch.from_dlpack(capsule)


def to_device(host, index):
    """A device tensor on the same memory."""
    if host.dtype in runtime.lacks:
        raise TypeError(f"the simulated device doesn't support {host.dtype}")
    size = host.untyped_storage().nbytes()
    if runtime.largest_block is not None and size > runtime.largest_block:
        raise torch.OutOfMemoryError(f"simulated device out of memory: tried to allocate {size} bytes")
    return _with_bits_of(host, _point_at(_empty(host.dtype, index), host))


def _with_bits_of(source, tensor):
    if source.is_conj():
        torch._C._set_conj(tensor, True)
    if source.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def _point_at(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.host = memory  # which also keeps it alive
    aten.set_.source_Storage_storage_offset.redispatch(
        CPU, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )
    return tensor


def _run_on_host(operator, *args, **kwargs):
    if runtime.queued is not None and operator is aten.copy_.default:
        runtime.queued.append((operator, args))
        return args[0]
    runtime.synchronize()
    if (refusal := runtime.refusals.get(operator.overloadpacket.__name__)) is not None:
        raise RuntimeError(refusal)
    pairs = []  # (device tensor, its host alias)
    mixes_devices = operator.overloadpacket.__name__ in _ACROSS_DEVICES

    def lower(value):
        if is_on_device(value):
            pairs.append((value, to_host(value)))
            return pairs[-1][1]
        if isinstance(value, torch.Tensor) and value.dim() and not mixes_devices:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu")
        if isinstance(value, list | tuple):
            return [lower(item) for item in value]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def lift(value):
        if isinstance(value, list | tuple):
            return type(value)(map(lift, value))
        if not isinstance(value, torch.Tensor):
            return value
        for tensor, host in pairs:
            if value is host:
                is_resized = (host.shape, host.stride()) != (tensor.shape, tensor.stride())
                return _point_at(tensor, host) if is_resized else tensor
        if any(value is argument for argument in (*args, *kwargs.values())):
            if not mixes_devices:
                raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu")
            return value
        wanted = kwargs.get("device")
        if wanted is None:
            return to_device(value, pairs[0][0].device.index)
        return (
            value
            if wanted.type == "cpu"
            else to_device(value, runtime.current if wanted.index is None else wanted.index)
        )

    lowered = lower(args), {name: lower(value) for name, value in kwargs.items()}
    if len({tensor.device for tensor, _ in pairs}) > 1 and not mixes_devices:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME}:0 and {NAME}:1")
    return lift(operator(*lowered[0], **lowered[1]))


def _bound(function, operator):
    return lambda *args, **kwargs: function(operator, *args, **kwargs)


def _view(operator, *args, **kwargs):
    return operator.redispatch(CPU, *args, **kwargs)


def _copy_from(source, target, non_blocking=False):
    return _run_on_host(aten.copy_.default, target, source)


def register(operator, kernel):
    _libraries[0].impl(operator, kernel, "PrivateUse1")


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, runtime)
    _libraries.extend([torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")])
    _libraries[1].fallback(_run_on_host, "PrivateUse1")
    register(aten._copy_from.default, _copy_from)
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, name_and_overload = name.partition("::")
        base, _, overload = name_and_overload.partition(".")
        if namespace == "aten" and (base in _COMPOSITES or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")):
            operator = getattr(getattr(aten, base), overload or "default")
            register(operator, _bound(_view if base in _VIEWS else _run_on_host, operator))
