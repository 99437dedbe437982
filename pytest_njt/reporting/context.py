"""What a report carries from the database, so that its page can be drawn where torch is not installed."""

from collections.abc import Iterable, Iterator
from functools import cache

import torch

from opdb.known.model import KnownIssues
from opdb.known.wording import selector_in_words
from opdb.model.op import Torch
from opdb.ops import ALL
from opdb.ops.spellings import CONSTRUCTORS, spelling_of
from pytest_njt.reporting.records import IssueRecord


def issue_records(known: KnownIssues, ids: Iterable[str]) -> dict[str, IssueRecord]:
    """Each has the rules of its duplicates too, since their findings are filed under it."""
    entries = {issue.id: issue for issue in reversed(known.issues)}
    records: dict[str, IssueRecord] = {}
    for issue in (entries[each] for each in ids if each in entries):
        selectors = (s for each in known.issues if issue.id in (each.id, each.duplicate_of) for s in each.selectors)
        records[issue.id] = {
            "repro": issue.repro,
            "workaround": issue.workaround,
            "upstream": list(issue.upstream),
            "rules": list(dict.fromkeys(map(selector_in_words, selectors))),
        }
        if issue.effect:
            records[issue.id]["effect"] = issue.effect
    return records


def _named_ops() -> Iterator[tuple[str, str]]:
    """Each of torch's names, with the op that it calls."""
    for op in ALL:
        yield from ((each.path, op.name) for each in (op.call, op.inplace) if isinstance(each, Torch))
    yield from ((f"nested.{name}", spelling.op) for name, spelling in CONSTRUCTORS.items())
    for name in {name for owner in (torch, torch.Tensor, torch.nn.functional, torch.special) for name in dir(owner)}:
        if name.strip("_") and (spelling := spelling_of(name)[0]) is not None:
            yield name, spelling.op


@cache
def spellings() -> dict[str, list[str]]:
    names: dict[str, set[str]] = {}
    for name, op in _named_ops():
        names.setdefault(op, set()).add(name.partition(".{")[0])
    return {op: sorted(each) for op, each in sorted(names.items())}
