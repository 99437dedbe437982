"""`help()` is enough to use opdb: each public docstring explains every argument, and its example runs."""

import doctest
import inspect
import re
from functools import cached_property

import pytest
import torch
from kernels import own_registry  # noqa: F401

import opdb
from opdb.parametrize import SampleCases

EXPORTED = {name: getattr(opdb, name) for name in opdb.__all__}

WITH_EXAMPLES = {
    **{name: each for name, each in EXPORTED.items() if callable(each)},
    "Op.samples": opdb.Op.samples,
    "Sample.build": opdb.Sample.build,
    "SampleCases.xfail_pytorch_bugs": SampleCases.xfail_pytorch_bugs,
    "scripts.script_for": opdb.scripts.script_for,
    "scripts.write_scripts": opdb.scripts.write_scripts,
    "strategies.samples": opdb.strategies.samples,
}
PUBLIC = WITH_EXAMPLES | {
    f"{owner.__name__}.{name}": member
    for owner in (*filter(inspect.isclass, WITH_EXAMPLES.values()), SampleCases)
    if owner is not opdb.Components  # scripts hold a copy of its source, so its helpers stay short
    for name, member in vars(owner).items()
    if (name == "__call__" or not name.startswith("_"))
    and (inspect.isfunction(member) or isinstance(member, property | cached_property))
}


def unexplained(public):
    """Return the arguments that have no line of the form `name: text` in the docstring."""
    function = vars(public).get("__init__") if inspect.isclass(public) else public
    arguments = inspect.signature(function).parameters if inspect.isfunction(function) else ()
    explained = re.findall(r"^    \*{0,2}(\w+): \S", inspect.cleandoc(public.__doc__), re.MULTILINE)
    return [name for name in arguments if name not in ("self", *explained)]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_explained(name):
    assert PUBLIC[name].__doc__
    assert unexplained(PUBLIC[name]) == []


def test_an_argument_that_is_only_mentioned_is_not_explained():
    def scale(x, factor):
        """Multiply x by a factor.

        Args:
            x: A tensor.
        """

    assert unexplained(scale) == ["factor"]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name):
    names = {"torch": torch, "opdb": opdb}
    if WITH_EXAMPLES[name].__module__.startswith("reference_impls"):  # which knows nothing of opdb
        names |= EXPORTED
    example = doctest.DocTestParser().get_doctest(WITH_EXAMPLES[name].__doc__, names, name, None, 0)
    assert example.examples
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
