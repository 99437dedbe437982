"""Planted bugs in DTensor's rules. Each is right on plain tensors, and on a single rank."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.planted.planting import BUGS, Bug, Kernel
from opdb.runtime.ranks import on_ranks
from opdb.tensors.arguments import replaced
from opdb.tensors.shards import distributed, full_tensor

aten = torch.ops.aten


def on_first_rank(item: str, values: list[float], call: Callable[[list[torch.Tensor]], Any]) -> Callable[[], Any]:
    """Return a witness: what rank 0 of two gets from `call`, on a list of one tensor that is spread as `item` says."""

    def work(mesh: Any) -> Any:
        return replaced(call([distributed(torch.tensor(values), item, mesh)]), torch.Tensor, full_tensor)

    return lambda: on_ranks((2,), torch.device("cpu"), work)[0]


def rule(op: str, overload: Any, witness: Callable[[], Any]) -> Callable[[Kernel], None]:
    """Decorate a function that takes the place of DTensor's rule. It gets the overload, and then its arguments."""

    def add(faulty: Kernel) -> None:
        def plant() -> None:
            from torch.distributed.tensor import DTensor

            handlers: Any = DTensor._op_dispatcher._custom_op_handlers
            handlers[overload] = lambda called, args, kwargs: faulty(called, *args, **kwargs)

        BUGS.append(Bug(faulty.__name__, op, "sharding", plant, witness))

    return add


def shards(tensors: list[Any]) -> list[torch.Tensor]:
    return [each._local_tensor for each in tensors]


def placed_like(results: list[torch.Tensor], tensors: list[Any]) -> list[torch.Tensor]:
    return [type(like)(local, like._spec, requires_grad=False) for local, like in zip(results, tensors, strict=True)]


def overflow_flag(gradients: list[torch.Tensor]) -> torch.Tensor:
    found_inf = torch.zeros(())
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, torch.ones(()))
    return found_inf


@rule("foreach.abs", aten._foreach_abs.default, on_first_rank("sum", [1.0, -2.0], torch._foreach_abs))
def sharded_abs_is_taken_for_linear(overload: Kernel, tensors: list[Any]) -> list[torch.Tensor]:
    return placed_like(overload(shards(tensors)), tensors)


@rule("train.clip_grad_norm", aten._foreach_norm.Scalar, on_first_rank("rows", [3.0, 4.0], torch._foreach_norm))
def sharded_norms_are_added_up(overload: Kernel, tensors: list[Any], *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    from torch.distributed.tensor import DTensor, Partial

    norms = zip(overload(shards(tensors), *args, **kwargs), tensors, strict=True)
    return [
        DTensor.from_local(norm, like.device_mesh, [Partial() if each.is_shard() else each for each in like.placements])
        for norm, like in norms
    ]


@rule(
    "amp.unscale",
    aten._amp_foreach_non_finite_check_and_unscale_.default,
    on_first_rank("rows", [1.0, torch.inf], overflow_flag),
)
def sharded_overflow_is_not_shared(overload: Kernel, gradients: list[Any], *flag_and_scale: torch.Tensor) -> None:
    overload(shards(gradients), *flag_and_scale)
