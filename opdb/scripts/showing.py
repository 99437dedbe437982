"""Writes the end of a script, for a sample or a watched call: the call, any backward pass, and the assertion."""

from opdb.checks import routes
from opdb.checks.gradient_answers import OUTPUT_GRADIENT, GradientAnswers
from opdb.model.findings import Finding
from opdb.model.op import Op
from opdb.scripts.assertions import Scene, assertion_for
from opdb.scripts.conditions import ConditionWriter
from opdb.scripts.gradients import gradient_lines
from opdb.scripts.operands import WrittenOperands
from opdb.scripts.script import Script, indented
from reference_impls import components

_OF_THE_CALL = ("call", "requires-grad", "ragged-size", "recompile")  # aspects that need no backward pass
_AS_COMPONENTS = """
def as_components(value):
    if isinstance(value, list | tuple):
        return [as_components(item) for item in value]
    return Components(components_of(value), ragged_dim_of(value)) if getattr(value, "is_nested", False) else value
"""


def _profiled(call: list[str], backward: list[str]) -> list[str]:
    return [
        "with torch.autograd.profiler.profile() as forward:",
        indented(call),
        *backward[:-1],
        "with torch.autograd.profiler.profile() as backward:",
        indented(backward[-1:]),
        "numbers = {-1} | {event.sequence_nr for event in forward.function_events}",
        'for event in (each for each in backward.function_events if each.name.startswith("autograd::engine::")):',
        '    assert event.sequence_nr in numbers, f"{event.name} has a sequence number that no forward op has"',
    ]


def showing(
    finding: Finding,
    op: Op,
    call: list[str],
    script: Script,
    operands: WrittenOperands,
    scene: Scene,
    differentiation: GradientAnswers | None,
    condition: ConditionWriter,
) -> list[str]:
    """Return lines that run `call`, which assigns to `result`, and that fail if it goes wrong as `finding` says."""
    is_of_forward = finding.aspect in _OF_THE_CALL or finding.path[:1] in (("result",), ("target",))
    result = scene.at(("result",))
    if differentiation is not None and not is_of_forward:
        preparation, passes, scene.roots["gradient"] = gradient_lines(differentiation, operands, result, condition)
        if finding.aspect == "sequence-number":
            return _profiled(call, [*preparation, *passes])
        if finding.aspect == OUTPUT_GRADIENT:
            preparation.append("before = [tensor.clone() for tensor in dense_tensors_in(grad_outputs)]")
        call = [*call, *preparation, *passes]
    elif op.judging.observe is not None and finding.kind == "wrong-value":
        script.copied.copy(components, ["Components"])
        observe = script.copied.function(op.judging.observe, "observe")
        words = (
            f"{key}=" * isinstance(key, str) + f"as_components({each})" for key, each in operands.arguments.items()
        )
        observed = f"observed = {observe}(as_components({result}), {', '.join(words)})"
        call = ["\n" + _AS_COMPONENTS + "\n", *call, observed]
        scene.roots, scene.is_split = dict.fromkeys(scene.roots, "observed"), True
    if finding.kind == "missing-error":
        refusal = 'except Exception:\n    pass\nelse:\n    raise AssertionError("the call was not refused")'
        return ["try:", indented(call), refusal]
    if finding.aspect == "route":
        is_right = "not " * (finding.got != routes.FAST) + "ops_under_foreach(profile)"
        profiled = ["with torch.autograd.profiler.profile() as profile:", indented(call)]
        return [*profiled, f"assert {is_right}, {finding.message!r}"]
    assertion = assertion_for(finding, scene)
    if assertion.refused or (finding.check == "errors" and assertion.before):
        call = ["try:", indented(call), "except Exception:\n    pass"]
    return [*assertion.before, *call, *assertion.after]
