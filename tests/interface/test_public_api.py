"""The names and signatures that users rely on. One may be added to; whatever is renamed keeps its old name too."""

import dataclasses
import inspect
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest

import opdb

# ruff: noqa: E501
SIGNATURES = {
    "assert_close": "(actual, expected, *, rtol=None, atol=None, equal_nan=True, check_dtype=True, check_device=True)",
    "build": "(sample, device='cpu')",
    "cases": "(ops='*', *, check=None, backend=None, devices=(), dtypes=(), tags=(), without=(), level='quick', seed=0)",
    "check": "(op, sample, device='cpu', *, check=None)",
    "define": "(name, call, reference, *, like=None, operands=None, result=None, sizes=None, options=None, packed=False, inplace=None, accuracy=None, dtypes=None, devices=None, layouts=None, tiles=(), tags=(), without=(), max_elements=None, conventions=None, checks=None)",
    "define_optimizer": "(name, tested, reference, *, options=None, dtypes=None, state=None, devices=None, tags=(), without=(), max_elements=None)",
    "expected": "(op, sample, device='cpu')",
    "get": "(name, backend=None)",
    "implements": "(name, *, backend, variant=None, packed=False, dtypes=None, devices=None, layouts=None, tiles=(), checks=None, families=None, tags=(), without=(), accepts=None, second_order=False, max_elements=None, conventions=None)",
    "indices": "(shape, below, dtype='int64')",
    "list_ops": "(pattern='*', *, backend=None)",
    "list_samples": "(op, dtype=None, *, check=None, level='default', seed=0)",
    "per_component": "(function)",
    "per_tensor": "(function)",
    "register": "(op)",
    "run": "(ops='*', checks=(), *, backend=None, devices=(), dtypes=(), samples=(), level='default', seed=0, fuzz=None, known=())",
    "watch": "(*, check_all=False, known=(), scripts=None)",
    "within": "(shape, low, high)",
    "scripts.script_for": "(case, finding, settings=Settings(), known=None)",
    "scripts.write_scripts": "(directory, result, settings=Settings(), known=None)",
    "strategies.samples": "(op, dtype='float32', *, check=None, seed=0)",
    "strategies.lengths": "()",
    "strategies.shapes": "()",
    "Op.samples": "(self, dtype=None, **choices)",
    "Sample.build": "(self, device='cpu')",
    "SampleCase.build": "(self)",
    "SampleCase.expected": "(self)",
}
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


def test_every_exported_name_is_pinned():
    functions = [name for name in SIGNATURES if "." not in name]
    assert sorted(opdb.__all__) == sorted([*functions, *ATTRIBUTES, *(f"{name}_db" for name in LISTS.split())])


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    signature = inspect.signature(attrgetter(name)(opdb))
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    shown = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    assert shown.replace(repr(opdb.Settings()), "Settings()") == SIGNATURES[name]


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
