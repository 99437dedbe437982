"""The backend `cuda-host`, which tests PyTorch's foreach and fused CUDA kernels without a GPU.

A torch wheel ships the kernels' launcher and functors as headers. This backend compiles them for the CPU.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opdb.backends.cuda_host import build, headers, selection
from opdb.backends.cuda_host.calls import foreach, fused, unit_name
from opdb.backends.cuda_host.selection import CUDA_RELEASES
from opdb.backends.implements import stand_in
from opdb.backends.kernel import Kernel
from opdb.engine import registry
from opdb.model.op import Backend, Function, Op
from opdb.model.sample import Sample
from opdb.runtime.dtypes import DTYPES, FLOATS
from reference_impls import foreach as reference

NAME = "cuda-host"

_NUMBERS = tuple(name for name in DTYPES if name != "bool")
# The dtypes that each op's fast route takes; None is those of its routing.
_FOREACH: dict[str, tuple[str, ...] | None] = {
    **dict.fromkeys(("add", "mul", "div", "pow", "addcmul", "addcdiv", "lerp", "copy", "zero")),
    **dict.fromkeys(("sub", "neg"), _NUMBERS),
    **dict.fromkeys(("maximum", "minimum", "clamp_min", "clamp_max"), FLOATS),
}
_ONLY_IN_PLACE = ("foreach.copy", "foreach.zero")  # their functional forms are composites
_FUSED = {"adam": headers.ADAM, "adamw": headers.ADAM, "adagrad": headers.ADAGRAD}
# The samples that use up all blocks of a launch have 20 million elements. So below the full level only these families
# have them, one for each of the three launchers.
_FILL_BLOCKS = (("foreach.mul", "Scalar"), ("foreach.mul", "ScalarList"), ("fused.adagrad", "plain"))
# Whether addcmul and addcdiv overflow depends on the order of their operations. CUDA's dense ops multiply by the scalar
# last, unlike the CPU's, so the reference does that here too.
_PRODUCT_FIRST = {"addcmul": reference.scaled_last(torch.mul), "addcdiv": reference.scaled_last(torch.div)}


def _function(name: str, cuda: int, variant: str) -> Function:
    in_place = variant == "inplace"

    def foreach_kernel(*args: Any, **kwargs: Any) -> Any:
        return foreach(name, cuda, in_place, *args, **kwargs)

    def fused_kernel(*args: Any, **kwargs: Any) -> None:
        fused(name, cuda, *args, **kwargs)

    return fused_kernel if name.startswith("fused.") else foreach_kernel


def _prepare(op: str, dtype: str, tell: build.Tell) -> None:
    build.libraries([build.Unit(unit_name(op, DTYPES[dtype]), cuda) for cuda in CUDA_RELEASES], tell)


def _register(op: Op, dtypes: tuple[str, ...], *accepted: Callable[[Sample], bool]) -> None:
    variants = [each for each in op.variants if each == "inplace" or (each != "out" and op.name not in _ONLY_IN_PLACE)]
    kernels = tuple(
        Kernel(
            _function(op.name, cuda, variant),
            variant,
            devices=("cpu",),
            checks=("forward", "inplace", "fuzz"),
            tags=(f"cuda={cuda}",),
            without=(*selection.LAZY_VIEWS, *["sizes=block-limit"] * (cuda > 12)),
            accepts=lambda sample: any(accepts(sample) for accepts in accepted),
        )
        for variant in variants
        for cuda in CUDA_RELEASES
    )
    families = tuple(
        selection.for_host(family, fills_blocks=(op.name, family.name) in _FILL_BLOCKS)
        for family in op.families
        if not family.invalid
    )
    on_host = stand_in(replace(op, families=families, dtypes=dtypes), NAME, kernels)
    registry.register(
        on_host.having(owner=Backend(NAME, op), promised_dtypes=dtypes, prepare=partial(_prepare, op.name))
    )


def load() -> None:
    """Register a kernel for each op that the installed headers have. Nothing is compiled until a case needs it."""
    build.require_compiler()
    headers.stand_ins()
    for name, dtypes in _FOREACH.items():
        op = registry.get(f"foreach.{name}")
        if name in _PRODUCT_FIRST:
            op = replace(op, reference=_PRODUCT_FIRST[name], inplace_reference=None)
        accepted = [partial(selection.takes_fast_route, op)]
        if name.startswith("addc") and headers.defines(headers.FUNCTORS, "PointwiseOpScalar0dTensorFunctor"):
            accepted.append(partial(selection.has_zero_dim_factors, op))
        assert op.routing is not None
        _register(op, dtypes or op.routing.dtypes, *accepted)
    for name, header in _FUSED.items():
        if headers.find(header) is not None:
            mixed = [selection.has_bfloat16_state] * headers.defines(header, "FusedAdamMathFunctorMP")
            _register(registry.get(f"fused.{name}"), FLOATS, selection.is_flat, *mixed)
