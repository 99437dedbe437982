"""Checks one run of a compiled graph against an eager run of the same graph on copies of its inputs.

The eager run is watched too. So each op of the graph is compared with its reference, and reported at its own line. A
difference between the two runs is then the compiler's fault.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from opdb.comparison.compare import Comparison, same_bytes
from opdb.comparison.structure import leaves, to_components
from opdb.model.findings import Finding
from opdb.model.op import Accuracy, Op, PyTorch
from opdb.ops.spellings import Bound
from opdb.runtime import devices, torch_hooks, torch_private
from opdb.runtime.errors import Unchecked
from opdb.tensors.builder import Operands
from opdb.tensors.reference_modes import ReferenceMode
from opdb.watching import frames
from opdb.watching.aside import random_state, same_random_numbers
from opdb.watching.calls import WatchedCall, require_apart
from opdb.watching.copies import JaggedCopy, dense_of, distinct_tensors, mapped, tensors_in
from opdb.watching.parts import Copier, Part, Windows
from opdb.watching.recorded import AS_CALLED, RecordedCall
from opdb.watching.replay import Graph
from reference_impls.components import Components

# Its reference takes a function that runs the graph, and that function's arguments. So does a bug's model.
COMPILED = Op(
    "torch.compile", Graph.run, lambda run, inputs, held: run(inputs, held), (), Accuracy.MATMUL, owner=PyTorch()
)
RANDOM = "the compiler's own result: it draws other random numbers"
# The share of elements that may differ. A rounding error can tip a ReLU or an argmax the other way, which changes a few
# elements by any amount.
_OUTLIERS = 0.01


@dataclass(kw_only=True)
class RecordedGraph(RecordedCall):
    """A recorded run of a graph. `args` are the graph's inputs, and `kwargs` the tensors that the graph holds."""

    graph: Graph
    caller: list[frames.Line]
    is_grad_enabled: bool
    listening: Callable[[], AbstractContextManager[object]]  # a context in which the watch checks calls
    index_tensors: dict[int, list[Any]]  # by the id of a jagged copy: the program's offsets and lengths
    originals: dict[int, torch.Tensor]  # by the id of an integer tensor's copy: the original, which may be such offsets
    updated: Sequence[int] | None = None  # which of the input tensors are compared too; None is all of them
    is_random: bool = False  # whether a run of the graph has drawn random numbers

    @property
    def widens(self) -> bool:
        return False  # the graph is run under autocast again

    def converted(self, dense: torch.Tensor, mode: ReferenceMode) -> torch.Tensor:
        return super().converted(dense, mode).to(dense.device)  # the graph may name the device

    def _inputs(self, operands: Operands) -> tuple[list[Any], dict[str, Any]]:
        """Return the operands as the graph takes them. Each jagged tensor keeps its ragged size."""
        pairs = list(
            zip(tensors_in([self.args, self.kwargs]), tensors_in([operands.args, operands.kwargs]), strict=True)
        )
        indices = {id(self.originals[id(copy)]): own for copy, own in pairs if id(copy) in self.originals}
        made: dict[int, torch.Tensor] = {}
        for copy, own in pairs:
            if id(copy) in self.originals:
                torch_hooks.share_ragged_size(self.originals[id(copy)], own)
            elif isinstance(copy, JaggedCopy) and id(own) not in made:
                offsets, lengths = (indices.get(id(each), each) for each in self.index_tensors[id(copy)])
                values = torch.empty_like(copy.values, dtype=own[0].dtype).copy_(own.buffer())
                parts = torch_private.JaggedParts(values, offsets, lengths, copy.ragged_dim, *copy.cached)
                made[id(own)] = torch.nested.nested_tensor_from_jagged(*parts)
        return mapped(lambda each: made.get(id(each), each), [operands.args, operands.kwargs])

    def call_reference(self, operands: Operands, mode: ReferenceMode) -> Any:
        inputs, held = self._inputs(operands)
        device = devices.type_of(self.device)
        autocast = torch.autocast(device, self.autocast) if self.autocast else nullcontext()
        with same_random_numbers([self.device]), autocast, torch.set_grad_enabled(self.is_grad_enabled):
            before = random_state([self.device])
            try:
                with self.listening() if mode is AS_CALLED and not self.modelled else nullcontext():
                    assert self.op.reference is not None
                    run = partial(self.graph.run, caller=self.caller, is_wide=mode.wide)
                    outputs = self.op.reference(run, inputs, held)
            except Exception as error:  # it is the program's code, and may refuse float64 or windows in any way
                raise RuntimeError(f"the graph can't be run again: {error}") from error
            self.is_random |= not all(torch.equal(each.get_state(), state) for each, state in before)
        tensors = list(tensors_in([inputs, held]))
        updated = tensors if self.updated is None else [tensors[index] for index in self.updated]
        with torch.set_grad_enabled(bool(operands.leaves)):
            return [_differentiable_components(each) for each in (*tensors_in(outputs), *updated)]

    def sized(self, comparison: Comparison) -> Comparison:
        if self.is_random:
            raise Unchecked(RANDOM)
        comparison.items_apart, comparison.outliers = True, 0 if self.graph.is_elementwise else _OUTLIERS
        return super().sized(comparison)


def _differentiable_components(tensor: Any) -> Any:
    """Split a jagged tensor into components that autograd still tracks. Return any other value as it is."""
    if not torch_private.is_jagged(tensor):
        return tensor
    structure = JaggedCopy.viewing(tensor)
    return Components(structure.pieces(tensor.values()), structure.ragged_dim)


@dataclass
class WatchedGraph(WatchedCall):
    """A run of a compiled graph that is being checked."""

    recorded: RecordedGraph

    @property
    def inputs(self) -> list[torch.Tensor]:
        return list(tensors_in([self.bound.args, self.bound.kwargs]))

    def outputs(self, result: Any) -> Any:
        return list(tensors_in(result))

    def compare(self, result: Any) -> list[Finding]:
        """Compare the outputs, and the inputs that either the compiled or the eager run has written."""
        recorded, inputs, outputs = self.recorded, self.inputs, self.outputs(result)
        ref, error = recorded.reference_result()
        if error is not None:
            raise Unchecked("the graph can't be run without the compiler")
        copies = (self.copier.pairs[id(each)][1] for each in inputs)
        before = (each.pieces(each.values) if isinstance(each, JaggedCopy) else [each] for each in copies)
        is_same = [all(map(same_bytes, own, leaves(now))) for own, now in zip(before, ref[len(outputs) :], strict=True)]
        updated = [index for index, each in enumerate(inputs) if not is_same[index] or self.copier.has_changed(each)]
        self.targets = [inputs[index] for index in updated]
        require_apart(distinct_tensors(self.targets), inputs)
        self.recorded = replace(recorded, updated=updated)
        self.got = mapped(self.copier.part.result, to_components([*outputs, *self.targets], check_cache=False))
        return self.recorded.findings(self.got, [*ref[: len(outputs)], *(ref[len(outputs) + i] for i in updated)])

    @property
    def check(self) -> str:
        return "compile"

    def side_effects(self) -> Iterator[Finding]:
        return iter(())

    def for_user(self, finding: Finding) -> Finding:
        finding, number = super().for_user(finding), finding.path[1]
        what = f"output {number}" if self._target(finding) is None else "an input that it writes"
        message = finding.message.replace(f"result[{number}]", what, 1)
        return replace(finding, message=f"the compiled graph differs from an eager run: {message}")

    def _target(self, finding: Finding) -> torch.Tensor | None:
        """Return the written input that a finding is about, or None if it is about an output."""
        number = int(finding.path[1]) - (len(self.got) - len(self.targets))
        return self.targets[number] if number >= 0 else None

    def concerns(self, finding: Finding) -> list[torch.Tensor]:
        return list(tensors_in(self._target(finding)))

    def lines(self, finding: Finding) -> list[frames.Line] | None:
        own = self.recorded.graph.lines_of_output(int(finding.path[1])) if self._target(finding) is None else []
        return [*own, *self.recorded.caller]


def before_graph(graph: Graph, inputs: Sequence[Any], turn: int, **settings: Any) -> list[WatchedCall]:
    """Copy the inputs of a graph that is about to run. `settings` are further fields for its `RecordedGraph`."""
    tensors = list(tensors_in([inputs, graph.held]))
    if graph.obstacle is not None:
        raise Unchecked(graph.obstacle)
    if not tensors or any(torch_hooks.is_sharded(each) or isinstance(each, list) for each in (*inputs, *tensors)):
        raise Unchecked("no reference for a graph that takes DTensors, lists or no tensor")
    copier = Copier(Windows.of([[each] for each in tensors], turn) if graph.is_elementwise else Part())
    args, held = copier.copy(tuple(inputs)), copier.copy(graph.held)
    index_tensors, originals = {}, {}
    for tensor, copy in copier.pairs.values():
        if isinstance(copy, JaggedCopy):
            if min(copy.unused_lengths) < 0:
                raise Unchecked("no reference for components that overlap")
            index_tensors[id(copy)] = list(torch_private.jagged_parts(tensor)[1:3])
        elif not dense_of(copy).is_floating_point() and not copy.is_complex():
            originals[id(copy)] = tensor
    # Rounding errors grow on their way through a model, and would look like small faults. So a graph that isn't
    # elementwise gets at least float16's tolerance.
    floor = None if graph.is_elementwise else torch.float16
    coarsest = max(filter(None, (graph.coarsest, floor)), key=lambda dtype: torch.finfo(dtype).eps, default=None)
    fields = {"graph": graph, "index_tensors": index_tensors, "originals": originals, **settings}
    tags = [*graph.tags, *["offset-input"] * any(dense_of(each).storage_offset() for each in tensors)]
    recorded: Any = RecordedGraph.of(COMPILED.having(coarsest=coarsest), args, held, tags=tags, **fields)
    return [WatchedGraph(recorded, copier, Bound(tuple(inputs), graph.held), None)]
