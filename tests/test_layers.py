"""Imports go one way, and nothing that ships leans on PyTorch's own test suite."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PYTORCHS_TESTS = "torch.testing._internal"
FORBIDDEN = {
    "pytest_njt": (PYTORCHS_TESTS, "tests", "benchmarks", "examples"),
    "opdb": (PYTORCHS_TESTS, "tests", "benchmarks", "examples", "pytest_njt", "pytest", "_pytest"),
    "reference_impls": (PYTORCHS_TESTS, "tests", "benchmarks", "examples", "pytest_njt", "pytest", "_pytest", "opdb"),
}


def imported_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from (str(argument.value) for argument in node.args[:1] if isinstance(argument, ast.Constant))


def forbidden_imports(source, package):
    banned = tuple(f"{name}." for name in FORBIDDEN[package])
    return [name for name in imported_names(source) if f"{name}.".startswith(banned)]


@pytest.mark.parametrize("package", FORBIDDEN)
def test_a_layer_imports_only_those_below_it(package):
    files = sorted((ROOT / package).rglob("*.py"))
    assert files
    found = {str(file): forbidden_imports(file.read_text(encoding="utf-8"), package) for file in files}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import pytest",
        "def late():\n    from pytest_njt.report import FORMAT",
        "from torch.testing import _internal",
        "import torch.testing._internal.common_utils as utils",
        "importlib.import_module('pytest')",
    ],
)
def test_a_planted_import_is_seen(source):
    assert forbidden_imports(source, "opdb")
