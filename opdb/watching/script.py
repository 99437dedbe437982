"""Writes a standalone script for a wrong watched call.

This module writes the operands and the call. The assertion comes from `opdb.scripts`, as for a sample's finding.
"""

import re
import textwrap
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from opdb.model.op import Function
from opdb.model.recipes import by_argument
from opdb.runtime import torch_hooks
from opdb.runtime.errors import Unchecked
from opdb.scripts.assertions import Scene
from opdb.scripts.conditions import AS_USUAL, ConditionWriter
from opdb.scripts.literals import literal
from opdb.scripts.operands import Fidelity, WrittenOperands, strided_literal
from opdb.scripts.script import Script, indented
from opdb.scripts.showing import showing
from opdb.watching.copies import Copy, JaggedCopy, dense_of, tensors_in
from opdb.watching.gradients import RecordedGradients
from opdb.watching.recorded import RecordedCall, recipe_of
from opdb.watching.tally import WatchFinding

_MOST_LITERALS = 256  # elements of one tensor; a larger one goes to a file beside the script
_HOMES = ("Tensor.", "", "nn.functional.", "special.", "nested.")  # where in `torch` to look for a function's name
# What gives a tensor a conjugate or negative bit, and leaves its values as they are.
_WITH_BIT = {None: "", "conjugate": ".conj_physical().conj()", "negative": ".neg()._neg_view()"}


@dataclass(kw_only=True)
class _RecordedOperands(WrittenOperands):
    """Writes the source lines that rebuild the copies of a program's tensors."""

    data: list[torch.Tensor] = field(default_factory=list)  # what goes to the file beside the script
    _names: dict[int, str] = field(default_factory=dict)  # by the id of the copy
    _indices: dict[str, str] = field(default_factory=dict)  # jagged operands combine only if they share their offsets
    _ragged_size: str | None = None

    def tensor(self, tensor: torch.Tensor) -> str:
        device = str(tensor.device)
        if tensor.numel() <= _MOST_LITERALS:
            return strided_literal(tensor.detach().to("cpu"), device)
        self.data.append(tensor.detach().cpu().clone(memory_format=torch.contiguous_format))
        source = f"data[{len(self.data) - 1}]" + f'.to("{device}")' * (device != "cpu")
        return source if tensor.is_contiguous() else f"in_buffer({source}, {tensor.stride()}, 0, [0])"

    def _index(self, word: str, numbers: list[int], like: torch.Tensor) -> str:
        """Return the name of a variable that holds these offsets or lengths, and define it if it is new."""
        key = f"{word} {numbers}"
        if key not in self._indices:
            self._indices[key] = f"{word}{len(self._indices)}"
            self.lines.append(f"{self._indices[key]} = {self.tensor(torch.tensor(numbers, device=like.device))}")
        return self._indices[key]

    def define(self, copy: Copy, *, is_tracked: bool, is_written: bool) -> None:
        """Add the lines that define one operand."""
        name = self._names[id(copy)] = f"x{len(self._names)}"
        bit = _WITH_BIT[copy.bit if isinstance(copy, JaggedCopy) else None]
        source = self.tensor(dense_of(copy)) + bit + ".requires_grad_()" * is_tracked
        if isinstance(copy, JaggedCopy):
            words = [source, self._index("offsets", copy.offsets, copy.values)]
            words += [self._index("lengths", copy.lengths, copy.values)] if copy.has_lengths else []
            words += [f"jagged_dim={copy.ragged_dim}"] * (copy.ragged_dim != 1)
            cached = zip(("min", "max"), copy.cached, strict=True)
            words += [f"{word}_seqlen={length}" for word, length in cached if length is not None]
            source = f"torch.nested.nested_tensor_from_jagged({', '.join(words)})"
            self._ragged_size = self._ragged_size or f"{name}.shape[{copy.ragged_dim}]"
        leaf = f"{name}_leaf" if is_tracked and is_written else name  # autograd forbids writing a leaf
        self.lines += [f"{leaf} = {source}", *[f"{name} = {leaf}.clone()"] * (leaf != name)]
        self.operands.append(name)
        self.leaves += [(leaf, recipe_of(copy))] * is_tracked

    def source(self, value: Any) -> str:
        """Return the source of an argument whose copies have been defined."""
        if isinstance(value, Copy):
            return self._names[id(value)]
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self.source(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            items = ", ".join(map(self.source, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        return (self._ragged_size or "-1") if isinstance(value, torch.SymInt) else literal(value)


def _name_in(script: Script, function: Function) -> str:
    """Return the expression for `function` in a script. Torch's own are looked up, as few know their public names."""
    module = str(getattr(function, "__module__", None) or "torch")
    if isinstance(function, torch_hooks.OPERATOR_TYPES) or module.partition(".")[0] != "torch":
        return script.kernel.function(function)
    if module == "torch.nested":
        return f"torch.nested.{function.__name__}"
    names = dict.fromkeys((function.__name__, function.__name__.removeprefix("special_").removeprefix("nested_")))
    homes = {home: attrgetter(home[:-1])(torch) if home else torch for home in _HOMES}
    found = {f"torch.{home}{name}": getattr(holder, name, None) for home, holder in homes.items() for name in names}
    return next(
        path for exact in (True, False) for path, each in found.items() if (each is function if exact else each)
    )


@dataclass
class Repro:
    """What a script needs to repeat a watched call: the program's function and arguments, with copies for tensors."""

    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def write(
        self, folder: Path, finding: WatchFinding, call: RecordedCall, gradients: RecordedGradients | None = None
    ) -> str:
        """Write a script for the finding under a name that no other has, and return its path."""
        if call.op.judging.replay is not None or "dropout_p" in call.kwargs:
            raise Unchecked("the op is random")
        about = f"{finding.where}: {finding.op} on torch {torch.__version__}: {finding.message}"
        script = Script(textwrap.fill(" ".join(about.split()), 116))
        operands = self._operands(call)
        targets = [operands.arguments[key] for key in call.written] or [operands.source(self.kwargs.get("out"))]
        result = "result" if targets == ["None"] else targets[0] if len(targets) == 1 else f"[{', '.join(targets)}]"
        roots = dict.fromkeys(("result", "target"), result)
        scene = Scene(roots, operands.arguments, operands.operands, has_jagged=True, unbinds=False)

        arguments = by_argument(self.args, self.kwargs)
        words = (f"{key}=" * isinstance(key, str) + operands.source(value) for key, value in arguments)
        lines = [f"result = {_name_in(script, self.function)}({', '.join(words)})"]
        if call.op.arguments.kernel is not None:
            written = call.op.arguments.kernel.written(*self.args, **self.kwargs)
            lines.append(f"result = {', '.join(['[result', *map(operands.source, written)])}]")
        if call.autocast is not None:
            lines = [f'with torch.autocast("{finding.case.device}", {call.autocast}):', indented(lines)]
        condition = ConditionWriter(AS_USUAL, script.copied)
        shown = showing(finding.facts, call.op, lines, script, operands, scene, gradients, condition)
        loading = ['data = torch.load(__file__.removesuffix(".py") + ".pt")'] * bool(operands.data)
        script.body = [*loading, *operands.lines, *shown]

        path = _new_file(folder, re.sub(r"\W+", "_", f"{Path(finding.where).name}_{finding.op}_{finding.case.check}"))
        if operands.data:
            torch.save(operands.data, path.with_suffix(".pt"))
        path.write_text(script.text(), encoding="utf-8", errors="backslashreplace")
        return str(path)

    def _operands(self, call: RecordedCall) -> _RecordedOperands:
        operands = _RecordedOperands(device=call.device, fidelity=Fidelity.BUFFERS, written=call.written)
        written = {id(each) for key in call.written for each in tensors_in(call.args[int(key)])}
        for key, copy in {id(each): each for each in tensors_in([call.copies, self.args, self.kwargs])}.items():
            operands.define(copy, is_tracked=key in call.tracked, is_written=key in written)
        operands.arguments = {key: operands.source(value) for key, value in by_argument(call.args, call.kwargs)}
        return operands


def _new_file(folder: Path, stem: str) -> Path:
    """Create an empty script. Another finding, process or run may have taken the name, and then it gets a number."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        path = folder / f"{stem[-200:]}{f'_{number}' * (number > 1)}.py"
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        break
    return path
