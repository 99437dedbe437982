"""Every private torch API that the checks use. When a torch release moves one, this is the file to change."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils._python_dispatch import TorchDispatchMode

NESTED_FROM_PADDED = "nested._internal.nested_tensor.nested_from_padded"  # under `torch`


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
    shortest, longest = tensor._metadata_cache.get("min_seqlen"), tensor._metadata_cache.get("max_seqlen")
    return JaggedParts(
        tensor._values,
        tensor._offsets,
        tensor._lengths,
        tensor._ragged_idx,
        None if shortest is None else shortest.shape[0],
        None if longest is None else longest.shape[0],
    )


def make_jagged(parts: JaggedParts, *, requires_grad: bool = False) -> torch.Tensor:
    """A jagged tensor that is no view of its buffer. Several times cheaper than the public constructor."""
    cache = {}
    if parts.min_length is not None:
        cache["min_seqlen"] = torch.empty((parts.min_length, 0))
    if parts.max_length is not None:
        cache["max_seqlen"] = torch.empty((parts.max_length, 0))
    return NestedTensor(
        parts.values,
        parts.offsets,
        lengths=parts.lengths,
        requires_grad=requires_grad,
        _ragged_idx=parts.ragged_dim,
        _metadata_cache=cache,
    )


def with_values(tensor: Any, values: torch.Tensor, *, requires_grad: bool = False) -> torch.Tensor:
    """A jagged tensor of the same structure around another buffer, with a copy of its cache."""
    made: Any = NestedTensor(
        values, tensor._offsets, lengths=tensor._lengths, requires_grad=requires_grad, _ragged_idx=tensor._ragged_idx
    )
    made._metadata_cache = dict(tensor._metadata_cache)
    return made


def has_jagged_kernel(overload: str) -> bool:
    """In the jagged op table, for a name such as `fill.Scalar`."""
    from torch.nested._internal.ops import JAGGED_OPS_TABLE

    return f"aten.{overload}" in map(str, JAGGED_OPS_TABLE)


class SchemaArgument(NamedTuple):
    name: str
    type: str  # such as "Tensor" or "List[int]", whether or not it is optional
    keyword_only: bool
    has_default: bool
    default: object


def schemas_of(name: str) -> list[list[SchemaArgument]]:
    """Return the arguments of each overload of the ATen op with this name. There are none if there is no such op."""

    def described(each: Any) -> SchemaArgument:
        required = re.sub(r"Optional\[(.*?)\]", r"\1", str(each.type))
        return SchemaArgument(each.name, required, each.kwarg_only, each.has_default_value(), each.default_value)

    return [list(map(described, each.arguments)) for each in torch._C._jit_get_schemas_for_operator(f"aten::{name}")]


def jagged_shape(tensor: Any) -> tuple[Any, ...]:
    return tuple(tensor._size)


def without_torch_function() -> Any:
    """A context manager: read a subclass's attributes without the round trip through its `__torch_function__`."""
    return torch._C.DisableTorchFunctionSubclass()


def gradients(outputs: list[Any], cotangents: list[Any], inputs: list[Any], *, create_graph: bool) -> Any:
    """`torch.autograd.grad` with `allow_unused`, less its checks of the arguments, which cost as much as the pass."""
    with without_torch_function():
        return torch.autograd.graph._engine_run_backward(
            tuple(outputs), tuple(cotangents), create_graph, create_graph, tuple(inputs), True, accumulate_grad=False
        )


def is_symbolic_zero(tensor: torch.Tensor) -> bool:
    """What some derivatives give in place of zeros. It has no memory to read."""
    return tensor._is_zerotensor()


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def flatten_all(tensors: list[torch.Tensor]) -> torch.Tensor:
    """`cat` of the flattened tensors, with the loop in C++."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def set_deterministic(enabled: bool, *, warn_only: bool) -> None:
    """The public setter imports the whole of inductor to tell it so."""
    torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


def unfrozen_backend_flags() -> Any:
    """A context manager. Importing PyTorch's own test utilities forbids setting the flags of `torch.backends`."""
    return torch.backends.__allow_nonbracketed_mutation()


def keep_stream_busy(module: Any) -> None:
    """For some milliseconds, if the device's module, such as `torch.cuda`, has a way."""
    if hasattr(module, "_sleep"):
        module._sleep(20_000_000)  # cycles


def privateuse1_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def import_compiler() -> None:
    """What the first jagged op or `torch.compile` would import anyway."""
    # Keeps torch.cuda.is_available() from starting the driver, after which no fork could use it.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        import torch._dynamo
        import torch.nested._internal.ops  # noqa: F401


def patched_dynamo_config(**settings: Any) -> Any:
    """A context manager."""
    import torch._dynamo

    return torch._dynamo.config.patch(**settings)


def untimed_guards() -> Any:
    """A context manager. To time each graph's guards for its log, Dynamo would flush the CPU's cache with 32 MB."""
    import torch._dynamo.guards

    return mock.patch.object(torch._dynamo.guards, "profile_guard_manager", lambda *args: 0.0, create=True)


def without_graph_dumps() -> Any:
    """A context manager. The partitioner would write each graph that it fails on into the user's folder."""
    from torch._functorch import partitioners

    return mock.patch.object(partitioners, "_get_unique_path", lambda *args: os.devnull, create=True)


def compiler_trace_logger() -> Any:
    """The logger behind TORCH_TRACE."""
    import torch._logging._internal

    return torch._logging._internal.trace_log


def never_compile(package: str) -> None:
    """Dynamo runs this package's frames as they are, from now on."""
    import torch._dynamo.trace_rules

    torch._dynamo.trace_rules.add(package)


def operator_name(operator: Any) -> str:
    """`_foreach_add_` for `aten._foreach_add_.List`."""
    return operator._schema.name.partition("::")[2]


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in declared}


def _dispatch_key(device: str) -> Any:
    return getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.partition(":")[0]))


def has_own_kernel(operator: Any, device: str) -> bool:
    """As opposed to a composite one, which serves every device."""
    return operator.has_kernel_for_dispatch_key(_dispatch_key(device))


def watching_dispatch(on_call: Callable[..., bool], device: str) -> Any:
    """A context manager that tells `on_call(operator, args, kwargs)` of every op.

    Where that returns true, it is also told of the ops that the device's kernel for that op calls.
    """
    return _Watcher(on_call, torch._C.DispatchKeySet(_dispatch_key(device)))


class _Watcher(TorchDispatchMode):
    def __init__(self, on_call: Callable[..., bool], keys: object) -> None:
        super().__init__()
        self._on_call, self._keys = on_call, keys

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and guarding against it would import the compiler

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._on_call(func, args, kwargs):
            return func(*args, **kwargs)
        with self:
            return func.redispatch(self._keys, *args, **kwargs)


def is_recompile_error(error: Exception) -> bool:
    """What Dynamo raises under `error_on_recompile`."""
    import torch._dynamo.exc

    return isinstance(error, torch._dynamo.exc.RecompileError)


def is_compiler_wrapper(error: Exception) -> bool:
    """An exception that Dynamo raises in place of one that it caught."""
    import torch._dynamo.exc

    is_restated = str(error).startswith(("Dynamo failed to run FX node", "Failed running call_"))
    return is_restated or isinstance(error, torch._dynamo.exc.TorchDynamoException)


def patched_inductor_config(**settings: Any) -> Any:
    """A context manager."""
    import torch._inductor.config

    return torch._inductor.config.patch(**settings)


def fake_mode() -> Any:
    """A context manager with a `from_tensor`, set up as a compiler's is: sizes can be symbols."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False)


def python_dispatcher() -> Any:
    """A context manager that compilers trace under: some meta kernels take symbolic sizes only in Python."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def trim_fake_cache(most_entries: int = 3000) -> None:
    """The process-wide cache of fake ops' results has no bound of its own."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    if len(FakeTensorMode.cache) > most_entries:
        FakeTensorMode.cache_clear()


def size_hint(size: Any) -> int | None:
    """What a symbolic size stands for in this call, without adding a guard. None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def storage_identity(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, even where that has no address."""
    return tensor.untyped_storage()._cdata


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_in_bad_fork(device: str) -> bool:
    """Whether this process was forked from one that had already touched the device, and so can't use it."""
    return bool(getattr(torch, device.partition(":")[0])._is_in_bad_fork())
