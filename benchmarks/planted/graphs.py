"""Planted bugs that show only under a checkpoint, in an exported program or in certain compiled graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import checkpoint

from benchmarks.planted.foreach import Tensors
from benchmarks.planted.planting import BUGS, Bug, Kernel, bug
from opdb.checks.compile_export import exported


def checkpointed_gradient() -> Tensor:
    x = torch.full((2,), 0.3, requires_grad=True)
    return torch.autograd.grad(checkpoint(lambda x: torch._foreach_exp([x])[0], x, use_reentrant=False).sum(), x)[0]


@bug("foreach.exp", "_foreach_exp", "checkpoint", checkpointed_gradient)
def a_recomputed_result_is_rounded(correct: Kernel, tensors: Tensors) -> Tensors:
    is_in_backward = torch._C._current_graph_task_id() != -1
    return [each.bfloat16().to(each.dtype) if is_in_backward else each for each in correct(tensors)]


def compiler_bug(op: str, kind: str, witness: Callable[[], Any]) -> Callable[[Callable[[], None]], None]:
    """Decorates a function that plants a bug in the compiler, where only the `compile` check can see it."""
    return lambda plant: BUGS.append(Bug(plant.__name__, op, kind, plant, witness, checks=("compile",)))


def compiled(function: Callable[..., Any], *args: Any, backend: str = "inductor") -> Any:
    import torch._inductor.config

    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1, fx_graph_cache=False):
        return torch.compile(function, backend=backend, fullgraph=True)(*args)


def in_inductor(rewrite: Callable[[Node], None]) -> None:
    """Have Inductor rewrite each node of the graphs that it gets."""
    import torch._inductor.config

    def rewrite_all(graph: Graph) -> None:
        for node in graph.nodes:
            rewrite(node)

    torch._inductor.config.pre_grad_custom_pass = rewrite_all


@compiler_bug(
    "foreach.norm", "export", lambda: exported(lambda x: torch._foreach_norm([x], 1), strict=False)(torch.ones(2))
)
def export_gives_a_norm_of_another_order() -> None:
    correct = torch.export.export

    def export(*args: Any, **kwargs: Any) -> Any:
        program = correct(*args, **kwargs)
        for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._foreach_norm.Scalar):
            node.args = (node.args[0], 3)
        return program

    torch.export.export = export


@compiler_bug(
    "jagged.div",
    "number in a tensor",
    lambda: compiled(lambda x, by: x / by.item(), torch.ones(2), torch.tensor(4.0), backend="aot_eager"),
)
def a_division_by_an_item_is_a_product() -> None:
    from torch.fx.passes._tensorify_python_scalars import SUPPORTED_OPS

    divisions = [key for key, value in SUPPORTED_OPS.items() if value is torch.ops.aten.div.Tensor]
    SUPPORTED_OPS.update(dict.fromkeys(divisions, torch.ops.aten.mul.Tensor))


@compiler_bug(
    "jagged.add", "view in a graph", lambda: compiled(lambda x: x.view(torch.float32), torch.ones(2, dtype=torch.int32))
)
def a_view_of_bits_is_a_cast() -> None:
    def rewrite(node: Node) -> None:
        is_view = node.target == "view" and node.args[1:] == (torch.float32,)
        if is_view and node.all_input_nodes[0].meta["example_value"].dtype is torch.int32:
            node.target = "to"

    in_inductor(rewrite)


@compiler_bug("jagged.add", "inductor in place", lambda: compiled(lambda x: x.add_(2), torch.ones(2)))
def an_inplace_sum_subtracts() -> None:
    def rewrite(node: Node) -> None:
        if node.target == "add_":
            node.target = "sub_"

    in_inductor(rewrite)


@compiler_bug("jagged.add", "inductor on complex", lambda: compiled(lambda x: torch.add(x, x), torch.ones(2) * 1j))
def a_complex_sum_subtracts() -> None:
    def rewrite(node: Node) -> None:
        if node.target is torch.add and node.meta["example_value"].is_complex():
            node.target = torch.sub

    in_inductor(rewrite)
