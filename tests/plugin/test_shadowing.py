"""A project that has a `reference_impls` of its own."""

import re
import runpy
import sys

import pytest
from planted import ONE_CASE

from opdb.runtime import shadowing
from pytest_njt.imports import importing_opdb


def test_the_cases_run_and_the_project_keeps_its_package(njt):
    njt.write("reference_impls/__init__.py", "")
    njt.write("reference_impls/mine.py", "ANSWER = 42")
    njt.write("test_mine.py", "from reference_impls import mine\ndef test_it(): assert mine.ANSWER == 42")
    njt.run(*ONE_CASE, "test_mine.py", subprocess=True).assert_outcomes(passed=2)


@pytest.fixture
def import_beside(tmp_path, monkeypatch):
    """Does what the first import of opdb does, with a file ahead of ours on the path."""

    def import_beside(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "reference_impls")
        monkeypatch.delitem(sys.modules, "reference_impls.inplace")
        with importing_opdb():
            runpy.run_path(shadowing.__file__)

    return import_beside


def test_a_single_module_shares_its_name_too(import_beside):
    import_beside("reference_impls.py", "ANSWER = 42")
    from reference_impls import ANSWER, inplace

    assert ANSWER == 42 and callable(inplace.store)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("reference_impls/foreach.py", "", "both have foreach"),
        ("reference_impls/__init__.py", "def fused(): pass", "both have fused"),
        ("reference_impls/__init__.py", "from opdb import not_yet_there", "not_yet_there"),
    ],
)
def test_a_clash_is_a_usage_error_that_names_the_package_and_the_cause(import_beside, tmp_path, name, text, cause):
    (tmp_path / "reference_impls").mkdir()
    (tmp_path / "reference_impls/__init__.py").touch()
    with pytest.raises(pytest.UsageError, match=f"{re.escape(str(tmp_path))}.reference_impls hides .*{cause}.*rename"):
        import_beside(name, text)
