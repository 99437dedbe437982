"""Where a known issue applies, in words."""

from collections.abc import Sequence

from opdb.known.model import Release, Selector
from opdb.known.values import DTYPE_GROUPS, EVERY_RELEASE
from opdb.model.tags import alternatives
from opdb.runtime.dtypes import DTYPES


def dtypes_in_words(names: Sequence[str]) -> str:
    """Empty where that is all of them."""
    if set(names) == set(DTYPES):
        return ""
    group = next((group for group, members in DTYPE_GROUPS.items() if set(members) == set(names)), None)
    return group or ", ".join(name for name in DTYPES if name in names)


def releases_in_words(releases: Sequence[Release]) -> str:
    names = [f"{major}.{minor}" for major, minor in releases]
    if len(names) > 1 and releases[-1] == EVERY_RELEASE[-1]:  # from a specifier with no upper end
        unbroken = next(n for n in range(len(names)) if tuple(releases[n:]) == EVERY_RELEASE[n - len(names) :])
        names[unbroken:] = [f"{names[unbroken]} and later"]
    return ", ".join(names)


def selector_in_words(selector: Selector) -> str:
    clauses = {
        "except": ", ".join(selector.except_ops),
        "checks:": ", ".join(selector.checks),
        "devices:": ", ".join(selector.devices),
        "dtypes:": dtypes_in_words(selector.dtypes),
        "torch": releases_in_words(selector.versions),
        "samples named": ", ".join(selector.samples),
        "samples tagged": ", and ".join(" or ".join(alternatives(either)) for either in selector.tags),
        "not tagged": " or ".join(selector.without),
        "shows as": " or ".join(selector.kinds),
        "wrong in its": " or ".join(selector.aspects),
        "raises": " or ".join(map(str, selector.raises)),
        "behaves like": selector.behaves_like,
    }
    ops = ", ".join(selector.ops) or "any op"
    return "; ".join([ops, *(f"{heading} {words}" for heading, words in clauses.items() if words)])
