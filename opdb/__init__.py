"""A database of PyTorch's foreach and jagged ops, with samples, references and checks. It needs no pytest."""

from importlib import import_module
from types import ModuleType

from opdb.runtime import shadowing as _shadowing  # noqa: F401  (before anything imports a reference)

# isort: split
from opdb.backends.implements import implements
from opdb.backends.operands import indices, operand, within
from opdb.comparison.closeness import assert_close
from opdb.defining import define
from opdb.defining_optimizers import define_optimizer
from opdb.engine.registry import get, register
from opdb.library import check, expected, list_ops, list_samples, run
from opdb.model.findings import Finding
from opdb.model.op import Accuracy, Op
from opdb.model.results import Case, CaseResult, Settings
from opdb.model.sample import Sample
from opdb.ops import (
    amp_db,
    foreach_binary_db,
    foreach_db,
    foreach_minmax_db,
    foreach_pointwise_db,
    foreach_reduce_db,
    foreach_unary_db,
    fused_db,
    jagged_db,
    optim_db,
)
from opdb.parametrize import SampleCase, cases
from opdb.runtime.errors import UsageError
from opdb.tensors.builder import Operands, build
from opdb.watching import watch
from opdb.watching.tally import Watched, WatchFinding
from reference_impls.components import Components
from reference_impls.foreach import each as per_tensor
from reference_impls.jagged_pointwise import pointwise as per_component

__version__ = "0.1.0"  # a test holds it to pytest_njt's, which has to be read without importing torch

__all__ = [
    "Accuracy",
    "Case",
    "CaseResult",
    "Components",
    "Finding",
    "Op",
    "Operands",
    "Sample",
    "SampleCase",
    "Settings",
    "UsageError",
    "WatchFinding",
    "Watched",
    "amp_db",
    "assert_close",
    "build",
    "cases",
    "check",
    "define",
    "define_optimizer",
    "expected",
    "foreach_binary_db",
    "foreach_db",
    "foreach_minmax_db",
    "foreach_pointwise_db",
    "foreach_reduce_db",
    "foreach_unary_db",
    "fused_db",
    "get",
    "implements",
    "indices",
    "jagged_db",
    "list_ops",
    "list_samples",
    "operand",
    "optim_db",
    "per_component",
    "per_tensor",
    "register",
    "run",
    "watch",
    "within",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("scripts", "strategies"):  # few need them, and Hypothesis is slow to import
        return import_module(f"opdb.{name}")
    raise AttributeError(f"module 'opdb' has no attribute {name!r}")
