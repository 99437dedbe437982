"""Turns the options into the cases to run. Every process of a run makes the same plan."""

import os
import re
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pytest

from opdb import known as known_issues
from opdb.engine.selection import select_cases, with_samples
from opdb.known.loader import KnownIssueWarning
from opdb.known.model import KnownIssues
from opdb.model.results import DEFAULT_SEED, Case, Settings
from opdb.runtime.errors import UsageError
from pytest_njt.plugin.options import DEFAULT_TIMEOUT, Options, typed_options
from pytest_njt.reporting.report import ReportError, read_report

_ID = re.compile(r"njt::(?P<op>[^:\[\]]+)(?:::(?P<check>\w+)(?:\[(?P<device>.+)-(?P<dtype>[^-]+)\])?)?")


@dataclass(frozen=True)
class Plan:
    options: Options
    settings: Settings
    known: KnownIssues
    cases: dict[str, Case]  # by id, before -k, -m and sharding
    durations: dict[str, float]  # seconds by id, from an earlier report
    rerun_args: tuple[str, ...]  # what a command needs besides its selectors, to behave as this run does

    @cached_property
    def titles(self) -> dict[str, str]:
        return {issue.id: issue.title for issue in reversed(self.known.issues)}


def make_plan(config: pytest.Config, options: Options) -> Plan:
    settings = Settings(
        level=options.level,
        seed=DEFAULT_SEED if options.seed is None else options.seed,
        fuzz=options.fuzz,
        backend=options.backend,
        samples=options.samples,
        tags=options.tags,
        drafting=options.update_known is not None,
    )
    try:
        cases = _select(options, settings)
        known = _load_known(config, options)
        earlier = read_report(options.durations)["cases"] if options.durations else []
    except (UsageError, ReportError) as error:
        raise pytest.UsageError(str(error)) from None
    return Plan(
        options=options,
        settings=settings,
        known=known.without_bugs() if config.getoption("runxfail", False) else known,
        # An accelerator's time is short, so what has never run on it goes first.
        cases={case.id: case for case in sorted(cases, key=lambda case: not known_issues.has_never_run(case))},
        durations={record["id"]: record["seconds"] for record in earlier},
        rerun_args=_rerun_args(config, options),
    )


def _load_known(config: pytest.Config, options: Options) -> KnownIssues:
    """Its warnings go to pytest's summary once, whatever the filters and however many workers there are."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KnownIssueWarning)
        known = known_issues.load(options.known)
    for each in [] if hasattr(config, "workerinput") else caught:
        details = {"warning_message": each, "when": "collect", "nodeid": "", "location": None}
        config.hook.pytest_warning_recorded.call_historic(kwargs=details)
    return known


def _select(options: Options, settings: Settings) -> list[Case]:
    selectors = {"ops": options.ops, "checks": options.checks, "devices": options.devices, "dtypes": options.dtypes}
    if not options.ids:
        return select_cases(settings, **selectors)
    cases = []
    for case_id in options.ids:
        if (match := _ID.fullmatch(case_id)) is None:
            raise UsageError(f"{case_id!r} is not a case id, which reads like njt::foreach.mul::forward[cpu-int64]")
        named = {f"{part}s": (name,) for part, name in match.groupdict().items() if name}
        cases += select_cases(replace(settings, samples=(), tags=()), **(selectors | named))
    return with_samples(cases, settings) if settings.selects_samples else cases


def _rerun_args(config: pytest.Config, options: Options) -> tuple[str, ...]:
    here = config.invocation_params.dir
    args = [arg for plugin in config.getoption("plugins") for arg in ("-p", plugin)]
    if config.getoption("inifilename"):
        args += ["-c", config.getoption("inifilename")]
    args += _known_args(config, options)
    if options.level != "default":  # it picks the compiler
        args.append(f"--njt-level={options.level}")
    if options.timeout != DEFAULT_TIMEOUT:
        args.append(f"--njt-timeout={options.timeout:g}")
    if options.isolation != "auto" or config.getoption("njt_isolation"):
        args.append(f"--njt-isolation={options.isolation}")
    if config.getoption("runxfail", False):
        args.append("--runxfail")
    conftests = [Path(name) for name, _ in config.pluginmanager.list_name_plugin() if name.endswith("conftest.py")]
    if options.paths and not all(here.is_relative_to(conftest.parent) for conftest in conftests):
        # The paths brought in a conftest.py, which may hold the kernel. Their tests are not wanted.
        args += [*(shown_path(here / path, here) for path in options.paths), "-m", "njt"]
    return tuple(args)


def _known_args(config: pytest.Config, options: Options) -> list[str]:
    """Without the file that the run drafts into, which would by then excuse the failure."""
    here, draft = config.invocation_params.dir, options.update_known
    args = [f"--njt-known={shown_path(path, here)}" for path in options.known if path != draft]
    # What the configuration names can be replaced, but not taken away.
    if draft is not None and not args and config.getini("njt_known"):
        args.append(f"--njt-known={os.devnull}")
    if draft is not None and (config.getini("njt_update_known") or "--njt-update-known" not in typed_options(config)):
        args.append(f"--njt-update-known={os.devnull}")
    return args


def shown_path(path: Path, here: Path) -> str:
    return os.fspath(path.relative_to(here) if path.is_relative_to(here) else path)
