"""TOML within limits of nesting, beyond which its parser would take gigabytes or run out of stack."""

import re
import sys
from typing import Any

from opdb.runtime.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_DEPTH = 32

_KEY_PART = r"""[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'"""
# The parser's cost grows with the square of a key's parts, so this can't wait until it has run.
_LONG_KEY = re.compile(rf"(?:\.[ \t]*(?:{_KEY_PART})[ \t]*){{{MAX_DEPTH}}}")
_TOO_DEEP = f"tables and lists are nested more than {MAX_DEPTH} deep"


def read_document(text: str) -> dict[str, Any]:
    if key := _LONG_KEY.search(text):
        line = text.count("\n", 0, key.start()) + 1
        raise UsageError(f"line {line} joins more than {MAX_DEPTH} names with dots, which is too many for a key")
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise UsageError(f"not valid TOML: {error!s:.200}") from None
    except RecursionError:
        raise UsageError(_TOO_DEEP) from None
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH + 1):
        inner = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        level = [each for each in inner if isinstance(each, dict | list)]
    if level:
        raise UsageError(_TOO_DEEP)
    return document
