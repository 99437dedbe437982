"""Gets a whole result for a case, however many child processes that takes."""

import math
import time
import traceback
import warnings
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import pytest

from opdb.checks import CHECKS
from opdb.engine import registry
from opdb.engine.runner import run_case
from opdb.engine.selection import samples_of
from opdb.known.matching import explaining_rule
from opdb.model.findings import UNREPEATED, of_ended_process
from opdb.model.results import Case, CaseResult, Finding
from opdb.runtime import devices
from opdb.runtime.channel import Death, Failed, Interrupted, Ready
from pytest_njt.imports import import_compiler
from pytest_njt.plugin.isolation.growth import Growth
from pytest_njt.plugin.isolation.history import History
from pytest_njt.plugin.isolation.server import RunCase, TryOut, answer
from pytest_njt.plugin.isolation.spawned import spawn
from pytest_njt.plugin.options import COMPILE_TIMEOUT_FACTOR
from pytest_njt.plugin.plan import Plan
from pytest_njt.plugin.progress import Progress
from pytest_njt.plugin.workers import device_index

if TYPE_CHECKING:
    from opdb.runtime.child import Child

_START_SECONDS = 600.0
_TRY_OUT_SECONDS = 120.0
_SURE_TO_FORK_AGAIN = 1000  # cases
_MAX_DEATHS = 5000  # per case; more than any case has samples
_NOT_RUN = Finding("crash", "skipped on the way to the steps that have not been tried")


@dataclass
class Outcome:
    """What running a case came to."""

    result: CaseResult
    fatal: dict[str, Finding] = field(default_factory=dict)  # the steps that ended a process


def broken_result(case: Case, kind: str, message: str) -> CaseResult:
    """The result of a case that gave no verdicts: one finding, of no sample."""
    return CaseResult(case, findings=[Finding(kind, message, check=case.check)])


class _NoChild(Exception):
    """No child process can be started."""


class _OutOfTime(Exception):
    """The case as a whole has used up its time. The argument is the step that it was at."""


class Supervisor:
    """Keeps one child until it dies, grows too large or may be corrupt. The first is started by the first case."""

    def __init__(self, config: pytest.Config, plan: Plan) -> None:
        self._config = config
        self._plan = plan
        self._fork = plan.options.may_fork
        self._child: Child | None = None
        self._growth = Growth()
        self._corrupting = {issue.reported_id for issue in plan.known.issues if issue.corrupts_memory}
        self._started_one = False
        self._start_failure: str | None = None
        self._usable_devices: set[str] = set()  # in the current child, as are the next two
        self._ran_a_case = False
        self._history = History()
        self._deadline = math.inf  # of the current case

    def run(self, case: Case, time_limit: float = math.inf) -> Outcome:
        """`time_limit` is pytest-timeout's, in seconds for the whole case. Only a child can be held to it."""
        if self._plan.options.isolation == "none":
            return self._run_here(case)
        self._deadline = time.monotonic() + time_limit
        try:
            outcome = self._run_in_children(case)
            self._explain_crashes_by_corruption(outcome.result)
            return outcome
        except _OutOfTime as step:
            self.close()
            limit = f"the case took more than the {time_limit:g} s that pytest-timeout allows"
            return _broken(case, "timeout", f"{limit}; it was at: {str(step) or 'its start':.200}")
        except _NoChild as error:
            return _broken(case, "crash", f"could not start a process to run the ops in: {error}")
        except BaseException:  # such as Ctrl-C: the child is in the middle of the case
            self.close()
            raise

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.close()

    def _run_here(self, case: Case) -> Outcome:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                if index := self._index_for(case.device):
                    devices.module_of(case.device).set_device(index)
                return Outcome(run_case(case, self._plan.settings, self._plan.known))
            except Exception:
                return _broken(case, "unexpected-error", traceback.format_exc())

    def _ask(self, child: "Child", request: RunCase) -> object:
        """The child's reply, or a Death."""

        def on_wait(step: str) -> None:
            if time.monotonic() > self._deadline:
                raise _OutOfTime(step)
            progress.show(step)

        timeout = self._plan.options.timeout * (COMPILE_TIMEOUT_FACTOR if CHECKS[request.case.check].compiles else 1)
        with Progress(self._config, request.case, self._plan.settings) as progress:
            reply = child.ask(request, timeout, on_wait)
        child.pass_on_output()
        if isinstance(reply, Interrupted):
            raise KeyboardInterrupt
        return reply

    def _run_in_children(self, case: Case) -> Outcome:
        fatal: dict[str, Finding] = {}
        # Starting over after each death would be quadratic. So the steps that are known to be safe are skipped too,
        # until a run gets to the end; its result is of no use, but the next one can run them all and not die.
        safe: dict[str, Finding] = {}
        doubted: dict[str, Finding] = {}  # crashes in a child that had run other cases, which may not repeat
        short_of_memory: set[str] = set()  # steps that have run out of it once
        seconds_lost = 0.0
        while len(fatal) < _MAX_DEATHS:
            child = self._child_for(case.device)
            start = time.perf_counter()
            reply = self._ask(child, RunCase(case, safe | fatal))
            if safe and isinstance(reply, CaseResult | Failed):
                safe.clear()
                seconds_lost += time.perf_counter() - start
                continue
            if isinstance(reply, CaseResult):
                doubted = {step: finding for step, finding in doubted.items() if fatal.get(step, finding) is finding}
                # Such a bug shows by chance, so the step that died of it may not even be reached again.
                culprit = self._corrupting_bug(reply.findings)
                if culprit is None and any(step and step not in fatal for step in doubted):
                    fatal |= doubted  # once more, so that it is counted and matched like any crash of its sample
                    seconds_lost += time.perf_counter() - start
                    continue
                if not any(finding.aspect == UNREPEATED for finding in reply.findings):  # its step was no one sample
                    reply.findings += [self._of_whole_case(case, each, culprit) for each in doubted.values()]
                if reply.new_findings:  # the case may have had nothing to compare, but a skip would lose the crash
                    reply.skipped = None
                reply.seconds += seconds_lost
                self._after_case(child, reply)
                return Outcome(reply, fatal=fatal)
            if isinstance(reply, Failed):
                self._ran_a_case = True
                if case.device != "cpu":  # whatever it was may have left the device unusable
                    self.close()
                return _broken(case, "unexpected-error", reply.traceback, fatal)
            death = reply
            assert isinstance(death, Death)
            survived = [step for step in child.read_trail() if step != death.step]
            # A check that bisects or shrinks would answer a skipped step with more steps.
            if fatal and not (CHECKS[case.check].batching or CHECKS[case.check].draws):
                safe |= dict.fromkeys(survived, _NOT_RUN)
            self.close()
            seconds_lost += time.perf_counter() - start
            # A kernel in an earlier case may have corrupted the heap, and an idle child can be killed.
            if death.kind == "crash" and self._ran_a_case:
                self._history.add_steps(case, survived)
                doubted[death.step] = self._history.unrepeated(death)
            elif "out of memory" in death.message and death.step not in short_of_memory:
                short_of_memory.add(death.step)  # other processes, or what this one had cached, may have held it
            elif not death.step or death.step in fatal:
                return _broken(case, death.kind, f"outside any sample, {death.message}", fatal)
            else:
                fatal[death.step] = of_ended_process(death.kind, death.message)
                samples_of(case, self._plan.settings)  # cached, so that no further fork has to plan them
        return _broken(case, "crash", f"gave up after {_MAX_DEATHS} samples that each ended a process", fatal)

    def _after_case(self, child: "Child", result: CaseResult) -> None:
        self._ran_a_case = True
        self._history.add_steps(result.case, child.read_trail())
        self._history.add_findings(result)
        # Only a fork that has started no accelerator is cheap to replace.
        has_grown = self._fork and self._usable_devices == {"cpu"} and self._growth.is_excessive(child.pid)
        if has_grown or self._corrupting_bug(result.findings):
            self.close()

    def _corrupting_bug(self, findings: list[Finding]) -> str | None:
        return next((finding.known for finding in findings if finding.known in self._corrupting), None)

    def _explain_crashes_by_corruption(self, result: CaseResult) -> None:
        """Files a new crash under a known bug that corrupted memory earlier in the case, if the sample is sound alone.

        Running the case again proves nothing here: the bug strikes again, and the same later sample dies of it.
        """
        for index, finding in enumerate(result.findings):
            if finding.kind != "crash" or finding.known is not None or not finding.sample:
                continue
            culprit = self._corrupting_bug(result.findings[:index])
            if culprit is not None and self._is_sound_alone(replace(result.case, check=finding.check), finding.sample):
                message = f"alone in a fresh process, this sample does not crash\n{finding.message}"
                result.findings[index] = replace(finding, message=message, known=culprit, aspect=UNREPEATED)
                # One finding can stand for several samples of a further check, so with the last one all are known.
                failed = result.samples["failed"]
                explained = int(failed > 1) if result.new_findings else failed
                result.samples["failed"] -= explained
                result.samples["known"] += explained

    def _is_sound_alone(self, case: Case, sample: str) -> bool:
        self.close()
        reply = self._ask(self._child_for(case.device), RunCase(case, {}, sample))
        self.close()
        return isinstance(reply, CaseResult) and reply.outcome in ("passed", "xfailed")

    def _of_whole_case(self, case: Case, finding: Finding, culprit: str | None) -> Finding:
        finding = replace(finding, check=case.check)
        owner = registry.get(case.op, self._plan.settings.backend).owner
        rule = explaining_rule(finding, self._plan.known.rules(case, devices.torch_release(), owner))
        return replace(finding, known=culprit if rule is None else rule.issue.reported_id)

    def _index_for(self, device: str) -> int | None:
        return None if device == "cpu" or ":" in device else device_index(self._config, devices.count(device))

    def _child_for(self, device: str) -> "Child":
        child = self._child or self._start()
        if device not in self._usable_devices:
            request = TryOut(device, self._index_for(device))
            if self._fork and not isinstance(child.ask(request, _TRY_OUT_SECONDS), Ready):
                self.close()
                # Only a fresh fork that fails shows that this process is unfit to be forked.
                self._fork = self._ran_a_case
                return self._child_for(device)
            if not self._fork and request.device_index:
                child.ask(request, _TRY_OUT_SECONDS)  # if it fails, so does the case
            self._usable_devices.add(device)
        return child

    def _start(self) -> "Child":
        from opdb.runtime.child import Child  # POSIX only

        if self._start_failure is not None:
            raise _NoChild(self._start_failure)
        if self._fork and (self._started_one or len(self._plan.cases) >= _SURE_TO_FORK_AGAIN):
            import_compiler()  # or every further fork would
        self._started_one = True
        self._usable_devices.clear()
        self._ran_a_case = False
        self._history = History()
        start = None if self._fork else partial(spawn, self._config)
        try:
            child = self._child = Child(partial(answer, self._plan), start)
        except OSError as error:
            self._start_failure = str(error)
            raise _NoChild(self._start_failure) from error
        greeting = child.greeting(_TRY_OUT_SECONDS if self._fork else _START_SECONDS)
        if not isinstance(greeting, Death):
            return child
        self.close()
        if self._fork:
            self._fork = False
        else:
            self._start_failure = greeting.message
        return self._start()


def _broken(case: Case, kind: str, message: str, fatal: dict[str, Finding] | None = None) -> Outcome:
    return Outcome(broken_result(case, kind, message), fatal=fatal or {})
