"""The `torch._foreach_*` ops."""

from typing import Any

import numpy as np
import torch

from opdb.model import routing
from opdb.model.families import LARGE, Family
from opdb.model.op import Accuracy, Function, Op, Torch, after
from opdb.model.recipes import Values
from opdb.model.routing import Routing
from opdb.runtime.dtypes import FLOATS, INEXACT, REALS
from opdb.samples import foreach as samples
from opdb.samples.numbers import POSITIVE, UNIT
from reference_impls import foreach as reference
from reference_impls import with_numpy

EXACT, REDUCTION = Accuracy.EXACT, Accuracy.REDUCTION

ANY_DTYPE = Routing()
ADDS = Routing(unsettled=routing.mixes_float32_with_half)


def foreach(
    name: str,
    *families: Family,
    dense: str | Function | None = None,
    numpy: Function | None = None,
    lift: Function = reference.each,
    has_inplace: bool = True,
    **fields: Any,
) -> Op:
    """`dense` is the op for one tensor, or its name where that isn't `name`."""
    method = dense if isinstance(dense, str) else name
    op = Op(
        f"foreach.{name}",
        Torch(f"_foreach_{name}"),
        lift(dense if callable(dense) else getattr(torch, method)),
        families,
    ).having(
        inplace=Torch(f"_foreach_{name}_") if has_inplace else None,
        inplace_reference=lift(getattr(torch.Tensor, method + "_")) if has_inplace else None,
        out=Torch(f"ops.aten._foreach_{name}.{{overload_}}out"),
        numpy=numpy and lift(with_numpy.on_tensors(numpy)),
        pointwise=True,
        several_outputs=True,
        routing=Routing(INEXACT),
    )
    return op.having(**fields)


def unary(name: str, numpy: Function | None, domain: tuple[float, float] | None = None, **fields: Any) -> Op:
    return foreach(name, samples.unary(domain), samples.misuse(""), numpy=numpy, **fields)


def binary(name: str, numpy: Function, *, alpha: bool = False, tensor: bool = False, **fields: Any) -> Op:
    families = [samples.with_list(alpha=alpha), samples.with_scalar(), samples.with_scalar_list()]
    families += [samples.with_tensor(alpha=alpha)] * tensor
    return foreach(name, *families, samples.misuse(*(each.name for each in families)), numpy=numpy, **fields)


def minmax(name: str, numpy: Function, dense: str) -> Op:
    return binary(name, numpy, dense=dense, accuracy=EXACT, ties=True)


def pointwise(name: str, numpy: Function, *, divides: bool = False) -> Op:
    misuse = samples.misuse("Scalar", "ScalarList", "Tensor", lists=3)
    op = foreach(name, *samples.pointwise(divides=divides), misuse, numpy=numpy, lift=reference.each_with_value)
    combine = torch.div if divides else torch.mul
    return op.having(
        routing=Routing(INEXACT, unsettled=routing.has_zero_dim_factor),
        other_orders=(reference.scaled_last(combine), reference.scaled_last(combine, headroom=16)),
    )


def reduction(name: str, family: Family, overload: str, **fields: Any) -> Op:
    return foreach(name, family, samples.misuse(overload), has_inplace=False, pointwise=False, **fields)


foreach_unary_db = [
    unary("abs", np.abs, routing=Routing(REALS)),
    unary("neg", np.negative, accuracy=EXACT, routing=ANY_DTYPE),
    unary("sign", with_numpy.sign, accuracy=EXACT, ties=True),
    unary("ceil", np.ceil, accuracy=EXACT),
    unary("floor", np.floor, accuracy=EXACT),
    unary("round", np.round, accuracy=EXACT),
    unary("trunc", np.trunc, accuracy=EXACT),
    unary("frac", with_numpy.frac, accuracy=EXACT, ties=True),
    unary("reciprocal", with_numpy.reciprocal),
    unary("exp", np.exp),
    unary("expm1", np.expm1),
    unary("sigmoid", with_numpy.sigmoid),
    unary("erf", with_numpy.erf),
    unary("erfc", with_numpy.erfc),
    unary("sin", np.sin),
    unary("cos", np.cos),
    unary("tan", np.tan),
    unary("atan", np.arctan),
    unary("sinh", np.sinh),
    unary("cosh", np.cosh),
    unary("tanh", np.tanh),
    foreach(
        "zero",
        samples.unary(None),
        samples.misuse(""),
        dense=reference.zero,
        accuracy=EXACT,
        call=Torch("ops.aten._foreach_zero.default"),
        routing=ANY_DTYPE,
    ),
    unary("asin", np.arcsin, UNIT),
    unary("acos", np.arccos, UNIT),
    unary("sqrt", np.sqrt, POSITIVE),
    unary("rsqrt", with_numpy.rsqrt, POSITIVE),
    unary("log", np.log, POSITIVE),
    unary("log2", np.log2, POSITIVE),
    unary("log10", np.log10, POSITIVE),
    unary("log1p", np.log1p, POSITIVE),
    unary("lgamma", None, POSITIVE),
    foreach(
        "clone",
        samples.clone,
        samples.misuse(""),
        has_inplace=False,
        accuracy=EXACT,
        routing=Routing(unsettled=routing.changes_memory_format),
        defaults=after(1, memory_format=None),
    ),
]

foreach_binary_db = [
    binary("add", with_numpy.add, alpha=True, tensor=True, routing=ADDS),
    binary("sub", with_numpy.sub, alpha=True, routing=ADDS),
    binary("mul", np.multiply, tensor=True, routing=Routing(reads_cpu_scalar=True)),
    binary("div", np.true_divide, tensor=True, routing=Routing(INEXACT, reads_cpu_scalar=True)),
    foreach(
        "pow",
        samples.with_list(values=samples.BASES, other=Values("ordinary", (-2, 3))),
        samples.with_scalar(samples.EXPONENTS, samples.BASES),
        samples.with_scalar_list(samples.EXPONENTS, samples.BASES),
        samples.scalar_first,
        samples.misuse("List", "Scalar", "ScalarList"),
        routing=Routing(INEXACT, unsettled=routing.raises_scalar_to_integers),
    ),
    foreach(
        "copy",
        samples.copy,
        samples.misuse("", lists=2),
        dense=reference.copy,
        call=Torch("ops.aten._foreach_copy.default"),
        routing=Routing(converts=True),
        accuracy=EXACT,
    ),
    foreach(
        "mm",
        samples.matrices,
        samples.misuse("", lists=2),
        numpy=np.matmul,
        has_inplace=False,
        out=None,
        pointwise=False,
        routing=None,
        accuracy=Accuracy.MATMUL,
        autocast="either",
    ),
]

foreach_minmax_db = [
    minmax("clamp_min", np.maximum, "clamp_min"),
    minmax("clamp_max", np.minimum, "clamp_max"),
    minmax("maximum", np.maximum, "clamp_min"),
    minmax("minimum", np.minimum, "clamp_max"),
]

foreach_pointwise_db = [
    pointwise("addcmul", with_numpy.addcmul),
    pointwise("addcdiv", with_numpy.addcdiv, divides=True),
    foreach(
        "lerp",
        samples.lerp_list,
        samples.lerp_scalar,
        samples.lerp_scalar_list,
        samples.misuse("List", "Scalar", "ScalarList", lists=2),
    ),
]

foreach_reduce_db = [
    reduction(
        "norm",
        samples.norm(),
        "Scalar",
        dense=reference.norm,
        numpy=with_numpy.norm,
        accuracy=REDUCTION,
        routing=Routing(FLOATS, orders=(1, 2, np.inf), unsettled=routing.counts_nonzeros),
        defaults=after(1, ord=2, dtype=None),
    ),
    reduction(
        "powsum",
        samples.norm(finite_orders=True),
        "Scalar",
        dense=reference.powsum,
        accuracy=REDUCTION,
        routing=Routing(FLOATS, orders=(1, 2)),
        defaults=after(1, ord=2, dtype=None),
    ),
    reduction("max", samples.reduced, "", numpy=np.max, accuracy=EXACT, ties=True, routing=ANY_DTYPE),
]

_KEYWORD_ONLY = {"addcmul": (3, "value"), "addcdiv": (3, "value"), "norm": (1, "ord"), "copy": (2, "non_blocking")}


def public_foreach(private: list[Op]) -> list[Op]:
    """`torch.foreach`, where torch has it. It forwards to the ops above, so its arguments are what is left to check."""
    ops = []
    for op in private:
        name = op.name.removeprefix("foreach.")
        call, inplace = (
            each if each.exists() else None for each in map(Torch, (f"foreach.{name}", f"foreach.{name}_"))
        )
        if call or inplace:
            moved = _KEYWORD_ONLY.get(name)
            families = tuple(samples.with_keyword(each, *moved) if moved else each for each in op.families)
            fields: dict[str, Any] = {"call": call, "inplace": inplace, "out": None, "families": families}
            fields["accepts"] = lambda sample: LARGE not in sample.traits
            unchecked = ("backward", "meta", "compile", "path", "conditions", "sharded", "fuzz")
            ops.append(
                op.having(
                    name=f"torch_foreach.{name}",
                    light=True,
                    dtypes=("float32",),
                    without_checks=unchecked,
                    **fields,
                )
            )
    return ops
