"""`cases`: the database's samples as the parameters of a user's own test. The plugin adds ids and markers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from opdb import library
from opdb.checks.trial import REFUSALS, Trial
from opdb.engine import registry
from opdb.engine.selection import samples_of, select_cases
from opdb.known.model import KnownIssues, Rule
from opdb.model.op import Function, Op
from opdb.model.recipes import MAY_REFUSE
from opdb.model.results import DEFAULT_SEED, Case, Settings
from opdb.model.sample import Sample
from opdb.model.tags import has_tags
from opdb.runtime.devices import comparable, lacks_dtype, torch_release
from opdb.tensors import builder
from opdb.tensors.builder import Operands

F = TypeVar("F", bound=Function)

ATTRIBUTE = "_opdb_cases"  # on a decorated test


@dataclass(frozen=True)
class SampleCase:
    """One sample of one op on one device."""

    op: Op
    sample: Sample
    device: str
    check: str
    xfails_pytorch_bugs: bool = False  # the test is one of PyTorch's op, so the shipped entries excuse it

    @property
    def id(self) -> str:
        return f"{self.op.name}-{self.device}-{self.sample.dtype}-{self.sample.name}"

    def __repr__(self) -> str:
        return f"SampleCase({self.id!r})"

    @property
    def function(self) -> Function:
        """What the sample is a call of: the op's functional or in-place variant."""
        return Trial(self.op, self.sample, self.device).function

    def build(self) -> Operands:
        """Fresh arguments, as `args` and `kwargs`."""
        return builder.build(self.sample, self.device)

    def expected(self) -> Any:
        """The reference's result."""
        return library.expected(self.op, self.sample, self.device)

    def known_issues(self, known: KnownIssues) -> list[Rule]:
        """The rules that select the sample, shipped ones too."""
        case = Case(self.op.name, self.check, self.device, self.sample.dtype)
        rules = known.rules(case, torch_release(), self.op.backend)
        return [rule for rule in rules if rule.selector.selects_sample(self.check, self.sample.name, self.sample.tags)]


class SampleCases(list[SampleCase]):
    """Values for `pytest.mark.parametrize`, and a decorator that parametrizes a test's `case` argument."""

    def __call__(self, test: F) -> F:
        setattr(test, ATTRIBUTE, [*self, *getattr(test, ATTRIBUTE, ())])
        return test

    def xfail_pytorch_bugs(self) -> "SampleCases":
        """Return the same cases for a test of PyTorch's own op: a sample that a shipped entry selects is an xfail.

        Any failure on such a sample is then excused, so this is not for a test of your own code.
        """
        return SampleCases(replace(case, xfails_pytorch_bugs=True) for case in self)


def cases(
    ops: str | Op | Sequence[str | Op] = "*",
    *,
    check: str | None = None,
    backend: str | None = None,
    devices: str | torch.device | Iterable[str | torch.device] = (),
    dtypes: str | torch.dtype | Iterable[str | torch.dtype] = (),
    tags: str | Iterable[str] = (),
    without: str | Iterable[str] = (),
    level: str = "quick",
    seed: int = DEFAULT_SEED,
) -> SampleCases:
    """The valid calls among the ops' samples, or with `check="errors"` the invalid ones."""
    settings = Settings(level, seed, backend=library.backend_of(ops, backend))
    checks = [check] if check else ["forward", "inplace"]
    selectors = {"ops": library.names(ops), "devices": library.names(devices), "dtypes": library.names(dtypes)}
    needed, unwanted = library.names(tags), library.names(without)
    found = SampleCases()
    for case in select_cases(settings, checks=checks, **selectors):
        op = registry.get(case.op, settings.backend)
        if case.check != (check or library.eager_check(op)) or op.missing(case.device):
            continue
        if case.device != "cpu" and lacks_dtype(case.device, case.dtype):
            continue
        with comparable("cpu"):
            found += (
                SampleCase(op, replace(sample, op=op.name), case.device, case.check)
                for sample in samples_of(case, settings)
                if has_tags(sample.tags, needed, unwanted)
                and sample.check_picks.get("variant") != "out"  # its `out=` argument is no part of the recipe
                and _is_valid(op, sample) != (check == "errors")
            )
    return found


def _is_valid(op: Op, sample: Sample) -> bool:
    try:
        library.expected(op, sample)
    except REFUSALS:
        return False
    return MAY_REFUSE not in sample.tags
