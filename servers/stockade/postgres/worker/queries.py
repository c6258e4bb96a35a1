"""The `query` tool."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace
from psycopg.pq.abc import PGresult

from stockade.calls.room import ROOM
from stockade.calls.text import lines_of
from stockade.calls.tool import Cut, Effect, Failure, Reply
from stockade.postgres import arguments as a
from stockade.postgres.connection import SqlError, Step, set_local
from stockade.postgres.values import as_text
from stockade.postgres.worker import paging, planner, ranking, results
from stockade.postgres.worker.reading import Reading
from stockade.postgres.worker.session import Session

# The database stops at the row limit, and sends only NULLs once the rows have grown past the size limit.
# Unlike a cursor, a subquery keeps its parallel plan.
CAP_BEFORE = (
    "SELECT v.* FROM (SELECT *, pg_catalog.sum(pg_catalog.octet_length((q.*)::pg_catalog.text)) "
    'OVER (ROWS UNBOUNDED PRECEDING) AS "stockade size" FROM (SELECT * FROM ('
)
_CAP_AFTER = '\n) q LIMIT {} OFFSET {}) q) q LEFT JOIN LATERAL (SELECT q.* WHERE "stockade size" <= {}) v ON true'
_JSON_TYPES = (114, 3802)
_UNDEFINED_COLUMN = "42703"
_LONGEST_REMEMBERED = 5000


@dataclass
class Call:
    session: Session
    job: a.Job
    act: bool  # or it is only for `policy explain`

    def bound(self, sql: str) -> a.Values:
        """The values, with each list as JSON or as an array, whichever the statement wants there."""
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
    return _CAP_AFTER.format(rows + 1, offset, 8 * ROOM.get() + more_bytes)


def query(call: Call, arguments: a.Query) -> Effect:
    session = call.session
    options = list(planner.options(arguments.settings))
    reading = session.attempt(lambda: judged_read(session, arguments.sql))
    if not call.act:
        reading.rehearse()
    before = CAP_BEFORE if reading.is_select else ""
    cap = cap_after(session.setup.database.max_rows, arguments.offset) if reading.is_select else ""

    def run(sql: str, values: a.Values, settings: Sequence[Step]) -> Reply:
        indexes = planner.Hypothetical(session, reading.statement, call.job.indexes)
        steps = [*settings, *indexes.before, (sql, values)]
        if reading.generic_plan:
            # Its parameters are NULL, which would prune every partition.
            steps.insert(0, set_local("enable_partition_pruning", "off" if reading.statement.parameters else "on"))
            steps += [set_local("plan_cache_mode", "force_generic_plan"), (reading.generic_plan, ())]
        steps, back = reading.on_its_path(steps)
        found = session.read([*steps, *back, *indexes.after], indexes.clean_up)
        reply = _reply(session, reading, found[len(steps) - 1], arguments.offset)
        return replace(reply, data=indexes.kept(found[-1])) if indexes.after else reply

    def read() -> Reply:
        nonlocal reading
        reading = judged_read(session, arguments.sql)
        sql = before + reading.paged_text + cap
        values = call.bound(sql)
        if not reading.ranking or not reading.runs:
            return run(sql, values, options)
        planned = sql if reading.is_select else reading.text_from(reading.start)
        try:
            settings = reading.ranking.settings(planned, values, options)
        except SqlError:
            session.describe(sql)  # whose error has the right position
            raise
        reply = run(sql, values, settings)
        if options and settings is not options:
            return replace(reply, notice=lines_of(reply.notice, ranking.NOTICE))
        return reply

    def effect() -> Reply:
        try:
            try:
                return session.attempt(read)
            except SqlError as error:
                if not reading.tie_breaker or error.state != _UNDEFINED_COLUMN:
                    raise
                session.expire()  # the key that we added may have been renamed
                return session.attempt(read)
        except SqlError as error:
            raise reading.explain(error, before) from None

    return effect


def judged_read(session: Session, sql: str) -> Reading:
    if len(sql) > _LONGEST_REMEMBERED:
        return Reading(session, sql)
    return _remembered(session, sql, session.readings)


@lru_cache(maxsize=100)
def _remembered(session: Session, sql: str, catalogue_reading: int) -> Reading:
    """A verdict holds until the catalogue is read again."""
    return Reading(session, sql)


def _reply(session: Session, reading: Reading, result: PGresult, offset: int) -> Reply:
    max_rows = session.setup.database.max_rows
    rows = range(0 if reading.is_select else offset, result.ntuples)
    cap = [result.nfields - 1] if reading.is_select else []
    text, count = results.as_json(session, result, rows[:max_rows], cap)
    if rows and not count:
        raise Failure(
            f"The first row is over {ROOM.get()} characters (limits.output_chars). "
            "Select fewer columns, or a part of a long value, as with left(body, 1000)."
        )
    notice = ""
    if count < len(rows):
        key = f"{session.rule}.max_rows" if count == max_rows else "limits.output_chars"
        advice = paging.advice(reading.statement, offset + count, is_total=bool(reading.tie_breaker))
        notice = f"Cut after {count} rows ({key}). {advice}"
    cut: Cut = "rows" if count < len(rows) else ""
    return Reply(text, lines_of(notice, *reading.notices), warning=session.login.warning, cut=cut)
