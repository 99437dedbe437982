"""The page of PyTorch's bugs, made from the known issues."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from opdb.known.model import EFFECTS, KnownIssue, Release
from opdb.known.wording import dtypes_in_words, releases_in_words
from opdb.runtime.emulation import EMULATOR

_INTRODUCTION = """\
# PyTorch bugs that pytest-njt finds

<!-- Made by `pytest-njt list known --markdown` from opdb/known/data/*.toml. Edit those, not this page. -->

Each bug below is one root cause. Its lines need only torch, and raise or crash while the bug is there. A sample that
meets one of these bugs, in just the way that its entry says, is an expected failure; see
[known issues](known-issues.md). The effects, and which entries are one bug, are model-labelled."""

_HEADINGS = {
    "silent": "Silently wrong results",
    "crash": "Crashes and memory faults",
    "error": "Errors on valid calls",
    "missing-feature": "Missing features",
    "metadata": "Wrong metadata",
    "accepts-invalid": "Invalid calls that are accepted",
    "stray-read": "Reads outside a tensor that change no result",
    "disputed": "Disputed",
    None: "Bugs",
}
_PLACES = {"cpu": "the CPU", "cuda": "a GPU", EMULATOR: "the emulator"}
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def render_markdown(issues: Iterable[KnownIssue]) -> str:
    ordered = sorted(issues, key=lambda issue: issue.id)
    bugs = _merged([issue for issue in ordered if issue.type == "bug"])
    suspects = [bug for bug in bugs if bug.suspected]
    unsupported = [issue for issue in ordered if issue.type == "unsupported"]
    parts = [_INTRODUCTION]
    if measured := {device: releases for issue in ordered for device, releases in issue.measured.items()}:
        where = "; ".join(
            f"{_PLACES.get(place) or _name(place)} with torch {releases_in_words(releases)}"
            for place, releases in measured.items()
        )
        parts.append(f"Measured on {where}.")
    for effect in (*EFFECTS, None):
        if some := [bug for bug in bugs if bug.effect == effect and not bug.suspected]:
            rows = [(_link(bug), _text(bug.title), _versions(bug)) for bug in some]
            parts += [f"## {_HEADINGS[effect]} ({len(some)})", _table(("bug", "what is wrong", "torch"), rows)]
            parts += [_section(bug, [each for each in ordered if each.duplicate_of == bug.id]) for bug in some]
    if suspects:
        rows = [(_link(bug), _text(bug.title), bug.effect or "") for bug in suspects]
        parts += [
            f"## Suspected, and not yet seen on a GPU ({len(suspects)})",
            "These are read from PyTorch's source. Their lines have not been run on a GPU, and no count includes them.",
            _table(("bug", "what is wrong", "effect"), rows),
            *(_section(bug, []) for bug in suspects),
        ]
    if unsupported:
        parts += [
            f"## Unsupported ({len(unsupported)})",
            "PyTorch refuses these on purpose. If one starts to work, its result gets checked.",
            _table(
                ("id", "what is refused", "ops", "torch"),
                [(_code(each.id), _text(each.title), _ops(each, limit=4), _versions(each)) for each in unsupported],
            ),
        ]
    return "\n\n".join(parts) + "\n"


def _merged(bugs: list[KnownIssue]) -> list[KnownIssue]:
    """One for each root cause, with the selectors of its duplicates."""
    backends = {bug.id: bug.backend for bug in bugs}
    bugs = [bug for bug in bugs if backends.get(bug.reported_id, bug.backend) == bug.backend]
    return [
        replace(
            bug, selectors=tuple(s for each in bugs if bug.id in (each.id, each.duplicate_of) for s in each.selectors)
        )
        for bug in bugs
        if bug.duplicate_of not in backends
    ]


def _section(bug: KnownIssue, duplicates: list[KnownIssue]) -> str:
    # A watch files a call under the dtype of its first tensor, which says little about the bug.
    sampled = tuple(each for each in bug.selectors if "watched" not in each.tags) or bug.selectors
    facts = {
        "Ops": _ops(bug),
        "Torch": _versions(bug),
        "Devices": _name(", ".join(_union(bug, "devices"))) or "any",
        "Dtypes": dtypes_in_words(_union(replace(bug, selectors=sampled), "dtypes")),
        "Shows as": ", ".join(_union(bug, "kinds")),
        "In newer source": _text(bug.in_newer_source),
        "Backend": _name(bug.backend or ""),
        "Upstream": ", ".join(f"[#{n}](https://github.com/pytorch/pytorch/issues/{n})" for n in bug.upstream),
    }
    parts = [
        f"### {_name(bug.id)}",
        _text(bug.title),
        "\n".join(f"- {name}: {fact}" for name, fact in facts.items() if fact),
    ]
    parts += [_block(bug.repro)] if bug.repro else []
    parts += ["Workaround:", _block(bug.workaround)] if bug.workaround else []
    for each in duplicates:
        parts += [f"#### {_name(each.id)}", f"The same bug: {_text(each.title)}"]
        parts += [_block(each.repro)] if each.repro else []
    return "\n\n".join(parts)


def _union(issue: KnownIssue, field: str) -> list:
    """A field's values over all selectors; none if one of them leaves it open."""
    values = [getattr(selector, field) for selector in issue.selectors]
    return sorted({value for each in values for value in each}) if all(values) else []


def _ops(issue: KnownIssue, limit: int | None = None) -> str:
    globs = sorted({glob for selector in issue.selectors for glob in selector.ops or ["*"]})
    excepted = sorted(
        {
            op
            for selector in issue.selectors
            for op in selector.except_ops
            if not any(each.selects_op(op) for each in issue.selectors)
        }
    )

    def listed(names: list[str]) -> str:
        shown = names[:limit]
        more = f" and {len(names) - len(shown)} more" if shown != names else ""
        return ", ".join(map(_code, shown)) + more

    return listed(globs) + (f", except {listed(excepted)}" if excepted else "")


def _versions(issue: KnownIssue) -> str:
    """The releases that it was seen on: those it names, as far as they were measured."""
    if issue.suspected:
        return "not yet seen"
    named = _union(issue, "versions")
    devices = _union(issue, "devices")

    def seen_on(places: Iterable[str]) -> list[Release]:
        measured = sorted({release for place in places for release in issue.measured.get(place, ())})
        return [release for release in measured if not named or release in named]

    if devices == ["cuda"] and (places := [each for each in ("cuda", EMULATOR) if seen_on([each])]):
        return "; ".join(f"{releases_in_words(seen_on([each]))} on {_PLACES[each]}" for each in places)
    seen = seen_on([device for device in devices if device in issue.measured] or issue.measured)
    return releases_in_words(seen or named) or "any"


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _one_line(text: str) -> str:
    return _printable(" ".join(text.split()))


def _escaped(text: str) -> str:
    # Entities, since not every renderer takes a backslash before these two.
    return re.sub(r"([\\`*~\[\]]|\b_)", r"\\\1", text).replace("&", "&amp;").replace("<", "&lt;")


def _name(name: str) -> str:
    """An id or the like, in which nothing is Markdown."""
    return _escaped(_one_line(name))


def _code(text: str) -> str:
    """A backtick would end the span, and a backslash before a bar its table cell: such text is shown plain."""
    return _name(text) if "`" in text or "\\|" in text else f"`{_one_line(text)}`"


def _text(title: str) -> str:
    """A title on one line, of whose Markdown only the code spans are kept."""
    parts = re.split(r"(?<!`)`([^`]+)`(?!`)", _one_line(title))
    line = "".join(_code(part) if number % 2 else _escaped(part) for number, part in enumerate(parts))
    return re.sub(r"^(\d+(?=[.)])|(?=[#>+-]))", r"\1\\", line)  # or it would begin a list, a heading or a quote


def _block(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}python\n{_printable(code).rstrip()}\n{fence}"


def _link(bug: KnownIssue) -> str:
    anchor = re.sub(r"[^\w\- ]", "", _one_line(bug.id).lower()).replace(" ", "-")
    return f"[{_name(bug.id)}](#{anchor})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
