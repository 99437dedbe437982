"""Imports go one way, and nothing that ships leans on PyTorch's own test suite."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PYTORCHS_TESTS = "torch.testing._internal"
FORBIDDEN = {
    "pytest_njt": (PYTORCHS_TESTS, "tests", "benchmarks", "examples"),
    "opdb": (PYTORCHS_TESTS, "tests", "benchmarks", "examples", "pytest_njt", "pytest", "_pytest"),
    "reference_impls": (PYTORCHS_TESTS, "tests", "benchmarks", "examples", "pytest_njt", "pytest", "_pytest", "opdb"),
    "njt_toolchain": ("torch", "tests", "benchmarks", "examples", "pytest_njt", "pytest", "_pytest", "opdb"),
    "pytest_njt/reporting": ("pytest_njt.plugin", "pytest_njt.command"),
    "pytest_njt/plugin": ("pytest_njt.command",),
    "pytest_njt/command": ("pytest_njt.plugin", "pytest", "_pytest"),
    "pytest_njt/emulator": ("torch", "opdb", "reference_impls", "pytest", "_pytest"),
}

# Each of opdb's folders imports only from those before it. The modules at its top come last.
FOLDERS = [
    "runtime",
    "model",
    "tensors",
    "comparison",
    "samples",
    "ops",
    "known",
    "checks",
    "engine",
    "backends",
    "scripts",
    "watching",
]


def source_of(file):
    """`Op.samples` and `Sample.build` are short for public functions, which they import when they are called."""
    source = file.read_text(encoding="utf-8")
    is_shorthand = file in (ROOT / "opdb/model/op.py", ROOT / "opdb/model/sample.py")
    return source.replace("        import opdb  #", "        #", 1) if is_shorthand else source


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


def upward_imports(source, folder):
    """Wherever in the file they stand, so that a function can't hide one."""
    inner = (name.split(".")[1:] for name in imported_names(source) if name.partition(".")[0] == "opdb")
    return [parts for parts in inner if not parts or parts[0] not in FOLDERS[: FOLDERS.index(folder) + 1]]


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_of_opdb_imports_only_those_below_it(folder):
    files = sorted((ROOT / "opdb" / folder).rglob("*.py"))
    found = {str(file): upward_imports(source_of(file), folder) for file in files}
    assert found and {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize("source", ["import opdb", "from opdb import library", "def f():\n  import opdb.engine.runner"])
def test_a_planted_upward_import_is_seen(source):
    assert upward_imports(source, "checks")


def test_every_folder_has_its_place_and_the_top_stays_small():
    assert {each.parent.name for each in (ROOT / "opdb").glob("*/__init__.py")} == set(FOLDERS)
    assert len(list((ROOT / "opdb").glob("*.py"))) <= 8


def test_no_modules_import_each_other_in_a_circle():
    files = [file for package in FORBIDDEN for file in (ROOT / package).rglob("*.py")]
    sources = {".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file for file in files}

    def module(name):
        return name if name in sources else name.rpartition(".")[0]

    graph = {
        name: {module(each) for each in imported_names(source_of(file))} & sources.keys()
        for name, file in sources.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(sources)
