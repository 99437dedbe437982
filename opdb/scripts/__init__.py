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
    """Return the text of a script that repeats a finding, and needs only torch and the kernel.

    The sample is first shrunk for as long as the finding remains. The kernel runs only in child processes, so it is
    safe if it crashes or hangs.

    Args:
        case: The case that had the finding, which is `result.case`.
        finding: One of that result's findings.
        settings: The backend, seed and level of the run that found it.
        known: Known issues, as `opdb.known.load` returns them. Shrinking avoids the samples that these explain in
            another way. The default is the shipped issues.

    Example:
        >>> [result] = opdb.run("foreach.neg", "forward", backend="mine", dtypes="float32")  # doctest: +SKIP
        >>> settings = opdb.Settings(backend="mine")
        >>> print(opdb.scripts.script_for(result.case, result.new_findings[0], settings))  # doctest: +SKIP
    """
    op = registry.get(case.op, settings.backend)
    return Search(op, case, finding, settings, known_issues.load() if known is None else known).script()


def write_scripts(
    directory: str | os.PathLike[str],
    result: CaseResult,
    settings: Settings = _DEFAULTS,
    known: KnownIssues | None = None,
) -> list[Path]:
    """Write scripts that repeat the new findings of a case, and return their paths.

    Findings that differ only in their numbers share a script, and each kind of finding gets at most three. If a
    script can't be made, there is a warning, and the others are still written.

    Args:
        directory: The folder to write to. It is made if it is missing.
        result: One of the results of `opdb.run`.
        settings: The backend, seed and level of that run.
        known: Known issues, as for `script_for`.

    Example:
        >>> for result in opdb.run(backend="mine"):  # doctest: +SKIP
        ...     opdb.scripts.write_scripts("bugs", result, opdb.Settings(backend="mine"))
    """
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
