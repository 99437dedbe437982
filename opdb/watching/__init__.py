"""Checks a program's own jagged and foreach calls as they happen.

`intercept` catches each call and hands it to `watcher`, which asks `schedule` whether to check it. `calls` copies its
operands beforehand, and compares its result afterwards. `steps`, `routines` and `graphs` do the same for an optimizer's
step, for clipping and its like, and for a compiled graph. `collecting` does it for gradients, and `pooling` for a call
that needs the shards of several ranks. `ledger` counts the calls and records the findings.
"""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType

from opdb import known as known_issues
from opdb.known.model import KnownIssues
from opdb.watching.tally import Watched

FilePath = str | os.PathLike[str]


class watch:
    """A context manager that checks your program's own jagged, foreach and fused calls as they happen.

    It compares each call's result, and the gradients that pass through it, with those of a slow reference. A wrong
    result raises nothing: it is added to the `Watched` that the `with` statement gives. It also checks compiled
    graphs, and the threads that are started meanwhile. For other processes, use the `pytest-njt watch` command.

    Args:
        check_all: Check every call. By default, a call that repeats with the same line, op, dtypes and layouts is
            checked its first three times, whenever its data is of a new kind, and otherwise ever more rarely.
        known: Paths of your own known-issues files. A finding that one of their entries matches goes to
            `watched.excused`. PyTorch's known bugs are named, but stay in `watched.findings`.
        scripts: A folder to write a plain-torch script to, for each finding that can be repeated.

    Example:
        >>> with opdb.watch() as watched:
        ...     result = torch._foreach_neg([torch.ones(3)])
        >>> watched.compared, watched.findings
        (1, [])
    """

    def __init__(
        self,
        *,
        check_all: bool = False,
        known: KnownIssues | Iterable[FilePath] | FilePath = (),
        scripts: FilePath | None = None,
    ) -> None:
        from opdb.watching.ledger import Ledger  # imported late, to keep `import opdb` fast
        from opdb.watching.watcher import Watcher

        # The user's files are read now, so that a mistake in them raises here. Without any, the shipped files are read
        # only at the first check.
        loaded = known if isinstance(known, KnownIssues) else known_issues.load(known) if known else None
        ledger = Ledger(lambda: loaded or known_issues.load(), None if scripts is None else Path(scripts).absolute())
        self._watcher = Watcher(ledger, check_all=check_all, folder=os.getcwd())
        self._stack = ExitStack()

    def __enter__(self) -> Watched:
        from opdb.watching import intercept

        self._watcher.is_over = False
        self._stack.enter_context(intercept.listening(self._watcher))
        return self._watcher.ledger.watched

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stack.close()
        self._watcher.is_over = True
        if error is not None:
            self._watcher.annotate(error)
