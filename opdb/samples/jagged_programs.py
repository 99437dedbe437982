"""Sample families for `torch.nn` layers, `out=` and chains of several ops on jagged tensors.

Unusual layouts are tested on the single ops that these call, so here the inputs are those that a model would pass.
"""

from dataclasses import replace
from itertools import accumulate

from opdb.model.families import Picks, axis, family, fragile, option, require
from opdb.model.recipes import Call, Dense, Same, Values, call
from opdb.samples.jagged import CACHES, LAYOUTS, LENGTHS, MAKES, jagged
from opdb.samples.jagged_products import ragged_in

_WIDTH = 8
_BATCHES = (
    LENGTHS.only("short", "around-64", "batch-1", "empty-inside"),
    LAYOUTS.only("contiguous"),
    CACHES.only("none", "both"),
    MAKES.only("plain", "view"),
)


def _weight(*shape: int) -> Dense:
    return Dense(shape, values=Values("ordinary", (-0.6, 0.6)))


_SQUARE, _ROW = _weight(_WIDTH, _WIDTH), _weight(_WIDTH)
# Each option has a layer's class name, its constructor's arguments and its parameters.
_LAYERS = axis(
    "layer",
    option("Linear", ("Linear", (_WIDTH, _WIDTH), [_SQUARE, _ROW])),
    *(
        fragile(name, (name, arguments, parameters))
        for name, arguments, parameters in (
            ("LayerNorm", (_WIDTH,), [_ROW, _ROW]),
            ("RMSNorm", (_WIDTH,), [_ROW]),
            ("PReLU", (), [_weight(1)]),
            *((name, (-1,), []) for name in ("Softmax", "Softmin", "GLU")),
            *((name, (), []) for name in ("ReLU", "GELU", "SiLU", "Tanh", "Hardswish", "LogSigmoid")),
            *((name, (), []) for name in ("Dropout", "AlphaDropout", "RReLU")),
            ("Flatten", (2,), []),
            ("Unflatten", (-1, (2, _WIDTH // 2)), []),
        )
    ),
    key=True,
)


@family("layer", *_BATCHES, axis("shape", option("3d", (_WIDTH,)), option("4d", (2, _WIDTH))), _LAYERS)
def nn_layer(p: Picks) -> Call:
    name, arguments, parameters = p.layer
    return call(jagged(p), parameters, name, arguments)


@family("attend", *_BATCHES, axis("keys", "query", "other"), axis("heads", 2, 1), axis("training", False, True))
def multihead_attention(p: Picks) -> Call:
    require(all(p.lengths))
    query = jagged(p, (_WIDTH,), Values(domain=(-2, 2)))
    weights = [_weight(3 * _WIDTH, _WIDTH), _weight(3 * _WIDTH), _SQUARE, _ROW]
    return call(query, Same(0) if p.keys == "query" else query, weights, p.heads, training=p.training)


@family("attend", LENGTHS.only("short"), *_BATCHES[1:], axis("is_causal", False, True))
def flex_attention(p: Picks) -> Call:
    return call(*[ragged_in(p, (2, 16), 2, values=Values(domain=(-2, 2)))] * 3, p.is_causal)


# The arguments that follow the first operand. "same" stands for a second operand of the same shape.
_FUNCTIONS = {"sin": (), "neg": (), "add": ("same",), "mul": (2.5,), "clamp": (-1, 1), "lerp": ("same", 0.3)}


@family("into", *_BATCHES, axis("function", *_FUNCTIONS), axis("out", "other", "input"))
def into(p: Picks) -> Call:
    """A function is called with `out=`, which is a tensor of its own or the input."""
    x = jagged(p, (_WIDTH,))
    rest = [x if each == "same" else each for each in _FUNCTIONS[p.function]]
    return call(x, p.function, x if p.out == "other" else Same(0), *rest)


@family("batch", *_BATCHES)
def batch(p: Picks) -> Call:
    return call(jagged(p, (_WIDTH,)))


@family("batch", *_BATCHES)
def batch_and_weight(p: Picks) -> Call:
    return call(jagged(p, (_WIDTH,)), _SQUARE)


@family("packed", replace(_BATCHES[0], free=None))
def values_and_offsets(p: Picks) -> Call:
    offsets = tuple(accumulate(p.lengths, initial=0))
    return call(Dense((offsets[-1], _WIDTH)), Dense((len(offsets),), "int64", values=Values(literal=offsets)))
