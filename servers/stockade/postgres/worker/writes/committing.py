"""A transaction is committed only after the monitor has stored its records."""

from collections.abc import Iterable

from msgspec import msgpack

from stockade.calls.tool import Denied, Failure
from stockade.postgres.connection import Lost, SqlError
from stockade.postgres.history.records import ROLLED_BACK, Record
from stockade.postgres.worker.session import Session
from stockade.worker.loop import ask_monitor
from stockade_policy.decision import deny

PIECE_BYTES = 512 << 10


def commit(session: Session, records: Iterable[Record]) -> None:
    for record in records:
        data = msgpack.encode(record)
        for piece in (*(data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)), b""):
            if problem := ask_monitor(piece):
                raise Denied(
                    deny("history", "the write could not be recorded, so it was rolled back", problem.decode())
                )
    try:
        session.commit()
    except SqlError:
        ask_monitor(ROLLED_BACK)
        raise
    except Lost as lost:
        session.forget()
        unknown = "Whether the change was committed is unknown. Check before you try again."
        raise Failure(f"The connection was lost: {lost}. {unknown}") from None
