"""The `path` check: a foreach call takes the route, fast or slow, that the rules predict."""

from opdb.checks import routes
from opdb.checks.base import Check
from opdb.checks.call import is_writable
from opdb.checks.eager import eager_call
from opdb.checks.trial import Trial
from opdb.model.families import LARGE, SPECIAL, axis
from opdb.model.findings import Finding
from opdb.model.routing import SLOW
from opdb.model.verdicts import Compared, NoReference, Verdict


def check_path(trial: Trial) -> Verdict:
    """Make the call, count the route that it takes in `trial.routes`, and compare that with the predicted route."""
    operands = trial.builder().build()
    call, error = trial.attempt(lambda: routes.observe(lambda: trial.call(operands), trial.device))
    if error is not None:  # it took no route; whether it was right to refuse is for the other checks to say
        return NoReference("the call was refused")
    if call is None:
        return NoReference(f"{trial.op.name} calls no foreach operator", by_design=True)
    trial.routes[call.route] = trial.routes.get(call.route, 0) + 1
    assert trial.op.routing is not None
    expected, reason = routes.predict(call, trial.op.routing, trial.device)
    if expected is None:
        return NoReference(f"either route is right: {reason}")
    if expected == call.route:
        return Compared()
    taken = f"the slow route ({call.per_tensor_op} on each tensor)" if call.route == SLOW else "the fast route"
    finding = Finding("wrong-path", f"took {taken}, but {reason}", aspect="route", got=call.route, expected=expected)
    return trial.report(Compared([finding]))


PATH = Check(
    "path",
    check_path,
    applies=lambda op: op.routed and op.backend is None,
    axes=lambda op: (axis("variant", *(each for each in op.variants if each != "out"), key=True),),
    accepts=is_writable,
    compares_results=False,
    without=frozenset({SPECIAL}),  # no rule looks at the values
    without_on_cpu=frozenset({LARGE}),
    builds_on=eager_call,
)
