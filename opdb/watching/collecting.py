"""Collects and checks the gradients that the program's own backward pass sends through a watched call.

It uses hooks on the call's autograd nodes. They only read, so the program's graph and gradients stay as they are.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch

from opdb.comparison.structure import components_of, map_tensors
from opdb.model.findings import Finding
from opdb.model.recipes import CLEAN_GRADIENT
from opdb.runtime import torch_hooks, torch_private
from opdb.runtime.errors import Unchecked
from opdb.watching import explain
from opdb.watching.aside import aside
from opdb.watching.calls import WatchedCall, located
from opdb.watching.copies import Copy, JaggedCopy, dense_of, require_data, tensors_in
from opdb.watching.gradients import RecordedGradients
from opdb.watching.ledger import Ledger, WrongCall
from opdb.watching.naming import parameter_name
from opdb.watching.parts import is_intact
from opdb.watching.recorded import RecordedCall
from opdb.watching.sites import Site

_OF_GRADIENT = "gradient: "


class Source(NamedTuple):
    """Where autograd sends an operand's gradient."""

    tensor: torch.Tensor
    node: Any  # None for a leaf
    slot: int

    def is_at(self, node: Any, slot: int) -> bool:
        if self.node is None:
            return getattr(node, "variable", None) is self.tensor
        return node is self.node and slot == self.slot


def sources_of(arguments: Any) -> dict[int, Source]:
    """Return the operands that need gradients, by id. Call it before the op, which may write to an operand."""
    tracked = (each for each in tensors_in(arguments) if each.requires_grad)
    return {id(each): Source(each, each.grad_fn, each.output_nr) for each in tracked}


@dataclass
class Wiring:
    """Which gradients of the call's outputs one autograd node receives, and which of its operands' it sends on."""

    outputs: dict[int, int] = field(default_factory=dict)  # which output's gradient it gets, by slot
    operands: dict[int, int] = field(default_factory=dict)  # the id of the operand that it sends to, by slot


def wire(outputs: Sequence[torch.Tensor], sources: dict[int, Source], first_number: int) -> dict[Any, Wiring]:
    """Walk the autograd graph from a call's outputs to its operands, and return the nodes that touch either.

    `first_number` is the sequence number that autograd had reached before the call. Nodes below it are not the call's.
    """

    def operand_at(node: Any, slot: int) -> int | None:
        found = next((key for key, source in sources.items() if source.is_at(node, slot)), None)
        # Autocast keeps the cast of a parameter for later calls, so what passes through it isn't this call's alone.
        if found is None and node.name() == "ToCopyBackward0" and node not in wiring:
            return next((k for k, s in sources.items() if s.node is None and s.is_at(*node.next_functions[0])), None)
        return found

    wiring: dict[Any, Wiring] = {}
    for index, output in enumerate(outputs):
        if output.grad_fn is not None and torch_hooks.sequence_number(output.grad_fn) >= first_number:
            wiring.setdefault(output.grad_fn, Wiring()).outputs[output.output_nr] = index
    waiting = list(wiring)
    for node in waiting:
        for slot, (following, its_slot) in enumerate(node.next_functions):
            if following is None:
                continue
            if (operand := operand_at(following, its_slot)) is not None:
                wiring[node].operands[slot] = operand
            elif hasattr(following, "variable") or torch_hooks.sequence_number(following) < first_number:
                raise Unchecked("its gradient goes through the base of a view")
            elif following not in wiring:
                wiring[following] = Wiring()
                waiting.append(following)
    return {node: each for node, each in wiring.items() if each.outputs or each.operands}


class GradientCollector:
    """Copies the gradients that pass through one part of a call, and compares them with the reference's.

    The autograd graph keeps the collector alive through its hooks. So the collector must hold no tensor that has a
    graph, since that would be a reference cycle.
    """

    def __init__(self, call: WatchedCall, sources: dict[int, Source], nodes: int) -> None:
        self.call, self.part, self.repro = call.recorded, call.copier.part, call.repro
        self.waiting = nodes  # how many of the call's nodes have yet to run
        wanted = sources.keys() if self.part.differentiated is None else sources.keys() & self.part.differentiated
        self.tracked: dict[int, Copy] = {key: copy for key, (_, copy) in call.copier.pairs.items() if key in wanted}
        leaves = (
            (copy, tensor) for tensor, copy in call.copier.pairs.values() if isinstance(tensor, torch.nn.Parameter)
        )
        self._parameters = {id(copy): weakref.ref(tensor) for copy, tensor in leaves}
        self.cotangents: dict[int, Any] = {}  # by the number of the output
        self.gradients: dict[int, Any] = {}  # by the id of the operand's copy
        self._tags = {CLEAN_GRADIENT}
        # A random op's gradient has to follow the choices that its result shows.
        self._result = map_tensors(torch.clone, call.got) if self.call.op.judging.replay else None
        borrowed = [each for each in self.call.copies if id(each) in call.copier.borrowed]
        self._borrowed = [(each, call.copier.borrowed[id(each)], _version(each)) for each in borrowed]

    def take(self, wiring: Wiring, sent: Sequence[Any], received: Sequence[Any]) -> bool:
        """Copy what one node has `received` for the call's outputs and has `sent` to its operands.

        It always returns True, so that the caller can tell success from the None of a failed `Ledger.attempt`.
        """
        self.waiting -= 1
        for slot, output in wiring.outputs.items():
            if received[slot] is not None:
                self.cotangents[output] = map_tensors(torch.clone, self.part.result(_plain(received[slot])))
                self._note_unused_rows(received[slot])
        for slot, operand in wiring.operands.items():
            if sent[slot] is not None and operand in self.tracked:
                copy, own = self.tracked[operand], self.part.gradient(operand, _plain(sent[slot]))
                own = map_tensors(methodcaller("to", dense_of(copy), copy=True), own)
                earlier = self.gradients.get(id(copy))
                self.gradients[id(copy)] = own if earlier is None else map_tensors(torch.add, earlier, own)
        return True

    def _note_unused_rows(self, cotangent: torch.Tensor) -> None:
        """Tag the call by what the output gradient holds between its components, since some known bugs read that."""
        if not torch_private.is_jagged(cotangent):
            return
        copy = JaggedCopy.viewing(cotangent)
        if any(copy.unused_lengths) and any(each.any() for each in copy.unused(copy.values)):
            self._tags.discard(CLEAN_GRADIENT)
            self._tags.update(["cotangent=expanded"] * bool((copy.values == copy.values.flatten()[0]).all()))

    def tracking_call(self) -> RecordedCall:
        """Return the recorded call, set to differentiate by the operands that the backward pass gave a gradient."""
        if not all(is_intact(copy, before) and _version(copy) == version for copy, before, version in self._borrowed):
            raise Unchecked("a large operand was changed before the backward pass")
        return self.call.tracking(set(self.gradients), self._tags)

    def answers(self, call: RecordedCall) -> RecordedGradients:
        return RecordedGradients(trial=call, cotangents=self.cotangents)

    def compare(self, call: RecordedCall) -> list[Finding]:
        answers = self.answers(call)
        return answers.held_to_reference([self.gradients[id(each)] for each in answers.operands], self._result)

    def _operand(self, finding: Finding) -> Copy:
        return [each for each in self.call.copies if id(each) in self.gradients][int(finding.path[1])]

    def parameter(self, finding: Finding) -> str | None:
        """Return the name of the parameter whose gradient is wrong, if it is a parameter's."""
        found = self._parameters.get(id(self._operand(finding))) if finding.path[1:] else None
        return parameter_name(list(tensors_in(found and found())), None)

    def for_user(self, finding: Finding) -> Finding:
        """Return the finding in terms of the program's own arguments."""
        if finding.argument is None:
            return finding
        finding = located(finding, self.part, self._operand(finding))
        own = f"the gradient of argument {finding.argument!r}"
        return replace(finding, message=finding.message.replace(f"gradient[{finding.path[1]}]", own, 1))


class GradientListener:
    """Hooks the autograd nodes of checked calls, and has their gradients compared once those nodes have run."""

    def __init__(self, ledger: Ledger, is_over: Callable[[], bool]) -> None:
        self._ledger, self._is_over = ledger, is_over
        self._running: tuple[Site, GradientCollector] | None = None  # whose node has begun and not yet ended

    def listen(
        self, site: Site, parts: list[WatchedCall], result: Any, sources: dict[int, Source], first_number: int
    ) -> None:
        """Put hooks on the autograd nodes that a call has just made for its `result`."""

        def hook(call: WatchedCall) -> None:
            wiring = wire(list(tensors_in(call.outputs(result))), sources, first_number)
            collector = aside(partial(GradientCollector, call, sources, len(wiring)), site.devices)
            held = [collector]  # emptied after the comparison, to free the copies while the graph lives on
            for node, own in wiring.items() if collector.tracked else ():
                node.register_prehook(partial(self._before_node, site, held))
                node.register_hook(partial(self._after_node, site, held, own))

        for call in parts:
            self._ledger.attempt(site, partial(hook, call), apart=False, prefix=_OF_GRADIENT)

    def take_running(self) -> tuple[Site, RecordedCall] | None:
        """After a backward pass has raised, return the call in whose node it did so, or None if that wasn't hooked."""
        running, self._running = self._running, None
        if running is None:
            return None
        site, collector = running
        return site, collector.call.tracking(set(map(id, collector.tracked.values())), ())

    def _before_node(self, site: Site, held: list[GradientCollector], received: Any) -> None:
        self._running = (site, held[0]) if held else None

    def _after_node(self, site: Site, held: list[GradientCollector], wiring: Wiring, sent: Any, received: Any) -> None:
        self._running = None
        if not held or self._is_over():
            return
        [collector] = held
        if not self._ledger.attempt(site, lambda: collector.take(wiring, sent, received), prefix=_OF_GRADIENT):
            held.clear()
        elif not collector.waiting:
            self._compare(site, held)
        else:  # this backward pass may not need the other nodes
            torch_hooks.after_this_backward_pass(partial(self._compare, site, held))

    def _compare(self, site: Site, held: list[GradientCollector]) -> None:
        def compare(collector: GradientCollector) -> None:
            call, wrong_calls = collector.tracking_call(), self._ledger.wrong_calls
            # Running a compiled graph's reference checks each of its ops too. If that has reported one, then that op is
            # the cause, and the graph isn't reported as well.
            if (findings := collector.compare(call)) and self._ledger.wrong_calls == wrong_calls:
                repro, answers = collector.repro, collector.answers(call)
                write = None if repro is None else partial(repro.write, call=call, gradients=answers)
                about = collector.for_user, lambda finding: site.place, collector.parameter
                self._ledger.report(site, WrongCall(call, "backward", findings, collector.compare, *about, write))
            if explain.is_suspect(call, "backward", self._ledger.known):
                site.suspect()
            self._ledger.compared(call.case("backward"))

        if held and (collector := held.pop()).gradients and collector.cotangents:
            self._ledger.attempt(site, partial(compare, collector), prefix=_OF_GRADIENT)


def _version(borrowed: Copy) -> int:
    dense = dense_of(borrowed)
    return 0 if dense.is_inference() else torch_private.version(dense)


def _plain(gradient: torch.Tensor) -> Any:
    """Return a gradient as a dense tensor, or as the components of a jagged one."""
    gradient = gradient.to_dense() if gradient.is_sparse else gradient
    require_data(gradient)
    return components_of(gradient, check_cache=False) if torch_private.is_jagged(gradient) else gradient.detach()
