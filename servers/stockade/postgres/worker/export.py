"""The `export_query` tool. The database writes the file's lines, and the monitor takes them in pieces."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from psycopg.pq.abc import PGresult

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.requests import GiveRows
from stockade.calls.text import fit, lines_of, one_line, size
from stockade.calls.tool import Denied, Effect, Failure, Reply
from stockade.postgres import arguments as a
from stockade.postgres.connection import SqlError, set_local
from stockade.postgres.sql import literal, oid_array, quoted
from stockade.postgres.worker import results
from stockade.postgres.worker import type_oids as types
from stockade.postgres.worker.queries import Call, judged_read
from stockade.postgres.worker.reading import Reading
from stockade.postgres.worker.session import Session
from stockade.worker.loop import ask_monitor
from stockade_policy.decision import deny

PIECE_BYTES = 256 << 10
SHOWN_ROWS = 5
SHOWN_BYTES = 500  # of a row
ROWS_BEFORE = "(SELECT /* exported */ * FROM ("
TIMED_OUT = "57014"

# A spreadsheet runs a cell that starts with one of these, even after blanks. The last four are their wide forms.
_SIGNS = "=+@-\uff1d\uff0b\uff20\uff0d"
_FORMULA = "^([\t\r\n]|[ \t\r\n]*([=+@-]|{}))".format("|".join(_SIGNS[4:]))
_FIRST = "{" + ",".join(str(ord(character)) for character in f" \t\r\n{_SIGNS}") + "}"
# fmt: off
_NEVER_A_FORMULA = {
    types.BOOL, types.BYTEA, types.INT2, types.INT4, types.INT8, types.OID, types.FLOAT4, types.FLOAT8, types.NUMERIC,
    types.MONEY, types.DATE, types.TIME, types.TIMESTAMP, types.TIMESTAMPTZ, types.INTERVAL, types.UUID,
}
_TEXT = {types.NAME, types.TEXT, types.VARCHAR}
# PostgreSQL's own JSON for these types is the same as what `query` gives.
_SAME_IN_JSON = {
    types.BOOL, types.INT2, types.INT4, types.FLOAT4, types.FLOAT8, types.DATE, types.TIMESTAMP, types.TIMESTAMPTZ,
    types.UUID, types.JSON, types.JSONB, *_TEXT,
}
# fmt: on
_JSON = {types.JSON, types.JSON_ARRAY}  # unlike jsonb, these keep their line breaks


def _as_text(column: str, oid: int) -> str:
    """Return SQL for the column as PostgreSQL prints it. A plain cast can differ: it trims a char(n), for example."""
    if oid in _TEXT or oid in _NEVER_A_FORMULA:
        return f"{column}::pg_catalog.text"
    return f"CASE WHEN pg_catalog.num_nulls({column}) = 0 THEN pg_catalog.concat({column}) END"


def _csv(rows: str, oids: Sequence[int], is_utf8: bool) -> str:
    cells = []
    texts = []
    formula = literal(_FORMULA if is_utf8 else "^([\t\r\n]|[ \t\r\n]*[=+@-])")
    for number, oid in enumerate(oids):
        if oid in _NEVER_A_FORMULA:
            cells.append(f"c{number}")
            continue
        text = _as_text(f"c{number}", oid)
        # The test of the first character is quick, and spares most cells the regular expression.
        is_formula = f"""pg_catalog.ascii({text}) = ANY ('{_FIRST}') AND {text} COLLATE "C" ~ {formula}"""
        cells.append(f"CASE WHEN {is_formula} THEN '''' || {text} ELSE {text} END AS c{number}")
        texts.append(f"c{number}")
    # In quotes, a semicolon or tab starts no new cell.
    quoting = f", FORCE_QUOTE ({', '.join(texts)})" if texts else ""
    return f"COPY (SELECT {', '.join(cells)} FROM {rows}) TO STDOUT (FORMAT csv{quoting})"


def _jsonl(rows: str, oids: Sequence[int], names: Sequence[str], elements: dict[int, int]) -> str:
    values = []
    for number, oid in enumerate(oids):
        if elements.get(oid, oid) in _SAME_IN_JSON:
            values.append(f"c{number}")
        else:
            values.append(f"c{number}::pg_catalog.text[]" if oid in elements else _as_text(f"c{number}", oid))
    named = ", ".join(f"{value} AS {quoted(name)}" for value, name in zip(values, names, strict=True))
    line = "pg_catalog.row_to_json(q.*)::pg_catalog.text"
    if not _JSON.isdisjoint([*oids, *elements.values()]):
        line = f"pg_catalog.replace(pg_catalog.replace({line}, E'\\n', ' '), E'\\r', ' ')"
    as_it_is = "FORMAT csv, QUOTE E'\\1', DELIMITER E'\\2'"  # JSON has neither character, so nothing gets quoted
    return f"COPY (SELECT {line} FROM (SELECT {named} FROM {rows}) q) TO STDOUT ({as_it_is})"


def _header(names: Sequence[str]) -> bytes:
    line = io.StringIO()
    writer = csv.writer(
        line, lineterminator="\n", quoting=csv.QUOTE_MINIMAL if "".join(names).isidentifier() else csv.QUOTE_ALL
    )
    writer.writerow(f"'{name}" if re.match(_FORMULA, name) else name for name in names)
    return line.getvalue().encode()


class _Sender:
    def __init__(self, session: Session) -> None:
        assert session.setup.database.export
        self.limits = session.setup.database.export
        self.rule = f"{session.rule}.export"
        self._bytes = 0
        self.has_begun = False
        self.rows = 0
        self.shown: list[bytes] = []

    def send(self, header: bytes, rows: Iterable[memoryview]) -> None:
        waiting = bytearray(header)
        self.shown = []
        count = 0
        for count, row in enumerate(rows, 1):
            waiting += row
            if count <= SHOWN_ROWS:
                self.shown.append(bytes(row[:SHOWN_BYTES]))
            if len(waiting) >= PIECE_BYTES:
                self._pass_on(waiting)
        self.rows = count
        if count > self.limits.max_rows:
            raise self._too_much("max_rows", f"{self.limits.max_rows} rows")
        self._pass_on(waiting)

    def _pass_on(self, waiting: bytearray) -> None:
        self.has_begun = True
        self._bytes += len(waiting)
        if self._bytes > self.limits.max_bytes:
            raise self._too_much("max_bytes", size(self.limits.max_bytes))
        for start in range(0, len(waiting), 2 * PIECE_BYTES):
            ask_monitor(GiveRows(bytes(waiting[start : start + 2 * PIECE_BYTES])))
        waiting.clear()

    def _too_much(self, key: str, most: str) -> Denied:
        reason = f"the result has more than {most}, so no file was made"
        return Denied(deny(f"{self.rule}.{key}", reason, "Select less, or export it in parts."))


def export_query(call: Call, arguments: a.Export) -> Effect:
    session = call.session
    reading = session.attempt(lambda: judged_read(session, arguments.sql))
    statement = reading.statement
    if statement.kind == "VariableShowStmt" or statement.options is not None or statement.parameters:
        raise Failure("export_query takes one SELECT, VALUES or TABLE, with no parameters.")

    if not call.act:
        reading.rehearse()
    kind = arguments.format or ("jsonl" if arguments.path.lower().endswith((".jsonl", ".ndjson")) else "csv")
    sender = _Sender(session)

    def attempt() -> Reply:
        nonlocal reading
        if sender.has_begun:  # what has been passed on cannot be taken back
            raise Failure("The schema changed or the connection was lost, so no file was made. Try again.")
        reading = judged_read(session, arguments.sql)
        return _export(session, reading, kind, sender)

    def effect() -> Reply:
        try:
            return session.attempt(attempt)
        except SqlError as error:
            raise reading.explain(error, "") from None

    return effect


def _export(session: Session, reading: Reading, kind: str, sender: _Sender) -> Reply:
    limits = sender.limits
    into, back = reading.with_search_path([])
    timeout = set_local("statement_timeout", str(max(1, round(limits.timeout * 1000))))
    try:
        with session.streaming([*into, (reading.text, None), *back]) as opened:
            header, sql = _copy(session, reading, opened[len(into) + 1], kind, limits.max_rows)
            session.connection.run([timeout, *into])
            if reading.order_guard:
                reading.order_guard.prepare(_limited(reading, limits.max_rows), ())
            rows = session.connection.copy(sql)
            if (codec := session.connection.codec) != "utf-8":
                rows = (memoryview(str(row, codec).encode()) for row in rows)
            sender.send(header, rows)
        if session.has_rules:
            session.confirm()
    except SqlError as error:
        if error.state == TIMED_OUT:
            raise Failure(f"{error}\nThe limit is {limits.timeout:g} s ({sender.rule}.timeout).") from None
        raise
    lines = (one_line(line.decode(errors="ignore").removesuffix("\n")) for line in [header, *sender.shown] if line)
    shown, _ = fit(lines, MAX_REPLY_CHARS.get() // 2)
    return Reply(
        "\n".join([f"{sender.rows} rows. It begins:", *shown]) if shown else "0 rows.", lines_of(*reading.notices)
    )


def _limited(reading: Reading, max_rows: int) -> str:
    return f"{ROWS_BEFORE}{reading.text}\n) q LIMIT {max_rows + 1})"


def _copy(session: Session, reading: Reading, described: PGresult, kind: str, max_rows: int) -> tuple[bytes, str]:
    """Return the file's header line, and the COPY statement that gives the rest."""
    numbers = range(described.nfields)
    if not numbers:
        raise Failure("The statement selects no column.")
    oids = [described.ftype(number) for number in numbers]
    names = results.names_of(session, described, numbers)
    aliases = ", ".join(f"c{number}" for number in numbers)
    rows = f"{_limited(reading, max_rows)} q ({aliases})"
    if kind == "csv":
        return _header(names), _csv(rows, oids, session.connection.is_utf8)
    rows_of_types = session.connection.fetch(results.TYPES, oid_array(oids))
    return b"", _jsonl(rows, oids, names, {row["oid"]: row["element"] for row in rows_of_types if row["element"]})
