"""`define_optimizer`: an optimizer of one's own, as an op."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from opdb.backends import optimizers, signatures
from opdb.backends.implements import Names, restricted
from opdb.defining import Dtypes, dtype_fields
from opdb.engine import registry
from opdb.library import names
from opdb.model.op import ONLY_EAGER, Function, Op, User
from opdb.runtime.errors import UsageError


def define_optimizer(
    name: str,
    tested: Function,
    reference: Function,
    *,
    options: Mapping[str, Sequence[Any]] | None = None,
    dtypes: Dtypes | None = None,
    state: Names | None = None,
    devices: str | torch.device | Iterable[str | torch.device] | None = None,
    tags: Names = (),
    without: Names = (),
    max_elements: int | None = None,
) -> Op:
    """Register an optimizer as an op, so that `pytest --njt-op NAME` and `opdb.run` test it, and return the op.

    The tested optimizer and the reference take up to 12 steps with the same gradients. Their parameters and state
    then have to agree. Samples vary the parameter groups, leave out gradients, change the learning rate, and save
    and load the tested optimizer's `state_dict` halfway.

    Args:
        name: A namespace and a name, such as "mylib.sgd".
        tested: The optimizer's class, or a function that makes one. It is called with the parameters or their
            groups, and with the options as keywords.
        reference: The same for an optimizer that you trust.
        options: The values to try for each keyword, such as `{"momentum": [0.0, 0.9]}`. Unless "lr" is among them,
            the learning rate is set to 0.0625, because a usual one moves a parameter by less than its rounding.
        dtypes: The dtypes of the parameters. The default is float32.
        state: The names of the state entries to compare. The default is all that both optimizers keep. An entry that
            only one of them keeps is never compared.
        devices: The device types that the optimizer runs on. The default is all.
        tags: Use only the samples that have all of these tags. "a|b" stands for either.
        without: Leave out the samples that have any of these tags.
        max_elements: Leave out the samples whose parameters and gradients have more elements than this in all.

    Example:
        >>> from functools import partial
        >>> fast, slow = partial(torch.optim.SGD, foreach=True), partial(torch.optim.SGD, foreach=False)
        >>> opdb.define_optimizer("mylib.sgd", fast, slow, options={"momentum": [0.0, 0.9]})
        Op('mylib.sgd')
    """
    axes, kept = optimizers.own_axes(options), None if state is None else tuple(names(state))
    for what, factory in (("tested optimizer", tested), ("reference", reference)):
        if not callable(factory):
            raise UsageError(f"the {what} of {name} has to be a class or a function that makes one, not {factory!r}")
        try:
            if (signature := signatures.signature_of(factory)) is not None:
                signature.bind([], **dict.fromkeys(options or ()))
        except TypeError as error:
            raise UsageError(f"the {what} of {name} is called with the parameters and the options: {error}") from None
    op = Op(
        name,
        partial(optimizers.stepped, tested, kept),
        partial(optimizers.uninterrupted, partial(optimizers.stepped, reference, kept)),
        (optimizers.family(axes),),
    ).having(
        without_checks=(*ONLY_EAGER, "conditions"),
        owner=User(is_declared=True),
        promised_axes=tuple(each.name for each in axes.values()),
        costs={"forward": 4},
        **dtype_fields(dtypes),
    )
    return registry.register(restricted(op, devices=devices, tags=tags, without=without, max_elements=max_elements))
