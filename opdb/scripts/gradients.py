"""Source that differentiates a call as the backward check does."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from opdb.checks.differentiation import Differentiation
from opdb.checks.trial import Trial
from opdb.comparison.structure import leaves
from opdb.model.recipes import Jagged
from opdb.model.types import Result
from opdb.runtime.dtypes import is_inexact
from opdb.scripts.conditions import ConditionWriter
from opdb.scripts.literals import list_literal, tensor_literal
from opdb.scripts.operands import Fidelity, OperandWriter, strided_literal
from opdb.tensors.builder import NeedsGrad
from opdb.tensors.reference_modes import ReferenceMode
from reference_impls.components import Components


def _outputs(ref: Result, source: str) -> Iterator[tuple[str, int | None, bool]]:
    """For each inexact output: its source, its components if it is jagged, and whether it needs a gradient."""
    if isinstance(ref, Components | torch.Tensor):
        tensors = leaves(ref)
        if is_inexact(tensors[0].dtype):
            count = len(ref) if isinstance(ref, Components) else None
            yield source, count, any(each.requires_grad for each in tensors)
    elif isinstance(ref, list | tuple):
        for index, item in enumerate(ref):
            yield from _outputs(item, f"{source}[{index}]")


def gradient_lines(
    trial: Trial, needs_grad: NeedsGrad, writer: OperandWriter, result: str, condition: ConditionWriter
) -> tuple[list[str], list[str], Any]:
    """The lines that prepare, those that differentiate, and the gradients' sources in the nesting that findings index.

    `trial` is on the CPU.
    """
    picks, device = trial.sample.check_picks, writer.device
    differentiation, operands = (
        Differentiation(trial, needs_grad),
        trial.reference_operands(ReferenceMode(), needs_grad=needs_grad),
    )
    ref = trial.call_reference(operands, ReferenceMode())
    outputs = list(_outputs(ref, result))
    if picks.get("outputs") in ("first", "last"):
        index = 0 if picks["outputs"] == "first" else len(ref) - 1
        outputs, ref = list(_outputs(ref[index], f"{result}[{index}]")), [ref[index]]
    twice = picks.get("order") == "2"

    def cotangents(number: int, like: Result, wanted: list[tuple[str, int | None]]) -> list[str]:
        sent = iter(differentiation.output_gradients(like, number).everything)
        layout = "" if picks.get("cotangent", "contiguous") == "contiguous" else f', "{picks["cotangent"]}"'

        def jagged(source: str, parts: list[torch.Tensor]) -> str:
            is_packed = trial.sample.tags.isdisjoint(("has-lengths", "unused-rows", "transposed"))
            if (
                writer.fidelity is Fidelity.SIMPLE
                and is_packed
                and not layout
                and len({p.shape[1:] for p in parts}) == 1
            ):
                values = tensor_literal(torch.cat(parts), device)
                return f"torch.nested.nested_tensor_from_jagged({values}, {source}.offsets())"
            return f"jagged_like({source}, {list_literal([tensor_literal(part, device) for part in parts])}{layout})"

        return [
            strided_literal(next(sent), device) if count is None else jagged(source, list(islice(sent, count)))
            for source, count in wanted
        ]

    inputs: list[tuple[str, int | None]] = []
    tree: list[Any] = []
    for leaf, recipe in writer.leaves:
        start = len(inputs)
        count = len(recipe.ragged.lengths) if isinstance(recipe, Jagged) else None
        inputs += [(source, count) for source in (leaf if isinstance(leaf, list) else [leaf])]
        sources = [f"gradient[{index}]" for index in range(start, len(inputs))]
        if isinstance(recipe, Jagged) and writer.in_graph:  # the gradient is that of its buffer
            rows = zip(recipe.ragged.offsets, recipe.ragged.lengths, strict=False)
            tree.append([f"{sources[0]}.narrow({recipe.ragged_dim - 1}, {first}, {n})" for first, n in rows])
        else:
            tree.append(sources if isinstance(leaf, list) else sources[0])
    first = cotangents(0, ref, [each[:2] for each in outputs])
    used = [index for index, (_, _, is_tracked) in enumerate(outputs) if is_tracked]
    suffix = ".detach().requires_grad_()" * twice
    lines = [
        f"inputs = {list_literal([source for source, _ in inputs])}",
        f"outputs = {list_literal([outputs[index][0] for index in used])}",
        f"grad_outputs = {list_literal([first[index] + suffix for index in used])}",
    ]
    if not twice:
        usual = "torch.autograd.grad(outputs, inputs, grad_outputs, materialize_grads=True)"
        return lines, [f"gradient = {condition.gradients(usual)}"], tree
    second = cotangents(1, operands.leaves, [(f"first[{index}]", count) for index, (_, count) in enumerate(inputs)])
    passes = [
        "first = torch.autograd.grad(outputs, inputs, grad_outputs, create_graph=True, materialize_grads=True)",
        f"gradient = second_gradients(first, inputs + grad_outputs, {list_literal(second)})",
    ]
    return lines, passes, [*tree, f"dense_tensors_in(gradient[{len(inputs)}:])"]
