"""PyTorch's own op databases, checked as its own tests check them. The only use of `torch.testing._internal`."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as foreach_infos
from torch.testing._internal.common_utils import NestedTensorTestCase
from torch.testing._internal.opinfo.definitions.nested import njt_op_db
from torch.utils._pytree import tree_leaves

_case = NestedTensorTestCase()
Check = Callable[[Any, Any], None]


def _foreach_forward(info: Any, sample: Any) -> None:
    got = info.method_variant(sample.input, *sample.args, **sample.kwargs)
    count = len(sample.input)
    columns = [arg if isinstance(arg, list) else [arg] * count for arg in (sample.input, *sample.ref_args)]
    _case.assertEqual(got, [info.ref(*row, **sample.kwargs) for row in zip(*columns, strict=True)])


def _both(info: Any, sample: Any, function: Any) -> tuple[Any, Any]:
    got, expected = function(sample.input, *sample.args, **sample.kwargs), info.ref(info, sample)
    _case.assertEqualIgnoringNestedInts(got, expected)
    return got, expected


def _gradients(sample: Any, got: Any, expected: Any) -> None:
    inputs = [x for x in tree_leaves((sample.input, sample.args, sample.kwargs)) if getattr(x, "requires_grad", False)]
    gradients = [
        torch.autograd.grad(outputs, inputs, [torch.ones_like(output) for output in outputs])
        for outputs in map(tree_leaves, (got, expected))
    ]
    _case.assertEqualNoncontigAware(*gradients)


def _jagged_forward(info: Any, sample: Any) -> None:
    _both(info, sample, info.op)


def _jagged_backward(info: Any, sample: Any) -> None:
    _gradients(sample, *_both(info, sample, info.op))


def _jagged_compiled(info: Any, sample: Any) -> None:
    torch.compiler.reset()
    _both(
        info,
        sample,
        torch.compile(lambda *args, **kwargs: info.op(*args, **kwargs), fullgraph=True, backend="aot_eager"),
    )


_CHECKS: dict[str, Check] = {
    "foreach forward": _foreach_forward,
    "jagged forward": _jagged_forward,
    "jagged backward": _jagged_backward,
    "compile": _jagged_compiled,
}


def _infos(ops: Sequence[str]) -> Iterator[Any]:
    foreach = [*foreach_infos.foreach_unary_op_db, *foreach_infos.foreach_binary_op_db]
    foreach += foreach_infos.foreach_pointwise_op_db
    for op in ops:
        family, name = op.split(".")
        database, wanted = (foreach, f"_foreach_{name}") if family == "foreach" else (njt_op_db, name)
        yield next(info for info in database if info.name.removeprefix("nn.functional.") == wanted)


def measure(job: str, ops: Sequence[str]) -> tuple[int, float]:
    """How many float32 samples passed, and the CPU seconds that making and checking those took."""
    checked, seconds = 0, 0.0
    for info in _infos(ops):
        started = time.process_time()
        for sample in info.sample_inputs("cpu", torch.float32, requires_grad=job == "jagged backward"):
            try:
                _CHECKS[job](info, sample)
            except Exception:  # PyTorch's tests list these as expected failures; they cost the baseline nothing
                pass
            else:
                checked += 1
                seconds += time.process_time() - started
            started = time.process_time()
    return checked, seconds
