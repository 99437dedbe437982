"""`define_optimizer`: an optimizer of one's own, as an op."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opdb.backends import optimizer_samples, signatures, training_loop
from opdb.backends.implements import Names, _tiles, restricted
from opdb.backends.restriction import first_sample
from opdb.defining import Dtypes, dtype_fields
from opdb.engine import registry
from opdb.library import names
from opdb.model.op import ONLY_EAGER, DeclaredOptimizer, Function, Op, User
from opdb.runtime.errors import UsageError, unknown_name


def define_optimizer(
    name: str,
    tested: Function,
    reference: Function,
    *,
    options: Mapping[str, Sequence[Any]] | None = None,
    global_options: Names = (),
    dtypes: Dtypes | None = None,
    shapes: Sequence[Sequence[int]] | None = None,
    ndim: int | None = None,
    min_elements: int | None = None,
    tiles: int | Iterable[int] = (),
    state: Names | None = None,
    read_state: Callable[[Any, torch.Tensor], Mapping[str, Any]] | None = None,
    state_error: float | None = None,
    overwrites_grad: bool = False,
    devices: str | torch.device | Iterable[str | torch.device] | None = None,
    layouts: Names | None = None,
    tags: Names = (),
    without: Names = (),
    max_elements: int | None = None,
) -> Op:
    """Register an optimizer as an op, so that `pytest --njt-op NAME` and `opdb.run` test it, and return the op.

    The tested optimizer and the reference take the same steps with the same gradients. Their parameters and state
    then have to agree, and `.grad` has to be unchanged. Samples vary the parameters, their groups and the size of the
    gradients, change the learning rate, save and load the `state_dict`, and run past step 256 and step 2,048.

    State in bfloat16, float16 or float8 needs no declaration. It is compared after each step, to its own precision.

    Args:
        name: A namespace and a name, such as "mylib.sgd".
        tested: The optimizer's class, or a function that makes one. It is called with the parameters or their
            groups, and with the options as keywords.
        reference: The same for an optimizer that you trust.
        options: The values to try for each keyword, such as `{"momentum": [0.0, 0.9]}`. Some samples give two groups
            different values. Unless "lr" is among the options, the learning rate is set to 0.0625, because a usual
            one moves a parameter by less than its rounding.
        global_options: The options that hold for the whole optimizer, so that its groups can't differ in them.
        dtypes: The dtypes of the parameters. The default is float32. If there are several, some samples mix them.
        shapes: The shapes of the parameters, such as `[(64, 64), (4096,)]`, in place of the usual ones.
        ndim: Give every parameter this many dims, such as 2 for an optimizer that takes only matrices.
        min_elements: Give every parameter at least this many elements.
        tiles: The optimizer's block sizes. Each N adds parameters with N - 1, N, N + 1 and 2N + 1 elements, and whole
            tiles more where `min_elements` or `shapes` need that.
        state: The names of the state entries to compare. The default is all that both optimizers keep. An entry that
            only one of them keeps is never compared.
        read_state: A function that gets the tested optimizer and a parameter, and returns that parameter's state as
            a dict with the reference's names, dequantised. The default reads `optimizer.state`, and calls
            `dequantize()` on a tensor subclass that has it.
        state_error: For quantised state: how far storing an element may move it, as a share of the largest element
            of its tensor. For example, rounding to the nearest of 127 even steps gives 0.5 / 127.
        overwrites_grad: Whether a step may use `.grad` as scratch space.
        devices: The device types that the optimizer runs on. The default is all.
        layouts: The memory layouts that it takes, of "contiguous", "transposed", "channels-last" and "strided". The
            default is all.
        tags: Use only the samples that have all of these tags. "a|b" stands for either.
        without: Leave out the samples that have any of these tags, such as "late-steps".
        max_elements: Leave out the samples whose parameters and gradients have more elements than this in all.

    Raises:
        UsageError: An argument is wrong, or the limits leave no sample, or none of those that `tiles` asks for.

    Example:
        >>> from functools import partial
        >>> fast, slow = partial(torch.optim.SGD, foreach=True), partial(torch.optim.SGD, foreach=False)
        >>> opdb.define_optimizer("mylib.sgd", fast, slow, options={"momentum": [0.0, 0.9]})
        Op('mylib.sgd')
    """
    axes, kept = optimizer_samples.own_axes(options), None if state is None else tuple(names(state))
    _check_factory(f"the tested optimizer of {name}", tested, axes)
    _check_factory(f"the reference of {name}", reference, axes)
    _check_state_arguments(read_state, state_error)
    shared = tuple(names(global_options))
    for each in shared:
        if each not in axes:
            raise unknown_name("option", each, set(axes))
    parameters = optimizer_samples.ParameterShapes.declared(shapes, ndim, min_elements, _tiles(tiles))
    fields = dtype_fields(dtypes)
    op = Op(
        name,
        partial(training_loop.run_tested, tested, read_state, kept, state_error is not None),
        partial(training_loop.run_reference, reference),
        (optimizer_samples.family(axes, shared, parameters, fields["dtypes"]),),
    ).having(
        optimizer=DeclaredOptimizer(
            tested, reference, kept, partial(training_loop.state_of, read=read_state), state_error, overwrites_grad
        ),
        without_checks=(*ONLY_EAGER, "conditions"),
        owner=User(is_declared=True),
        promised_axes=tuple(each.name for each in axes.values()),
        costs={"forward": 40},
        **fields,
    )
    limits: dict[str, Any] = {
        "devices": devices,
        "layouts": layouts,
        "tags": tags,
        "without": without,
        "max_elements": max_elements,
    }
    # `restricted` knows tiles only on an axis that takes any shapes. Beside listed shapes, the family has added them.
    op = restricted(op, tiles=parameters.tiles if shapes is None else (), **limits)
    _check_tiles_are_sampled(op, parameters.tiles)
    return registry.register(op)


def _check_tiles_are_sampled(op: Op, tiles: Iterable[int]) -> None:
    [family] = op.families
    sizes, *others = family.axes
    for tile in tiles:
        if not first_sample(
            replace(family, axes=(sizes.only(f"tile-{tile}"), *others)), "functional", op.coverage.lead_dtype
        ):
            raise UsageError(
                f"{op.name} has tiles={tile}, but its max_elements, tags or without drop every sample with that size"
            )


def _check_factory(what: str, factory: object, keywords: Iterable[str]) -> None:
    if not callable(factory):
        raise UsageError(f"{what} has to be a class or a function that makes one, not {factory!r}")
    try:
        if (signature := signatures.signature_of(factory)) is not None:
            signature.bind([], **dict.fromkeys(keywords))
    except TypeError as error:
        raise UsageError(f"{what} is called with the parameters and the options: {error}") from None


def _check_state_arguments(read_state: Any, state_error: object) -> None:
    if state_error is not None and not (isinstance(state_error, float) and 0 < state_error <= 0.5):
        raise UsageError(f"state_error takes a number above 0 and up to 0.5, such as 0.01, not {state_error!r}")
    if read_state is None:
        return
    if not callable(read_state):
        raise UsageError(f"read_state takes a function, not {read_state!r}")
    try:
        if (signature := signatures.signature_of(read_state)) is not None:
            signature.bind(None, None)
    except TypeError as error:
        raise UsageError(f"read_state is called with the optimizer and a parameter: {error}") from None
