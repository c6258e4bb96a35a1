"""One libpq connection. Every statement goes by the extended protocol, which takes only one at a time."""

import select
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from psycopg import ConnectionInfo, Error, pq
from psycopg.conninfo import make_conninfo
from psycopg.pq.abc import PGresult

from stockade.calls.tool import Failure
from stockade.postgres.arguments import Values
from stockade.postgres.url import Parameters

MAX_MESSAGE = 1000

Step = tuple[str, Values | None]  # with None, the statement is described and not run
_Field = pq.DiagnosticField


class Lost(Failure):
    """The connection could not be made, or has been lost."""


class SqlError(Failure):
    def __init__(self, result: PGresult, codec: str) -> None:
        def field(which: pq.DiagnosticField) -> str:
            return (result.error_field(which) or b"")[:MAX_MESSAGE].decode(codec, errors="replace")

        self.state = field(_Field.SQLSTATE)
        self.message = field(_Field.MESSAGE_PRIMARY)
        self.detail = field(_Field.MESSAGE_DETAIL)
        self.hint = field(_Field.MESSAGE_HINT)
        self.position = int(field(_Field.STATEMENT_POSITION) or 0)
        self.context = field(_Field.CONTEXT)  # the functions in which the error arose
        self.table = (field(_Field.SCHEMA_NAME), field(_Field.TABLE_NAME))  # the table whose constraint failed
        self.earlier: list[PGresult] = []  # the results of the steps before the one that failed

    def __str__(self) -> str:
        lines = [f"ERROR {self.state}: {self.message}"]
        if self.detail:
            lines.append(f"DETAIL: {self.detail}")
        if self.hint:
            lines.append(f"HINT: {self.hint}")
        return "\n".join(lines)


def texts(*values: object) -> Values:
    return tuple((None if value is None else str(value), 0) for value in values)


def set_local(name: str, value: str) -> Step:
    return "SELECT pg_catalog.set_config($1, $2, true)", texts(name, value)


def as_json(sql: str, values: Values = ()) -> Step:
    return f"SELECT coalesce(pg_catalog.json_agg(q), '[]') FROM ({sql}) q", values


class Connection:
    def __init__(self, parameters: Parameters) -> None:
        try:
            conninfo = make_conninfo("", **(parameters | {"client_encoding": "UTF8"}))
        except (Error, TypeError):  # libpq's message would quote the option, which may be a part of a password
            raise Lost("the URL has an option that libpq does not know") from None
        self._pq = pq.PGconn.connect(conninfo.encode())
        if self._pq.status != pq.ConnStatus.OK:
            raise self._lost()
        self.encoding, self.codec = "UTF8", "utf-8"
        if self._pq.parameter_status(b"server_encoding") == b"SQL_ASCII":
            self._adopt_encoding(parameters.get("client_encoding", "UTF8"))
        self._pq.notice_handler = lambda _: None
        self._pq.enter_pipeline_mode()
        self._unread = 0  # batches that were sent and whose results nobody has taken
        self._poll = select.poll()
        self._poll.register(self._pq.socket, select.POLLIN)

    def _adopt_encoding(self, name: str) -> None:
        """Use the encoding that the URL names. A SQL_ASCII database converts nothing, and does not know its own."""
        self._pq.exec_params(b"SELECT pg_catalog.set_config('client_encoding', $1, false)", [name.encode()])
        info = ConnectionInfo(self._pq)
        if (encoding := info.parameter_status("client_encoding")) and encoding != "SQL_ASCII":
            self.encoding, self.codec = encoding, info.encoding

    @property
    def version(self) -> int:
        return self._pq.server_version

    @property
    def is_utf8(self) -> bool:
        return self._pq.parameter_status(b"server_encoding") == b"UTF8"

    def scram_verifier(self, password: str) -> str:
        """Return what the server would store for the password. Nothing is sent to the server."""
        return self._pq.encrypt_password(password.encode(), b"", b"scram-sha-256").decode()  # SCRAM uses no name

    def _lost(self) -> Lost:
        message = " ".join(self._pq.error_message.decode(errors="replace").split())
        self.close()
        return Lost(message[:MAX_MESSAGE] or "the connection was closed")

    def run(self, steps: Sequence[Step], then: Sequence[Step] = ()) -> list[PGresult]:
        """Run `steps` in one round trip. `then` runs even after an error, and is not waited for."""
        try:
            while self._unread:
                if any(result.status == pq.ExecStatus.FATAL_ERROR for result in self._batch()):
                    raise self._lost()  # the clean-up failed, so the session's state is unknown
            self._send(steps)
            if then:
                self._send(then)
            results = self._batch()
        except Error:
            raise self._lost() from None
        except UnicodeEncodeError as bad:
            self.close()  # a part of the batch has been sent
            raise Lost(f"{bad.object[bad.start]!r} has no equivalent in {self.encoding}") from None
        except (SystemExit, KeyboardInterrupt):  # the call was cancelled, and the database should know
            self.cancel()
            raise
        for number, result in enumerate(results):
            if result.status == pq.ExecStatus.FATAL_ERROR:
                error = SqlError(result, self.codec)
                error.earlier = results[:number]
                raise error
        return results

    def _send(self, steps: Sequence[Step]) -> None:
        for sql, values in steps:
            if values is None:
                self._pq.send_prepare(b"", sql.encode(self.codec))
                self._pq.send_describe_prepared(b"")
            else:
                data = [None if text is None else text.encode(self.codec) for text, _ in values]
                self._pq.send_query_params(sql.encode(self.codec), data, [oid for _, oid in values])
        self._pq.pipeline_sync()
        self._unread += 1

    def _wait(self) -> None:
        self._poll.poll()  # wait outside libpq, which would not let a signal handler run
        self._pq.consume_input()

    def _next(self) -> PGresult | None:
        while self._pq.is_busy():
            self._wait()
        return self._pq.get_result()

    def _batch(self) -> list[PGresult]:
        results: list[PGresult] = []
        while self._pq.status == pq.ConnStatus.OK:
            if result := self._next():
                if result.status == pq.ExecStatus.PIPELINE_SYNC:
                    self._unread -= 1
                    return results
                if result.status in (pq.ExecStatus.COPY_IN, pq.ExecStatus.COPY_OUT):
                    break
                results.append(result)
        raise self._lost()

    def copy(self, sql: str) -> Iterator[memoryview]:
        """Yield the rows of a COPY TO STDOUT, outside the pipeline.

        A caller that stops early must close the connection.
        """
        try:
            self._pq.exit_pipeline_mode()
            self._pq.send_query_params(sql.encode(self.codec), None)
            if (result := self._next()) and result.status == pq.ExecStatus.COPY_OUT:
                next_row = self._pq.get_copy_data
                while True:
                    length, row = next_row(1)
                    if length > 0:
                        yield row
                    elif length == 0:
                        self._wait()
                    else:
                        break
                result = self._next()
            while self._next():
                pass
            self._pq.enter_pipeline_mode()
        except Error:
            raise self._lost() from None
        if not result or self._pq.status != pq.ConnStatus.OK:
            raise self._lost()
        if result.status != pq.ExecStatus.COMMAND_OK:
            raise SqlError(result, self.codec)

    def cancel(self) -> None:
        with suppress(Error):
            self._pq.get_cancel().cancel()

    def json(self, sql: str, values: Values = (), before: Sequence[Step] = (), then: Sequence[Step] = ()) -> list[Any]:
        """Run one of Stockade's own queries, and return its rows as dictionaries."""
        return self.decoded(self.run([*before, as_json(sql, values)], then)[-1])

    def decoded(self, result: PGresult) -> list[Any]:
        """Return the rows in the result of an `as_json` step."""
        return msgspec.json.decode((result.get_value(0, 0) or b"").decode(self.codec), type=list[Any])

    def fetch(self, sql: str, *values: object) -> list[Any]:
        return self.json(sql, texts(*values))

    def close(self) -> None:
        self._pq.finish()
