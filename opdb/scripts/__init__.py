"""Writes a finding as a small script that needs only torch and the kernel, and fails for the same reason."""

import os
import re
import warnings
from pathlib import Path

from opdb import known as known_issues
from opdb.engine import registry
from opdb.known.model import KnownIssues
from opdb.model.findings import UNTESTED_KINDS, Finding
from opdb.model.results import Case, CaseResult, Settings
from opdb.runtime.errors import UsageError
from opdb.scripts.search import Search, symptom

__all__ = ["script_for", "write_scripts"]

_MOST_PER_KIND = 3
_DEFAULTS = Settings()


def script_for(case: Case, finding: Finding, settings: Settings = _DEFAULTS, known: KnownIssues | None = None) -> str:
    """The script's text. The kernel runs only in child processes, so it may crash or hang.

    Shrinking steers clear of the samples that `known` explains otherwise: by default, the shipped issues.
    """
    op = registry.get(case.op, settings.backend)
    return Search(op, case, finding, settings, known_issues.load() if known is None else known).script()


def write_scripts(
    directory: str | os.PathLike[str],
    result: CaseResult,
    settings: Settings = _DEFAULTS,
    known: KnownIssues | None = None,
) -> list[Path]:
    """Writes one script for the case's new findings that differ only in their numbers, and up to three of a kind."""
    by_kind: dict[tuple[str, str], dict[object, Finding]] = {}
    of_samples = (each for each in result.new_findings if each.sample and each.kind not in UNTESTED_KINDS)
    for finding in sorted(of_samples, key=lambda each: len(each.sample)):
        by_kind.setdefault((finding.check, finding.kind), {}).setdefault(symptom(finding), finding)
    paths = []
    case = result.case
    for (check, kind), findings in by_kind.items():
        for number, finding in enumerate(list(findings.values())[:_MOST_PER_KIND], 1):
            try:
                text = script_for(case, finding, settings, known)
            except UsageError as error:  # the other scripts are still worth writing
                warnings.warn(str(error), stacklevel=2)
                continue
            words = [settings.backend, case.op, check, case.device, case.dtype, kind, str(number) * (number > 1)]
            path = Path(directory, re.sub(r"\W", "_", "_".join(filter(None, words))) + ".py")
            # A backward or fuzz case that meets a forward bug would write the forward case's script again.
            if check != case.check:
                path = path.with_stem(f"{path.stem}_from_{case.check}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
            paths.append(path)
    return paths
