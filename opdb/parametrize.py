"""`cases`: the database's samples as the parameters of a user's own test. The plugin adds ids and markers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from opdb import library
from opdb.checks.answers import REFUSALS
from opdb.checks.trial import Trial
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
    """One sample of one op on one device. A test that `opdb.cases` parametrizes gets one as `case`.

    Attributes:
        op: The op that the sample is for.
        sample: The recipe for the call, with its name and tags.
        device: The device that `build` and `expected` put their tensors on.
        check: The name of the check that the sample was listed for.
        xfails_pytorch_bugs: Whether PyTorch's known bugs excuse a failure of the test.

    Example:
        >>> case = opdb.cases("foreach.neg", devices="cpu", dtypes="float32")[0]
        >>> built = case.build()
        >>> opdb.assert_close(case.function(*built.args, **built.kwargs), case.expected())
    """

    op: Op
    sample: Sample
    device: str
    check: str
    xfails_pytorch_bugs: bool = False

    @property
    def id(self) -> str:
        """The id that pytest shows: the op, the device, the dtype and the sample's name."""
        return f"{self.op.name}-{self.device}-{self.sample.dtype}-{self.sample.name}"

    def __repr__(self) -> str:
        return f"SampleCase({self.id!r})"

    @property
    def function(self) -> Function:
        """The function that the sample is a call of: the op's functional or in-place variant."""
        return Trial(self.op, self.sample, self.device).function

    def build(self) -> Operands:
        """Return new tensors for one call, on the case's device, as `args` and `kwargs`."""
        return builder.build(self.sample, self.device)

    def expected(self) -> Any:
        """Return the reference's result, with each jagged tensor as a list of its components."""
        return library.expected(self.op, self.sample, self.device)

    def known_issues(self, known: KnownIssues) -> list[Rule]:
        """Return the rules that select this sample on the installed torch. The plugin uses them to mark the test.

        Args:
            known: The known issues to look in, as `opdb.known.load` returns them.
        """
        case = Case(self.op.name, self.check, self.device, self.sample.dtype)
        rules = known.rules(case, torch_release(), self.op.owner)
        return [rule for rule in rules if rule.selector.selects_sample(self.check, self.sample.name, self.sample.tags)]


class SampleCases(list[SampleCase]):
    """Values for `pytest.mark.parametrize`, and a decorator that parametrizes a test's `case` argument."""

    def __call__(self, test: F) -> F:
        """Parametrize a test with these cases, and return it.

        Args:
            test: A test function with an argument named `case`.
        """
        setattr(test, ATTRIBUTE, [*self, *getattr(test, ATTRIBUTE, ())])
        return test

    def xfail_pytorch_bugs(self) -> "SampleCases":
        """Return the same cases for a test of PyTorch's own op, where its known bugs are expected failures.

        A sample that a shipped known issue selects becomes a non-strict xfail, and isn't run if it would crash or
        hang. Any failure on such a sample is excused, so don't use this in a test of your own code.

        Example:
            >>> @opdb.cases("jagged.sum", dtypes="float32").xfail_pytorch_bugs()
            ... def test_pytorchs_sum(case):
            ...     built = case.build()
            ...     opdb.assert_close(case.function(*built.args, **built.kwargs), case.expected())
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
    """Return the database's samples as parameters for a test of your own, with one `SampleCase` for each.

    Use the result to decorate a test that has a `case` argument, or pass it to `pytest.mark.parametrize`. Calls that
    the reference refuses are left out, and so are calls with `out=`. Each selector takes one value or several.

    Args:
        ops: Ops, their names, or globs over names.
        check: The one check whose samples to take. The default is "forward", or "inplace" for an op that only works
            in place. With "errors", you get only calls that are to be refused.
        backend: Take only the ops and samples that this backend's kernels take. `case.function` is then its kernel.
        devices: The devices to make cases for. The default is every device present.
        dtypes: The dtypes to make cases for. The default is those that the level picks for each op.
        tags: Take only the samples that have all of these tags. "a|b" stands for either.
        without: Leave out the samples that have any of these tags.
        level: "quick", "default" or "full". A higher level has more samples and dtypes.
        seed: The seed of the values in the samples' tensors.

    Example:
        >>> @opdb.cases("foreach.neg", dtypes=["float32", "int64"])
        ... def test_neg(case):
        ...     [tensors] = case.build().args
        ...     opdb.assert_close([-t for t in tensors], case.expected())
    """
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
