"""The `query` tool."""

import json
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace
from psycopg.pq.abc import PGresult

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.text import lines_of
from stockade.calls.tool import Cut, Effect, Failure, Reply
from stockade.postgres import arguments as a
from stockade.postgres.connection import SqlError, Step, set_local
from stockade.postgres.values import as_text
from stockade.postgres.worker import index_order, paging, planner, results, type_oids
from stockade.postgres.worker.reading import Reading
from stockade.postgres.worker.session import Session

# The database stops at the row limit, and sends only NULLs once the rows have grown past the size limit.
# Unlike a cursor, a subquery keeps its parallel plan.
CAP_BEFORE = (
    "SELECT v.* FROM (SELECT *, pg_catalog.sum(pg_catalog.octet_length((q.*)::pg_catalog.text)) "
    'OVER (ROWS UNBOUNDED PRECEDING) AS "stockade size" FROM (SELECT * FROM ('
)
_CAP_AFTER = '\n) q LIMIT {} OFFSET {}) q) q LEFT JOIN LATERAL (SELECT q.* WHERE "stockade size" <= {}) v ON true'
_JSON_TYPES = (type_oids.JSON, type_oids.JSONB)
_UNDEFINED_COLUMN = "42703"
_LONGEST_REMEMBERED = 5000


@dataclass
class Call:
    session: Session
    job: a.Job
    act: bool  # False for `policy explain`, which runs nothing

    def bound(self, sql: str) -> a.Values:
        """Return the values, with each list as JSON or as an array, whichever the statement wants there."""
        if all(oid != a.LIST for _, oid in self.job.values):
            return self.job.values
        described = self.session.describe(sql)
        bound = []
        for number, (text, oid) in enumerate(self.job.values):
            if oid != a.LIST:
                bound.append((text, oid))
            elif number < described.nparams and described.param_type(number) in _JSON_TYPES:
                bound.append((text, 0))
            else:
                bound.append((as_text(json.loads(text or "")), 0))
        return tuple(bound)


def cap_after(rows: int, offset: int, more_bytes: int = 0) -> str:
    # A row's own text can be several times longer than its JSON, so the exact cut is made later.
    return _CAP_AFTER.format(rows + 1, offset, 8 * MAX_REPLY_CHARS.get() + more_bytes)


class _Query:
    def __init__(self, call: Call, arguments: a.Query) -> None:
        self._call = call
        self._session = call.session
        self._arguments = arguments
        self._options = list(planner.options(arguments.settings))
        self.reading = call.session.attempt(lambda: judged_read(call.session, arguments.sql))
        self._before = CAP_BEFORE if self.reading.is_select else ""

    def run(self) -> Reply:
        try:
            try:
                return self._session.attempt(self._read)
            except SqlError as error:
                if not self.reading.tie_breaker or error.state != _UNDEFINED_COLUMN:
                    raise
                self._session.expire()  # the key that we added may have been renamed
                return self._session.attempt(self._read)
        except SqlError as error:
            raise self.reading.explain(error, self._before) from None

    def _read(self) -> Reply:
        reading = self.reading = judged_read(self._session, self._arguments.sql)
        cap = cap_after(self._session.setup.database.max_rows, self._arguments.offset) if reading.is_select else ""
        sql = self._before + reading.paged_text + cap
        statement = (sql, self._call.bound(sql))
        if not reading.order_guard or not reading.runs:
            return self._reply(*self._send(self._options, statement))
        if not reading.order_guard.has_unseen_plans:
            reply = self._run_unless_hidden_order(self._options, statement)
            if reply:
                return reply
        reply = self._run_unless_hidden_order(index_order.WITHOUT_INDEX_SCANS, statement)
        if not reply:
            raise reading.order_guard.refusal()
        return replace(reply, notice=lines_of(reply.notice, index_order.NOTICE if self._options else ""))

    def _run_unless_hidden_order(self, settings: list[Step], statement: tuple[str, a.Values]) -> Reply | None:
        """Run the statement, and get its plan in the same round trip.

        If the plan orders rows by a hidden column, discard the rows or the error, and return None.
        """
        reading = self.reading
        assert reading.order_guard
        sql, values = statement
        planned = sql if reading.is_select else reading.text_from(reading.start)
        steps = [*settings, index_order.AS_EXPLAINED, index_order.explaining(planned, values)]
        place = len(reading.with_search_path(steps)[0]) - 1
        try:
            found, result, indexes = self._send(steps, statement)
        except SqlError as error:
            if len(error.earlier) == place:
                raise index_order.as_if_not_explained(error, len(sql) - len(planned)) from None
            if len(error.earlier) > place and reading.order_guard.uses_hidden_order(error.earlier[place]):
                return None
            raise
        return None if reading.order_guard.uses_hidden_order(found[place]) else self._reply(found, result, indexes)

    def _send(
        self, before: list[Step], statement: Step
    ) -> tuple[list[PGresult], PGresult, planner.HypotheticalIndexes]:
        """Return all the results, the statement's own result, and the hypothetical indexes."""
        reading = self.reading
        indexes = planner.HypotheticalIndexes(self._session, reading.statement, self._call.job.indexes)
        steps = [*before, *indexes.before, statement]
        if reading.generic_plan:
            # Its parameters are NULL, which would prune every partition.
            steps.insert(0, set_local("enable_partition_pruning", "off" if reading.statement.parameters else "on"))
            steps += [set_local("plan_cache_mode", "force_generic_plan"), (reading.generic_plan, ())]
        steps, back = reading.with_search_path(steps)
        found = self._session.read([*steps, *back, *indexes.after], indexes.clean_up)
        return found, found[len(steps) - 1], indexes

    def _reply(self, found: list[PGresult], result: PGresult, indexes: planner.HypotheticalIndexes) -> Reply:
        reply = _rows(self._session, self.reading, result, self._arguments.offset)
        return replace(reply, data=indexes.kept(found[-1])) if indexes.after else reply


def query(call: Call, arguments: a.Query) -> Effect:
    prepared = _Query(call, arguments)
    if not call.act:
        prepared.reading.rehearse()
    return prepared.run


def judged_read(session: Session, sql: str) -> Reading:
    if len(sql) > _LONGEST_REMEMBERED:
        return Reading(session, sql)
    return _remembered(session, sql, session.catalogue_version)


@lru_cache(maxsize=100)
def _remembered(session: Session, sql: str, catalogue_version: int) -> Reading:
    """Cache the verdict.

    `catalogue_version` is a part of the key, so a verdict ends when the catalogue is read again.
    """
    return Reading(session, sql)


def _rows(session: Session, reading: Reading, result: PGresult, offset: int) -> Reply:
    max_rows = session.setup.database.max_rows
    rows = range(0 if reading.is_select else offset, result.ntuples)
    cap = [result.nfields - 1] if reading.is_select else []
    text, count = results.as_json(session, result, rows[:max_rows], cap)
    if rows and not count:
        raise Failure(
            f"The first row is over {MAX_REPLY_CHARS.get()} characters (limits.output_chars). "
            "Select fewer columns, or a part of a long value, as with left(body, 1000)."
        )
    notice = ""
    if count < len(rows):
        key = f"{session.rule}.max_rows" if count == max_rows else "limits.output_chars"
        advice = paging.advice(reading.statement, offset + count, is_total=bool(reading.tie_breaker))
        notice = f"Cut after {count} rows ({key}). {advice}"
    cut: Cut = "rows" if count < len(rows) else ""
    return Reply(text, lines_of(notice, *reading.notices), warning=session.login.warning, cut=cut)
