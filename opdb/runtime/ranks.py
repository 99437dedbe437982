"""Runs a function on several ranks, which are threads of this process and need no network.

The threads take turns: one runs until it ends or waits in a collective. Their process groups are visible only to them,
and are gone when the function has run. Standalone scripts get a copy of this file, so it uses only torch.
"""

# Torch declares the collectives of a process group with several overloads each.
# mypy: disable-error-code="override, assignment"

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import reduce
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist


class Exchange:
    """Where the ranks meet. It knows who waits for whom, so a collective that can never finish raises at once."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.turn = threading.Condition()  # the rank that holds it runs
        self.posted: dict[tuple, list] = {}  # by group and rank: what that rank gave to each collective so far
        self.waiting: dict[int, Callable[[], bool]] = {}  # by rank: whether its collective is complete
        self.ended: set[int] = set()
        self.stranded: set[int] = set()  # the ranks that waited in vain

    def is_stuck(self) -> bool:
        blocked = [rank for rank, is_complete in self.waiting.items() if not is_complete()]
        return len(blocked) + len(self.ended) == self.size

    def gather(self, rank: int, members: tuple, collective: str, tensor: torch.Tensor) -> list:
        """Return the tensors that all `members` give to their next collective, as copies on the CPU."""
        posts = [self.posted.setdefault((members, each), []) for each in members]
        own = self.posted[members, rank]
        number = len(own)
        own.append((f"{collective} of {tensor.numel()} {tensor.dtype}", tensor.to("cpu", copy=True)))

        def is_complete() -> bool:
            return all(len(each) > number for each in posts)

        self.waiting[rank] = is_complete
        self.turn.notify_all()
        self.turn.wait_for(lambda: is_complete() or self.is_stuck())
        del self.waiting[rank]
        if not is_complete():
            self.stranded.add(rank)
            raise RuntimeError(f"rank {rank} would hang, since no other rank joins its {own[number][0]}")
        calls, tensors = zip(*(each[number] for each in posts), strict=True)
        if len(set(calls)) > 1:
            raise RuntimeError(f"the ranks call different collectives: {', '.join(calls)}")
        return list(tensors)


def finished_work(result: object) -> Any:
    future: torch.futures.Future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


class ThreadGroup(dist.ProcessGroup):
    """One rank's end of a process group, with the collectives that DTensor calls."""

    def __init__(self, exchange: Exchange, rank: int, members: tuple) -> None:
        super().__init__(members.index(rank), len(members))  # type: ignore[call-arg, arg-type]
        self.exchange, self.global_rank, self.members = exchange, rank, members

    @property
    def group_name(self) -> Any:
        return f"thread {self.global_rank} of {self.members}"

    def gathered(self, collective: str, tensor: torch.Tensor) -> list:
        return self.exchange.gather(self.global_rank, self.members, collective, tensor)

    def reduced(self, collective: str, tensor: torch.Tensor, options: Any) -> torch.Tensor:
        name = options.reduceOp.op.name
        combine = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MAX": torch.maximum, "MIN": torch.minimum}
        total = reduce(combine[name], self.gathered(f"{collective} ({name})", tensor))  # type: ignore[call-overload]
        return total / len(self.members) if name == "AVG" else total

    def own_part(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flatten().tensor_split(len(self.members))[self.rank()]

    def allreduce(self, tensors: list, options: Any) -> Any:
        for tensor in tensors:
            tensor.copy_(self.reduced("all-reduce", tensor, options))
        return finished_work(tensors)

    def allgather_into_tensor_coalesced(self, outputs: list, inputs: list, options: Any = None) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            output.copy_(torch.stack(self.gathered("all-gather", tensor)).view(output.shape))
        return finished_work(outputs)

    def reduce_scatter_tensor_coalesced(self, outputs: list, inputs: list, options: Any) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            output.copy_(self.own_part(self.reduced("reduce-scatter", tensor, options)).view(output.shape))
        return finished_work(outputs)

    def alltoall_base(self, output: torch.Tensor, tensor: torch.Tensor, *splits_and_options: Any) -> Any:
        """DTensor pads its shards first, so the splits are always equal."""
        output.copy_(torch.cat([self.own_part(each) for each in self.gathered("all-to-all", tensor)]).view_as(output))
        return finished_work([output])

    # Newer releases call them by these names.
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base


class WorldByThread:
    """Stands in for torch's record of its process groups. A rank sees its own, and other threads see the usual one."""

    def __init__(self, usual: object) -> None:
        vars(self).update(usual=usual, ranks=threading.local())

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(self.ranks, "world", self.usual), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(getattr(self.ranks, "world", self.usual), name, value)


def joined_mesh(exchange: Exchange, rank: int, grid: torch.Tensor, device_type: str, cleanup: ExitStack) -> Any:
    """Make the calling thread's process groups, and return its mesh over the ranks in `grid`."""
    from torch.distributed.device_mesh import DeviceMesh

    c10d: Any = dist.distributed_c10d
    everyone = tuple(range(exchange.size))
    lines = (grid.movedim(dim, -1).reshape(-1, size).tolist() for dim, size in enumerate(grid.shape))
    along_dims = [next(tuple(line) for line in each if rank in line) for each in lines]
    groups = {members: ThreadGroup(exchange, rank, members) for members in (everyone, *along_dims)}
    c10d._world.ranks.world = SimpleNamespace(
        default_pg=groups[everyone],
        pg_map=dict.fromkeys(groups.values(), ("threads", None)),
        pg_names={group: group.group_name for group in groups.values()},
        pg_group_ranks={group: {each: members.index(each) for each in members} for members, group in groups.items()},
        pg_coalesce_state={},
    )
    for group in groups.values():
        c10d._register_process_group(group.group_name, group)
        cleanup.callback(c10d._unregister_process_group, group.group_name)
    # DTensor caches a rank's shard sizes by mesh for the whole process, so no two ranks' meshes may be equal.
    names = tuple(f"dim{dim}_of_rank{rank}" for dim in range(grid.dim()))
    return DeviceMesh.from_group([groups[each] for each in along_dims], device_type, grid, mesh_dim_names=names)


def on_ranks(mesh_shape: tuple, device: torch.device, work: Callable) -> list:
    """Call `work` with each rank's device mesh, and return the results in the order of the ranks.

    All ranks share `device`. If any raises, this raises the error of the first that wasn't just left waiting.
    """
    from torch._subclasses.fake_tensor import FakeTensorMode

    # DTensor uses fake tensors. In a CUDA build with no GPU, some releases make up a device at their first use, and
    # keep it in that thread's storage. They crash once that thread has ended, so it mustn't be a rank.
    with FakeTensorMode():
        pass
    grid = torch.arange(torch.Size(mesh_shape).numel(), device="cpu").view(mesh_shape)
    exchange = Exchange(grid.numel())
    results: dict[int, object] = {}
    errors: dict[int, BaseException] = {}

    def run(rank: int) -> None:
        with exchange.turn, ExitStack() as cleanup:
            try:
                if device.index:  # each thread starts on the first device
                    getattr(torch, device.type).set_device(device.index)
                results[rank] = work(joined_mesh(exchange, rank, grid, device.type, cleanup))
            except BaseException as error:  # the caller's thread raises it again
                errors[rank] = error
            exchange.ended.add(rank)
            exchange.turn.notify_all()
        may_exit[rank].wait()

    # Threads that have used DTensor can deadlock if they exit at the same time, as their thread-local state is freed.
    # So they exit one by one, after all have finished.
    may_exit = [threading.Event() for _ in range(exchange.size)]
    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(exchange.size)]
    c10d: Any = dist.distributed_c10d
    usual, c10d._world = c10d._world, WorldByThread(c10d._world)
    try:
        for thread in threads:
            thread.start()
        with exchange.turn:
            exchange.turn.wait_for(lambda: len(exchange.ended) == exchange.size)
        for thread, event in zip(threads, may_exit, strict=True):
            event.set()
            thread.join()
    finally:
        c10d._world = usual
    if errors:
        raise errors[min(errors, key=lambda rank: (rank in exchange.stranded, rank))]
    return [results[rank] for rank in range(exchange.size)]
