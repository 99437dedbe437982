"""The values of a known-issues file's keys, in every spelling that people use."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from opdb.known.model import Raises, Release
from opdb.known.wrong_references import model_named
from opdb.model.findings import ASPECTS, KINDS
from opdb.model.results import CHECKS
from opdb.model.tags import alternatives
from opdb.runtime import dtypes
from opdb.runtime.errors import UsageError, unknown_name

DTYPE_GROUPS = {
    "floats": dtypes.FLOATS,
    "complex": tuple(name for name in dtypes.INEXACT if name not in dtypes.FLOATS),
    "integers": tuple(name for name in dtypes.INTEGRAL if name != "bool"),
    "inexact": dtypes.INEXACT,
    "integral": dtypes.INTEGRAL,
    "reals": dtypes.REALS,
}
# A specifier such as "<2.14" stands for those of these releases that it admits.
EVERY_RELEASE = tuple((major, minor) for major in (2, 3) for minor in range(100))


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"expected text in quotes, got {value!r:.80}")
    return value.strip()


def flag(value: object) -> bool:
    return value if isinstance(value, bool) else choice("value", str(value), ("true", "false")) == "true"


def choice(what: str, value: Any, valid: Iterable[str]) -> str:
    name = text(value).lower().replace("_", "-")
    if name not in valid:
        raise unknown_name(what, value, valid)
    return name


def texts(value: object) -> tuple[str, ...]:
    return tuple(text(each) for each in (value if isinstance(value, list) else [value]))


def names(value: object) -> tuple[str, ...]:
    """Like the command line's selectors, these take commas."""
    return tuple(text(part) for each in texts(value) for part in each.removesuffix(",").split(","))


def device(name: str) -> str:
    return name.strip().lower().partition(":")[0]


def _tags(value: object) -> tuple[str, ...]:
    return tuple("|".join(tag.strip() for tag in alternatives(name)) for name in names(value))


def _dtypes(value: object) -> tuple[str, ...]:
    found: list[str] = []
    for name in names(value):
        try:
            found += DTYPE_GROUPS.get(name.lower()) or [dtypes.dtype_name(name)]
        except UsageError:
            raise unknown_name("dtype", name, [*dtypes.DTYPES, *DTYPE_GROUPS]) from None
    return tuple(dict.fromkeys(found))


def releases(value: object) -> tuple[Release, ...]:
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, int | float):
            raise UsageError(f'write the version {each} in quotes, as in "2.10": as a number, 2.10 is the same as 2.1')
    found: set[Release] = set()
    for each in texts(value):
        found.update(_admitted(each) if each[0] in "<>=!~" else map(_release, names(each)))
    return tuple(sorted(found))


def _release(name: str) -> Release:
    try:
        parts = Version(re.sub(r"\.[*x]$", "", name)).release
    except InvalidVersion:
        parts = ()
    if len(parts) < 2:
        raise UsageError(f'{name!r} is not a torch version such as "2.13" or a specifier such as "<2.14"')
    return parts[0], parts[1]


def _admitted(specifier: str) -> list[Release]:
    try:
        allowed = SpecifierSet(specifier)
    except InvalidSpecifier:
        raise UsageError(f'{specifier!r} is not a version specifier such as ">=2.11,<2.14"') from None
    # ">2.13" leaves out all of 2.13, but ">=2.13.1" admits a part of it, and releases count as wholes.
    patched = {(int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d+)\.[1-9]", specifier)}
    found = [
        (major, minor)
        for major, minor in EVERY_RELEASE
        if any(f"{major}.{minor}.{patch}" in allowed for patch in range(20 if (major, minor) in patched else 1))
    ]
    if not found:
        raise UsageError(f"no torch release from 2.0 on satisfies {specifier!r}")
    return found


def _exception(value: object) -> Raises:
    if isinstance(value, dict):
        if unknown := value.keys() - {"type", "match", "pattern"}:
            raise unknown_name("key", min(unknown), ("type", "match"))
        value = f"{value.get('type', 'Exception')}: {value.get('match', value.get('pattern', ''))}"
    name, _, pattern = map(str.strip, text(value).partition(":"))
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(
            f'expected a type and a pattern for its text, such as "ValueError: no holes", got {value!r:.80}'
        )
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"{pattern!r:.80} is not a regular expression: {error}") from None
    return Raises(name.rpartition(".")[2], pattern)


def _aspect(value: str) -> str:
    name, colon, argument = value.partition(":")
    spelling = "-".join(name.lower().replace("_", " ").split())
    valid = next((each for each in (spelling, spelling + "s", spelling.removesuffix("s")) if each in ASPECTS), name)
    return choice("aspect", valid, ASPECTS) + (f":{text(argument)}" if colon else "")


def _model(value: object) -> str:
    if value == "":  # a `where` block that takes back its entry's
        return value
    name = text(value) if ":" in text(value) else text(value).lower().replace("_", "-")
    if ":" in name and not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise UsageError(f'expected "module:function", got {value!r:.80}')
    model_named(name)
    return name


def issue_numbers(value: object) -> tuple[int, ...]:
    """123, "#123", or the issue's address."""
    given = value if isinstance(value, list) else [value]
    found = [re.fullmatch(r"(?:\S*#|\S*/(?:issues|pull)/)?(\d{1,12})(?:[/#]\S*)?", str(each).strip()) for each in given]
    if not all(found):
        raise UsageError(f"expected the number of an issue of PyTorch's, got {value!r:.80}")
    return tuple(int(match[1]) for match in found if match)


SELECTOR_FIELDS: dict[str, Callable[[Any], Any]] = {
    "ops": names,
    "except_ops": names,
    "checks": lambda value: tuple(choice("check", name, CHECKS) for name in names(value)),
    "devices": lambda value: tuple(map(device, names(value))),
    "dtypes": _dtypes,
    "tags": _tags,
    "without": lambda value: tuple(tag for either in _tags(value) for tag in alternatives(either)),
    "samples": names,
    "kinds": lambda value: tuple(choice("kind", name, KINDS) for name in names(value)),
    "versions": releases,
    "strict": flag,
    "raises": lambda value: tuple(map(_exception, value if isinstance(value, list) else [value])),
    "aspects": lambda value: tuple(map(_aspect, names(value))),
    "behaves_like": _model,
}
