"""Models of the shipped bugs that give wrong results, for `behaves_like`.

Each takes the right answer as a function, then the call's arguments as a reference gets them, and gives the known wrong
answer. A jagged operand is `Stored`: it knows the rest of its buffer.
"""

from opdb.known.models import (
    bits,
    compiler,
    foreach,
    gradients,
    jagged,
    optimizers,
    reductions,
    scale,
    sharded,
    training,
    watched_training,
)

__all__ = [
    "bits",
    "compiler",
    "foreach",
    "gradients",
    "jagged",
    "optimizers",
    "reductions",
    "scale",
    "sharded",
    "training",
    "watched_training",
]
