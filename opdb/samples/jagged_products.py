"""Sample families for linear, matmul and bmm on jagged tensors."""

from dataclasses import replace
from typing import Any

from opdb.model.families import (
    ONCE,
    RARE,
    SPECIAL,
    Axis,
    Family,
    Picks,
    axis,
    family,
    fragile,
    invalid,
    option,
    require,
)
from opdb.model.recipes import ORDINARY, Call, Dense, Jagged, Shape, Values, call
from opdb.runtime.dtypes import INTEGRAL
from opdb.samples.jagged import CACHES, LAYOUTS, LENGTHS, SHAPES, jagged, jagged_axes, ragged, small_jagged
from opdb.samples.numbers import DRIFTING, VALUES

# Terms of one sign expose an accumulator that is too narrow. Big integers expose a conversion to floats.
PRODUCT_VALUES = VALUES.only("ordinary", "negative", "nan", "inf").plus(
    option("big", ..., SPECIAL, dtypes=INTEGRAL[1:]), *DRIFTING
)
# Each row costs a whole product, so the longest batches are left to cheaper ops.
MODEST_LENGTHS = LENGTHS.without("huge-batch", "longest-512", "longest-513", "longest-1024", "longest-1025").once(
    "around-64", "single-rows", "empty-first", "empty-last"
)
FEW_CACHES = CACHES.once("max", "min")
# The layouts for families that choose the ragged dim themselves, through `ragged_in`.
BUFFER_LAYOUTS = LAYOUTS.only("contiguous", "holes", "lengths", "offset-start", "ragged-inner", "strided")
DENSE_LAYOUTS = axis("dense", "contiguous", "transposed", "strided", fragile("expanded"))


def ragged_in(
    p: Picks, regular: Shape, ragged_dim: int, lengths: tuple[int, ...] | None = None, **fields: Any
) -> Jagged:
    """Return an operand that is ragged in `ragged_dim`, for a pick of `BUFFER_LAYOUTS`.

    Unless the pick is "ragged-inner" or "strided", its rows are outermost in memory, as after a transpose.
    """
    require(ragged_dim > 1 or p.layout != "ragged-inner")
    usual = "transposed" if ragged_dim > 1 else "contiguous"
    layout = {"strided": "strided", "ragged-inner": "contiguous"}.get(p.layout, usual)
    return Jagged(ragged(p, lengths), regular, ragged_dim, layout, view=p.make == "view", **fields)


def _factor_values(p: Picks) -> Values:
    """Return the second factor's values. With NaN or infinity in both, hardly any of the product would be finite."""
    return ORDINARY if p.values in ("nan", "inf") else Values()


@family(
    "linear",
    *jagged_axes(
        lengths=MODEST_LENGTHS,
        shapes=SHAPES.without("2d").once("unit-4d", "5d"),
        layouts=LAYOUTS.only("contiguous", "offset-start", "strided", "holes", "transposed").once(
            "holes", "transposed"
        ),
        caches=FEW_CACHES,
    ),
    PRODUCT_VALUES,
    axis("features", 5, 16, "same", fragile("1", 1), option("vector", ..., ONCE), option("67", 67, ONCE, RARE)),
    axis("bias", "absent", "present", "strided", key=True),
    DENSE_LAYOUTS,
)
def linear(p: Picks) -> Call:
    operand = jagged(p)
    require(operand.ragged_dim < operand.ndim - 1)
    width = operand.regular[-1]
    features = {"same": (width,), "vector": ()}.get(p.features, (p.features,))
    weight = Dense((*features, width), layout=p.dense, values=_factor_values(p))
    if p.bias == "absent":
        return call(operand, weight)
    require(features)
    bias = Dense(features, layout="strided" if p.bias == "strided" else "contiguous", values=ORDINARY)
    return call(operand, weight, bias)


BAD_LINEAR = invalid(
    "invalid",
    {
        "other-width": call(small_jagged(), Dense((5, 3))),
        "bias-other-width": call(small_jagged(), Dense((5, 4)), Dense((4,))),
        "bias-like-the-buffer": call(small_jagged(), Dense((5, 4)), Dense((6, 5))),
        "other-dtype": call(small_jagged(), Dense((5, 4), "float64")),
        "ragged-width": call(small_jagged(()), Dense((5, 6))),
    },
)

# A form spells the dims of both operands. B is the batch, j the ragged dim and H the heads, and an M x K matrix is
# multiplied by a K x N one.
_BATCHED_FORMS = axis("form", "BjK@BKN", fragile("BMK@BKj"), fragile("BMj@BjN"), key=True)
_RARER_FORMS = (
    *("BjMK@KN", "BHjK@KN", "MK@BHKj", "MK@BHjKN", "BHMK@BHKj", "BHjMK@BHjKN"),
    *("BjK@1KN", "BHjK@B1KN", "BjMK@B1KN", "BjHMK@Bj1KN", "1MK@BKj"),  # broadcast
    *("BjK@K", "K@BKj", "BHjK@HKN", "MK@BjKN", "BHMj@BHjN"),  # refused by PyTorch
)
_FORMS = axis(
    "form",
    *("BjK@KN", "BjK@BKN", "MK@BKj", "BMK@BKj", "BMj@BjN", "BjMK@BjKN"),
    fragile("BHjK@BHKN"),
    *(option(form, ..., ONCE) for form in _RARER_FORMS),
    key=True,
)
# The sizes M, K and N.
_SIZES = axis(
    "sizes",
    option("small", (3, 6, 4)),
    option("aligned", (8, 16, 8)),
    fragile("coinciding", None),  # M = K = N = H = batch
    fragile("unit-inner", (3, 1, 4)),
    fragile("unit-outer", (1, 6, 1)),
    option("deep", (2, 261, 3), ONCE),
)


def _product(forms: Axis) -> Family:
    """Return a family of matrix products, whose operands have the dims that each of `forms` spells."""
    axes = jagged_axes(lengths=MODEST_LENGTHS, shapes=None, layouts=BUFFER_LAYOUTS.once("lengths"), caches=FEW_CACHES)

    @family("product", *axes, replace(PRODUCT_VALUES, key=False), forms, _SIZES, DENSE_LAYOUTS)
    def make(p: Picks) -> Call:
        batch = len(p.lengths)
        require(p.sizes or (batch <= 8 and max(p.lengths) < 10))
        sizes = {"B": batch, "1": 1, "H": 2 if p.sizes else batch} | dict(
            zip("MKN", p.sizes or [batch] * 3, strict=True)
        )

        def operand(dims: str) -> Dense | Jagged:
            if "j" not in dims:
                return Dense(tuple(sizes[dim] for dim in dims), layout=p.dense)
            return ragged_in(p, tuple(sizes[dim] for dim in dims[1:] if dim != "j"), dims.index("j"))

        left, right = p.form.split("@")
        dense = next((dims for dims in (left, right) if "j" not in dims), None)
        labels = {
            "dense-batch": dense is not None and len(left) == len(right),
            "dense-matrix": dense is not None and len(dense) == 2,
            "dense-left": "j" not in left,
            "sums-ragged": left.endswith("j"),
        }
        operands = [operand(left), operand(right)]
        second = 0 if "j" not in left else 1
        operands[second] = replace(operands[second], values=_factor_values(p))
        return Call(tuple(operands), labels=tuple(name for name, on in labels.items() if on))

    return make


matmul, bmm = _product(_FORMS), _product(_BATCHED_FORMS)

_COLUMNS = small_jagged(ragged_dim=2, layout="transposed")
_NO_PRODUCT = {
    "other-width": call(small_jagged(), Dense((3, 5, 2))),
    "other-batch": call(small_jagged(), Dense((2, 4, 2))),
    "other-dtype": call(small_jagged(), Dense((3, 4, 2), "float64")),
    "other-raggedness": call(_COLUMNS, small_jagged(lengths=(1, 3, 2))),
    "two-ragged-dims": call(small_jagged(), _COLUMNS),
    "as-long-as-the-longest": call(_COLUMNS, Dense((3, 3, 2))),
    "as-long-as-the-buffer": call(Dense((3, 2, 6)), small_jagged()),
}
BAD_MATMUL = invalid(
    "invalid",
    {
        **_NO_PRODUCT,
        "matrix-other-width": call(small_jagged(), Dense((5, 2))),
        "matrix-like-the-buffer": call(_COLUMNS, Dense((6, 2))),
        "left-matrix-like-the-buffer": call(Dense((2, 6)), small_jagged()),
        "rows-other-raggedness": call(small_jagged((2, 4)), small_jagged((4, 2), (1, 3, 2))),
        "ragged-inner-dim": call(Dense((2, 6)), small_jagged((2, 4), ragged_dim=2, layout="transposed")),
    },
)
BAD_BMM = invalid(
    "invalid",
    {
        **_NO_PRODUCT,
        "matrix": call(small_jagged(), Dense((4, 2))),
        "four-dims": call(small_jagged((2, 4)), small_jagged((4, 2))),
        "broadcast-batch": call(small_jagged(), Dense((1, 4, 2))),
    },
)
