"""What broke and what was fixed between two reports, sample by sample."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_njt.reporting import watched
from pytest_njt.reporting.records import CaseRecord, FindingRecord, Report
from pytest_njt.reporting.report import ReportError, counted, is_failure, rerun_command

SAMPLES_SHOWN = 5
VANISHED_SHOWN = 20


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
    vanished: list[CaseRecord] = field(default_factory=list)  # only the old report has them
    notes: list[str] = field(default_factory=list)


def diff_reports(old: Report, new: Report) -> Diff:
    for name, report in (("old", old), ("new", new)):
        if report["partial"]:
            raise ReportError(f"the {name} report is partial, so it can't show all that changed; run it to the end")
    if old["level"] != new["level"]:
        raise ReportError(f"the reports have different samples: level {old['level']}, then {new['level']}")
    for key, option in (("samples", "--njt-sample"), ("tags", "--njt-tag")):
        if (chosen := old["selection"].get(key, [])) != (later := new["selection"].get(key, [])):
            raise ReportError(f"the reports have different samples: {option} {chosen}, then {later}")
    before, after = ({record["id"]: record for record in report["cases"]} for report in (old, new))
    if not before.keys() & after.keys():
        raise ReportError("the reports have no case in common")

    diff = Diff(vanished=[record for record in before.values() if record["id"] not in after])
    for record in after.values():
        _compare(before.get(record["id"]), record, diff)
    diff.notes += [f"{key} differs: {old[key]}, then {new[key]}" for key in ("seed", "backend") if old[key] != new[key]]
    if old["selection"].get("emulated") != new["selection"].get("emulated"):
        diff.notes.append(f"only the {'new' if new['selection'].get('emulated') else 'old'} run was on the emulator")
    if added := after.keys() - before.keys():
        diff.notes.append(f"{counted(len(added), 'case')} only in the new report, such as {min(added)}")
    was, now = _unchecked(old), _unchecked(new)
    for op, reason in sorted((was - now) + (now - was)):
        diff.notes.append(f"unchecked calls of {op} ({reason}): {was[op, reason]:,}, then {now[op, reason]:,}")
    return diff


def _unchecked(report: Report) -> Counter[tuple[str, str]]:
    rows = report["watch"]["unchecked"] if "watch" in report else []
    return Counter({(row["op"], row["reason"]): row["calls"] for row in rows})


def _has_run(record: CaseRecord) -> bool:
    """A case whose samples all were refused is skipped, but it has run."""
    return record["outcome"] != "skipped" or any(record["samples"].values())


def _compare(old: CaseRecord | None, new: CaseRecord, diff: Diff) -> None:
    was = old["outcome"] if old else "absent"
    if old is None or not _has_run(old):
        if new["outcome"] == "failed":
            diff.broke.append(Change(new, was, _failures(new)))
        return
    if new["outcome"] == "skipped" and (old.get("compared") or (was != "skipped" and not _has_run(new))):
        diff.broke.append(Change(new, was, remark=f"no longer runs: {new['skipped']}"))
        return
    if not _has_run(new):
        return
    if new["check"] == "fuzz":  # two runs needn't draw the same samples, so only failing and passing compare
        if new["outcome"] == "failed" != was:
            diff.broke.append(Change(new, was, _failures(new)))
        elif was == "failed" != new["outcome"]:
            diff.fixed.append(Change(new, was, _failures(old)))
        return
    if new["check"] == watched.CHECK:
        _compare_lines(old, new, diff)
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


def _compare_lines(old: CaseRecord, new: CaseRecord, diff: Diff) -> None:
    """Of a watched program."""
    came, went = _lines_only_in(new, old), _lines_only_in(old, new)
    if came:
        diff.broke.append(Change(new, old["outcome"], came))
    elif new["outcome"] == "failed" != old["outcome"]:
        diff.broke.append(Change(new, old["outcome"], _failures(new), "its findings are no longer excused"))
    if went:
        diff.fixed.append(Change(new, old["outcome"], went))


def _lines_only_in(record: CaseRecord, other: CaseRecord) -> list[FindingRecord]:
    """An edit moves lines, so a finding is the same one if the other has one like it to spare in that file."""

    def fault(finding: FindingRecord) -> tuple[str, ...]:
        return finding["sample"].rpartition(":")[0], finding["check"], finding["kind"]

    own, others = ({(each["sample"], fault(each)): each for each in case["findings"]} for case in (record, other))
    spare = Counter(key[1] for key in others.keys() - own.keys())
    only = []
    for key in (key for key in own if key not in others):
        spare[key[1]] -= 1
        if spare[key[1]] < 0:
            only.append(own[key])
    return only


def _failures(record: CaseRecord) -> list[FindingRecord]:
    return list(filter(is_failure, record["findings"]))


def _finding_lines(finding: FindingRecord, report: Report, *, with_advice: bool) -> Iterator[str]:
    issue = finding["known"]
    known = f" (known: {issue})" if issue else ""
    yield f"{finding['sample']}: {finding['kind']}{known}: {finding['message']}".splitlines()[0]
    if issue and with_advice:
        yield f"  {report['titles'].get(issue, issue)}"
        if workaround := report.get("issues", {}).get(issue, {}).get("workaround"):
            yield "  workaround:\n" + textwrap.indent(workaround.removeprefix("import torch\n").strip(), "    ")


def _change_lines(change: Change, new: Report, *, broke: bool, every_sample: bool) -> Iterator[str]:
    shown = change.findings if every_sample else change.findings[:SAMPLES_SHOWN]
    for each in shown:
        yield from _finding_lines(each, new, with_advice=broke and change.record["check"] == watched.CHECK)
    if hidden := len(change.findings) - len(shown):
        yield f"and {hidden} more (--all lists them)"
    if change.remark:
        yield change.remark
    if broke:
        first, args = next(iter(change.findings), None), new["rerun_args"]
        yield f"rerun: {rerun_command(change.record, first, seed=new['seed'], backend=new['backend'], extra_args=args)}"


def format_diff(diff: Diff, old: Report, new: Report, *, every_sample: bool = False) -> str:
    lines = [f"torch {old['torch']} -> {new['torch']}", *(f"note: {note}" for note in diff.notes)]
    for heading, changes in (("Broke", diff.broke), ("Fixed", diff.fixed)):
        if changes:
            lines += ["", f"{heading}:"]
        for change in changes:
            lines.append(f"  {change.record['id']}  {change.was} -> {change.record['outcome']}")
            details = _change_lines(change, new, broke=changes is diff.broke, every_sample=every_sample)
            lines += [textwrap.indent(line, "    ") for line in details]
    verdict = f"{counted(len(diff.broke), 'case')} broke, {len(diff.fixed)} fixed"
    if diff.vanished:
        shown = diff.vanished if every_sample else diff.vanished[:VANISHED_SHOWN]
        lines += ["", "Vanished:", *(f"  {record['id']}  {record['outcome']} -> absent" for record in shown)]
        if hidden := len(diff.vanished) - len(shown):
            lines.append(f"  and {hidden:,} more (--all lists them)")
        verdict += f", {len(diff.vanished):,} vanished"
    return "\n".join([*lines, "", verdict])
