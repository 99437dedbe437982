"""Small made-up results and reports, for the tests of what reads them."""

from opdb.model.results import Case, CaseResult, Finding
from pytest_njt.reporting.report import build_report, case_record


def finding(sample="s1", kind="wrong-value", *, message="got 1, expected 2", check="forward", tags=(), known=None):
    return Finding(kind, message, check, sample, tuple(tags), known)


def result(op="foreach.neg", *findings, check="forward", device="cpu", dtype="float32", unsupported=0, **fields):
    known = sum(each.known is not None for each in findings)
    samples = {"known": known, "unsupported": unsupported, "failed": len(findings) - known}
    samples = {"passed": 0 if "skipped" in fields else max(0, 10 - sum(samples.values())), **samples}
    return CaseResult(Case(op, check, device, dtype), samples, list(findings), **fields)


def report(*results, **fields):
    defaults = {"torch_version": "2.13.0", "seed": 0, "level": "default", "backend": None, "shard": None}
    defaults |= {"selection": {}, "partial": False, "titles": {}}
    return build_report(map(case_record, results), **defaults | fields)
