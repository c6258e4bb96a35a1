"""`query` and `execute`."""

import json
import re
from dataclasses import dataclass
from itertools import repeat

from psycopg.pq.abc import PGresult

from stockade.calls.text import fit
from stockade.calls.tool import Denied, Effect, Failure, Reply
from stockade.postgres import arguments as a
from stockade.postgres import values
from stockade.postgres.connection import Lost, SqlError
from stockade.postgres.worker import judge, syntax
from stockade.postgres.worker.session import COMMIT, ROLLBACK, Session, Table
from stockade.postgres.worker.syntax import Name, Statement
from stockade_policy import tables
from stockade_policy.decision import deny
from stockade_policy.tables import Relation

# The database stops at the row limit, and sends only NULLs once the rows have grown past the size limit.
# Unlike a cursor, a subquery keeps its parallel plan.
_CAP_BEFORE = (
    "SELECT v.* FROM (SELECT *, pg_catalog.sum(pg_catalog.octet_length((q.*)::pg_catalog.text)) "
    'OVER (ROWS UNBOUNDED PRECEDING) AS "stockade size" FROM (SELECT * FROM ('
)
_CAP_AFTER = '\n) q LIMIT {} OFFSET {}) q) q LEFT JOIN LATERAL (SELECT q.* WHERE "stockade size" <= {}) v ON true'
_SCHEMA = re.compile(rb'"(?:[^"]|"")+"|[\w$\x80-\xff]+(?![\w$&])')


@dataclass
class Call:
    session: Session
    values: a.Values

    def bound(self, sql: str) -> a.Values:
        if all(oid != a.LIST for _, oid in self.values):
            return self.values
        described = self.session.connection.run([*self.session.begin(), (sql, None)], ROLLBACK)
        wants_json = {n for n in range(described.nparams) if described.param_type(n) in (114, 3802)}
        return tuple(
            (text, oid) if oid != a.LIST else (text if n in wants_json else values.as_text(json.loads(text or "")), 0)
            for n, (text, oid) in enumerate(self.values)
        )


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class _Judged:
    """A statement that has passed the check, with `schema.table` pointed at a stand-in where there is one."""

    def __init__(self, session: Session, statement: Statement) -> None:
        self._session, self._statement = session, statement
        self.tables: dict[Name, Table] = judge.judge(session, statement) if session.setup.checked else {}
        data, self._shifts = statement.text.encode(), list[tuple[int, int]]()
        for start, name in sorted(statement.qualified, reverse=True):
            if (table := self.tables.get(name)) and table.view and (old := _SCHEMA.match(data, start)):
                self._shifts.insert(0, (len(data[:start].decode()), len(quoted(table.view)) - len(old[0].decode())))
                data = data[:start] + quoted(table.view).encode() + data[old.end() :]
        self.text = data.decode()

    def explain(self, error: SqlError, prefix: int) -> Exception:
        for table in self.tables.values() if error.state == "42703" else ():
            for column in table.standing.hidden:
                if re.search(rf'[".]{re.escape(column)}"? ', error.message):
                    return judge.hidden_column(self._session, table, column)
        position = error.position - prefix
        for start, grown in self._shifts:
            position -= grown * (position > start + 1)
        place = syntax.at_position(self._statement.text, position) if 0 < position <= len(self._statement.text) else ""
        limit = f"\nThe limit is {self._session.setup.database.timeout:g} s ({self._session.rule}.timeout)."
        if error.state == "42803" and any(table.view for table in self.tables.values()):
            place += "\nThe table is offered as a view, which has no primary key: group by each selected column."
        return Failure(f"{error}{place}{limit * (error.state in ('57014', '55P03'))}")


def _cap(session: Session, rows: int, offset: int) -> str:
    # A row's own text can be several times longer than its JSON, so the exact cut is made in `_lines`.
    return _CAP_AFTER.format(rows + 1, offset, 8 * session.setup.output_chars)


def _lines(session: Session, result: PGresult, rows: range, *, capped: bool) -> list[str]:
    width, get = result.nfields - capped, result.get_value
    oids = [result.ftype(column) for column in range(width)]
    if new := set(oids) - values.SCALARS.keys() - session.types.keys():
        found = session.ask(values.TYPES, "{" + ",".join(map(str, new)) + "}")
        session.types |= {row["oid"]: values.converter(row) for row in found}
    names = list(values.distinct([(result.fname(column) or b"").decode() for column in range(width)]))
    kept = [row for row in rows if not capped or get(row, width) is not None]
    columns = []
    for number, oid in enumerate(oids):
        read = values.SCALARS.get(oid) or session.types.get(oid, bytes.decode)
        columns.append([None if data is None else read(data) for data in map(get, kept, repeat(number))])
    return values.lines(names, zip(*columns, strict=True) if columns else repeat((), len(kept)))


def _json(session: Session, result: PGresult, rows: range, *, capped: bool, spare: int = 0) -> tuple[str, int]:
    """As many rows as a reply holds, and how many those are."""
    room = session.setup.output_chars - spare - 2
    shown, _ = fit((f"{line}," for line in _lines(session, result, rows, capped=capped)), room)
    return "[" + "\n".join(shown)[:-1] + "]", len(shown)


def query(call: Call, arguments: a.Query) -> Effect:
    session, most, checked = call.session, call.session.setup.database.max_rows, call.session.setup.checked
    statement = syntax.parse(arguments.sql) if checked else Statement("", arguments.sql, {})
    if checked:
        syntax.require_read(statement)
        syntax.survey(statement)
    judged = session.attempt(lambda: _Judged(session, statement))
    capped = statement.kind == "SelectStmt"
    sql = _CAP_BEFORE + judged.text + _cap(session, most, arguments.offset) if capped else judged.text

    def read() -> Reply:
        try:
            steps = [*session.begin(write=not checked), (sql, call.bound(sql))]
            result = session.connection.run(steps, ROLLBACK if checked else COMMIT)
        except SqlError as error:
            raise judged.explain(error, len(_CAP_BEFORE) * capped) from None
        rows = range(0 if capped else arguments.offset, result.ntuples)
        text, count = _json(session, result, rows[:most], capped=capped)
        if rows and not count:
            raise Failure(
                f"The first row is over {session.setup.output_chars} characters (limits.output_chars). "
                "Select fewer columns, or a part of a long value, as with left(body, 1000)."
            )
        notice = ""
        if count < len(rows):
            key = f"{session.rule}.max_rows" if count == most else "limits.output_chars"
            notice = f"Cut after {count} rows ({key}). Go on with offset: {arguments.offset + count}, and an ORDER BY."
        elif not rows and (secured := [str(table) for table in judged.tables.values() if table.secured]):
            notice = (
                f"Row-level security is on for {', '.join(secured)}, so it may have rows that this login cannot see."
            )
        return Reply(text, notice, warning=session.warning)

    return lambda: session.attempt(read)


def _judge_write(session: Session, statement: Statement) -> _Judged:
    rule, verb = f"{session.rule}.writes", statement.kind.removesuffix("Stmt").upper()
    if statement.kind not in syntax.WRITES:
        raise Denied(deny(rule, f"{verb} is not an INSERT, UPDATE or DELETE", "To read, use query."))
    if verb != "INSERT" and "whereClause" not in statement.body:
        raise Denied(deny(rule, f"the {verb} has no WHERE clause", "Say which rows."))
    name = statement.body["relation"].get("schemaname", ""), statement.body["relation"]["relname"]
    judged, writes = _Judged(session, statement), session.setup.database.writes
    target = session.tables([name]).get(name)
    if not target or not tables.writable(session.setup.database, Relation(0, target.schema, target.name, ())):
        listed = ", ".join(writes.tables if writes else ()) or "none"
        raise Denied(deny(f"{rule}.tables", f"{target or name[1]} may not be changed", f"These may: {listed}."))
    return judged


def execute(call: Call, arguments: a.Statement) -> Effect:
    session, statement = call.session, syntax.parse(arguments.sql)
    assert session.setup.database.writes
    most = session.setup.database.writes.max_affected_rows
    if statement.kind in syntax.WRITES:
        syntax.survey(statement)
    judged = session.attempt(lambda: _judge_write(session, statement))
    returns = "returningList" in statement.body or "returningClause" in statement.body
    before = 'WITH "stockade rows" AS (' * returns
    after = f'\n) {_CAP_BEFORE}TABLE "stockade rows"{_cap(session, most, 0)}' * returns

    def write() -> Reply:
        try:
            bound = session.attempt(lambda: call.bound(before + judged.text + after))
        except SqlError as error:
            raise judged.explain(error, len(before)) from None
        # Only the empty transaction is ever tried twice.
        session.attempt(lambda: session.connection.run(session.begin(write=True)))
        connection, ending = session.connection, "Nothing was changed."
        try:
            try:
                result = connection.run([(before + judged.text + after, bound)])
                count = result.ntuples if returns else result.command_tuples or 0
                if count > most:
                    reason = f"the statement changed more than {most} rows, so it was rolled back"
                    raise Denied(deny(f"{session.rule}.writes.max_affected_rows", reason, "Change fewer at a time."))
            except (SqlError, Denied):
                connection.run(ROLLBACK)
                raise
            ending = "Whether the change was committed is unknown. Check before you try again."
            connection.run([("COMMIT", ())], [("BEGIN", ()), *ROLLBACK])
        except SqlError as error:
            raise judged.explain(error, len(before)) from None
        except Lost as lost:
            session.forget()
            raise Failure(f"The connection was lost: {lost}. {ending}") from None
        rows, shown = _json(session, result, range(count), capped=True, spare=50) if returns else ("", count)
        notice = f"All rows were changed, but only {shown} fit here (limits.output_chars)." * (shown < count)
        text = f'{{"rows_affected":{count}' + f',"rows":{rows}' * returns + "}"
        return Reply(text, notice, warning=session.warning)

    return write
