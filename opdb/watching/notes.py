"""Adds a note to the error that ends a watched program, if a known issue of PyTorch's has caused it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opdb.model.findings import unexpected
from opdb.watching import explain, frames
from opdb.watching.calls import WatchedCall
from opdb.watching.copies import dense_of, tensors_in
from opdb.watching.ledger import Ledger
from opdb.watching.recorded import RecordedCall
from opdb.watching.sites import Site

Record = Callable[[Site], list[WatchedCall]]  # copies the operands of a call


class ErrorNotes:
    """Remembers the known issue, if any, that explains the last error of a watched call."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._note: tuple[int, str | None] = 0, None  # the id of the error, and the note on it

    def of_call(self, error: Exception, op: str, record: Record | None, operands: list[Any]) -> None:
        """Look for a known issue that has made a call raise. `record` is None if the op has no reference."""
        finding, known = unexpected(error), self._ledger.known
        self._note = id(error), None
        if not explain.may_be_known(finding, op, known):
            return
        site = Site(frames.Place(""), op, {str(dense_of(each).device) for each in tensors_in(operands)} - {"meta"})
        if record is None:
            self._note = id(error), explain.note_on_refusal(finding, op, known)
        elif calls := record(site):
            note = partial(explain.note_on_error, finding, calls[0].recorded, calls[0].check, known)
            self._note = id(error), self._ledger.attempt(site, note)

    def of_backward(self, error: Exception, site: Site, call: RecordedCall) -> None:
        """Look for a known issue that has made the backward pass of `call` raise."""
        finding = unexpected(error, aspect="backward")
        note = partial(explain.note_on_error, finding, call, "backward", self._ledger.known)
        self._note = id(error), self._ledger.attempt(site, note)

    def add_to(self, error: BaseException) -> None:
        if self._note[0] == id(error) and (note := self._note[1]):
            self._ledger.watched.note = note
            vars(error).setdefault("__notes__", []).append(note)  # Python prints them from 3.11 on
