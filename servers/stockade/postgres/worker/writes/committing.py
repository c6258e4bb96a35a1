"""A transaction is committed only after the monitor has stored its records."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec import msgpack

from stockade.calls.requests import StoreRecord, WithdrawRecords
from stockade.calls.tool import Denied, Failure
from stockade.postgres.connection import Lost, SqlError
from stockade.postgres.history.records import Record
from stockade.postgres.worker.session import Session
from stockade.worker.loop import ask_monitor
from stockade_policy.decision import deny

PIECE_BYTES = 512 << 10

# After a restore into another cluster, the number may lie in the future, which is an error.
_WAS_ABORTED = """SELECT WHERE CASE WHEN $1::int8 < txid_snapshot_xmax(txid_current_snapshot())
    THEN txid_status($1::int8) = 'aborted' END"""


def was_aborted(session: Session, transaction: int) -> bool:
    return bool(session.fetch(_WAS_ABORTED, transaction))


def _store(record: Record) -> None:
    data = msgpack.encode(record)
    try:
        for start in range(0, len(data), PIECE_BYTES):
            end = start + PIECE_BYTES
            ask_monitor(StoreRecord(data[start:end], is_last=end >= len(data)))
    except Failure as failure:
        raise Denied(deny("history", "the write could not be recorded, so it was rolled back", str(failure))) from None


def commit(session: Session, records: Sequence[Record]) -> None:
    for record in records:
        _store(record)
    try:
        session.commit()
    except SqlError:
        ask_monitor(WithdrawRecords())
        raise
    except Lost as lost:
        session.forget()
        outcome = "Whether the change was committed is unknown. Check before you try again."
        with suppress(Failure):
            if records and was_aborted(session, records[0].rows.transaction):
                ask_monitor(WithdrawRecords())
                outcome = "Nothing was changed."
        raise Failure(f"The connection was lost: {lost}. {outcome}") from None
