"""Small made-up results and reports, for the tests of what reads them."""

from opdb import Watched, WatchFinding
from opdb.model.results import Case, CaseResult, Finding
from pytest_njt.reporting import watched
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


def line(where, op="jagged.sum", *, known=None, **fields):
    """A watched program's finding."""
    facts = finding(where, known=known)
    return WatchFinding(op, where, facts.kind, facts.message, known, case=Case(op, "forward"), facts=facts, **fields)


def program(*lines, name="train.py", right=("jagged.sum",), unchecked=()):
    """The record of a watched program that called each of `right` once, besides its wrong lines."""
    tally = Watched([each for each in lines if not each.excused], [each for each in lines if each.excused])
    tally.compared_by_case.update([*(Case(op, "forward") for op in right), *(each.case for each in lines)])
    tally.unchecked_by_reason.update((op, "no reference") for op in unchecked)
    return watched.watch_record(tally, ["pytest-njt", "watch", name])


def watch_report(*programs, partial=False):
    return watched.report_of(programs, "2.13.0", partial=partial)
