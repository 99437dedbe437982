"""The fused optimizer kernels, and AMP's unscaling of gradients."""

from functools import partial

from opdb.model.families import Family
from opdb.model.op import NO_GRADIENT, Function, Op, Torch, after
from opdb.runtime.dtypes import FLOATS
from opdb.samples import fused as samples
from reference_impls import fused as reference


def in_place(name: str, function: str, expected: Function, written: int, *families: Family) -> Op:
    """An op that writes its first so many arguments, and returns nothing."""
    return Op(name, None, None, families).having(
        inplace=Torch(function),
        inplace_reference=expected,
        mutates=tuple(range(written)),
        dtypes=FLOATS,
        without_checks=NO_GRADIENT,
        costs={"inplace": 9, "compile": 0.3},
    )


def fused(name: str, expected: Function, written: int, *families: Family) -> Op:
    op = in_place(f"fused.{name}", f"_fused_{name}_", expected, written, *families, samples.misuse(families[0]))
    return op.having(defaults=after(written + 1, grad_scale=None, found_inf=None))


fused_db = [
    fused("adam", reference.adam, 5, *samples.adam(boundaries=True)),
    # One line of arithmetic apart, it is Adam's kernel.
    fused("adamw", partial(reference.adam, decoupled=True), 5, *samples.adam(boundaries=False)).having(light=True),
    fused("sgd", reference.sgd, 3, samples.sgd, samples.momentum),
    fused("adagrad", reference.adagrad, 3, samples.adagrad),
]

_unscale = in_place(
    "amp.unscale",
    "_amp_foreach_non_finite_check_and_unscale_",
    reference.unscale,
    2,
    samples.unscale,
    samples.lone_nonfinite,
    samples.unscale_misuse,
)
amp_db = [_unscale.having(counts=lambda written: [written[1]])]  # found_inf
