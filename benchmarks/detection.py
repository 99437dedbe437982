"""Plants each bug in a process of its own, and prints which the suite catches: `python -m benchmarks.detection`."""

import argparse
import multiprocessing
import sys
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from benchmarks.planted import BUGS, Bug
from opdb import known
from opdb.comparison.structure import leaves, to_components
from opdb.engine import runner, selection
from opdb.engine.levels import LEVELS
from opdb.model.results import Finding, Settings

LEAST_CAUGHT = 0.95
EAGER_CHECKS = ("forward", "inplace", "backward", "errors", "conditions", "sharded")


class Verdict(NamedTuple):
    changes_result: bool
    case: str | None  # the first that has a finding which no known issue explains
    finding: Finding | None


def _witnessed(bug: Bug) -> str:
    try:
        result = bug.witness()
    except (RuntimeError, ValueError) as error:
        return f"refused with {type(error).__name__}"
    if getattr(result, "is_nested", False):
        result = result.unbind()
    return repr([(leaf.dtype, leaf.tolist()) for leaf in leaves(to_components(result))])


def try_bug(bug: Bug, level: str = "default") -> Verdict:
    """Leaves the bug planted."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    before = _witnessed(bug)
    bug.plant()
    changes_result = _witnessed(bug) != before
    settings, issues = Settings(level), known.load()
    cases = selection.select_cases(settings, ops=[bug.op], checks=bug.checks or EAGER_CHECKS, devices=["cpu"])
    for case in sorted(cases, key=lambda case: case.dtype != "float32"):  # most bugs show there, which ends the search
        # An error from the planted code itself would be no sign that the bug was seen.
        found = [f for f in runner.run_case(case, settings, issues).new_findings if f.kind != "unexpected-error"]
        if found:
            return Verdict(changes_result, case.id, found[0])
    return Verdict(changes_result, None, None)


def _try_by_index(job: tuple[int, str]) -> Verdict:
    return try_bug(BUGS[job[0]], job[1])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="globs over the bugs' names")
    parser.add_argument("--level", choices=LEVELS, default="default")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args(argv)
    chosen = [index for index, bug in enumerate(BUGS) if any(fnmatchcase(bug.name, glob) for glob in options.names)]
    if not chosen:
        parser.error("no bug has such a name")

    import torch._dynamo  # noqa: F401  (jagged tensors import it, which each child would otherwise do again)

    known.load()
    caught = harmless = 0
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        verdicts = pool.imap(_try_by_index, [(index, options.level) for index in chosen])
        for index, (changes_result, case, finding) in zip(chosen, verdicts, strict=True):
            bug = BUGS[index]
            word = "HARMLESS" if not changes_result else "caught" if finding else "MISSED"
            caught += word == "caught"
            harmless += word == "HARMLESS"
            print(
                f"{word:8} {bug.kind:18} {bug.name:48} {f'{finding.kind} in {case}' if finding else bug.op}", flush=True
            )
    print(f"caught {caught} of {len(chosen)} at the {options.level} level")
    return int(harmless > 0 or caught < LEAST_CAUGHT * len(chosen))


if __name__ == "__main__":
    sys.exit(main())
