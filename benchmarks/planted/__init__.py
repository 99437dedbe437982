"""Bugs of the kinds that kernels really have, planted under the torch op."""

from benchmarks.planted import calling, corners, foreach, graphs, jagged  # noqa: F401  (importing them lists their bugs)
from benchmarks.planted.planting import BUGS, Bug

__all__ = ["BUGS", "Bug"]
