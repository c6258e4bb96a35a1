"""Takes a write's record from the worker, which commits only once the record is stored."""

from msgspec import msgpack

from stockade.calls.tool import Approval, Failure
from stockade.history.notes import note_of
from stockade.history.steps import part_of
from stockade.postgres.history.records import MAX_BYTES, ROLLED_BACK, Record
from stockade.postgres.history.store import Head, Store
from stockade_policy.policy import Policy
from stockade_sandbox.relay import Relay


class Recorder:
    """For one call."""

    def __init__(self, policy: Policy, store: Store, approval: Approval, database: str, address: str) -> None:
        self._policy = policy
        self._store = store
        self._approval = approval
        self._place = database, address
        self._pieces = bytearray()
        self.numbers: list[int] = []

    async def answer(self, piece: bytes, _: Relay) -> bytes:
        """A record comes in pieces, and ends with an empty one. The answer is empty, or says why it was not stored."""
        try:
            if piece == ROLLED_BACK and not self._pieces:
                self._store.remove(self.numbers, leaves_gap=False)
                self.numbers = []
            elif len(self._pieces) > 4 * MAX_BYTES:
                raise Failure("The write's record is too large.")
            elif piece:
                self._pieces += piece
            else:
                self._add(msgpack.decode(self._pieces, type=Record))
                self._pieces = bytearray()
        except (Failure, OSError) as failure:
            return str(failure).encode(errors="replace")
        return b""

    def _add(self, record: Record) -> None:
        if not self._policy.history:
            return
        approval = part_of(self._approval) if record.undoes else self._approval
        note = note_of(self._policy, approval, record.summary.irreversible)
        self._store.add(Head(note, *self._place, record.summary), record, self._policy.history)
        self.numbers.append(note.number)
