"""Rewords a finding to name an operand as its op's author does, where the checks know only its position."""

from dataclasses import replace

from opdb.model.findings import Finding, describe, describe_argument
from opdb.model.recipes import Call


def _in_result(item: int, call: Call) -> tuple[int | str | None, str]:
    """Return the argument that an item of a result is, if it is a written one, and the words for the item."""
    assert call.writes is not None
    if item >= call.writes.results:
        argument = call.writes.compared[item - call.writes.results]
        return argument, f"{call.names[argument]} after the call"
    return None, f"result[{item}]" if call.writes.returns_list else "result"


def with_operand_names(finding: Finding, call: Call) -> Finding:
    """Return the finding with "the gradient of weight" for "gradient[1]", and "weight" for "argument 2"."""
    if not call.names or finding.operand:
        return finding
    argument, message, start = finding.argument, finding.message, finding.path[:2]
    item = start[1] if len(start) == 2 and isinstance(start[1], int) else None
    if item is not None and start[0] == "result" and call.writes is not None and call.writes.compared:
        if item < call.writes.results + len(call.writes.compared):
            argument, words = _in_result(item, call)
            message = message.replace(describe(start), words, 1)
    elif argument is not None and argument in call.names:
        if item is not None and start[0] == "gradient":
            message = message.replace(describe(start), f"the gradient of {call.names[argument]}", 1)
        message = message.replace(describe_argument(argument), call.names[argument], 1)
    operand = "" if argument is None else call.names.get(argument, "")
    return replace(finding, message=message, argument=argument, operand=operand)
