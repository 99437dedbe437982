"""Adds the op cases to pytest's collection, with their markers, and keeps this shard's part of it."""

import hashlib
from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypedDict

import pytest

from opdb.checks import CHECKS
from opdb.engine.selection import estimated_seconds
from opdb.model.results import Case
from opdb.runtime.dtypes import DTYPES
from pytest_njt.plugin import sharding
from pytest_njt.plugin.isolation.supervisor import Supervisor
from pytest_njt.plugin.item import CaseItem
from pytest_njt.plugin.plan import Plan


class Census(TypedDict):
    """The op cases that -k, -m and --deselect left."""

    cases: int  # in all shards
    digest: str  # of their ids
    in_shard: int


def take_census(ids: Iterable[str], in_shard: int) -> Census:
    ordered = sorted(ids)
    digest = hashlib.sha256("\n".join(ordered).encode()).hexdigest()[:16]
    return Census(cases=len(ordered), digest=digest, in_shard=in_shard)


class Group(pytest.Collector):
    """A node without a file: `njt`, or an op under it."""

    members: list[pytest.Item | pytest.Collector]

    def collect(self) -> Iterator[pytest.Item | pytest.Collector]:
        return iter(self.members)


class Collection:
    """The plugin of a process that collects and runs op cases."""

    def __init__(self, config: pytest.Config, plan: Plan) -> None:
        self._plan = plan
        # Tracing loads the compiler and eager checks have large samples, so one child would need the memory of both.
        self._eager, self._tracing = Supervisor(config, plan), Supervisor(config, plan)
        self.census: Census | None = None
        config.add_cleanup(self._eager.close)
        config.add_cleanup(self._tracing.close)
        self._markers = _register_markers(config, plan.cases.values())

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            # First, because a user's test that starts CUDA or autograd's threads rules out forking after it.
            report.result.insert(0, self._tree(collector))
        return report

    def _tree(self, session: pytest.Session) -> Group:
        root = Group.from_parent(session, name="njt", nodeid="njt")
        root.add_marker(self._markers["njt"])
        ops: dict[str, Group] = {}
        for case in self._plan.cases.values():
            if case.op not in ops:
                ops[case.op] = Group.from_parent(root, name=case.op, nodeid=f"njt::{case.op}")
                ops[case.op].members = []
            # On an accelerator, a second child would cost a second context.
            supervisor = self._tracing if CHECKS[case.check].traces and case.device == "cpu" else self._eager
            item = CaseItem.from_parent(ops[case.op], case=case, plan=self._plan, supervisor=supervisor)
            for name in (case.namespace, case.check, _device_type(case), case.dtype):
                if name in self._markers:
                    item.add_marker(self._markers[name])
            if CHECKS[case.check].compiles:
                item.add_marker(pytest.mark.dynamo_strict)
            ops[case.op].members.append(item)
        root.members = list(ops.values())
        return root

    # First, so that a plugin that shuffles has the last word.
    @pytest.hookimpl(specname="pytest_collection_modifyitems", tryfirst=True)
    def pytest_restore_running_order(self, items: list[pytest.Item]) -> None:
        """The tree has them by op, but the plan's order lets ops share their operands."""
        rank = {case_id: index for index, case_id in enumerate(self._plan.cases)}
        items.sort(key=lambda item: rank.get(item.nodeid, len(rank)))

    # After -k and -m, so that shards of a selection are balanced; before --lf, which differs between machines.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        cases = [item.case for item in items if isinstance(item, CaseItem)]
        if self._plan.options.shard is not None:
            index, count = self._plan.options.shard
            estimates = {case.id: estimated_seconds(case, self._plan.settings) for case in cases}
            shards = sharding.assign(sharding.costs(estimates, self._plan.durations), count)
            mine: list[pytest.Item] = []
            others: list[pytest.Item] = []
            for item in items:
                shard = shards.get(item.nodeid) or sharding.by_hash(item.nodeid, count)
                (mine if shard == index else others).append(item)
            config.hook.pytest_deselected(items=others)
            items[:] = mine
        self.census = take_census((case.id for case in cases), sum(isinstance(item, CaseItem) for item in items))
        if hasattr(config, "workeroutput"):
            config.workeroutput["njt_census"] = self.census

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        """The xdist controller collects nothing, so it takes a worker's word."""
        self.census = getattr(node, "workeroutput", {}).get("njt_census", self.census)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "call" and isinstance(item, CaseItem):
            item.complete_report(report, call)
        return report

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_handlecrashitem(self, crashitem: str) -> bool | None:
        """Keeps pytest-rerunfailures from giving a second chance to a case that killed its xdist worker."""
        return True if crashitem in self._plan.cases else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """Takes over pytest-timeout's limit, since its thread method would end pytest before any report is written."""
        if not isinstance(item, CaseItem) or self._plan.options.isolation == "none":
            return None
        item.time_limit = settings.timeout
        return True


def _device_type(case: Case) -> str:
    return case.device.partition(":")[0]


def _register_markers(config: pytest.Config, cases: Iterable[Case]) -> dict[str, pytest.MarkDecorator]:
    meanings = {"njt": "an op case"}
    meanings |= {check: f"an op case of the {check} check" for check in CHECKS}
    meanings |= {dtype: f"an op case in {dtype}" for dtype in DTYPES}
    for namespace, device in sorted({(case.namespace, _device_type(case)) for case in cases}):
        meanings.setdefault(namespace, f"an op case in the {namespace} namespace")
        meanings.setdefault(device, f"an op case on {device}")
    names = [name for name in meanings if not name.startswith("_")]  # pytest refuses such a marker
    for name in names:
        config.addinivalue_line("markers", f"{name}: {meanings[name]} (pytest-njt)")
    return {name: getattr(pytest.mark, name) for name in names}
