"""Maps the torch functions that a watched program calls to the database's ops.

A program can spell one op in many ways: `x + y`, `x.add_(y)` and `torch.add(x, other=y)` are all `jagged.add`.
`spelling_of` finds the op for a function's name. Most private functions here are binders: each has the signature of a
torch function, and returns its arguments as the op's reference takes them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from operator import itemgetter
from typing import Any

import torch

from opdb.model.op import Function, Op
from opdb.ops import ALL
from opdb.ops.attention_dropout import kept_weights
from opdb.runtime import torch_private
from opdb.runtime.errors import Unchecked
from reference_impls import jagged_indexing, jagged_reductions
from reference_impls.jagged_copying import each, of_first
from reference_impls.jagged_pointwise import pointwise
from reference_impls.jagged_views import RAGGED

_OPS = {op.name: op for op in ALL}
LIST_PREFIXES = ("_foreach_", "_fused_", "_amp_foreach_")


@dataclass(frozen=True)
class Bound:
    """A call's arguments, arranged as the op's reference takes them. The tensors are still the program's own."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    # Whether each component, or each item of the lists, gives its own part of the result. If so, a large call can be
    # checked on just some of them.
    divisible: bool = True
    op: str | Op | None = None  # set if the arguments make it another op, as `max(x, y)` is `maximum`
    # Given the op's result, returns further keywords for the reference. It is for a choice that the op is free to make,
    # such as how wide to pad.
    following: Callable[[Any], dict[str, Any]] | None = None
    # For each operand, by position or keyword, the dim that matches the result's last dim, such as dim 0 of a linear
    # layer's weight. Slices along it are independent, so a large call can be checked on just some of them.
    features: Mapping[int | str, int] = field(default_factory=dict)
    # Only for a user's declared kernel, whose reference returns its result and then these tensors, which it updates.
    written: list[torch.Tensor] | None = None
    scratch: list[torch.Tensor] | None = None  # the tensors that such a kernel may overwrite with anything
    tags: tuple[
        str, ...
    ] = ()  # a sample's tags for how the program spelled the call, where a known bug depends on that


def _bound(*args: Any, divisible: bool = True, **kwargs: Any) -> Bound:
    """Return a `Bound` without the keywords that are None, so that the reference uses its own defaults for them."""
    return Bound(args, {name: value for name, value in kwargs.items() if value is not None}, divisible)


def _as_given(*args: Any, **kwargs: Any) -> Bound:
    return Bound(args, kwargs)


def _indivisible(*args: Any, **kwargs: Any) -> Bound:
    return Bound(args, kwargs, divisible=False)


@dataclass(frozen=True)
class Spelling:
    """How to check the calls of one torch function."""

    op: str
    bind: Callable[..., Bound] = _as_given  # takes the arguments of the torch function
    # If set, the reference is `lift(function)`, which applies the program's own function to dense components.
    lift: Callable[[Function], Function] | None = None
    pick: Function | None = None  # takes from the reference's result the part that this function returns
    quadratic: bool = False  # its cost grows with the square of a component's length
    takes_lists: bool = False  # it is a foreach, fused or AMP op


def _require(condition: object, what: str) -> None:
    """Leave the call unchecked unless `condition` holds. `what` completes the reason "no reference ..."."""
    if not condition:
        raise Unchecked(f"no reference {what}")


def _avoids_batch_dim(x: Any, *dims: int) -> bool:
    return all(dim % x.dim() for dim in dims)


def _sizes(sizes: Sequence[Any], ragged: object) -> list[Any]:
    """Return sizes, given as one sequence or one by one, as a list. `ragged` replaces each one that isn't an int."""
    listed = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    return [size if isinstance(size, int) else ragged for size in listed]


def _reduction(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **numpy_names: Any) -> Bound:
    dim, keepdim = numpy_names.pop("axis", dim), numpy_names.pop("keepdims", keepdim)
    tags, dim = (("condition=tensor-for-number-0",), dim.tolist()) if torch.is_tensor(dim) else ((), dim)
    dims = [dim] if isinstance(dim, int) else list(dim or ())
    _require(not numpy_names and (dims or not keepdim), "for these arguments")
    divisible = bool(dims) and _avoids_batch_dim(input, *dims)
    bound = _bound(input, dim=dim if dims else None, keepdim=keepdim or None, dtype=dtype, divisible=divisible)
    return replace(bound, tags=tags)


def _max_or_min(pointwise_op: str) -> Callable[..., Bound]:
    """Return the binder of `max` or `min`. That is `pointwise_op` if it gets two tensors, and else a reduction."""

    def bind(input: Any, *args: Any, **kwargs: Any) -> Bound:
        other = kwargs.get("other", args[0] if args else None)
        if isinstance(other, torch.Tensor):
            return Bound((input, other), op=pointwise_op)
        return _reduction(input, *args, **kwargs)

    return bind


def _softmax(input: Any, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 0) -> Bound:
    _require(dim is not None, "without a dim")
    return _bound(input, dim, dtype=dtype)


def _layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = None) -> Bound:
    return _bound(input, _sizes([normalized_shape], -1), weight=weight, bias=bias, eps=eps)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Bound:
    return _layer_norm(input, normalized_shape, weight, eps=eps)


def _is_packed(x: Any) -> bool:
    """Whether the components of a jagged tensor fill its buffer, with no unused rows."""
    parts = torch_private.jagged_parts(x)
    span = parts.offsets[[0, -1]].tolist()
    return parts.lengths is None and span == [0, parts.values.shape[parts.ragged_dim - 1]]


def _native_layer_norm(input: Any, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Bound:
    _require(weight is None and bias is None and _is_packed(input), "with parameters or unused rows")
    return _bound(input, _sizes([normalized_shape], -1), eps=eps, divisible=False)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **rest: Any,
) -> Bound:
    _require(attn_mask is None, "with a mask")
    bound = _bound(query, key, value, is_causal=is_causal, **rest)
    if not dropout_p:
        return bound
    _require(query.is_cpu, "for dropout within attention on an accelerator")
    before = torch.get_rng_state()

    def choices(result: Any) -> dict[str, Any]:
        options = {"dropout_p": dropout_p, **bound.kwargs}
        return {"dropout_p": dropout_p, "kept": kept_weights(before, (query, key, value), result[0].dtype, **options)}

    return replace(bound, following=choices, divisible=False)


def _embedding(input: Any, weight: Any, *, max_norm: Any = None, sparse: bool = False, **options: Any) -> Bound:
    _require(max_norm is None, "with max_norm")
    return replace(_bound(input, weight, **options), features={1: 1})


def _embedding_bag(input: Any, weight: Any, **options: Any) -> Bound:
    _require(options.get("max_norm") is None and not options.get("scale_grad_by_freq"), "with these options")
    used: dict[str, Any] = {name: options.get(name) for name in ("mode", "per_sample_weights", "padding_idx")}
    bound = _bound(input, weight, **used)
    return bound if used["per_sample_weights"] is not None else replace(bound, features={1: 1})


def _linear(input: Any, weight: Any, bias: Any = None) -> Bound:
    is_usual = weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
    return replace(_bound(input, weight, bias=bias), features={1: 0, "bias": 0} if is_usual else {})


def _matmul(input: Any, other: Any) -> Bound:
    return Bound((input, other), features={1: 1} if other.dim() == 2 and not other.is_nested else {})


def _values(x: Any) -> Bound:
    is_last_regular = torch_private.jagged_parts(x).ragged_dim < x.dim() - 1
    return Bound((x,), divisible=False, features={0: -1} if is_last_regular else {})


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, **train: bool) -> Bound:
    return _bound(input, p, train.get("train", training))


def _joined(tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Bound:
    dim = dim if axis is None else axis
    return _bound(list(tensors), dim, divisible=dim != 0 and all(map(torch_private.is_jagged, tensors)))


def _split(input: Any, *args: Any, dim: int = 0, **size: Any) -> Bound:
    size_or_count, dim = (*args, *size.values(), dim)[:2]
    return _bound(input, size_or_count, dim, divisible=_avoids_batch_dim(input, dim))


def _along_dim(input: Any, dim: int, *args: Any, **kwargs: Any) -> Bound:
    return _bound(input, dim, *args, divisible=dim != 0 and dim != -input.dim(), **kwargs)


def _shaped(input: Any, *sizes: Any, **named: Any) -> Bound:
    wanted = _sizes([*sizes, *named.values()], RAGGED)
    _require(all(isinstance(size, int | str) for size in wanted), "for a view as another dtype")
    return _bound(input, [-1 if wanted[0] == input.size(0) else wanted[0], *wanted[1:]])


def _shaped_as(input: Any, other: Any) -> Bound:
    return _shaped(input, other.shape)


def _to_padded(input: Any, padding: float, output_size: Any = None) -> Bound:
    if output_size is not None:
        return _bound(input, padding, list(output_size), divisible=False)

    def width(result: torch.Tensor) -> dict[str, Any]:
        """Have the reference pad as wide as the op did, since any width that holds every row is right."""
        parts = torch_private.jagged_parts(input)
        longest = int((parts.offsets.diff() if parts.lengths is None else parts.lengths).max())
        size = [len(result), *parts.values.shape]
        size[parts.ragged_dim] = result.shape[parts.ragged_dim]
        return {"output_size": size} if size[parts.ragged_dim] > longest else {}

    return Bound((input, padding), following=width)


def _indices(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_basic(index: tuple[Any, ...]) -> bool:
    return all(each is None or each is ... or type(each) in (int, slice) for each in index)


def _keeps_batch(index: tuple[Any, ...]) -> bool:
    return index[:1] in ((slice(None),), (...,))


def _getitem(x: Any, index: Any) -> Bound:
    _require(_is_basic(index := _indices(index)), "for an index of tensors")
    return _bound(x, index, divisible=_keeps_batch(index))


def _setitem(x: Any, index: Any, value: Any) -> Bound:
    if _is_basic(index := _indices(index)):
        return _bound(x, index, value, divisible=_keeps_batch(index))
    _require(all(type(each) is torch.Tensor and each.dtype != torch.bool for each in index), "for such an index")
    values = torch.as_tensor(value, dtype=x.dtype, device=x.device)
    return Bound((x, list(index), values), divisible=False, op="jagged.index_put")


def _copy(target: Any, src: Any = None, non_blocking: bool = False, other: Any = None) -> Bound:
    _require(torch_private.is_jagged(target), "for a dense target")
    return _bound(target, other if src is None else src)


def _converted(x: Any, *args: Any, **kwargs: Any) -> Bound:
    """Bind the arguments of `to` or `type_as`. A tensor among them is replaced by its device and dtype."""
    _require(torch_private.is_jagged(x), "for a dense tensor")
    if args and isinstance(args[0], torch.Tensor):
        return _bound(x, args[0].device, args[0].dtype)
    return Bound((x, *(each for each in args if not isinstance(each, bool))), kwargs | {"non_blocking": False})


def _from_list(ts: Any = None, dtype: Any = None, device: Any = None, layout: Any = None, **options: Any) -> Bound:
    tensors = options.get("tensor_list", ts)
    if isinstance(tensors, list | tuple):
        tensors = list(map(torch.as_tensor, tensors))
    return _bound(tensors, layout, dtype=dtype, device=device, divisible=False)


def _from_buffer(
    values: Any, offsets: Any = None, lengths: Any = None, jagged_dim: Any = None, *_: Any, **__: Any
) -> Bound:
    bound = _bound(values, offsets=offsets, lengths=lengths, jagged_dim=jagged_dim, divisible=False)
    return replace(bound, features={0: -1}) if (jagged_dim or 1) < values.dim() else bound


def _narrowed(tensor: Any, dim: int, start: Any, length: Any, layout: Any) -> Bound:
    return _bound(tensor, dim, start, length, layout=layout, divisible=False)


_LIST_ORDER = ("self", "tensors", "tensor1", "tensors1", "tensor2", "other", "exponent", "src", "scalar", "scalars")


def _lists(*args: Any, **kwargs: Any) -> Bound:
    """Bind the arguments of an op on lists. Operands that were given by keyword are moved to their positions."""
    named = [kwargs.pop(name) for name in (*_LIST_ORDER, "weight", "weights") if name in kwargs]
    listed = tuple(list(each) if isinstance(each, tuple) else each for each in (*args, *named))
    return Bound(listed, kwargs)


def _add_watch_only_op(name: str, reference: Function | None, like: str, **fields: Any) -> None:
    """Add an op that is checked only in watched programs. It is compared by the rules of the database's op `like`."""
    _OPS[f"jagged.{name}"] = _OPS[f"jagged.{like}"].having(name=f"jagged.{name}", reference=reference, **fields)


_add_watch_only_op("getitem", jagged_indexing.getitem, "select")
_add_watch_only_op("setitem", None, "copy", inplace_reference=jagged_indexing.setitem)
_add_watch_only_op("values", lambda x: x.buffer(), "values")  # a program gets the unused rows too
_add_watch_only_op("softmin", jagged_reductions.softmin, "softmax")

_ALIASES = {
    **{
        "absolute": "abs",
        "negative": "neg",
        "pos": "positive",
        "invert": "bitwise_not",
        "clip": "clamp",
        "fix": "trunc",
    },
    **{"multiply": "mul", "subtract": "sub", "divide": "div", "truediv": "div", "floordiv": "floor_divide"},
    **{"mod": "remainder", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "expit": "sigmoid"},
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne"},
    **{"psi": "digamma", "gammaln": "lgamma", "gammainc": "igamma", "gammaincc": "igammac"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_CASTS = ("float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool", "cpu", "cuda")


def _one_op(op: str, bind: Callable[..., Bound], *names: str, **fields: Any) -> dict[str, Spelling]:
    """Return a spelling of the jagged `op` for each of the function `names`, or else for the op's own name."""
    return dict.fromkeys(names or (op,), Spelling(f"jagged.{op}", bind, **fields))


def _ops_bound_by(bind: Callable[..., Bound], *ops: str, **fields: Any) -> dict[str, Spelling]:
    """Return a spelling for each of the jagged `ops`, under its own name. All of them have the same binder."""
    return {op: Spelling(f"jagged.{op}", bind, **fields) for op in ops}


_JAGGED: dict[str, Spelling] = {
    **{
        name.removeprefix("jagged."): Spelling(name, lift=pointwise)
        for name, op in _OPS.items()
        if name.startswith("jagged.") and op.pointwise
    },
    **_ops_bound_by(_reduction, "sum", "mean", "prod", "all", "any", "amax", "amin", "argmax", "argmin"),
    **_one_op("max", _max_or_min("jagged.maximum")),
    **_one_op("min", _max_or_min("jagged.minimum")),
    **_ops_bound_by(_softmax, "softmax", "log_softmax", "softmin"),
    **_one_op("layer_norm", _layer_norm),
    **_one_op("rms_norm", _rms_norm),
    **_one_op("native_layer_norm", _native_layer_norm),
    **_one_op("linear", _linear),
    **_one_op("matmul", _matmul),
    **_one_op("matmul", lambda other, input: _bound(input, other), "rmatmul"),
    **_one_op("bmm", lambda input, mat2: _bound(input, mat2)),
    **_one_op("scaled_dot_product_attention", _attention, quadratic=True),
    **_one_op("embedding", _embedding),
    **_one_op("embedding_bag", _embedding_bag),
    **_ops_bound_by(
        _indivisible, "convolution", "conv2d", "conv_transpose2d", "index_put", "unbind", "equal", "is_same_size"
    ),
    **_ops_bound_by(_dropout, "dropout", "native_dropout"),
    **_ops_bound_by(_as_given, "native_dropout_backward", "masked_select", "broadcast_tensors", "expand_as", "detach"),
    **_one_op("cat", _joined, "cat", "concat", "concatenate"),
    **_one_op("stack", _joined),
    **_ops_bound_by(_split, "chunk", "split", "split_with_sizes"),
    **_ops_bound_by(_along_dim, "select", "narrow", "slice", "squeeze", "unsqueeze", "unflatten"),
    **_one_op("transpose", _as_given, "transpose", "swapaxes", "swapdims"),
    **_one_op("permute", lambda input, *order, dims=None: _bound(input, dims or _sizes(order, None))),
    **_one_op("flatten", lambda input, start_dim=0, end_dim=-1: _bound(input, start_dim, end_dim)),
    **_ops_bound_by(_shaped, "view", "unsafe_view", "reshape", "expand", "broadcast_to"),
    **_one_op("reshape", _shaped_as, "view_as", "reshape_as"),
    **_one_op("values", _values, "values", "nested_get_values"),
    **_one_op("size", _indivisible, "numel", pick=itemgetter(1)),
    **_one_op("to_padded_tensor", _to_padded, "to_padded_tensor", "nested_to_padded_tensor"),
    **_one_op("getitem", _getitem),
    **_one_op("setitem", _setitem),
    **_one_op("where", _as_given, lift=pointwise),
    **_one_op("copy", _copy),
    **_one_op("to", _converted, "to", "type_as"),
    **_one_op("to", _as_given, *_CASTS, lift=each),
    **_one_op("clone", lambda input, *_, **__: _bound(input), "clone", "contiguous", "deepcopy", "pin_memory"),
    **_ops_bound_by(_as_given, "fill", "zero", "zeros_like", "ones_like", "full_like", lift=each),
    **_ops_bound_by(_as_given, "empty_like", "rand_like", "randn_like", "randint_like", lift=each),
    **_ops_bound_by(_indivisible, "new_zeros", "new_ones", "new_empty", lift=of_first),
}
# The functions of `torch.nested`. They take dense tensors, and a torch function mode doesn't see their calls.
CONSTRUCTORS = {
    "nested_tensor": Spelling("jagged.nested_tensor", _from_list),
    "as_nested_tensor": Spelling("jagged.as_nested_tensor", _from_list),
    "nested_tensor_from_jagged": Spelling("jagged.nested_tensor_from_jagged", _from_buffer),
    "narrow": Spelling("jagged.nested_narrow", _narrowed),
    "masked_select": Spelling("jagged.nested_masked_select", _indivisible),
}
_LISTS = {"amp_foreach_non_finite_check_and_unscale": Spelling("amp.unscale", _lists, takes_lists=True)} | {
    name.replace(".", "_"): Spelling(name, _lists, takes_lists=True)
    for name in _OPS
    if name.startswith(("foreach.", "fused."))
}


def op_named(name: str) -> Op | None:
    return _OPS.get(name)


@cache
def spelling_of(name: str) -> tuple[Spelling | None, bool]:
    """Return the spelling for a function's name, or None if it has none, and whether the name means in place.

    The name may be that of a method, an operator or an overload, such as `add_`, `__iadd__` or `mul_.Tensor`.
    """
    name = name.partition(".")[0]
    bare, is_operator = name.strip("_").removeprefix("special_"), name.startswith("__")
    in_place = name == "__setitem__" if is_operator else name.endswith("_")
    if name.startswith(LIST_PREFIXES):
        return _LISTS.get(bare), in_place
    if is_operator and bare not in _JAGGED and bare not in _ALIASES and bare[0] in "ri":
        bare, in_place = bare[1:], bare[0] == "i"
    return _JAGGED.get(_ALIASES.get(bare, bare)), in_place
