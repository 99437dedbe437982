"""What a user reads: a case's failure, and the summary of the run."""

import os
import textwrap
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import torch

import opdb
from opdb.known.model import EFFECTS
from opdb.runtime import devices
from pytest_njt.plugin.advice import advice, usual_tags
from pytest_njt.plugin.plan import Plan
from pytest_njt.reporting.location import where_wrong
from pytest_njt.reporting.records import CaseRecord, FindingRecord
from pytest_njt.reporting.report import Cause, counted, group_by_cause, rerun_command
from reference_impls import components

# Shown without -v.
_FINDINGS_PER_CASE = 3
_CAUSES = 20
_KNOWN_BY_NAME = 3
_NEAR_ENTRIES = 3
_FRAMES = 3
_NOT_THE_AUTHORS = tuple(f"{Path(str(each.__file__)).parent}{os.sep}" for each in (torch, opdb, components))

Line = tuple[str, str | None]  # text, and its colour


def failure(record: CaseRecord, plan: Plan, verbosity: int) -> str:
    """The first line stands alone in pytest's short summary."""
    new = [finding for finding in record["findings"] if finding["known"] is None]
    shown = new if verbosity > 0 else _one_of_each_kind_first(new)[:_FINDINGS_PER_CASE]
    parts = [_headline(record, new)]
    for finding in shown:
        where = f"sample {finding['sample']}" if finding["sample"] else "the case as a whole"
        check = f" ({finding['check']} check)" if finding["check"] != record["check"] else ""
        body = [finding["message"].rstrip()]
        if place := where_wrong([finding]):
            body.append(f"wrong elements: {place}")
        body += _near_entries(finding, plan, verbosity)
        if frames := finding.get("error", {}).get("traceback"):
            body += ["traceback:", *_traceback(frames, verbosity)]
        if finding["tags"]:
            body.append(f"tags: {', '.join(finding['tags'])}")
        body.append(f"rerun: {_rerun(record, finding, plan)}")
        parts.append(f"{finding['kind']} in {where}{check}\n" + textwrap.indent("\n".join(body), "  "))
    if len(new) > len(shown):
        parts.append(f"... and {len(new) - len(shown)} more: -v shows them all, and so does --njt-report")
    for issue in (issue for issue in plan.known.issues if issue.id in record["stale"]):
        parts.append(
            f"[XPASS(strict)] known issue {issue.id} ({issue.title}) selects samples here, and none of them fail\n"
            f"  narrow or remove it in {issue.source}\n  rerun: {_rerun(record, None, plan)}"
        )
    return "\n\n".join(parts)


def xfail_reason(record: CaseRecord, plan: Plan) -> str:
    issues = dict.fromkeys(finding["known"] or "" for finding in record["findings"])
    return "; ".join(f"{issue}: {plan.titles.get(issue, '')}" for issue in issues)


def summary(records: Sequence[CaseRecord], plan: Plan, verbosity: int) -> Iterator[Line]:
    causes = group_by_cause(records)
    new = [cause for cause in causes if cause.known is None]
    known = [cause for cause in causes if cause.known is not None]
    if new:
        yield "New findings, by cause:", "red"
        shown = new if verbosity > 0 else new[:_CAUSES]
        yield from ((line, None) for cause in shown for line in _new_cause(cause, plan))
        if len(new) > len(shown):
            yield f"  ... and {len(new) - len(shown)} more causes: -v shows them all", None
        yield from ((line, "yellow") for line in advice(records, plan))
    if known and verbosity > 0:
        yield "Known bugs:", "yellow"
        for cause in known:
            yield f"  {cause.label}: {plan.titles.get(cause.label, '')} ({_extent(cause)})", None
    yield from _absent(records, "stale", plan, "Stale known issues, which must show here and didn't:", "red")
    yield from _absent(records, "fixed", plan, "Notice: these known issues seem fixed on this torch and device:", None)
    yield from ((line, None) for line in _totals(records, len(known)))
    if known and verbosity == 0:
        yield _known_by_effect(known, plan), "yellow"
    yield from ((line, None) for line in _skipped(records, verbosity))
    yield from ((line, None) for line in _about_cuda(records, plan))


def _about_cuda(records: Sequence[CaseRecord], plan: Plan) -> Iterator[str]:
    if plan.settings.backend is None and not devices.count("cuda"):
        yield "CUDA was not tested: there is no GPU. `pytest-njt emulate` and --njt-backend cuda-host need none."
    if emulated := [record for record in records if record.get("emulated_devices")]:
        yield f"CUDA ran on the emulator, and not on a GPU: {counted(len(emulated), 'case')}"
        for reason, count in sum((Counter(each.get("unemulated", {})) for each in emulated), Counter[str]()).items():
            yield f"  skipped {counted(count, 'sample')}: {reason}"


def _known_by_effect(known: Sequence[Cause], plan: Plan) -> str:
    effects = {issue.id: issue.effect for issue in reversed(plan.known.issues)}
    tally = Counter(effects.get(cause.label) for cause in known)
    counts = ", ".join(f"{tally[each]} {each or 'unsorted'}" for each in (*EFFECTS, None) if tally[each])
    named = f" ({', '.join(cause.label for cause in known)})" if len(known) <= _KNOWN_BY_NAME else ""
    return f"Known bugs: {counts}{named}. -v lists them, and --njt-html=FILE has their repros and workarounds."


def _skipped(records: Sequence[CaseRecord], verbosity: int) -> Iterator[str]:
    def cause(reason: str) -> str:
        if reason.startswith("nothing was compared"):
            return "nothing could be compared"
        if reason.startswith("the emulator"):
            return "the emulator lacks something"
        return "torch lacks the op" if reason.startswith("torch ") else "no sample or no gradient"

    reasons = Counter(cause(record["skipped"]) for record in records if record["skipped"] is not None)
    if reasons and verbosity >= 0:
        counts = ", ".join(f"{reason} ({count:,})" for reason, count in reasons.most_common())
        yield f"Skipped {counted(reasons.total(), 'case')}: {counts}. -rs gives each one's reason."


def _headline(record: CaseRecord, new: list[FindingRecord]) -> str:
    if not new:
        return f"stale known issue: {', '.join(record['stale'])}"
    if not new[0]["sample"]:
        if new[0]["kind"] == "nothing-compared" or "aspect" in new[0]:
            return f"{new[0]['kind']} in the case as a whole"
        return f"the case could not be run to its end ({new[0]['kind']})"
    kinds = ", ".join(dict.fromkeys(finding["kind"] for finding in new))
    return f"{kinds} in {record['samples']['failed']} of {counted(sum(record['samples'].values()), 'sample')}"


def _near_entries(finding: FindingRecord, plan: Plan, verbosity: int) -> Iterator[str]:
    near = finding.get("near", [])
    for issue, expected in near if verbosity > 0 else near[:_NEAR_ENTRIES]:
        yield f"near the known issue {issue} ({plan.titles.get(issue, '')}), which expects {expected}"
    if near:
        yield "  if only the wording has changed, add the new message to `raises`; otherwise this is a new bug"


def _traceback(frames: list[tuple[str, int | None, str]], verbosity: int) -> list[str]:
    """The author's own frames, however deep in torch the exception was raised."""
    own = [frame for frame in frames if not frame[0].startswith(_NOT_THE_AUTHORS)]
    shown = (
        frames
        if verbosity > 0
        else [each for each in frames if each in own[-_FRAMES * 2 :] or each in frames[-1 if own else -_FRAMES :]]
    )
    return "".join(traceback.format_list([traceback.FrameSummary(*frame) for frame in shown])).splitlines()


def _one_of_each_kind_first(findings: list[FindingRecord]) -> list[FindingRecord]:
    firsts = {finding["kind"]: id(finding) for finding in reversed(findings)}
    return sorted(findings, key=lambda finding: firsts[finding["kind"]] != id(finding))


def _rerun(record: CaseRecord, finding: FindingRecord | None, plan: Plan) -> str:
    settings = plan.settings
    return rerun_command(record, finding, seed=settings.seed, backend=settings.backend, extra_args=plan.rerun_args)


def _new_cause(cause: Cause, plan: Plan) -> Iterator[str]:
    usual = usual_tags(cause.findings[0][0], plan) if len(cause.findings) > 1 else None
    shared = [tag for tag in cause.shared_tags if usual is not None and tag not in usual]
    tags = f"; all are {', '.join(shared)}" if shared else ""
    yield f"  {cause.label} ({_extent(cause)}; {', '.join(cause.distinct('dtype'))}{tags})"
    findings = [finding for _, finding in cause.findings]
    if place := where_wrong([each for each in findings if "spans" in each]):
        yield f"    wrong elements: {place}"
    if near := dict.fromkeys(issue for each in findings for issue, _ in each.get("near", ())):
        yield f"    but for its message, it would be the known issue {' or '.join(list(near)[:_NEAR_ENTRIES])}"
    yield f"    {_rerun(*cause.findings[0], plan)}"


def _extent(cause: Cause) -> str:
    return f"{counted(len(cause.findings), 'finding')} in {counted(len(cause.distinct('id')), 'case')}"


def _absent(
    records: Sequence[CaseRecord], key: Literal["stale", "fixed"], plan: Plan, heading: str, colour: str | None
) -> Iterator[Line]:
    cases = Counter(issue for record in records for issue in record[key])
    if cases:
        yield heading, colour
    for issue, count in sorted(cases.items()):
        yield f"  {issue}: {plan.titles.get(issue, '')} ({counted(count, 'case')})", None


def _totals(records: Sequence[CaseRecord], known_bugs: int) -> Iterator[str]:
    samples: Counter[str] = Counter()
    routes: Counter[str] = Counter()
    for record in records:
        samples.update(record["samples"])
        routes.update(record["routes"])
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in samples.items())
    bugs = f" ({counted(known_bugs, 'known bug')})" if known_bugs else ""
    yield f"{counted(samples.total(), 'sample')} in {counted(len(records), 'case')}: {verdicts}{bugs}"
    compared = [record["compared"] for record in records if record.get("compared")]
    yield f"Compared with an independent answer: {counted(sum(compared), 'sample')} in {counted(len(compared), 'case')}"
    left_out = sum((Counter(record.get("left_out", {})) for record in records), Counter[str]())
    if left_out:
        counts = ", ".join(f"{restriction} {count:,}" for restriction, count in left_out.most_common())
        yield f"Left out, by the restriction that a kernel has: {counts}"
    if routes.total():
        yield f"Routes: {routes['fast']:,} samples took the fast route, {routes['slow']:,} the slow one"
