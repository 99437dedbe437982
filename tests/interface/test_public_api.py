"""The attributes and lists of ops that the manual shows, and what importing the library needs."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

import opdb

ATTRIBUTES = {
    "Accuracy": "EXACT ELEMENTWISE REDUCTION MATMUL",
    "Case": "op check device dtype id",
    "CaseResult": "case samples findings new_findings outcome skipped stale seconds",
    "Components": "lengths ndim like inner",
    "Finding": "kind message check sample tags known",
    "Op": "name call reference families accuracy inplace out dtypes backend variants",
    "Operands": "args kwargs",
    "Sample": "name family call dtype picks seed tags",
    "SampleCase": "op sample device id function",
    "Settings": "level seed fuzz backend samples",
    "UsageError": "args",
    "Watched": "findings unchecked excused compared",
    "WatchFinding": "op where kind message known",
}
LISTS = "amp foreach foreach_binary foreach_minmax foreach_pointwise foreach_reduce foreach_unary fused jagged optim"


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_attributes(name):
    kind = getattr(opdb, name)
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    assert set(ATTRIBUTES[name].split()) <= {*fields, *dir(kind)}


@pytest.mark.parametrize("name", LISTS.split())
def test_a_list_holds_its_familys_ops(name):
    ops = getattr(opdb, f"{name}_db")
    assert ops and all(opdb.get(op.name) is op and op.name.startswith(name.partition("_")[0] + ".") for op in ops)


def test_the_library_needs_no_pytest_and_loads_hypothesis_late():
    script = """
import sys
sys.modules["pytest"] = None
import opdb
[result] = opdb.run("foreach.neg", "forward", devices="cpu", dtypes="int8", level="quick")
assert result.outcome == "passed" and opdb.cases("foreach.neg", dtypes="int8", devices="cpu")
assert "hypothesis" not in sys.modules
assert opdb.strategies.samples and "hypothesis" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(opdb.__file__).parent.parent, check=True)
