"""Known issues: one entry per root cause, kept in TOML files."""

from opdb.known import models  # noqa: F401  (they register themselves)
from opdb.known.loader import has_never_run, load
from opdb.known.model import DynamoMark, KnownIssue, KnownIssues, Rule, Selector

__all__ = ["DynamoMark", "KnownIssue", "KnownIssues", "Rule", "Selector", "has_never_run", "load"]
