"""`define`: an op of one's own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opdb.backends import conventions as stating
from opdb.backends.declared import Declaration
from opdb.backends.implements import Names, listed_checks, restricted
from opdb.backends.operands import Declared
from opdb.backends.program_calls import declared_kernel
from opdb.backends.shapes import Shapes
from opdb.backends.signatures import Arguments
from opdb.backends.untested import check_every_parameter_is_set
from opdb.engine import registry
from opdb.library import Dtype, names
from opdb.model.families import Family, Picks, require
from opdb.model.op import Accuracy, Function, Op, User
from opdb.model.recipes import CONVENTION, Call
from opdb.model.results import CHECKS
from opdb.runtime.dtypes import dtype_name
from opdb.runtime.errors import UsageError, unknown_name
from opdb.samples.covering import Covering, Strength

Dtypes = Dtype | Iterable[Dtype]


def _accuracy(given: str | Accuracy | None, default: Accuracy) -> Accuracy:
    classes = {each.value: each for each in Accuracy}
    if isinstance(given, str) and given not in classes:
        raise unknown_name("accuracy", given, classes)
    return classes[given] if isinstance(given, str) else given or default


def dtype_fields(given: Dtypes | None, usual: tuple[str, ...] | None = ("float32",), lead: str = "float32") -> Any:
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
    whole_batch: bool = False,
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
    """Register a new op, so that `pytest --njt-op NAME` and `opdb.run` test it, and return it.

    Describe its arguments in one of two ways. Either declare their shapes, with `operands` and `result`, or name an
    existing op that takes the same arguments, with `like`. To test a kernel for an op that the database already
    has, use `implements` instead.

    Args:
        name: A namespace and a name, such as "mylib.scan".
        call: The function under test.
        reference: A slow function that is plainly right. With `operands`, it is called once for each sequence, on
            dense tensors. With `like`, it gets the arguments of `call`, with each jagged tensor as `Components`. It
            is also run in float64, so it must not fix a dtype.
        like: The op, or the name of the op, whose samples the new op gets.
        operands: The shape of each tensor argument, by name, such as `{"x": "* C", "weight": "C"}`. A dim is a name,
            a number, or arithmetic without spaces, such as "H*D" or "D/2". The first dim may be "*", which is ragged,
            or "B", which has one row for each sequence. "*q" and "*k" are two sets of lengths. If no operand starts
            with one of these, the reference is called once. Use `operand`, `indices` or `within` in place of a string
            to give an operand its own dtype or values, or to say that it is constant, written or optional.
        result: The shape of the result, or a list of shapes if there are several. One that doesn't start with "*"
            has one row for each sequence, unless `whole_batch` is set. Leave it out for a kernel that only writes
            its operands. Only with `operands`.
        sizes: The values to try for a named dim, such as `{"C": [2, 4]}`. The default is several from 1 to 130.
            Only with `operands`.
        options: The values to try for each keyword argument, such as `{"reverse": [False, True]}`. Both functions
            get them. Only with `operands`.
        packed: Give `call` each ragged operand as one dense tensor with all of its rows, and not as a jagged tensor.
            The offsets go to a parameter with a name such as `offsets` or `cu_seqlens`, or else after the first
            ragged operand. A parameter named `max_seqlen` gets the longest length. Those of "*k" go to names such as
            `cu_seqlens_k`. Only with `operands`.
        whole_batch: Call the reference once, with the rows of all sequences, as a mean loss needs. A result then has
            just the shape that is declared, so "" is one number. Each function gets the offsets only if it has a
            parameter with a name for them. Only with `operands`.
        inplace: The in-place variant of `call`, which writes to its first argument. Only with `like`.
        accuracy: How much rounding error to allow: "exact", "elementwise", "reduction" or "matmul". The default is
            "matmul" with `operands`. With `like` it is that op's, except that "exact" becomes "elementwise".
        dtypes: The dtypes that the op takes. The default is float32 with `operands`, and with `like` that op's.
        devices: The device types that the op runs on. The default is all.
        layouts: The memory layouts that the op takes, as for `implements`. The default is all, or only "contiguous"
            if it is packed or has no ragged dim.
        tiles: The kernel's block sizes. Each N adds samples with sizes of N - 1, N, N + 1 and 2N + 1.
        tags: Use only the samples that have all of these tags. "a|b" stands for either.
        without: Leave out the samples that have any of these tags.
        max_elements: Leave out the samples whose operands have more elements than this in all.
        conventions: The op's answer where libraries differ, as for `implements`. For example, `{"empty": 0}` says
            that an empty sequence reduces to 0.
        checks: Run these checks and no others. With `operands`, the default is "forward", "backward", "conditions"
            and "fuzz". If the reference has gradients then `call` needs them too, unless "backward" is left out.

    Raises:
        UsageError: The declaration is wrong, or `call` has a parameter that no sample sets and that no
            `functools.partial` fixes. With `operands`, the reference is tried at once.

    Example:
        >>> def scan_one(x):  # one sequence, of shape [length, C]
        ...     return x.cumsum(0)
        >>> def scan(x, offsets):  # all sequences, of shape [total, C]
        ...     return torch.cat([rows.cumsum(0) for rows in x.split(offsets.diff().tolist())])
        >>> op = opdb.define("mylib.scan", scan, scan_one, operands={"x": "* C"}, result="* C", packed=True)
        >>> opdb.check(op, op.samples(level="quick")[0])
        []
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
        if packed or whole_batch or not (result is sizes is options is None):
            raise UsageError(
                "result, sizes, options, packed and whole_batch go with operands;"
                " for a packed kernel, see opdb.implements"
            )
        model = like if isinstance(like, Op) else registry.get(like)
        stated = stating.checked(name, conventions, model.judging.conventions)
        op = stating.under(_like(name, call, reference, model, inplace, accuracy, dtypes), stated)
        op = _with_only(checks, op)
        is_limited = any(each not in (None, ()) for each in limits.values())
        op = restricted(op, second_order=True, **limits) if is_limited else op
        for what, function in (("the kernel", call), ("the in-place variant", inplace)):
            if function is not None:
                check_every_parameter_is_set(f"{what} of {name}", function, _calls(op))
        return registry.register(op)
    if inplace is not None:
        raise UsageError("inplace goes with like; with operands, declare one as opdb.operand(shape, written=True)")
    stated = stating.checked(name, conventions, [stating.EMPTY])
    shapes = Shapes(operands, result, sizes, options, packed=packed, whole_batch=whole_batch)
    declaration = Declaration(name, shapes, call, reference, stated)
    op = Op(name, call, declaration.reference, (declaration.family,), _accuracy(accuracy, Accuracy.MATMUL)).having(
        aliasing="either",
        several_outputs=shapes.is_several,
        # The mean of no rows at all is NaN in PyTorch, and 0 in many kernels.
        undefined_at=("values=inf", *["all-empty"] * whole_batch),
        kernel=declared_kernel(declaration),
        default_checks=("forward", "backward", "conditions", "fuzz"),
        owner=User(is_declared=True),
        promised_axes=shapes.listed,
        **dtype_fields(dtypes),
    )
    declaration.check_reference(op.coverage.lead_dtype)
    limits["without"] = [*names(without), *declaration.refused_empties(op.coverage.lead_dtype)]
    limits["layouts"] = "contiguous" if (packed or not shapes.ragged) and layouts is None else layouts
    return registry.register(restricted(_with_only(checks, stating.under(op, stated)), **limits))


def _calls(op: Op) -> Iterator[Arguments]:
    """Yield the arguments of valid calls that together have each option of the op's families."""
    for family in (each for each in op.families if not each.invalid):
        for dtype in dict.fromkeys((op.coverage.lead_dtype, *(op.dtypes or ()))):
            options = [each.usable(dtype) for each in family.axes]
            covering = Covering(options, (), partial(family.sample, dtype=dtype), family.name)
            rows = covering.rows(Strength.SINGLES) if all(options) else ()
            yield from ((sample.call.args, sample.call.kwargs) for sample in rows)


def _with_only(checks: Names | None, op: Op) -> Op:
    if checks is None:
        return op
    listed = listed_checks(checks)
    return op.having(default_checks=listed, without_checks=tuple(name for name in CHECKS if name not in listed))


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
        name, call, reference, tuple(map(_without_conventions, model.families)), _accuracy(accuracy, inherited)
    ).having(
        inplace=inplace,
        observe=model.judging.observe,
        replay=model.judging.replay,
        coarsest=model.judging.coarsest,
        counts=model.judging.counts,
        aliasing=model.judging.aliasing,
        pointwise=model.pointwise,
        ties=model.judging.ties,
        several_outputs=model.several_outputs,
        conventions=model.judging.conventions,
        undefined_at=model.judging.undefined_at,
        **dtype_fields(dtypes, model.dtypes, model.coverage.lead_dtype),
    )


def _without_conventions(family: Family) -> Family:
    def make(picks: Picks) -> Call:
        call = family.make(picks)
        require(CONVENTION not in call.labels)
        return call

    return replace(family, make=make) if family.invalid else family
