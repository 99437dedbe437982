"""From the text of a known-issues file to its entries. Every error names the file and the entry."""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opdb.known import values
from opdb.known.document import read_document
from opdb.known.model import EFFECTS, DynamoMark, KnownIssue, Release, Selector
from opdb.runtime.errors import UsageError, unknown_name

FORMAT = 1
_EXCLUSIONS = ("except_ops", "without")  # empty, they exclude nothing

Fields = dict[str, Any]
Measured = Mapping[str, tuple[Release, ...]]


@dataclass(frozen=True)
class Entry:
    """An `[[issue]]` table, with its values checked."""

    path: Path
    fields: Fields

    @property
    def id(self) -> str:
        return self.fields["id"]

    @property
    def place(self) -> str:
        return f"{self.path}: issue {self.id!r}"

    @property
    def selector_fields(self) -> Fields:
        return {key: value for key, value in self.fields.items() if key in values.SELECTOR_FIELDS}

    @property
    def empty_lists(self) -> list[str]:
        """The keys, its own or its blocks', that select nothing."""
        tables = [self.fields, *self.fields.get("where", ())]
        return list(dict.fromkeys(key for table in tables for key in _empty_lists(table)))


def _empty_lists(fields: Fields) -> list[str]:
    selecting = {"where", *values.SELECTOR_FIELDS}.difference(_EXCLUSIONS)
    return [key for key, value in fields.items() if key in selecting and value in ((), [])]


@dataclass
class KnownFile:
    entries: list[Entry] = field(default_factory=list)
    dynamo: list[DynamoMark] = field(default_factory=list)
    measured: dict[str, tuple[Release, ...]] = field(default_factory=dict)
    measured_cases: list[Selector] = field(default_factory=list)


@contextmanager
def _at(place: object) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def _key(spelling: str, valid: Sequence[str]) -> str:
    key = spelling.strip().lower().replace("-", "_")
    for candidate in (key, key + "s", key.removesuffix("s")):
        if candidate in valid:
            return candidate
    raise unknown_name("key", spelling[:80], valid)


def _tables(value: Any) -> list[Fields]:
    tables = value if isinstance(value, list) else [value]
    if not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"expected tables, each under a [[header]], got {value!r:.80}")
    return tables


def _fields(table: Fields, readers: Mapping[str, Callable[[Any], Any]], required: Sequence[str] = ()) -> Fields:
    fields: Fields = {}
    for spelling, value in table.items():
        key = _key(spelling, list(readers))
        if key in fields:
            raise UsageError(f"{key!r} is given twice, once as {spelling!r}")
        with _at(spelling):
            fields[key] = readers[key](value)
    for key in required:
        if not fields.get(key):
            raise UsageError(f"{key!r} is missing")
    return fields


def _code(value: object) -> str:
    return values.text(textwrap.dedent(value)) + "\n" if isinstance(value, str) else values.text(value)


_ISSUE_FIELDS: dict[str, Callable[[Any], Any]] = {
    "id": values.text,
    "type": lambda value: values.choice("type", value, ("bug", "unsupported")),
    "title": values.text,
    "backend": values.text,
    "repro": lambda value: "" if value == "" else _code(value),
    "effect": lambda value: values.choice("effect", value, EFFECTS),
    "workaround": lambda value: "" if value == "" else _code(value),
    "upstream": values.issue_numbers,
    "in_newer_source": values.text,
    "duplicate_of": values.text,
    "suspected": values.flag,
    "corrupts_memory": values.flag,
    "where": lambda value: [_fields(table, values.SELECTOR_FIELDS) for table in _tables(value)],
    **values.SELECTOR_FIELDS,
}
_DYNAMO_FIELDS: dict[str, Callable[[Any], Any]] = {
    "tests": values.texts,
    "action": lambda value: values.choice("action", value, ("xfail", "skip")),
    "reason": values.text,
}


def _check_format(document: Fields) -> None:
    version = next((value for key, value in document.items() if key.lower() == "format"), FORMAT)
    if str(version).strip() not in (str(FORMAT), f"{FORMAT}.0"):
        newer = isinstance(version, int) and version > FORMAT
        advice = "upgrade pytest-njt to read it" if newer else f"write format = {FORMAT}"
        raise UsageError(f"the file has format {version!r:.80}, and this pytest-njt reads format {FORMAT}; {advice}")


def parse(text: str, path: Path) -> KnownFile:
    with _at(path):
        document = read_document(text)
        _check_format(document)  # first, since a newer format has keys that this one doesn't
        file = KnownFile()
        for spelling, value in document.items():
            key = _key(spelling, ("format", "measured", "measured_cases", "issue", "dynamo"))
            if key == "format":
                continue
            with _at(spelling):
                tables = _tables(value)
            for number, table in enumerate(tables, 1):
                _add_table(file, key, number, table, path)
        return file


def _add_table(file: KnownFile, key: str, number: int, table: Fields, path: Path) -> None:
    if key == "issue":
        with _at(f"issue {table['id']!r}" if "id" in table else f"issue {number}"):
            file.entries.append(Entry(path, _fields(table, _ISSUE_FIELDS, required=["id"])))
    elif key == "dynamo":
        with _at(f"dynamo entry {number}"):
            file.dynamo.append(DynamoMark(**_fields(table, _DYNAMO_FIELDS, required=list(_DYNAMO_FIELDS))))
    elif key == "measured_cases":
        with _at(f"measured_cases {number}"):
            readers = {name: values.SELECTOR_FIELDS[name] for name in ("devices", "ops", "checks", "dtypes")}
            file.measured_cases.append(Selector(**_fields(table, readers, required=["devices"])))
    else:
        for device, releases in table.items():
            with _at(f"measured: {device}"):
                file.measured[values.device(device)] = values.releases(releases)


def make_issue(
    entry: Entry, measured: Measured, cases: Sequence[Selector] = (), additions: Sequence[Entry] = ()
) -> KnownIssue:
    """The issue of an entry. `additions` are entries in other files that bring more `where` blocks to it."""
    with _at(entry.place):
        if "title" not in entry.fields:
            raise UsageError("'title' is missing")
        # An entry that names no op and gets its blocks from elsewhere is only their heading.
        blocks = entry.fields.get("where", [] if additions and "ops" not in entry.fields else [{}])
        for addition in additions:
            blocks = blocks + [addition.selector_fields | block for block in addition.fields.get("where", [{}])]
        lenient = {"strict": False} if entry.fields.get("suspected") else {}
        merged = (entry.selector_fields | block | lenient for block in blocks)
        selectors = tuple(Selector(**fields) for fields in merged if not _empty_lists(fields))
        for each in selectors:
            if not (each.ops or each.checks or each.devices or each.dtypes or each.tags or each.samples or each.kinds):
                raise UsageError('it selects every sample of every op; narrow it, or write ops = "*" if that is meant')
    return KnownIssue(
        id=entry.id,
        type=entry.fields.get("type", "bug"),
        title=entry.fields["title"],
        selectors=selectors,
        repro=entry.fields.get("repro", ""),
        backend=entry.fields.get("backend"),
        source=str(entry.path),
        measured=measured,
        effect=entry.fields.get("effect"),
        workaround=entry.fields.get("workaround", ""),
        upstream=entry.fields.get("upstream", ()),
        duplicate_of=entry.fields.get("duplicate_of"),
        measured_cases=tuple(cases),
        suspected=entry.fields.get("suspected", False),
        corrupts_memory=entry.fields.get("corrupts_memory", False),
        in_newer_source=entry.fields.get("in_newer_source", ""),
    )
