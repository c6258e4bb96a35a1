"""Takes a write's record from the worker, which commits only once the record is stored."""

from contextlib import suppress

from msgspec import msgpack

from stockade.calls.requests import StoreRecord, WithdrawRecords
from stockade.calls.tool import Approval, Failure
from stockade.history.notes import note_of
from stockade.history.steps import part_of
from stockade.monitor.sandboxes.pool import AllowedRequests
from stockade.postgres.history.records import MAX_BYTES, Record
from stockade.postgres.history.store import Head, Store
from stockade_policy.policy import Policy


class Recorder:
    """Stores the records of one call."""

    def __init__(self, policy: Policy, store: Store, approval: Approval, database: str, address: str) -> None:
        self._policy = policy
        self._store = store
        self._approval = approval
        self._place = database, address
        self._pieces = bytearray()
        self.numbers: list[int] = []
        self.allowed: AllowedRequests = {StoreRecord: self._take_piece, WithdrawRecords: self._withdraw}

    async def _take_piece(self, request: StoreRecord) -> None:
        if len(self._pieces) > 4 * MAX_BYTES:
            raise Failure("The write's record is too large.")
        self._pieces += request.piece
        if request.is_last:
            pieces, self._pieces = self._pieces, bytearray()
            try:
                self._add(msgpack.decode(pieces, type=Record))
            except OSError as error:
                raise Failure(str(error)) from None

    async def _withdraw(self, _: WithdrawRecords) -> None:
        with suppress(Failure, OSError):  # if the record stays, an undo finds out that its transaction was aborted
            self._store.remove(self.numbers, leaves_gap=False)
            self.numbers = []

    def _add(self, record: Record) -> None:
        if not self._policy.history:
            return
        approval = part_of(self._approval) if record.undoes else self._approval
        note = note_of(self._policy, approval, record.summary.irreversible)
        self._store.add(Head(note, *self._place, record.summary), record, self._policy.history)
        self.numbers.append(note.number)
