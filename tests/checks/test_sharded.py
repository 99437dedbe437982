"""The `sharded` check catches what is wrong only across ranks, and its ranks neither hang nor leave anything behind."""

import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import opdb
from opdb.checks.sharded import OLDEST_RELEASE
from opdb.runtime.devices import torch_release
from opdb.runtime.ranks import on_ranks
from opdb.scripts import script_for
from opdb.tensors.shards import PLACEMENTS, on_shards

pytestmark = pytest.mark.skipif(not dist.is_available() or torch_release() < OLDEST_RELEASE, reason="needs DTensor")
CPU = torch.device("cpu")


def run(op, **options):
    [result] = opdb.run(op, "sharded", devices="cpu", **options)
    return result


def plant(monkeypatch, name, on_dtensors):
    """Replaces a foreach function for DTensors alone. `on_dtensors` gets the real one first."""
    real = getattr(torch, name)

    def planted(tensors):
        return on_dtensors(real, tensors) if all(hasattr(each, "placements") for each in tensors) else real(tensors)

    monkeypatch.setattr(torch, name, planted)


def on_each_shard(function, tensors):
    shards = function([each.to_local() for each in tensors])
    return [
        like.from_local(shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
        for shard, like in zip(shards, tensors, strict=True)
    ]


def test_an_op_that_is_taken_for_linear(monkeypatch):
    clean = run("foreach.abs")
    assert clean.compared and not clean.new_findings
    plant(monkeypatch, "_foreach_abs", on_each_shard)
    found = run("foreach.abs").new_findings
    assert found and all(each.aspect == "values" and "partial" in each.tags for each in found)


def test_a_replica_that_is_one_ulp_off(monkeypatch):
    def off_on_the_last_rank(real, tensors):
        is_last = dist.get_rank() == dist.get_world_size() - 1
        return on_each_shard(lambda shards: [x.nextafter(x + is_last) for x in real(shards)], tensors)

    plant(monkeypatch, "_foreach_exp", off_on_the_last_rank)
    [finding] = run("foreach.exp", samples="list:placement=grid-hybrid").new_findings
    assert (finding.kind, finding.aspect) == ("wrong-value", "ranks")


def test_a_shard_of_an_input_that_is_overwritten(monkeypatch):
    def writes_on_rank_1(real, tensors):
        results = real(tensors)
        tensors[0].to_local().add_(dist.get_rank())
        return results

    plant(monkeypatch, "_foreach_neg", writes_on_rank_1)
    assert [each.kind for each in run("foreach.neg", samples="list").new_findings] == ["input-changed"]


@pytest.mark.parametrize("label", [each for each in PLACEMENTS if each != "plain"])
def test_torch_puts_the_shards_together_as_they_were(label):
    tensors = [torch.randn(shape) for shape in ((5, 3), (1, 4), (), (8, 2, 3))]
    assert all(map(torch.equal, on_shards(list, {0: label}, [each.clone() for each in tensors]), tensors))


def test_a_rank_that_raises_frees_the_others():
    def work(mesh):
        if dist.get_rank() == 3:
            raise KeyError("only here")
        dist.all_reduce(torch.ones(1))

    with pytest.raises(KeyError, match="only here"):
        on_ranks((2, 2), CPU, work)


def test_the_ranks_free_their_threads_one_by_one_after_all_have_finished():
    """Threads that have used DTensor can deadlock if they exit together."""
    events, local = [], threading.local()

    class Freed:
        def __del__(self):
            events.append("exits")
            time.sleep(0.02)  # lets another thread run, if one is exiting too
            events.append("gone")

    def work(mesh):
        local.state = Freed()
        events.append("works")

    on_ranks((2, 2), CPU, work)
    assert events == ["works"] * 4 + ["exits", "gone"] * 4


def test_collectives_that_do_not_match_raise():
    with pytest.raises(RuntimeError, match="rank 1 would hang"):
        on_ranks((2,), CPU, lambda mesh: dist.get_rank() and dist.all_reduce(torch.ones(1)))
    with pytest.raises(RuntimeError, match="different collectives"):
        on_ranks((2,), CPU, lambda mesh: dist.all_reduce(torch.ones(1 + dist.get_rank())))


def test_no_group_or_thread_is_left_and_a_users_group_is_untouched(monkeypatch):
    threads = threading.active_count()
    assert run("foreach.neg", samples="list").compared
    assert not dist.is_initialized() and threading.active_count() == threads

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which a process group replaces
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        own = dist.group.WORLD
        assert run("foreach.neg", samples="list").outcome == "passed"
        dist.all_reduce(total := torch.ones(1))
        assert dist.group.WORLD is own and total == 1
    finally:
        dist.destroy_process_group()


def test_it_is_skipped_without_torch_distributed(monkeypatch):
    monkeypatch.setattr(dist, "is_available", lambda: False)
    assert "no torch.distributed" in run("foreach.neg").skipped


def test_the_script_brings_its_own_ranks():
    result = run("amp.unscale", samples="lone:sizes=4x6_5x3:placement=mixed")
    script = script_for(result.case, result.findings[0])
    assert "did not fail" not in script and "opdb" not in script, script
    with pytest.raises(AssertionError, match="the ranks disagree"):
        exec(script, {"__name__": "__main__"})
