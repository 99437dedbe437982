"""Turns the errors with which a check's wrapper around an op reports a fault into findings of the right kind.

A wrapper raises, and doesn't return a finding, so that a standalone script with a copy of it fails in the same way.
"""

from dataclasses import replace

from opdb.checks.promises import GeneratorMisused, InputChanged
from opdb.model.findings import GENERATOR, INPUT_STATE, Finding
from opdb.model.verdicts import Verdict
from opdb.tensors.shards import Inconsistent

_KIND_AND_ASPECT = {
    InputChanged.__name__: ("input-changed", INPUT_STATE),
    GeneratorMisused.__name__: ("wrong-value", GENERATOR),
    Inconsistent.__name__: ("wrong-value", "ranks"),
}


def with_wrapper_errors_named(verdict: Verdict) -> Verdict:
    def named(finding: Finding) -> Finding:
        if finding.error is None or finding.error.type not in _KIND_AND_ASPECT:
            return finding
        kind, aspect = _KIND_AND_ASPECT[finding.error.type]
        return Finding(kind, finding.error.text, aspect=aspect)

    return replace(verdict, findings=list(map(named, verdict.findings)))
