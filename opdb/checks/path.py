"""The `path` check: a foreach call takes the route, fast or slow, that the rules predict."""

from dataclasses import replace

from opdb import routes
from opdb.checks.base import Check
from opdb.checks.blame import plain_call_findings
from opdb.checks.call import is_writable
from opdb.covering import Strength
from opdb.families import LARGE, SPECIAL, axis
from opdb.findings import Finding
from opdb.trial import Trial
from opdb.verdicts import Compared, NoReference, Verdict


def check_path(trial: Trial) -> Verdict:
    operands = trial.builder().build()
    call, error = trial.attempt(lambda: routes.observe(lambda: trial.call(operands), trial.device))
    if error is not None:  # it took no route; whether it was right to refuse is for the other checks to say
        return NoReference("the call was refused")
    if call is None:
        return NoReference(f"{trial.op.name} calls no foreach operator", by_design=True)
    trial.routes[call.route] = trial.routes.get(call.route, 0) + 1
    expected, reason = routes.predict(call, trial.op.routing, trial.device)
    if expected is None:
        return NoReference(f"either route is right: {reason}")
    if expected == call.route:
        return Compared()
    taken = f"the slow route ({call.per_tensor_op} on each tensor)" if call.route == routes.SLOW else "the fast route"
    finding = Finding("wrong-path", f"took {taken}, but {reason}", aspect="route", got=call.route, expected=expected)
    # Where the wrong route gives a wrong result, that is the one bug.
    wrong = [each for each in plain_call_findings(trial) if each.aspect != "version-counter"]
    return Compared(wrong) if wrong else trial.report(Compared([finding]))


_EVERYWHERE = Check(
    "path",
    check_path,
    applies=lambda op: op.routed and op.backend is None,
    axes=lambda op: (axis("variant", *(each for each in op.variants if each != "out"), key=True),),
    accepts=is_writable,
    compares_results=False,
    without=frozenset({SPECIAL}),  # no rule looks at the values
    seconds=0.01,
)
# The CPU has only the slow route, so a few samples are enough to show that the route is seen.
PATH = replace(
    _EVERYWHERE,
    on_cpu=replace(
        _EVERYWHERE,
        without=frozenset({SPECIAL, LARGE}),
        level_dtypes=lambda level: ("float32",),
        strongest=lambda op: Strength.SINGLES,
        strongest_at_full=Strength.SINGLES,
        seconds=0.002,
    ),
)
