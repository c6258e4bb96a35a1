"""Keeps ON CONFLICT DO UPDATE off filtered rows.

PostgreSQL finds the conflicting row in the table, and applies no view's WHERE clause to it. So the upsert gets a
condition that stops it, before any of its own expressions run, unless the stand-in shows that very row.
"""

from collections.abc import Iterator

from stockade.postgres.connection import SqlError
from stockade.postgres.sql import Edit, qualified, quoted
from stockade.postgres.syntax import Statement
from stockade.postgres.tokens import Tokens
from stockade.postgres.worker.session import Session, Table

# Plain SQL has no RAISE, but reading a setting that does not exist is an error.
_TRIPWIRE = "stockade.conflicting_row_is_filtered"
_KEY = """
SELECT attname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
WHERE conrelid = $1 AND conname = $2 AND contype IN ('p', 'u')
"""


def updates(statement: Statement) -> bool:
    return bool(statement.body.get("onConflictClause", {}).get("action") == "ONCONFLICT_UPDATE")


def tripped(error: SqlError) -> bool:
    return error.state == "42704" and _TRIPWIRE in error.message


def edits(session: Session, statement: Statement, target: Table, tokens: Tokens) -> Iterator[Edit]:
    infer = statement.body.get("onConflictClause", {}).get("infer", {})
    key = [each["IndexElem"]["name"] for each in infer.get("indexElems", ()) if each["IndexElem"].get("name")]
    # A stand-in has no constraints, so ON CONSTRAINT becomes the constraint's columns.
    if "conname" in infer:
        key = [row["attname"] for row in session.fetch(_KEY, target.oid, infer["conname"])]
        if key:
            on = tokens.at(infer["location"])
            yield Edit(tokens[on].start, tokens[on + 2].end, f"({', '.join(map(quoted, key))})")
    if target.access.row_filter and updates(statement):
        yield from _confine(statement, target, key, tokens)


def _confine(statement: Statement, target: Table, key: list[str], tokens: Tokens) -> list[Edit]:
    opening = f"\nWHERE CASE WHEN {_row_is_visible(statement, target, key)} THEN ("
    closing = f"\n) ELSE pg_catalog.current_setting('{_TRIPWIRE}')::pg_catalog.bool END "
    action = tokens.find("do", tokens.at(statement.body["onConflictClause"]["location"]))
    end = tokens[tokens.find("returning", action)].start
    if "whereClause" not in statement.body["onConflictClause"]:
        return [Edit(end, end, f"{opening}true{closing}")]
    where = tokens[tokens.find("where", action)]
    return [Edit(where.start, where.end, opening), Edit(end, end, closing)]


def _row_is_visible(statement: Statement, target: Table, key: list[str]) -> str:
    relation = statement.body["relation"]
    alias = relation.get("alias", {}).get("aliasname", relation["relname"])
    existing = quoted(alias)
    visible = "visible_row" if alias != "visible_row" else "other_row"
    # Equal rows have an equal unique key, and so are one row. The key's own columns let an index find it.
    conditions = [f"({visible}.*)::pg_catalog.text OPERATOR(pg_catalog.=) ({existing}.*)::pg_catalog.text"]
    for name in key:
        ours = f"{visible}.{quoted(name)}"
        theirs = f"{existing}.{quoted(name)}"
        conditions.append(f"({ours} = {theirs} OR {ours} IS NULL AND {theirs} IS NULL)")
    return f"EXISTS (SELECT FROM {qualified(target.view, target.name)} {visible} WHERE {' AND '.join(conditions)})"
