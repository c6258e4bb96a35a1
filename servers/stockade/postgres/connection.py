"""One libpq connection. Every statement goes by the extended protocol, which takes only one at a time."""

import select
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from psycopg import Error, pq
from psycopg.pq.abc import PGresult

from stockade.calls.tool import Failure
from stockade.postgres.arguments import Values
from stockade.postgres.url import Parameters

MAX_MESSAGE = 1000

Step = tuple[str, Values | None]  # with None, the statement is described and not run
_Field = pq.DiagnosticField


class Lost(Failure):
    """There is no connection, or no longer one."""


class SqlError(Failure):
    def __init__(self, result: PGresult) -> None:
        def field(which: pq.DiagnosticField) -> str:
            return (result.error_field(which) or b"")[:MAX_MESSAGE].decode(errors="replace")

        self.state, self.message = field(_Field.SQLSTATE), field(_Field.MESSAGE_PRIMARY)
        self.position = int(field(_Field.STATEMENT_POSITION) or 0)
        more = (("DETAIL", _Field.MESSAGE_DETAIL), ("HINT", _Field.MESSAGE_HINT))
        lines = [f"{label}: {text}" for label, which in more if (text := field(which))]
        super().__init__("\n".join([f"ERROR {self.state}: {self.message}", *lines]))


def texts(*values: object) -> Values:
    return tuple((None if value is None else str(value), 0) for value in values)


class Connection:
    def __init__(self, parameters: Parameters) -> None:
        quoted = {key: value.replace("\\", "\\\\").replace("'", "\\'") for key, value in parameters.items()}
        pairs = (f"{key}='{value}'" for key, value in (quoted | {"client_encoding": "UTF8"}).items())
        self._pq = pq.PGconn.connect(" ".join(pairs).encode())
        if self._pq.status != pq.ConnStatus.OK:
            raise self._lost()
        self._pq.notice_handler = lambda _: None
        self._pq.enter_pipeline_mode()
        self._unread = 0  # batches that were sent and whose results nobody has taken
        self._poll = select.poll()
        self._poll.register(self._pq.socket, select.POLLIN)

    @property
    def version(self) -> int:
        return self._pq.server_version

    def _lost(self) -> Lost:
        said = " ".join(self._pq.error_message.decode(errors="replace").split())
        self.close()
        return Lost(said[:MAX_MESSAGE] or "the connection was closed")

    def run(self, steps: Sequence[Step], then: Sequence[Step] = ()) -> PGresult:
        """In one round trip; the last step's result. `then` runs even after an error, and is not waited for."""
        try:
            while self._unread:
                if any(result.status == pq.ExecStatus.FATAL_ERROR for result in self._batch()):
                    raise self._lost()  # the clean-up failed, so the session's state is unknown
            for batch in filter(None, (steps, then)):
                for sql, values in batch:
                    if values is None:
                        self._pq.send_prepare(b"", sql.encode())
                        self._pq.send_describe_prepared(b"")
                        continue
                    data = [None if text is None else text.encode() for text, _ in values]
                    self._pq.send_query_params(sql.encode(), data, [oid for _, oid in values])
                self._pq.pipeline_sync()
                self._unread += 1
            results = self._batch()
        except Error:
            raise self._lost() from None
        except (SystemExit, KeyboardInterrupt):  # the call was cancelled, and the database should know
            with suppress(Error):
                self._pq.get_cancel().cancel()
            raise
        if failed := next((result for result in results if result.status == pq.ExecStatus.FATAL_ERROR), None):
            raise SqlError(failed)
        return results[-1]

    def _batch(self) -> list[PGresult]:
        results: list[PGresult] = []
        while self._pq.status == pq.ConnStatus.OK:
            while self._pq.is_busy():
                self._poll.poll()  # not inside libpq, where a signal would go unheard
                self._pq.consume_input()
            if result := self._pq.get_result():
                if result.status == pq.ExecStatus.PIPELINE_SYNC:
                    self._unread -= 1
                    return results
                if result.status in (pq.ExecStatus.COPY_IN, pq.ExecStatus.COPY_OUT):
                    break
                results.append(result)
        raise self._lost()

    def json(self, sql: str, values: Values = (), before: Sequence[Step] = (), then: Sequence[Step] = ()) -> list[Any]:
        """The rows of one of our own queries, as dictionaries."""
        result = self.run([*before, (f"SELECT coalesce(pg_catalog.json_agg(q), '[]') FROM ({sql}) q", values)], then)
        return msgspec.json.decode(result.get_value(0, 0) or b"", type=list[Any])

    def ask(self, sql: str, *values: object) -> list[Any]:
        return self.json(sql, texts(*values))

    def close(self) -> None:
        self._pq.finish()
