"""The checks, by name."""

from opdb.checks.backward import BACKWARD
from opdb.checks.base import Check
from opdb.checks.call import ERRORS, FORWARD, FUZZ, INPLACE
from opdb.checks.compile import COMPILE
from opdb.checks.conditions import CONDITIONS
from opdb.checks.meta import META
from opdb.checks.path import PATH
from opdb.checks.sharded import SHARDED

CHECKS: dict[str, Check] = {
    check.name: check for check in (FORWARD, INPLACE, BACKWARD, ERRORS, META, COMPILE, PATH, CONDITIONS, SHARDED, FUZZ)
}

__all__ = ["BACKWARD", "CHECKS", "COMPILE", "CONDITIONS", "ERRORS", "FORWARD", "FUZZ", "INPLACE", "META", "PATH"]
