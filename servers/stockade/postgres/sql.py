"""SQL as text: quoting it, and reading it with PostgreSQL's own parser. The worker and `stockade role` share this."""

import json
from dataclasses import dataclass
from typing import Any

import pgparse

from stockade.calls.tool import Denied, Failure
from stockade_policy.decision import deny

Node = dict[str, Any]


@dataclass
class Parsed:
    kind: str
    text: str  # without its semicolon
    body: Node


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def qualified(schema: str, name: str) -> str:
    return f"{quoted(schema)}.{quoted(name)}"


def literal(text: str) -> str:
    escaped = text.replace("'", "''").replace("\\", "\\\\")
    return f"E'{escaped}'" if "\\" in text else f"'{escaped}'"


def at_position(sql: str, position: int) -> str:
    """Point at a character, as psql does."""
    line_start = sql.rfind("\n", 0, position - 1) + 1
    line_number = sql.count("\n", 0, line_start) + 1
    label = f"LINE {line_number}: "
    first = max(line_start, position - 80)
    excerpt = sql[first : position + 80].partition("\n")[0]
    caret = "^".rjust(len(label) + position - first)
    return f"\nPOSITION: {position}\n{label}{excerpt}\n{caret}"


def parse(sql: str) -> Parsed:
    if "\0" in sql:
        raise Failure("SQL cannot hold a NUL character.")
    try:
        found: list[Node] = pgparse.parse(sql)
    except pgparse.PGQueryError as error:
        raise Failure(f"ERROR 42601: {error.message[:500]}{at_position(sql, max(1, error.position))}") from None
    except (RecursionError, json.JSONDecodeError):
        raise Failure("The statement is nested too deeply. Use fewer chained operators or UNIONs.") from None
    if not found:
        raise Failure("The SQL is empty.")
    if len(found) > 1:
        raise Denied(deny("postgres.statement", f"the SQL holds {len(found)} statements", "Send one for each call."))
    ((kind, body),) = found[0]["stmt"].items()
    start = found[0].get("stmt_location", 0)
    length = found[0].get("stmt_len")
    end = start + length if length else None
    # Blanks in place of a leading semicolon keep the positions of errors right.
    return Parsed(kind, " " * start + sql.encode()[start:end].decode(), body)
