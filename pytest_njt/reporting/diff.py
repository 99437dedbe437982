"""What broke and what was fixed between two reports, sample by sample."""

from dataclasses import dataclass, field

from pytest_njt.reporting.records import CaseRecord, FindingRecord, Report
from pytest_njt.reporting.report import ReportError, counted, rerun_command

SAMPLES_SHOWN = 5


@dataclass
class Change:
    """What got worse, or better, in one case."""

    record: CaseRecord  # the case in the new report
    was: str  # its old outcome
    findings: list[FindingRecord] = field(default_factory=list)
    remark: str = ""  # for a change that no finding shows


@dataclass
class Diff:
    broke: list[Change] = field(default_factory=list)
    fixed: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def diff_reports(old: Report, new: Report) -> Diff:
    for name, report in (("old", old), ("new", new)):
        if report["partial"]:
            raise ReportError(f"the {name} report is partial, so it can't show all that changed; run it to the end")
    if old["level"] != new["level"]:
        raise ReportError(f"the reports have different samples: level {old['level']}, then {new['level']}")
    if (globs := old["selection"].get("samples", [])) != (new_globs := new["selection"].get("samples", [])):
        raise ReportError(f"the reports have different samples: --njt-sample {globs}, then {new_globs}")
    before, after = ({record["id"]: record for record in report["cases"]} for report in (old, new))
    if not before.keys() & after.keys():
        raise ReportError("the reports have no case in common")

    diff = Diff()
    for record in after.values():
        _compare(before.get(record["id"]), record, diff)
    diff.notes += [f"{key} differs: {old[key]}, then {new[key]}" for key in ("seed", "backend") if old[key] != new[key]]
    for name, only in (("old", before.keys() - after.keys()), ("new", after.keys() - before.keys())):
        if only:
            diff.notes.append(f"{counted(len(only), 'case')} only in the {name} report, such as {min(only)}")
    return diff


def _has_run(record: CaseRecord) -> bool:
    """A case whose samples all were refused is skipped, but it has run."""
    return record["outcome"] != "skipped" or any(record["samples"].values())


def _compare(old: CaseRecord | None, new: CaseRecord, diff: Diff) -> None:
    was = old["outcome"] if old else "absent"
    if old is None or not _has_run(old):
        if new["outcome"] == "failed":
            diff.broke.append(Change(new, was, _unknown(new)))
        return
    if new["outcome"] == "skipped" and (old.get("compared") or (was != "skipped" and not _has_run(new))):
        diff.broke.append(Change(new, was, remark=f"no longer runs: {new['skipped']}"))
        return
    if not _has_run(new):
        return
    if new["check"] == "fuzz":  # two runs needn't draw the same samples, so only failing and passing compare
        if new["outcome"] == "failed" != was:
            diff.broke.append(Change(new, was, _unknown(new)))
        elif was == "failed" != new["outcome"]:
            diff.fixed.append(Change(new, was, _unknown(old)))
        return

    old_faults = {(each["sample"], each["kind"]) for each in old["findings"]}
    still_wrong = {each["sample"] for each in new["findings"]}
    worse = Change(new, was, [each for each in new["findings"] if (each["sample"], each["kind"]) not in old_faults])
    better = Change(new, was, [each for each in old["findings"] if each["sample"] not in still_wrong])

    # Expected refusals leave no finding, so only their number shows a change.
    refused = new["samples"].get("unsupported", 0) - old["samples"].get("unsupported", 0)
    if sum(old["samples"].values()) == sum(new["samples"].values()):
        if (lost := refused - len({each["sample"] for each in better.findings})) > 0:
            worse.remark = f"{counted(lost, 'sample')} that worked: now unsupported"
        elif refused > 0:
            better.remark = f"{counted(refused, 'sample')} now refused as unsupported"
        elif (gained := -refused - len({each["sample"] for each in worse.findings})) > 0:
            better.remark = f"{counted(gained, 'sample')} no longer unsupported"
    if new["outcome"] == "failed" != was and not (worse.findings or better.findings or better.remark):
        stale = ", ".join(new["stale"])
        worse.remark = f"stale known issue: {stale}" if stale else "its findings are no longer known issues"

    for change, changes in ((worse, diff.broke), (better, diff.fixed)):
        if change.findings or change.remark:
            changes.append(change)


def _unknown(record: CaseRecord) -> list[FindingRecord]:
    return [finding for finding in record["findings"] if finding["known"] is None]


def format_diff(diff: Diff, old: Report, new: Report, *, every_sample: bool = False) -> str:
    lines = [f"torch {old['torch']} -> {new['torch']}", *(f"note: {note}" for note in diff.notes)]
    for heading, changes in (("Broke", diff.broke), ("Fixed", diff.fixed)):
        if changes:
            lines += ["", f"{heading}:"]
        for change in changes:
            lines.append(f"  {change.record['id']}  {change.was} -> {change.record['outcome']}")
            shown = change.findings if every_sample else change.findings[:SAMPLES_SHOWN]
            for each in shown:
                known = f" (known: {each['known']})" if each["known"] else ""
                lines.append(f"    {each['sample']}: {each['kind']}{known}: {each['message']}".splitlines()[0])
            if hidden := len(change.findings) - len(shown):
                lines.append(f"    and {hidden} more (--all lists them)")
            if change.remark:
                lines.append(f"    {change.remark}")
            if changes is diff.broke:
                first = next(iter(change.findings), None)
                command = rerun_command(
                    change.record, first, seed=new["seed"], backend=new["backend"], extra_args=new["rerun_args"]
                )
                lines.append(f"    rerun: {command}")
    return "\n".join([*lines, "", f"{counted(len(diff.broke), 'case')} broke, {len(diff.fixed)} fixed"])
