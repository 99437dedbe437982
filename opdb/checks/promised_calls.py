"""Says which ops get the conditions about spellings and promises, and sets those conditions up for one call."""

from dataclasses import replace
from typing import Any

from opdb.checks.trial import Trial
from opdb.model.families import require
from opdb.model.op import Accuracy, Op, Torch
from opdb.model.recipes import NOT_RANDOM, Call, Dense, Jagged, TensorList

# Two draws of so many elements are equal by chance less than once in 10^17, even where nine in ten are dropped.
_ENOUGH_DRAWS = 200


def is_one_call(op: Op) -> bool:
    """Whether the op is one call on its operands, and no training loop, which sets their gradients itself."""
    original = op.original
    if not original.is_pytorchs:
        return op.arguments.optimizer is None
    return original.name.startswith(("jagged.", "varlen.")) or isinstance(original.call or original.inplace, Torch)


def is_torch_call(op: Op) -> bool:
    """Whether the op is one call of PyTorch's own code. A user's kernel promises only the spelling of its samples."""
    return op.is_pytorchs and is_one_call(op)


def takes_tensors_for_numbers(op: Op) -> bool:
    """Whether a dense op stands behind it, which says where a tensor may take a number's place."""
    return is_torch_call(op) and len(op.mutates) == 1


def takes_keepdim(op: Op) -> bool:
    defaults = op.arguments.defaults
    return is_torch_call(op) and defaults is not None and "keepdim" in defaults.values


def meets_bits(op: Op) -> bool:
    """Whether it casts, copies, views or picks elements, or stands for a code path of the jagged ops that compute.

    The other foreach ops have conjugate and negative views among their layouts.
    """
    if op.accuracy is Accuracy.EXACT:
        return is_torch_call(op) and not op.shares_its_kernel
    return is_torch_call(op) and op.name.startswith("jagged.") and not op.coverage.light


def keeping_all_dims(call: Call) -> Call:
    """Return a reduction of all elements, spelt with `dim=None` and `keepdim=True`."""
    require(len(call.args) == 1 and "dim" not in call.kwargs)
    return replace(call, kwargs=call.kwargs | {"dim": None, "keepdim": True})


def _as_complex(argument: Any) -> Any:
    if isinstance(argument, TensorList):
        return replace(argument, dtypes=tuple(each or "complex128" for each in argument.dtypes))
    if isinstance(argument, Dense | Jagged):
        return replace(argument, dtype=argument.dtype or "complex128")
    return type(argument)(map(_as_complex, argument)) if isinstance(argument, list | tuple) else argument


def on_complex_operands(call: Call) -> Call:
    """Return the call with complex128 in place of the sample's dtype, so that complex64 is a cast too."""
    return replace(call, args=_as_complex(call.args), kwargs={k: _as_complex(each) for k, each in call.kwargs.items()})


def with_any_aliasing(trial: Trial) -> Trial:
    """Return a trial that doesn't ask what the result shares memory with, since the op gets copies of the operands."""
    return replace(trial, op=trial.op.having(aliasing="either"))


# The functions below are `Condition.settings`.


def bit(name: str, trial: Trial) -> dict[str, Any] | None:
    written = len(trial.written)
    return {"bit": name, "written": written} if len(trial.sample.call.operands) > written else None


def what_is_kept(trial: Trial) -> dict[str, Any]:
    """A user's kernel may draw random numbers, as it does when it builds a module or tunes itself."""
    return {"generators_too": trial.op.is_pytorchs and trial.op.judging.random_with != {}}


def what_makes_it_random(trial: Trial) -> dict[str, Any] | None:
    keywords = trial.op.judging.random_with
    if keywords is None or trial.sample.call.elements < _ENOUGH_DRAWS or NOT_RANDOM in trial.sample.tags:
        return None
    return {"keywords": dict(keywords)}


def if_always_random(trial: Trial) -> dict[str, Any] | None:
    return {} if what_makes_it_random(trial) == {"keywords": {}} else None
