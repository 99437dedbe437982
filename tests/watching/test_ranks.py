"""Ranks that pool their shards have a call on DTensors checked, and none of them ever waits for another."""

import json
import subprocess
import sys

import pytest

from opdb import known
from opdb.runtime.devices import torch_release

pytestmark = pytest.mark.skipif(torch_release() < (2, 11), reason="the programs need sharding rules that came later")
BUGS = [
    bug
    for bug in known.load().issues
    if bug.effect == "silent" and not bug.duplicate_of and bug.selectors[0].checks == ("sharded",)
    if not bug.selectors[0].versions or torch_release() in bug.selectors[0].versions
]
HEAD = """\
import os, json, torch, opdb
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)
store, rank = f"file://{os.getcwd()}/store", 0
for bit in range(RANKS // 2):
    rank += (os.fork() > 0) << bit
torch.distributed.init_process_group("gloo", store, rank=rank, world_size=RANKS)
mesh = DeviceMesh("cpu", torch.arange(RANKS).view((2,) * (RANKS // 2)))
torch.manual_seed(rank)
"""
TAIL = """\
seen = [None] * RANKS
own = [[(each.op, each.known, each.message) for each in watched.findings], watched.faults]
torch.distributed.all_gather_object(seen, [*own, watched.compared, sorted(watched.unchecked_by_reason)])
if rank < RANKS - 1:
    os._exit(0)
print(json.dumps(seen))
"""


def on_ranks(njt, body, ranks=2):
    """Return the findings of all ranks, how many calls they compared, and why they left others unchecked."""
    njt.write("ranks.py", f"RANKS = {ranks}\n{HEAD}{body}{TAIL}")
    done = subprocess.run([sys.executable, "ranks.py"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    findings, faults, compared, unchecked = zip(*json.loads(done.stdout), strict=True)
    assert not any(faults), faults
    return [x for own in findings for x in own], sum(compared), {why for own in unchecked for _, why in own}


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.id)
def test_a_silent_bug_of_dtensor_is_named(njt, bug):
    # The first rank would otherwise end before the watch has told of its finding.
    njt.write("repro.py", bug.repro.replace("if rank == 0:", "torch.distributed.barrier()\nif rank == 0:"))
    command = [sys.executable, "-m", "pytest_njt", "watch", "--report=r.json", "repro.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    findings = [each for case in json.loads((njt.path / "r.json").read_text())["cases"] for each in case["findings"]]
    assert [each["known"] for each in findings] == [bug.id], done.stderr


def test_sound_calls_on_a_grid_whose_shares_cancel(njt):
    program = """\
def partial(dtype, *placements):
    torch.manual_seed(rank // 2 if placements[1] == Replicate() else rank)
    return DTensor.from_local(torch.randn(50, 6).to(dtype) + 30 * (-1) ** (rank // 2), mesh, placements)
with opdb.watch(check_all=True) as watched:
    for dtype in (torch.float32, torch.bfloat16):
        xs = [partial(dtype, Partial(), each) for each in (Partial(), Shard(1), Replicate())]
        torch._foreach_mul(xs, 0.3), torch._foreach_exp(xs), torch._foreach_add(xs, xs, alpha=0.7)
        param = distribute_tensor(torch.randn(50, 12).to(dtype), mesh, [Replicate(), Shard(1)])
        optimizer = torch.optim.Adam([param], lr=0.1, foreach=True)
        for _ in range(2):
            param.grad = xs[1].redistribute(mesh, [Shard(0), Shard(1)])
            optimizer.step()
"""
    findings, compared, reasons = on_ranks(njt, program, 4)
    assert (findings, compared) == ([], 10) and len(reasons) == 1


def test_a_planted_bug_in_a_partial_tensor_is_found_at_its_place_in_the_list(njt):
    program = """\
library = torch.library.Library("aten", "IMPL")
library.impl("_foreach_neg", lambda tensors: [-each * (1 + rank / 100) for each in tensors], "CPU")
xs = [DTensor.from_local(torch.ones(3), mesh, [each]) for each in (Shard(0), Partial())]
with opdb.watch() as watched:
    torch._foreach_neg(xs)
"""
    [(op, name, message)], _, _ = on_ranks(njt, program)
    assert (op, name) == ("foreach.neg", None) and message.startswith("result[1]")


@pytest.mark.parametrize("size", [2, 1_000_000])
def test_an_overflow_on_another_rank_is_no_finding(njt, size):
    program = f"""\
gradient, found_inf = DTensor.from_local(torch.ones({size}) / rank, mesh, [Shard(0)]), torch.zeros(())
with opdb.watch() as watched:
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], found_inf, torch.tensor(0.5))
assert found_inf == 1
"""
    findings, compared, _ = on_ranks(njt, program)
    assert (findings, compared) == ([], 3 if size == 2 else 2)


def test_a_rank_that_is_watched_alone_goes_on_and_stops_posting(njt):
    program = """\
x = DTensor.from_local(torch.ones(3), mesh, [Partial()])
with opdb.watch(check_all=True) as watched:
    for _ in range(40 * rank):
        torch._foreach_neg([x])
for _ in range(40 * (1 - rank)):
    torch._foreach_neg([x])
"""
    findings, compared, reasons = on_ranks(njt, program)
    assert (findings, compared) == ([], 0) and any("aren't all watched" in each for each in reasons)
