"""Writes a watched call that went wrong as a few lines of plain torch, with the reference's numbers to hold it to."""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from opdb.comparison.structure import leaves
from opdb.model.op import Function
from opdb.runtime import torch_hooks
from opdb.runtime.dtypes import is_inexact
from opdb.runtime.errors import Unchecked
from opdb.scripts import helpers
from opdb.scripts.inline import Inliner
from opdb.scripts.literals import list_literal, literal, tensor_literal
from opdb.watching.answers import AS_CALLED, Answers
from opdb.watching.copies import Copy, JaggedCopy, dense_of, tensors_in
from opdb.watching.gradients import WatchedGradients
from opdb.watching.tally import WatchFinding
from reference_impls.components import Components

_MOST_LITERALS = 256  # elements of one tensor; a larger one goes to a file beside the script
_MOST_COMPONENTS = 16
_HOMES = ("torch.Tensor", "torch", "torch.nn.functional", "torch.special", "torch.nested")


@dataclass
class _Source:
    """The statements of one script."""

    copied: Inliner = field(default_factory=Inliner)
    lines: list[str] = field(default_factory=list)
    data: list[torch.Tensor] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    offsets: dict[str, str] = field(default_factory=dict)  # jagged operands combine only if they share theirs
    ragged_size: str = "-1"

    def helper(self, function: Function) -> str:
        return self.copied.function(function)

    def tensor(self, tensor: torch.Tensor) -> str:
        device = str(tensor.device)
        if tensor.numel() <= _MOST_LITERALS:
            source = tensor_literal(tensor.cpu(), device)
        else:
            self.data.append(tensor.detach().cpu().clone(memory_format=torch.contiguous_format))
            source = f"data[{len(self.data) - 1}]" + f'.to("{device}")' * (device != "cpu")
        return (
            source
            if tensor.is_contiguous()
            else f"{self.helper(helpers.in_buffer)}({source}, {tensor.stride()}, 0, [0])"
        )

    def _index(self, word: str, numbers: list[int], like: torch.Tensor) -> str:
        source = self.tensor(torch.tensor(numbers, device=like.device))
        if source not in self.offsets:
            self.offsets[source] = f"{word}{len(self.offsets)}"
            self.lines.append(f"{self.offsets[source]} = {source}")
        return self.offsets[source]

    def define(self, copy: Copy, *, tracked: bool) -> None:
        name = self.names[id(copy)] = f"x{len(self.names)}"
        source = self.tensor(dense_of(copy)) + ".requires_grad_()" * tracked
        if isinstance(copy, JaggedCopy):
            words = [source, self._index("offsets", copy.offsets, copy.values)]
            words += [self._index("lengths", copy.lengths, copy.values)] if copy.has_lengths else []
            options = {"jagged_dim": copy.ragged_dim, "min_seqlen": copy.cached[0], "max_seqlen": copy.cached[1]}
            words += [
                f"{key}={value}" for key, value in options.items() if value not in (None, key == "jagged_dim" or None)
            ]
            source = f"torch.nested.nested_tensor_from_jagged({', '.join(words)})"
            self.ragged_size = f"{name}.shape[{copy.ragged_dim}]" if self.ragged_size == "-1" else self.ragged_size
        self.lines.append(f"{name} = {source}")

    def argument(self, value: Any) -> str:
        if isinstance(value, Copy):
            return self.names[id(value)]
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self.argument(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            items = ", ".join(map(self.argument, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        return self.ragged_size if isinstance(value, torch.SymInt) else literal(value)

    def function(self, function: Function) -> str:
        if isinstance(function, torch_hooks.OPERATOR_TYPES):
            return f"torch.ops.{function}"
        if getattr(function, "__module__", "") == "torch.nested":
            return f"torch.nested.{function.__name__}"
        if str(getattr(function, "__module__", "")).startswith("opdb"):
            return self.helper(function)
        names = dict.fromkeys((function.__name__, function.__name__.removeprefix("special_").removeprefix("nested_")))
        found = {f"{home}.{name}": getattr(_resolved(home), name, None) for home in _HOMES for name in names}
        return next(
            path for exact in (True, False) for path, each in found.items() if (each is function if exact else each)
        )

    def tensors(self, values: Any) -> str:
        """A flat list. Many components are stored end to end."""
        parts = []
        for each in tensors_in(values):
            if isinstance(each, Components) and len(each) > _MOST_COMPONENTS:
                rows = each.ragged_dim - 1
                parts.append(f"*{self.tensor(torch.cat(each, rows))}.split({each.lengths}, {rows})")
            else:
                parts += [self.tensor(tensor.contiguous()) for tensor in leaves(each)]
        return list_literal(parts)


def _resolved(path: str) -> object:
    holder: object = torch
    for name in path.split(".")[1:]:
        holder = getattr(holder, name)
    return holder


@dataclass
class Repro:
    function: Function
    args: tuple[Any, ...]  # as the program passed them, with copies for tensors
    kwargs: dict[str, Any]
    answers: Answers
    ref: Any = None
    gradients: WatchedGradients | None = None

    def write(self, folder: Path, finding: WatchFinding) -> str:
        if self.answers.op.judging.replay is not None or "dropout_p" in self.answers.kwargs:
            raise Unchecked("the op is random")
        source = _Source()
        tracked = self.gradients.operands if self.gradients else []
        copies = {id(each): each for each in tensors_in([self.args, self.kwargs])}
        for copy in copies.values():
            source.define(copy, tracked=any(copy is each for each in tracked))
        source.lines += self._body(source, finding)
        stem = re.sub(r"\W+", "_", f"{Path(finding.where).name}_{finding.op}_{finding.case.check}")
        path = folder / f"{stem}.py"
        folder.mkdir(parents=True, exist_ok=True)
        if source.data:
            torch.save(source.data, path.with_suffix(".pt"))
            source.lines.insert(0, 'data = torch.load(__file__.removesuffix(".py") + ".pt")')
        about = f"{finding.where}: {finding.op} on torch {torch.__version__}: {finding.message}"
        header = textwrap.fill(" ".join(about.split()), 118, initial_indent="# ", subsequent_indent="# ")
        parts = [f"{header}\nimport torch", *source.copied.statements, "\n".join(source.lines)]
        path.write_text("\n\n\n".join(parts) + "\n", encoding="utf-8", errors="backslashreplace")
        return str(path)

    def _body(self, source: _Source, finding: WatchFinding) -> list[str]:
        answers, facts = self.answers, finding.facts
        arguments = [source.argument(each) for each in self.args]
        written = [arguments[position] for position in answers.written]
        lines = []
        if self.gradients and written:  # autograd forbids writing a leaf
            lines.append(
                f"target = {written[0]}.clone()"
                if written[0][0] != "["
                else f"target = [x.clone() for x in {written[0]}]"
            )
            arguments[0] = written[0] = "target"
        arguments += [f"{name}={source.argument(value)}" for name, value in self.kwargs.items()]
        call = f"{source.function(self.function)}({', '.join(arguments)})"
        written += [source.argument(self.kwargs["out"])] if self.kwargs.get("out") is not None else []
        statement = f"{call}\nresult = [{', '.join(written)}]" if written else f"result = {call}"
        if answers.autocast is not None:
            context = f'torch.autocast("{finding.case.device}", {answers.autocast})'
            statement = f"with {context}:\n{textwrap.indent(statement, '    ')}"
        if facts.kind == "missing-error":
            refusal = f"raise AssertionError({f'accepted, though {facts.expected}'!r})"
            return [
                "try:",
                textwrap.indent(statement, "    "),
                "except (RuntimeError, ValueError):",
                "    pass",
                "else:",
                f"    {refusal}",
            ]
        if facts.kind in ("input-changed", "out-of-bounds"):
            return self._unchanged(source, facts.argument, statement, only_holes=facts.kind == "out-of-bounds")
        lines.append(statement)
        dense = source.helper(helpers.dense_tensors_in)
        if self.gradients is not None:
            lines += self._differentiated(source, self.gradients, facts.path[1])
            expected = self.gradients.expected(answers, AS_CALLED)[int(facts.path[1])]
        elif isinstance(self.ref, dict):
            lines.append(f"result = [result[name] for name in {list(self.ref)}]")
            expected = self.ref
        elif isinstance(self.ref, int):
            return [*lines, f"assert result == {self.ref}, result"]
        else:
            expected = self.ref
        if self.gradients and isinstance(expected, torch.Tensor) and isinstance(facts.expected, float):
            expected = expected.detach().clone()
            expected[facts.index] = facts.expected  # the reference's own sum may be as far off
        eps = max((torch.finfo(each.dtype).eps for each in leaves(expected) if is_inexact(each.dtype)), default=0.0)
        room = f"rtol={8 * eps:.1e}, atol={facts.allowed or 0:.3g}, equal_nan=True, check_dtype={not answers.casts}"
        return [
            *lines,
            f"expected = {source.tensors(expected)}",
            f"torch.testing.assert_close({dense}(result), expected, {room})",
        ]

    def _unchanged(self, source: _Source, argument: Any, statement: str, *, only_holes: bool) -> list[str]:
        answers = self.answers
        operand = answers.args[argument] if isinstance(argument, int) else answers.kwargs[argument]
        if only_holes:
            ends = [0, *map(sum, zip(operand.offsets, operand.lengths, strict=False))]
            rows = [end + row for end, count in zip(ends, operand.unused_lengths, strict=True) for row in range(count)]
            kept = f"[{source.argument(operand)}.values().movedim({operand.ragged_dim - 1}, 0)[{rows[:64]}]]"
        else:
            kept = f"{source.helper(helpers.dense_tensors_in)}({source.argument(operand)})"
        check = f"torch.testing.assert_close({kept}, before, rtol=0, atol=0, equal_nan=True)"
        return [f"before = [each.clone() for each in {kept}]", statement, check]

    def _differentiated(self, source: _Source, gradients: WatchedGradients, operand: Any) -> list[str]:
        sent = [
            f"{source.helper(helpers.jagged_like)}(outputs[{index}], {source.tensors(cotangent)})"
            if isinstance(cotangent, Components)
            else source.tensor(cotangent.contiguous())
            for index, cotangent in gradients.cotangents.items()
        ]
        used = ", ".join(f"outputs[{index}]" for index in gradients.cotangents)
        return [
            f"outputs = {source.helper(helpers.tensors_in)}(result)",
            f"grad_outputs = {list_literal(sent)}",
            f"result = torch.autograd.grad([{used}], {source.argument(gradients.operands[operand])}, grad_outputs)",
        ]
