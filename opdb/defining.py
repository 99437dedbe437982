"""`define` and `define_optimizer`: an op of one's own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opdb.backends import conventions as stating
from opdb.backends import optimizers, signatures
from opdb.backends.declared import Declaration
from opdb.backends.implements import Names, listed_checks, restricted
from opdb.backends.shapes import Declared, Shapes
from opdb.engine import registry
from opdb.library import Dtype, names
from opdb.model.families import Family, Picks, require
from opdb.model.op import ONLY_EAGER, Accuracy, Function, Op
from opdb.model.recipes import CONVENTION, Call
from opdb.model.results import CHECKS
from opdb.runtime.dtypes import dtype_name
from opdb.runtime.errors import UsageError, unknown_name

Dtypes = Dtype | Iterable[Dtype]


def _accuracy(given: str | Accuracy | None, default: Accuracy) -> Accuracy:
    classes = {each.value: each for each in Accuracy}
    if isinstance(given, str) and given not in classes:
        raise unknown_name("accuracy", given, classes)
    return classes[given] if isinstance(given, str) else given or default


def _dtype_fields(given: Dtypes | None, usual: tuple[str, ...] | None = ("float32",), lead: str = "float32") -> Any:
    dtypes = usual if given is None else tuple(map(dtype_name, names(given)))
    if dtypes == ():
        raise UsageError("dtypes is empty, so nothing would run")
    leader = next(each for each in (lead, "float32", *(dtypes or ())) if not dtypes or each in dtypes)
    return {"dtypes": dtypes, "promised_dtypes": () if given is None else dtypes, "lead_dtype": leader}


def define(
    name: str,
    call: Function,
    reference: Function,
    *,
    like: str | Op | None = None,
    operands: Mapping[str, str | Declared] | None = None,
    result: str | Sequence[str] | None = None,
    sizes: Mapping[str, int | Sequence[int]] | None = None,
    options: Mapping[str, Sequence[Any]] | None = None,
    packed: bool = False,
    inplace: Function | None = None,
    accuracy: str | Accuracy | None = None,
    dtypes: Dtypes | None = None,
    devices: str | torch.device | Iterable[str | torch.device] | None = None,
    layouts: Names | None = None,
    tiles: int | Iterable[int] = (),
    tags: Names = (),
    without: Names = (),
    max_elements: int | None = None,
    conventions: Mapping[str, float | bool] | None = None,
    checks: Names | None = None,
) -> Op:
    """Registers a new op, either with declared `operands` and `result`, or with the arguments of one that it is `like`.

    With shapes, `reference` handles one sequence. With `like`, it gets each jagged tensor as a list of components.

    `checks` names the only checks to run. A kernel has to have gradients if its reference does, unless `checks` leaves
    out "backward".
    """
    if not (callable(call) and callable(reference) and (inplace is None or callable(inplace))):
        raise UsageError(f"the call, the reference and the in-place variant of {name} have to be functions")
    if (like is None) == (operands is None):
        raise UsageError(
            f'{name} needs either operands and result, such as {{"x": "* C"}} and "* C", or like, but not both'
        )
    limits: dict[str, Any] = {
        "devices": devices,
        "layouts": layouts,
        "tiles": tiles,
        "tags": tags,
        "without": without,
        "max_elements": max_elements,
    }
    if like is not None:
        if packed or not (result is sizes is options is None):
            raise UsageError(
                "result, sizes, options and packed go with operands; for a packed kernel, see opdb.implements"
            )
        model = like if isinstance(like, Op) else registry.get(like)
        stated = stating.checked(name, conventions, model.conventions)
        op = stating.under(_like(name, call, reference, model, inplace, accuracy, dtypes), stated)
        op = _with_only(checks, op)
        is_limited = any(each not in (None, ()) for each in limits.values())
        return registry.register(restricted(op, second_order=True, **limits) if is_limited else op)
    if inplace is not None:
        raise UsageError("inplace goes with like")
    stated = stating.checked(name, conventions, [stating.EMPTY])
    declaration = Declaration(name, Shapes(operands, result, sizes, options, packed=packed), call, reference, stated)
    op = Op(
        name,
        call,
        declaration.reference,
        (declaration.family,),
        _accuracy(accuracy, Accuracy.MATMUL),
        aliasing="either",
        several_outputs=declaration.shapes.is_several,
        undefined_at=("values=inf",),
        default_checks=("forward", "backward", "conditions", "fuzz"),
        is_declared=True,
        promised_axes=declaration.shapes.listed,
        **_dtype_fields(dtypes),
    )
    declaration.check_reference(op.lead_dtype)
    if not declaration.takes_empty_sequences(op.lead_dtype):
        limits["without"] = [*names(without), "empty-component"]
    limits["layouts"] = "contiguous" if packed and layouts is None else layouts
    return registry.register(restricted(_with_only(checks, stating.under(op, stated)), **limits))


def _with_only(checks: Names | None, op: Op) -> Op:
    if checks is None:
        return op
    listed = listed_checks(checks)
    return replace(op, default_checks=listed, without_checks=tuple(name for name in CHECKS if name not in listed))


def _like(
    name: str,
    call: Function,
    reference: Function,
    model: Op,
    inplace: Function | None,
    accuracy: str | Accuracy | None,
    dtypes: Dtypes | None,
) -> Op:
    # That the model's results are exact says nothing of the new op's.
    inherited = Accuracy.ELEMENTWISE if model.accuracy is Accuracy.EXACT else model.accuracy
    return Op(
        name,
        call,
        reference,
        tuple(map(_without_conventions, model.families)),
        _accuracy(accuracy, inherited),
        inplace=inplace,
        observe=model.observe,
        replay=model.replay,
        coarsest=model.coarsest,
        counts=model.counts,
        aliasing=model.aliasing,
        pointwise=model.pointwise,
        ties=model.ties,
        several_outputs=model.several_outputs,
        conventions=model.conventions,
        undefined_at=model.undefined_at,
        **_dtype_fields(dtypes, model.dtypes, model.lead_dtype),
    )


def _without_conventions(family: Family) -> Family:
    def make(picks: Picks) -> Call:
        call = family.make(picks)
        require(CONVENTION not in call.labels)
        return call

    return replace(family, make=make) if family.invalid else family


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
    """Registers an optimizer. Each factory takes the parameters, and the options as keywords.

    `state` names the state to compare. The default is all that both keep under one name.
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
        without_checks=(*ONLY_EAGER, "conditions"),
        is_declared=True,
        promised_axes=tuple(each.name for each in axes.values()),
        costs={"forward": 4},
        **_dtype_fields(dtypes),
    )
    return registry.register(restricted(op, devices=devices, tags=tags, without=without, max_elements=max_elements))
