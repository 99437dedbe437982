"""Bugs of the kinds that kernels really have, planted under the torch op."""

# Importing a module lists its bugs.
from benchmarks.planted import calling, corners, foreach, graphs, jagged, promises, scale, sharded, training  # noqa: F401
from benchmarks.planted.planting import BUGS, Bug

__all__ = ["BUGS", "Bug"]
