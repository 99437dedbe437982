"""Sample families for the sparse gradients that a backward pass leaves in two embedding tables."""

from dataclasses import replace

from opdb.model.families import Family, Picks, axis, family, option, require
from opdb.model.recipes import Call, Dense, TensorList, Values
from opdb.samples.fused import number
from opdb.samples.hyperparameters import FORMS

_TABLES = TensorList(((4, 3),) * 2, values=Values("ordinary", (16, 24)))
_UPSTREAM = Dense((4, 3), values=Values("ordinary", (0.5, 1.5)))
# How the loss uses the tables: see `loss_of` in the references.
_ALL_SPARSE = (
    *("apart", "same-indices", "summed", "unweighted", "used-twice", "only-padding"),
    *("bag-sum", "bag-mean", "bag-weighted"),
)
_SOURCES = axis("source", *_ALL_SPARSE, "beside-dense", "summed-with-dense", "tied", key=True)


@family("scaled", _SOURCES, axis("overflows", False, True, key=True))
def unscale(p: Picks) -> Call:
    return Call((p.source, _TABLES, _UPSTREAM), {"scale": 4.0, "overflows": p.overflows})


@family("clip", _SOURCES, axis("by", "given-norm", "norm", "value", key=True), axis("foreach", True, False))
def clip(p: Picks) -> Call:
    return Call((p.source, _TABLES, _UPSTREAM), {"by": p.by, "limit": 1.25, "foreach": p.foreach})


@family(
    "twice", _SOURCES, axis("between", "nothing", "none", "zero", "foreach-zero", "module-zero", "refill", key=True)
)
def accumulate(p: Picks) -> Call:
    rows = [Dense((4,), "int64", values=Values(literal=each)) for each in ((3, 0, 3, 1), (2, 2, 0, 3))]
    return Call((p.source, _TABLES, [_UPSTREAM] * 2, rows), {"between": p.between})


def _steps(label: str, name: str, forms: tuple[str, ...], **options: object) -> Family:
    def make(p: Picks) -> Call:
        require(name != "SparseAdam" or p.source in _ALL_SPARSE)
        given = {"lr": 0.25, **options, **p.form, "maximize": p.maximize}
        return Call((p.source, _TABLES, [_UPSTREAM] * 3, name), given)

    form = axis("form", *(option(each, FORMS[each]) for each in forms), key=True)
    return Family(label, (_SOURCES, form, axis("maximize", False, True)), make)


_BOTH = ("single", "foreach")
steps = (
    _steps("sgd", "SGD", (*_BOTH, "fused")),
    _steps("sgd-momentum", "SGD", _BOTH, momentum=0.5, dampening=0.25),
    _steps("sgd-nesterov", "SGD", _BOTH, momentum=0.5, nesterov=True),
    _steps("adagrad", "Adagrad", _BOTH, eps=0.125, lr_decay=0.25),
    _steps("sparseadam", "SparseAdam", ("only",), betas=(0.625, 0.9375), eps=0.125),
)

_FUNCTIONS = axis(
    "function",
    option("add_to_tables", ("add_to_tables", -0.5)),
    *(option(name, (name, 0.75)) for name in ("mul", "mul_", "div", "div_")),
    option("mul_-tensor", ("mul_", replace(number(0.75), dtype=None))),
    option("pow", ("pow", 2)),
    *(option(name, (name,)) for name in ("neg", "neg_", "sqrt", "zero_")),
    key=True,
)


@family("gradients", _SOURCES, _FUNCTIONS)
def foreach(p: Picks) -> Call:
    return Call((p.source, _TABLES, _UPSTREAM, *p.function))
