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
from stockade.postgres.prepared import LISTING, Own, Prepared
from stockade.postgres.url import Parameters

MAX_MESSAGE = 1000

Step = tuple[str, Values | None]  # with None, the statement is described and not run
_Field = pq.DiagnosticField
_CONNECTED = pq.ConnStatus.OK
_FAILED = pq.ExecStatus.FATAL_ERROR
_SKIPPED = pq.ExecStatus.PIPELINE_ABORTED  # an earlier step of the batch has failed
_END_OF_BATCH = pq.ExecStatus.PIPELINE_SYNC
_COPYING = (pq.ExecStatus.COPY_IN, pq.ExecStatus.COPY_OUT)

# Advisory locks and prepared statements outlive a rollback.
_UNLOCK = "SELECT pg_catalog.pg_advisory_unlock_all()"
_DEALLOCATE: Step = ("DEALLOCATE ALL", ())
_CLEAN_UP: list[Step] = [(_UNLOCK, ()), _DEALLOCATE, ("ROLLBACK", ())]
# A connection with prepared statements of its own deallocates only if the list shows a need.
_CLEAN_UP_AND_LIST: list[Step] = [(f"{_UNLOCK}, {LISTING}", ()), ("ROLLBACK", ())]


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


def own(step: Step) -> Step:
    return Own(step[0]), step[1]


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
        self._poll = select.poll()
        self._poll.register(self._pq.socket, select.POLLIN)
        self._prepared: Prepared | None = None

    def keep_own_statements(self) -> None:
        """Prepare Stockade's own statements from now on, unless a pooler may share the session with others.

        A pooler has to make up the process id that it reports, since it must route cancel requests itself.
        """
        if self.fetch("SELECT pg_catalog.pg_backend_pid() AS pid") == [{"pid": self._pq.backend_pid}]:
            self._prepared = Prepared()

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

    def run(self, steps: Sequence[Step]) -> list[PGresult]:
        """Run `steps` in one round trip."""
        return self._without_error(self._exchange(steps))

    def run_and_clean_up(self, steps: Sequence[Step], ending: Sequence[Step]) -> list[PGresult]:
        """Run `steps`, and then, even after an error, run `ending` and clear what outlives a transaction.

        `ending` must end the transaction and begin another, which keeps a pooler on the same server meanwhile.
        """
        clean_up = self._clean_up(ending)
        results = self._exchange([*steps, *clean_up])
        of_steps, of_clean_up = results[: -len(clean_up)], results[-len(clean_up) :]
        with suppress(Lost):  # the steps' outcome is known, and the next use finds the connection closed
            if of_clean_up[0].status == _SKIPPED:
                of_clean_up = self._exchange(clean_up)
            self._check_clean_up(of_clean_up)
        return self._without_error(of_steps)

    def commit_and_clean_up(self) -> None:
        """A COMMIT that fails leaves no transaction to hold a pooler's server. So the clean-up is sent with it."""
        committed, *of_clean_up = self._exchange([("COMMIT", ())], self._clean_up([("BEGIN", ())]))
        with suppress(Lost):
            self._check_clean_up(of_clean_up)
        self._without_error([committed])

    def _clean_up(self, ending: Sequence[Step]) -> list[Step]:
        return [*ending, *(_CLEAN_UP_AND_LIST if self._prepared else _CLEAN_UP)]

    def _check_clean_up(self, results: list[PGresult]) -> None:
        if not results or results[-1].status in (_SKIPPED, _FAILED):
            raise self._lost()  # the session's state is unknown
        listing = results[-2]
        if self._prepared and not self._prepared.check(listing.get_value(0, 1)):
            if self._exchange([_DEALLOCATE])[0].status == _FAILED:
                raise self._lost()
            self._prepared = Prepared()

    def _without_error(self, results: list[PGresult]) -> list[PGresult]:
        for number, result in enumerate(results):
            if result.status == _FAILED:
                error = SqlError(result, self.codec)
                error.earlier = results[:number]
                raise error
        return results

    def _exchange(self, steps: Sequence[Step], regardless: Sequence[Step] = ()) -> list[PGresult]:
        """Return the results, errors included. A failure skips the rest of `steps`, but not `regardless`."""
        try:
            self._prepare(steps)
            self._send(steps)
            if not regardless:
                return self._batch()
            self._send(regardless)
            results = self._batch()
            with suppress(Error, Lost):  # the outcome of `steps` is known, and the caller finds the others missing
                results += self._batch()
            return results
        except Error:
            raise self._lost() from None
        except UnicodeEncodeError as bad:
            self.close()  # a part of the batch has been sent
            raise Lost(f"{bad.object[bad.start]!r} has no equivalent in {self.encoding}") from None
        except (SystemExit, KeyboardInterrupt):  # the call was cancelled, and the database should know
            self.cancel()
            raise

    def _prepare(self, steps: Sequence[Step]) -> None:
        if not self._prepared:
            return
        for sql in self._prepared.due([sql for sql, _ in steps]):
            self._pq.send_prepare(self._prepared.next_name, sql.encode(self.codec))
            self._pq.pipeline_sync()
            if self._batch()[0].status != _FAILED:  # or else the step itself reports the error
                self._prepared.add(sql)

    def _send(self, steps: Sequence[Step]) -> None:
        for sql, values in steps:
            name = self._prepared and self._prepared.name_for_sending(sql)
            data = [None if text is None else text.encode(self.codec) for text, _ in values] if values else None
            if values is None:
                self._pq.send_prepare(b"", sql.encode(self.codec))
                self._pq.send_describe_prepared(b"")
            elif name:
                self._pq.send_query_prepared(name, data)
            else:
                self._pq.send_query_params(sql.encode(self.codec), data, [oid for _, oid in values] if values else None)
        self._pq.pipeline_sync()

    def _wait(self) -> None:
        self._poll.poll()  # wait outside libpq, which would not let a signal handler run
        self._pq.consume_input()

    def _next(self) -> PGresult | None:
        while self._pq.is_busy():
            self._wait()
        return self._pq.get_result()

    def _batch(self) -> list[PGresult]:
        results: list[PGresult] = []
        while self._pq.status == _CONNECTED:
            if result := self._next():
                if result.status == _END_OF_BATCH:
                    return results
                if result.status in _COPYING:
                    break
                results.append(result)
        raise self._lost()

    def copy(self, sql: str) -> Iterator[memoryview]:
        """Yield the rows of a COPY TO STDOUT, outside the pipeline.

        A caller that stops early must close the connection.
        """
        if self._prepared:
            self._prepared.is_in_doubt = True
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

    def decoded(self, result: PGresult) -> list[Any]:
        """Return the rows in the result of an `as_json` step."""
        return msgspec.json.decode((result.get_value(0, 0) or b"").decode(self.codec), type=list[Any])

    def fetch(self, sql: str, *values: object) -> list[Any]:
        """Run one of Stockade's own queries, and return its rows as dictionaries."""
        return self.decoded(self.run([as_json(sql, texts(*values))])[-1])

    def close(self) -> None:
        self._pq.finish()
