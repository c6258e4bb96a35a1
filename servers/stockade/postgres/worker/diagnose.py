"""The `diagnose` tool. It reports only on tables that are offered, and quotes statements without their values."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.text import fit, one_line, size
from stockade.calls.tool import Reply
from stockade.postgres import arguments as a
from stockade.postgres.connection import SqlError
from stockade.postgres.sql import quoted
from stockade.postgres.worker import diagnose_sql as sql
from stockade.postgres.worker import schema
from stockade.postgres.worker.export import ROWS_BEFORE
from stockade.postgres.worker.normalise import normalised
from stockade.postgres.worker.queries import CAP_BEFORE, Call
from stockade.postgres.worker.session import Session, Table

MAX_SHOWN_LINES = 8  # under one heading
MAX_COUNTED_LINES = 1000
_NOT_LOADED = "55000"


def _section(heading: str, lines: Iterable[str]) -> Iterator[str]:
    found = list(islice(lines, MAX_COUNTED_LINES))
    yield f"{heading}:" if found else f"{heading}: none."
    yield from (f"  {line}" for line in found[:MAX_SHOWN_LINES])
    if len(found) > MAX_SHOWN_LINES:
        yield f"  and {len(found) - MAX_SHOWN_LINES} more"


def _fetch_for_offered_tables(session: Session, *queries: str) -> list[list[tuple[Table, Any]]]:
    """Run each query, and keep only its rows that are about an offered table."""
    found = session.fetch_each(*((query,) for query in queries))
    listed = session.fetch(schema.LISTED) if any(found) else []
    offered = {table.oid: table for table, _ in schema.offered(session, listed)}
    return [[(offered[row["oid"]], row) for row in rows if row["oid"] in offered] for rows in found]


def _fetch_as_monitor(session: Session, query: str) -> list[Any]:
    """Run a query as the role that sees other sessions, if the policy allows.

    The model's SQL never runs as that role.
    """
    if session.setup.database.monitor and session.login.may_monitor:
        return session.fetch_as("pg_read_all_stats", query)
    return session.fetch(query)


def _statement_text(row: Any) -> str:
    text = row["query"]
    if text in (None, "<insufficient privilege>"):
        return "(not visible)"
    # The model's own statement is shown without what `query` or `export_query` has put around it.
    if text.startswith(CAP_BEFORE) or (text.startswith("COPY (SELECT ") and row["is_mine"] and ROWS_BEFORE in text):
        inner = text.removeprefix(CAP_BEFORE) if text.startswith(CAP_BEFORE) else text.partition(ROWS_BEFORE)[2]
        text = inner.partition("\n) q LIMIT")[0]
    return normalised(text)


def _visibility_notice(session: Session) -> Iterator[str]:
    if not (session.login.sees_queries or (session.setup.database.monitor and session.login.may_monitor)):
        first = "" if session.setup.database.monitor else "add `monitor: true` to this database in the policy, and "
        yield f"Other logins' statements are not visible. The user can {first}run {session.login.repair_command}."


def _slow_queries(session: Session) -> Iterator[str]:
    running = _fetch_as_monitor(session, sql.RUNNING)
    yield from _section(
        "Running for over a second", (f"{r['seconds']} s, pid {r['pid']}: {_statement_text(r)}" for r in running)
    )
    try:
        extension = session.login.extensions["pg_stat_statements"]
        costly = _fetch_as_monitor(session, sql.COSTLY.format(quoted(extension)))
    except (KeyError, SqlError) as error:
        if isinstance(error, SqlError) and error.state != _NOT_LOADED:
            raise
        yield "For past statements, the user can add pg_stat_statements to shared_preload_libraries and create it."
    else:
        lines = (f"{r['total']} ms in {r['calls']} calls, {r['mean']} ms each: {_statement_text(r)}" for r in costly)
        yield from _section("Most time in all", lines)
    yield from _visibility_notice(session)


def _locks(session: Session) -> Iterator[str]:
    rows = _fetch_as_monitor(session, sql.LOCKS)
    blocking = {pid for row in rows for pid in row["blocked_by"]}

    def doing(row: Any) -> str:
        state = (
            f"{row['state']}, in a transaction of {row['seconds']} s" if row["seconds"] is not None else "state unknown"
        )
        return f"pid {row['pid']} ({state}): {_statement_text(row)}"

    def waiting(row: Any) -> str:
        return f"{doing(row)} -- waits for {row['wanted']}, behind pid {', '.join(map(str, row['blocked_by']))}"

    yield from _section("Waiting", (waiting(row) for row in rows if row["blocked_by"]))
    yield from _section(
        "In their way", (doing(row) for row in rows if row["pid"] in blocking and not row["blocked_by"])
    )
    idle = (row for row in rows if row["state"] == "idle in transaction" and row["seconds"] >= 60)
    yield from _section("Idle in a transaction of over a minute", map(doing, idle))
    yield from _visibility_notice(session)


def _indexes(session: Session) -> Iterator[str]:
    unused, doubles, missing = _fetch_for_offered_tables(session, sql.UNUSED, sql.DOUBLES, sql.UNINDEXED_KEYS)
    yield from _section(
        "Never scanned on this server since its statistics began",
        (f"{row['name']} on {table}, {size(row['bytes'])}" for table, row in unused),
    )
    yield from _section("Duplicate", (f"{row['name']} on {table} is covered by {row['by']}" for table, row in doubles))
    keys = ((table, row) for table, row in missing if table.access.hidden.isdisjoint(row["columns"]))
    yield from _section("Foreign keys with no index", (f"{table} ({', '.join(row['columns'])})" for table, row in keys))


def _vacuum(session: Session) -> Iterator[str]:
    def dead(table: Table, row: Any) -> str:
        count = "" if table.access.row_filter else f" ({row['dead']} rows)"
        return f"{table}: {row['percent']}% dead{count}, last vacuumed {row['vacuumed'] or 'never'}"

    (rows,) = _fetch_for_offered_tables(session, sql.VACUUM)
    yield from _section("Dead rows", (dead(table, row) for table, row in rows if row["dead"]))
    stale = (f"{table}, last analysed {row['analysed'] or 'never'}" for table, row in rows if row["is_stale"])
    yield from _section("Statistics out of date", stale)
    yield from _section("Autovacuum is off for", (str(table) for table, row in rows if row["is_off"]))
    (whole,) = session.fetch(sql.WRAPAROUND)
    yield f"Autovacuum is {whole['autovacuum']}. Transaction ids are {whole['percent']}% of the way to wraparound."


def _sizes(session: Session) -> Iterator[str]:
    def line(table: Table, row: Any) -> str:
        rows = f", about {row['rows']} rows" if row["rows"] >= 0 and not table.access.row_filter else ""
        return f"{table}: {size(row['bytes'])}, of which indexes {size(row['indexes'])}{rows}"

    (rows,) = _fetch_for_offered_tables(session, f"{schema.SIZES} ORDER BY bytes DESC")
    yield f"The database has {size(session.fetch(sql.DATABASE_SIZE)[0]['bytes'])}."
    yield from _section("Largest tables", (line(table, row) for table, row in rows))


_TOPICS: dict[str, Callable[[Session], Iterator[str]]] = {
    "slow_queries": _slow_queries,
    "locks": _locks,
    "indexes": _indexes,
    "vacuum": _vacuum,
    "sizes": _sizes,
}


def diagnose(call: Call, arguments: a.Diagnose) -> Reply:
    session = call.session
    lines = session.look_up(lambda: list(_TOPICS[arguments.topic](session)))
    shown, cut = fit(map(one_line, lines), MAX_REPLY_CHARS.get())
    return Reply(
        "\n".join(shown),
        "Cut (limits.output_chars)." if cut else "",
        warning=session.login.warning,
        cut="part" if cut else "",
    )
