"""Writes the source that differentiates a call as the backward check does."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from opdb.checks.gradient_answers import GradientAnswers
from opdb.comparison.structure import leaves
from opdb.model.recipes import Jagged
from opdb.model.types import Result
from opdb.runtime.dtypes import carries_gradients
from opdb.scripts.conditions import ConditionWriter
from opdb.scripts.literals import list_literal
from opdb.scripts.operands import Fidelity, WrittenOperands
from reference_impls.components import Components


def _outputs(ref: Result, source: str) -> Iterator[tuple[str, int | None, bool]]:
    """Yield for each differentiable output its source, its number of components if jagged, and if it requires grad."""
    if isinstance(ref, Components | torch.Tensor):
        tensors = leaves(ref)
        if carries_gradients(tensors[0].dtype):
            count = len(ref) if isinstance(ref, Components) else None
            yield source, count, any(each.requires_grad for each in tensors)
    elif isinstance(ref, list | tuple):
        for index, item in enumerate(ref):
            yield from _outputs(item, f"{source}[{index}]")


def gradient_lines(
    differentiation: GradientAnswers, writer: WrittenOperands, result: str, condition: ConditionWriter
) -> tuple[list[str], list[str], Any]:
    """Return the lines that set up a backward pass, the lines that run it, and the source of each gradient.

    The sources are nested in the way that a finding's path indexes them.
    """
    trial, mode = differentiation.trial, differentiation.trial.reference_mode
    picks, operands = trial.sample.check_picks, trial.reference_operands(mode, needs_grad=differentiation.needs_grad)
    ref = trial.call_reference(operands, mode)
    if (writes := trial.sample.call.writes) is not None and writes.constants:
        ref = ref[: -writes.constants]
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
                values = writer.tensor(torch.cat(parts))
                return f"torch.nested.nested_tensor_from_jagged({values}, {source}.offsets())"
            return (
                f"jagged_like({source}, {list_literal([writer.tensor(part.contiguous()) for part in parts])}{layout})"
            )

        return [
            writer.tensor(next(sent)) if count is None else jagged(source, list(islice(sent, count)))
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
    used = used or list(range(len(outputs)))  # the reference is in NumPy, or holds these operands constant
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
