"""Listing and describing tables, as tools and as resources."""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.text import fit, lines_of, one_line, size
from stockade.calls.tool import Failure, Reply
from stockade.postgres import arguments as a
from stockade.postgres.reach.objects import USER_RELATION
from stockade.postgres.sql import oid_array, quoted
from stockade.postgres.worker.judge import require_table
from stockade.postgres.worker.queries import Call
from stockade.postgres.worker.refusals import missing_columns
from stockade.postgres.worker.session import Session, Table
from stockade_policy.tables import Relation

MAX_COLUMNS = 10  # of a table, in a listing
MAX_COMMENT = 120

_PLAIN_NAME = re.compile(r"[a-z_][a-z0-9_]*")
_KINDS = {"r": "table", "p": "partitioned table", "v": "view", "m": "materialized view", "f": "foreign table"}
LISTED = f"""
SELECT c.oid::int8, n.nspname AS schema, c.relname AS name, '{{}}'::text[] AS columns, c.relkind AS kind
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE {USER_RELATION} AND has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT')
"""
# Sizes include partitions. Measuring would wait for a migration's lock, so a locked table gets its size as of the last
# vacuum.
_SIZES = """
WITH RECURSIVE parts AS (
    SELECT oid, oid AS part FROM pg_class WHERE relkind IN ('r', 'p', 'm') AND {tables}
    UNION ALL SELECT parts.oid, inhrelid FROM parts JOIN pg_inherits ON inhparent = part
        JOIN pg_class c ON c.oid = inhrelid AND c.relispartition
), locked AS (
    SELECT coalesce(indrelid, relation) AS part FROM pg_locks LEFT JOIN pg_index ON indexrelid = relation
    WHERE mode = 'AccessExclusiveLock' AND relation IS NOT NULL
), measured AS (
    SELECT parts.oid, CASE WHEN relkind <> 'p' THEN reltuples END AS rows,
        CASE WHEN part IN (TABLE locked) THEN relpages * 8192::int8 ELSE pg_total_relation_size(part) END AS bytes,
        {indexes} AS indexes
    FROM parts JOIN pg_class c ON c.oid = part)
SELECT oid::int8, greatest(0, sum(bytes))::int8 AS bytes, coalesce(sum(indexes), 0)::int8 AS indexes,
    CASE WHEN max(rows) >= 0 THEN sum(greatest(rows, 0)::int8) ELSE -1 END::int8 AS rows
FROM measured GROUP BY oid
"""
SIZES = _SIZES.format(
    tables="oid >= 16384 AND relpersistence <> 't'",
    indexes="CASE WHEN part IN (TABLE locked) THEN 0 ELSE pg_indexes_size(part) END",
)
_SOME_SIZES = _SIZES.format(tables="oid = ANY ($1::oid[])", indexes="0")
_COMMENTS = """
SELECT objoid::int8 AS oid, description FROM pg_description
WHERE classoid = 'pg_class'::regclass AND objsubid = 0 AND objoid >= 16384
"""
_MATCHING_COLUMNS = """
SELECT attrelid::int8 AS oid, attname AS name, has_column_privilege(attrelid, attnum, 'SELECT') AS is_granted
FROM pg_attribute
    LEFT JOIN pg_description ON objoid = attrelid AND classoid = 'pg_class'::regclass AND objsubid = attnum
WHERE attrelid >= 16384 AND attnum > 0 AND NOT attisdropped AND (attname ILIKE $1 OR description ILIKE $1)
ORDER BY attrelid, attnum
"""
_ABOUT = """
SELECT relkind AS kind, reltuples::int8 AS rows, description AS comment
FROM pg_class LEFT JOIN pg_description ON objoid = oid AND classoid = 'pg_class'::regclass AND objsubid = 0
WHERE oid = $1
"""
# `data_type` is spelt as information_schema spells it, which has no materialized views.
_COLUMNS = """
SELECT attname AS name, format_type(atttypid, atttypmod) AS type, attnotnull AS required, attidentity AS identity,
    attgenerated AS generated, pg_get_expr(adbin, adrelid) AS expression, description AS comment,
    CASE WHEN b.typelem <> 0 AND b.typlen = -1 THEN 'ARRAY'
        WHEN b.typnamespace = 'pg_catalog'::regnamespace THEN format_type(b.oid, NULL)
        ELSE 'USER-DEFINED' END AS data_type,
    ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = b.oid ORDER BY enumsortorder) AS labels
FROM pg_attribute JOIN pg_type t ON t.oid = atttypid JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
    LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
    LEFT JOIN pg_description ON objoid = attrelid AND classoid = 'pg_class'::regclass AND objsubid = attnum
WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND ($2 OR has_column_privilege(attrelid, attnum, 'SELECT'))
ORDER BY attnum
"""
_KEYS = """
SELECT pg_get_constraintdef(oid, true) AS text, position(contype::text IN 'pufxc') AS rank FROM pg_constraint
WHERE conrelid = $1 AND contype IN ('p', 'u', 'f', 'x', 'c')
UNION ALL SELECT CASE WHEN indisunique THEN 'UNIQUE ' ELSE '' END || 'INDEX '
    || quote_ident(relname) || substring(pg_get_indexdef(indexrelid, 0, true) FROM ' USING .*'), 9
FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = $1
    AND NOT EXISTS (SELECT FROM pg_constraint WHERE conindid = indexrelid AND conrelid = indrelid) ORDER BY 2, 1
"""


def _as_sql(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else quoted(name)


def _spelt(table: Table) -> str:
    return f"{_as_sql(table.schema)}.{_as_sql(table.name)}"


def _short(table: Table) -> str:
    return table.name if table.schema == "public" else str(table)


def offered(session: Session, listed: list[Any]) -> list[tuple[Table, str]]:
    """Return each offered table with its kind, sorted by name. `listed` has the rows of `LISTED`."""
    found: dict[str, tuple[Table, str]] = {}
    for relation in msgspec.convert(listed, list[Relation]):
        table = session.table(relation)
        if table.access.withheld:
            continue
        if relation.oid == table.relation.oid:
            found[str(relation)] = table, _KINDS[relation.kind]
        else:  # a stand-in
            found.setdefault(str(table), (table, "table"))
    return [found[name] for name in sorted(found)]


def _matching(session: Session, pattern: str) -> Iterator[tuple[Table, str, str]]:
    """Yield each matching table with its kind, and a text with its matching columns and its comment."""
    glob = pattern.lower().replace("%", "*")
    glob = glob if "*" in glob else f"*{glob}*"
    listed, described = session.fetch_each((LISTED,), (_COMMENTS,))
    comments = {row["oid"]: row["description"] for row in described}
    columns = defaultdict(list)
    matches_all = not pattern.strip("*%")
    if not matches_all and "\0" not in pattern:
        for row in session.fetch(_MATCHING_COLUMNS, re.sub(r"[\\_]", r"\\\g<0>", glob).replace("*", "%")):
            columns[row["oid"]].append(row)
    for table, kind in offered(session, listed):
        comment = comments.get(table.oid, "")
        granted = [row["name"] for row in columns.get(table.oid, ()) if row["is_granted"] or table.view]
        names = [name for name in granted if name not in table.lacks]
        if matches_all or names or any(fnmatchcase(text.lower(), glob) for text in (str(table), table.name, comment)):
            more = f" columns: {', '.join(names[:MAX_COLUMNS])}" if names else ""
            yield table, kind, more + (f" -- {textwrap.shorten(comment, MAX_COMMENT)}" if comment else "")


def list_tables(call: Call, arguments: a.ListTables) -> Reply:
    session = call.session

    def listing() -> list[str]:
        # No line is as short as 8 characters, so this is more than a reply holds.
        page = list(_matching(session, arguments.pattern))[arguments.offset :][: MAX_REPLY_CHARS.get() // 8]
        oids = oid_array(table.oid for table, _, _ in page)
        sizes = {row["oid"]: f", {size(row['bytes'])}" for row in session.fetch(_SOME_SIZES, oids)}
        return [one_line(f"{_spelt(table)} ({kind}{sizes.get(table.oid, '')}){more}") for table, kind, more in page]

    shown, cut = fit(session.look_up(listing), MAX_REPLY_CHARS.get())
    notice = ""
    if cut:
        notice = f"Cut (limits.output_chars). Give a pattern, or go on with offset: {arguments.offset + len(shown)}."
    if session.login.drift:
        notice = lines_of(notice, f"Some tables are withheld until the user runs {session.login.repair_command}.")
    return Reply(
        "\n".join(shown) or "No tables found",
        notice,
        warning=session.login.warning,
        cut=("tables" if shown else "part") if cut else "",
    )


def _find(session: Session, asked: str, *queries: str) -> tuple[Table, list[list[Any]]]:
    """Return the table, and the rows of its offered columns and then of each query, whose $1 is the table.

    The name may be quoted as in SQL, or given just as it is.
    """
    parts = re.findall(r'"((?:[^"]|"")+)"|([^.]+)', asked)
    as_sql = ["", "", *(inside.replace('""', '"') or plain.lower() for inside, plain in parts)]
    schema, _, name = asked.partition(".")
    names = [each for each in [("public", asked), ("", asked), (schema, name), (as_sql[-2], as_sql[-1])] if each[1]]
    found = {} if "\0" in asked else session.tables(names)
    table = next((found[name] for name in names if name in found), None)
    if table:
        require_table(session, table)
        more = ((query, table.oid) for query in queries)
        columns, *others = session.fetch_each((_COLUMNS, table.oid, bool(table.view)), *more)
        rows = [row for row in columns if row["name"] not in table.lacks]
        if rows:
            return table, [rows, *others]
    newer = (
        f" If it is newer than the login, the user can run {session.login.repair_command}."
        if session.login.is_ours
        else ""
    )
    raise Failure(f"There is no table '{one_line(asked)}' that may be read. list_tables shows those that may.{newer}")


def _column(row: dict[str, Any]) -> str:
    words = [_as_sql(row["name"]), row["type"]]
    if row["labels"]:
        words.append(f"({' | '.join(row['labels'])})")
    if row["required"]:
        words.append("not null")
    if row["identity"]:
        words.append("identity")
    if row["expression"]:
        words += ["generated as" if row["generated"] else "default", row["expression"]]
    if row["comment"]:
        words.append(f"-- {row['comment']}")
    return " ".join(words)


def _heading(table: Table, about: dict[str, Any]) -> str:
    facts = [_KINDS.get(about["kind"], "relation")]
    if table.access.row_filter:
        facts.append("some rows only")
    elif about["rows"] >= 0 and about["kind"] != "v":
        facts.append(f"about {about['rows']} rows")
    heading = f"{_spelt(table)} ({', '.join(facts)})"
    if about["comment"]:
        heading += f" -- {about['comment']}"
    return heading


def describe_table(call: Call, arguments: a.OneTable) -> Reply:
    session = call.session

    def describe() -> list[str]:
        table, (columns, about, keys) = _find(session, arguments.table, _ABOUT, _KEYS)
        lines = [_heading(table, about[0])]
        lines += [f"  {_column(row)}" for row in columns]
        for key in keys:
            words = re.split(r'[\s(),":]+', key["text"])
            if table.access.hidden.isdisjoint(words):
                lines.append(key["text"])
        return [*lines, *filter(None, [missing_columns(session, [table])])]

    shown, cut = fit(map(one_line, session.look_up(describe)), MAX_REPLY_CHARS.get())
    notice = "Cut (limits.output_chars). Query information_schema.columns for the rest." if cut else ""
    return Reply("\n".join(shown), notice, cut="part" if cut else "")


def list_resources(call: Call, arguments: a.ListTables) -> Reply:
    """Reply with a JSON list of names. The notice is the offset of the next page."""
    session = call.session
    names = [_short(table) for table, _ in session.look_up(lambda: offered(session, session.fetch(LISTED)))]
    shown, cut = fit((json.dumps(name) for name in names[arguments.offset :]), MAX_REPLY_CHARS.get() - 2)
    return Reply(f"[{','.join(shown)}]", str(arguments.offset + len(shown)) if cut else "")


def read_resource(call: Call, arguments: a.OneTable) -> Reply:
    _, (rows,) = call.session.look_up(lambda: _find(call.session, arguments.table))
    text = json.dumps([{"column_name": row["name"], "data_type": row["data_type"]} for row in rows], ensure_ascii=False)
    if len(text) > MAX_REPLY_CHARS.get():
        raise Failure("The list of columns is longer than limits.output_chars. Use describe_table.")
    return Reply(text)
