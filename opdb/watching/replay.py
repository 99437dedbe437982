"""A compiled graph as a plain function of its inputs, which can be run again without the compiler."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import fx

from opdb.ops.spellings import LIST_PREFIXES, op_named, spelling_of
from opdb.runtime import torch_private
from opdb.watching import frames, parts
from opdb.watching.copies import dense_of, mapped, tensors_in

_RUNS_ITS_SUBGRAPH = ("tag_activation_checkpoint", "wrap_activation_checkpoint")
_COLLECTIVE = re.compile("c10d|distributed")
_COPIES = ("jagged.clone", "jagged.detach", "jagged.copy", "jagged.to", "jagged.zeros_like", "jagged.full_like")


def _name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _examples(*nodes: fx.Node) -> list[torch.Tensor]:
    """Return the fake tensors that Dynamo has noted as these nodes' values."""
    return list(tensors_in([each.meta.get("example_value") for each in nodes]))


def _all_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    return (node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes)


def _treats_elements_apart(node: fx.Node) -> bool:
    """Whether the node is elementwise on its large operands, so that it can be checked on some of their elements."""
    sizes = (each.numel() for each in _examples(node, *node.all_input_nodes))
    if not node.op.startswith("call") or all(type(size) is int and size <= 8 * parts.BLOCK for size in sizes):
        return True
    if _name(node) == "getitem":  # an item of a foreach op's result, and not an index into a tensor
        return isinstance(node.all_input_nodes[0].meta.get("example_value"), list | tuple)
    spelling = spelling_of(_name(node))[0]
    op = None if spelling is None else op_named(spelling.op)
    return op is not None and (op.pointwise or op.name in _COPIES or op.name.startswith("fused."))


@dataclass(eq=False)
class Graph:
    """A copy of a graph as Dynamo made it, before a backend has changed it."""

    nodes: list[fx.Node]
    attributes: dict[Any, Any]  # what its `get_attr` nodes fetch: tensors, such as parameters, and subgraphs
    coarsest: torch.dtype | None = None  # the least precise dtype that occurs in it
    is_elementwise: bool = False  # as an optimizer's step is
    obstacle: str | None = None  # why it can't be replayed, or None if it can
    tags: tuple[str, ...] = ()  # what some known bugs of the compiler need it to have

    @classmethod
    def of(cls, module: fx.GraphModule) -> "Graph | None":
        """Copy a graph that Dynamo has made. Return None if it has no jagged tensor and no foreach op."""
        nodes = list(_all_nodes(module))
        examples = _examples(*nodes)
        has_jagged = any(map(torch_private.is_jagged, examples))
        if not (has_jagged or any(_name(each).startswith(LIST_PREFIXES) for each in nodes if each.op != "placeholder")):
            return None
        graph, dtypes = cls._copied(module), {each.dtype for each in examples if each.is_floating_point()}
        graph.coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=None)
        graph.is_elementwise = not has_jagged and all(map(_treats_elements_apart, nodes))
        names = set(map(_name, nodes))
        facts = {
            "alpha": any("alpha" in each.kwargs for each in nodes),
            "foreach-writes": any(each.startswith(LIST_PREFIXES) and each.endswith("_") for each in names),
            "unbind": "unbind" in names,
        }
        graph.tags = tuple(tag for tag, holds in facts.items() if holds)
        targets = (f"{getattr(each.target, '__module__', '')} {each.target}" for each in nodes if each.op[0] == "c")
        if any(map(_COLLECTIVE.search, targets)):  # the other ranks wouldn't join in
            graph.obstacle = "the graph communicates with other ranks"
        elif any(each.op == "call_module" for each in nodes):
            graph.obstacle = "the graph calls a module that wasn't traced"
        return graph

    @classmethod
    def _copied(cls, module: fx.GraphModule) -> "Graph":
        nodes = list(copy.deepcopy(module.graph).nodes)
        for node in nodes:
            node.meta = {"lines": frames.lines_of(node.meta.get("stack_trace") or "")}
        names = (each.target for each in nodes if each.op == "get_attr")
        found = {name: reduce(getattr, name.split("."), module) for name in names}
        return cls(nodes, {name: cls._copied(x) if isinstance(x, fx.GraphModule) else x for name, x in found.items()})

    @property
    def held(self) -> dict[str, torch.Tensor]:
        """The tensors that it reads or writes without their being passed to it."""
        return {name: each for name, each in self.attributes.items() if isinstance(each, torch.Tensor)}

    def lines_of_output(self, number: int) -> list[frames.Line]:
        """Return the source lines of the node that computes one of the graph's outputs."""
        outputs = self.nodes[-1].all_input_nodes if self.nodes else []
        listed = [each for each in self.nodes[-1].args[0] if isinstance(each, fx.Node)] if outputs else []  # type: ignore[union-attr]
        return listed[number].meta["lines"] if number < len(listed) else []

    def __call__(self, *inputs: Any) -> Any:
        return self.run(inputs, {}, [])

    def run(
        self, inputs: Sequence[Any], held: dict[str, Any], caller: list[frames.Line], *, is_wide: bool = False
    ) -> Any:
        """Run it node by node, with `held` in place of its own tensors. `is_wide` keeps every float in float64."""
        values: dict[fx.Node, Any] = {}
        remaining = iter(inputs)
        last_users = {each: node for node in self.nodes for each in node.all_input_nodes}
        for node in self.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            args, kwargs = mapped(lambda each: each, (args, kwargs))  # plain lists, in place of fx's frozen ones
            frames.pretend_to_be_at([*node.meta["lines"], *caller])
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                value = next(remaining)
            elif node.op == "get_attr":
                value = held.get(str(node.target), self.attributes[node.target])
            elif _name(node) in _RUNS_ITS_SUBGRAPH:
                value = args[0].run(args[1:], {}, caller, is_wide=is_wide)
            elif is_wide and _name(node) == "view" and any(isinstance(each, torch.dtype) for each in args):
                raise RuntimeError("the bits of a float64 mean something else")
            else:
                function = getattr(args[0], _name(node)) if node.op == "call_method" else node.target
                value = function(*args[node.op == "call_method" :], **kwargs)  # type: ignore[operator]
            values[node] = mapped(_widened, value) if is_wide and not hasattr(value, "_fields") else value
            for done in (each for each in node.all_input_nodes if last_users[each] is node):
                del values[done]
        return None


def _widened(value: Any) -> Any:
    return value.double() if torch.is_tensor(value) and dense_of(value).is_floating_point() else value
