"""Pointwise ops on jagged tensors. PyTorch sends nearly all of them down one fallback."""

from typing import Any

import numpy as np

from opdb.model.families import Axis, Family
from opdb.model.op import NO_GRADIENT, Accuracy, Function, Op, Torch, after
from opdb.model.recipes import Values, call
from opdb.ops.jagged_shapes import returns_its_input
from opdb.runtime.dtypes import FLOATS
from opdb.samples import jagged_pointwise as samples
from opdb.samples.jagged_pointwise import NO_ARGUMENTS, Domain, arguments
from opdb.samples.numbers import ABOVE_ONE, POSITIVE, PROBABILITY, SCALARS, UNIT
from reference_impls import with_numpy
from reference_impls.jagged_pointwise import pointwise

EXACT = Accuracy.EXACT


def jagged(path: str, *families: Family, numpy: Function | None = None, **fields: Any) -> Op:
    """`path` is where the function is under `torch`. Its in-place method, if it has one, is the in-place variant."""
    name = path.rpartition(".")[2].strip("_")
    spellings = [f"Tensor.{name}_", f"{path}_", f"Tensor.__i{name}__", *[f"ops.aten.{name}_"] * ("functional" in path)]
    inplace = next(filter(Torch.exists, map(Torch, spellings)), None)
    op = Op(
        f"jagged.{name}", Torch(path), pointwise(Torch(path).resolve()) if Torch(path).exists() else None, families
    ).having(
        inplace=inplace,
        inplace_reference=inplace and pointwise(inplace.resolve()),
        numpy=numpy and pointwise(with_numpy.on_tensors(numpy)),
        pointwise=True,
        light=True,
    )
    return op.having(**fields)


def unary(
    path: str, numpy: Function | None = None, domain: Domain = None, rest: Axis = NO_ARGUMENTS, **fields: Any
) -> Op:
    return jagged(path, samples.unary(domain, rest), numpy=numpy, **fields)


def binary(
    path: str,
    numpy: Function | None = None,
    left: Values = Values(),
    right: Values = Values(),
    rest: Axis = NO_ARGUMENTS,
    scalars: Axis | None = SCALARS,
    left_scalars: Axis | None = None,
    **fields: Any,
) -> Op:
    families = [*samples.binary(left, right, rest, scalars), samples.MISMATCHED]
    if left_scalars is not None:
        families.append(samples.scalar_first(right, left_scalars))
    return jagged(path, *families, numpy=numpy, **fields)


def activation(name: str, rest: Axis = NO_ARGUMENTS, **fields: Any) -> Op:
    return unary(f"nn.functional.{name}", rest=rest, **{"dtypes": FLOATS, **fields})


def special(name: str, domain: Domain = None, **fields: Any) -> Op:
    """They share the fallback with everything above, and most have no kernel in other dtypes."""
    promised = ("int32", "float32", "float64")  # only some take bfloat16
    dtypes = ("int32", "bfloat16", "float32", "float64")
    return unary(f"special.{name}", domain=domain, dtypes=dtypes, promised_dtypes=promised, **fields)


def predicate(path: str, numpy: Function | None = None) -> Op:
    return unary(path, numpy, accuracy=EXACT, without_checks=NO_GRADIENT)


def comparison(path: str, numpy: Function, **fields: Any) -> Op:
    return binary(path, numpy, accuracy=EXACT, without_checks=NO_GRADIENT, **fields)


def bitwise(path: str, numpy: Function | None, **fields: Any) -> Op:
    return binary(path, numpy, accuracy=EXACT, without_checks=NO_GRADIENT, lead_dtype="int32", **fields)


def shift(path: str, numpy: Function, **fields: Any) -> Op:
    return bitwise(path, numpy, right=_SHIFTS, scalars=_SMALL_INTS, **fields)


def polynomial(name: str) -> Op:
    degrees = Values("ordinary", literal=(0, 1, 2, 3, 5))
    return binary(
        f"special.{name}",
        left=Values("ordinary", UNIT),
        right=degrees,
        scalars=_SMALL_INTS,
        left_scalars=SCALARS.only("fitting", "zero", "one"),
        dtypes=("float32", "float64"),
        without_checks=NO_GRADIENT,
    )


_ALPHA = arguments(none=call(), alpha=call(alpha=3))
_DIVISOR = Values(divisor=True)
_SHIFTS = Values("ordinary", (0, 6))
_SMALL_INTS = SCALARS.only("int", "zero", "one")
_BASES = Values(domain=(0.25, 3))
_EXPONENTS = Values("ordinary", (-2, 3))
_REAL_SCALARS = SCALARS.without("complex")
_ABOVE_ONE_SCALARS = SCALARS.only("fitting", "int")
_LAMBDA = arguments(none=call(), lambd=call(1.25))
_LIMITS = arguments(none=call(), limits=call(-0.5, 2.0))

jagged_unary_db = [
    unary("sin", np.sin, light=False),
    unary("neg", np.negative, accuracy=EXACT),
    unary("abs", np.abs),
    unary("positive", np.positive, accuracy=EXACT, aliasing="either", documented=returns_its_input()),
    unary("sign", with_numpy.sign, accuracy=EXACT, ties=True),
    unary("sgn", ties=True),
    unary("ceil", np.ceil, accuracy=EXACT),
    unary("floor", np.floor, accuracy=EXACT),
    unary("trunc", np.trunc, accuracy=EXACT),
    unary("frac", with_numpy.frac, accuracy=EXACT, ties=True),
    unary("square", np.square),
    unary("reciprocal", with_numpy.reciprocal),
    unary("exp", np.exp),
    unary("exp2", np.exp2),
    unary("expm1", np.expm1),
    unary("sigmoid", with_numpy.sigmoid),
    unary("erf", with_numpy.erf),
    unary("erfc", with_numpy.erfc),
    unary("cos", np.cos),
    unary("tan", np.tan),
    unary("atan", np.arctan),
    unary("sinh", np.sinh),
    unary("cosh", np.cosh),
    unary("tanh", np.tanh),
    unary("asinh", np.arcsinh),
    unary("sinc"),
    unary("i0"),
    unary("angle"),
    unary("conj_physical", np.conj, accuracy=EXACT, aliasing="either", documented=returns_its_input(without="complex")),
    unary("deg2rad", np.deg2rad),
    unary("rad2deg", np.rad2deg),
    unary("relu", accuracy=EXACT, ties=True),
    unary("bitwise_not", accuracy=EXACT, without_checks=NO_GRADIENT, lead_dtype="int32"),
    predicate("logical_not", np.logical_not),
    predicate("isnan", np.isnan),
    predicate("isinf", np.isinf),
    predicate("isfinite", np.isfinite),
    predicate("isposinf", np.isposinf),
    predicate("isneginf", np.isneginf),
    predicate("isreal", np.isreal),
    predicate("signbit", np.signbit),
    unary("frexp", accuracy=EXACT),
    unary(
        "round", rest=arguments(none=call(), decimals=call(decimals=1)), accuracy=EXACT, defaults=after(1, decimals=0)
    ),
    unary(
        "nan_to_num",
        rest=arguments(none=call(), nan=call(2.0), all=call(nan=-1.0, posinf=7.0, neginf=-9.0)),
        accuracy=EXACT,
        defaults=after(1, nan=0.0, posinf=None, neginf=None),
    ),
    unary("asin", np.arcsin, UNIT),
    unary("acos", np.arccos, UNIT),
    unary("atanh", np.arctanh, UNIT),
    unary("erfinv", domain=UNIT),
    unary("acosh", np.arccosh, ABOVE_ONE),
    unary("sqrt", np.sqrt, POSITIVE),
    unary("rsqrt", with_numpy.rsqrt, POSITIVE),
    unary("log", np.log, POSITIVE),
    unary("log2", np.log2, POSITIVE),
    unary("log10", np.log10, POSITIVE),
    unary("log1p", np.log1p, POSITIVE),
    unary("lgamma", domain=POSITIVE),
    unary("digamma", domain=POSITIVE),
    unary("Tensor.polygamma", domain=POSITIVE, rest=arguments(first=call(1), third=call(3))),
    unary("logit", domain=PROBABILITY, rest=arguments(none=call(), eps=call(0.25)), defaults=after(1, eps=None)),
    activation("silu"),
    activation("mish"),
    activation("selu"),
    activation("relu6", ties=True),
    activation("hardsigmoid"),
    activation("softsign"),
    activation("tanhshrink"),
    activation("gelu", arguments(none=call(), tanh=call(approximate="tanh")), defaults=after(1, approximate="none")),
    activation("elu", arguments(none=call(), alpha=call(0.6))),
    activation("celu", arguments(none=call(), alpha=call(0.6))),
    activation("leaky_relu", arguments(none=call(), slope=call(0.3))),
    activation("softplus", arguments(none=call(), both=call(2.0, 3.0))),
    activation("threshold", arguments(both=call(0.5, -7.0))),
    activation("hardtanh", _LIMITS, ties=True),
    activation("hardshrink", _LAMBDA),
    activation("softshrink", _LAMBDA),
    *(special(name) for name in ("i0e", "i1", "i1e", "erfcx", "ndtr", "log_ndtr")),
    *(special(name, without_checks=NO_GRADIENT) for name in ("airy_ai", "spherical_bessel_j0")),
    *(special(f"bessel_{kind}", POSITIVE, without_checks=NO_GRADIENT) for kind in ("j0", "j1", "y0", "y1")),
    *(special(f"modified_bessel_{kind}", POSITIVE, without_checks=NO_GRADIENT) for kind in ("i0", "i1", "k0", "k1")),
    *(special(f"scaled_modified_bessel_{kind}", POSITIVE, without_checks=NO_GRADIENT) for kind in ("k0", "k1")),
    special("entr", POSITIVE),
    special("ndtri", PROBABILITY),
    unary("mvlgamma", domain=ABOVE_ONE, rest=arguments(two=call(2)), dtypes=FLOATS),
]

jagged_binary_db = [
    binary("add", with_numpy.add, rest=_ALPHA, defaults=after(2, alpha=1), light=False),
    binary("sub", with_numpy.sub, rest=_ALPHA, defaults=after(2, alpha=1)),
    binary("rsub", rest=_ALPHA, defaults=after(2, alpha=1)),
    binary("mul", np.multiply, light=False),
    binary("true_divide", np.true_divide),
    binary(
        "div",
        right=_DIVISOR,
        rest=arguments(none=call(), floor=call(rounding_mode="floor"), trunc=call(rounding_mode="trunc")),
        defaults=after(2, rounding_mode=None),
    ),
    binary("floor_divide", right=_DIVISOR, without_checks=NO_GRADIENT),
    binary("fmod", right=_DIVISOR),
    binary("remainder", right=_DIVISOR, left_scalars=_REAL_SCALARS),
    binary("pow", left=_BASES, right=_EXPONENTS, left_scalars=SCALARS),
    binary("float_power", left=_BASES, right=_EXPONENTS, left_scalars=SCALARS),
    binary("atan2", np.arctan2, scalars=None),
    binary("hypot", np.hypot, scalars=None),
    binary("logaddexp", np.logaddexp, scalars=None),
    binary("logaddexp2", np.logaddexp2, scalars=None),
    binary("nextafter", scalars=None, accuracy=EXACT, without_checks=NO_GRADIENT),
    binary("heaviside", scalars=None, accuracy=EXACT, without_checks=NO_GRADIENT),
    binary("copysign", scalars=_REAL_SCALARS, accuracy=EXACT),
    binary("ldexp", right=_SHIFTS, scalars=None),
    binary("xlogy", right=Values(domain=POSITIVE), scalars=_REAL_SCALARS, left_scalars=_REAL_SCALARS),
    binary("special.xlog1py", right=Values(domain=POSITIVE), scalars=_REAL_SCALARS, left_scalars=_REAL_SCALARS),
    binary(
        "igamma", left=Values("ordinary", POSITIVE), right=Values("ordinary", POSITIVE), scalars=None, dtypes=FLOATS
    ),
    binary(
        "igammac", left=Values("ordinary", POSITIVE), right=Values("ordinary", POSITIVE), scalars=None, dtypes=FLOATS
    ),
    binary(
        "special.zeta",
        left=Values("ordinary", ABOVE_ONE),
        right=Values("ordinary", POSITIVE),
        scalars=_ABOVE_ONE_SCALARS,
        left_scalars=_ABOVE_ONE_SCALARS,
        dtypes=FLOATS,
        promised_dtypes=("float32", "float64"),
    ),
    binary("maximum", np.maximum, scalars=None, accuracy=EXACT, ties=True),
    binary("minimum", np.minimum, scalars=None, accuracy=EXACT, ties=True),
    binary("fmax", np.fmax, scalars=None, accuracy=EXACT, ties=True),
    binary("fmin", np.fmin, scalars=None, accuracy=EXACT, ties=True),
    binary("clamp_min", np.maximum, accuracy=EXACT, ties=True),
    binary("clamp_max", np.minimum, accuracy=EXACT, ties=True),
    comparison("eq", np.equal),
    comparison("ne", np.not_equal),
    comparison("lt", np.less),
    comparison("le", np.less_equal),
    comparison("gt", np.greater),
    comparison("ge", np.greater_equal),
    comparison("logical_and", np.logical_and, scalars=None),
    comparison("logical_or", np.logical_or, scalars=None),
    comparison("logical_xor", np.logical_xor, scalars=None),
    bitwise("bitwise_and", np.bitwise_and, left_scalars=SCALARS),
    bitwise("bitwise_or", np.bitwise_or, left_scalars=SCALARS),
    bitwise("bitwise_xor", np.bitwise_xor, left_scalars=SCALARS),
    shift("bitwise_left_shift", np.left_shift, left_scalars=_SMALL_INTS),
    shift("bitwise_right_shift", np.right_shift, left_scalars=_SMALL_INTS),
    shift("Tensor.__lshift__", np.left_shift),
    shift("Tensor.__rshift__", np.right_shift),
    bitwise("gcd", None, scalars=None),
    bitwise("lcm", None, scalars=None),
    *(polynomial(f"{shifted}chebyshev_polynomial_{kind}") for shifted in ("", "shifted_") for kind in "tuvw"),
    *map(
        polynomial, ("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p")
    ),
    jagged(
        "clamp",
        samples.clamp,
        accuracy=EXACT,
        ties=True,
        light=False,
        costs={"compile": 2},
        defaults=after(1, min=None, max=None),
    ),
    jagged("lerp", samples.ternary(Values("ordinary", (-0.5, 1.5)))),
    jagged("addcmul", samples.ternary(keyword="value"), defaults=after(3, value=1)),
    jagged("addcdiv", samples.ternary(keyword="value"), defaults=after(3, value=1)),
    jagged("masked_fill", samples.masked_fill, accuracy=EXACT),
]
