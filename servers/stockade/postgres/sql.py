"""SQL as text: quoting it, and reading it with PostgreSQL's own parser. The worker and `stockade role` share this."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pgparse

from stockade.calls.tool import Denied, Failure
from stockade.postgres.tokens import without_comments
from stockade_policy.decision import deny

Node = dict[str, Any]

IDENTIFIER = r""""(?:[^"]|"")+"|[^\W\d][\w$]*"""
_ROW_NAME = rf"\s*(?:old|new)\s+as\s+({IDENTIFIER})\s*"
_ROW_NAMES = re.compile(rf"with\s*\({_ROW_NAME}(?:,{_ROW_NAME})?\)", re.IGNORECASE)


@dataclass
class Parsed:
    kind: str
    text: str  # without its semicolon
    body: Node
    row_names: tuple[str, ...] = ()  # from RETURNING WITH (OLD AS a, NEW AS b)


@dataclass(frozen=True)
class Edit:
    """Text in place of a range of a statement. The range is in bytes, as the parser counts."""

    start: int
    end: int
    text: str


def nodes(tree: Any) -> Iterator[tuple[str, Node]]:
    """Yield each dictionary in a parse tree, with the key that it is under."""
    if isinstance(tree, list):
        for item in tree:
            yield from nodes(item)
    elif isinstance(tree, dict):
        for key, value in tree.items():
            if isinstance(value, dict):
                yield key, value
            yield from nodes(value)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def unquoted(identifier: str) -> str:
    return identifier[1:-1].replace('""', '"') if identifier.startswith('"') else identifier.encode().lower().decode()


def qualified(schema: str, name: str) -> str:
    return f"{quoted(schema)}.{quoted(name)}"


def literal(text: str) -> str:
    escaped = text.replace("'", "''").replace("\\", "\\\\")
    return f"E'{escaped}'" if "\\" in text else f"'{escaped}'"


def oid_array(oids: Iterable[int]) -> str:
    return "{" + ",".join(map(str, oids)) + "}"


def at_position(sql: str, position: int) -> str:
    """Return the lines that point at a character of the statement, as psql prints them."""
    line_start = sql.rfind("\n", 0, position - 1) + 1
    line_number = sql.count("\n", 0, line_start) + 1
    label = f"LINE {line_number}: "
    first = max(line_start, position - 80)
    excerpt = sql[first : position + 80].partition("\n")[0]
    caret = "^".rjust(len(label) + position - first)
    return f"\nPOSITION: {position}\n{label}{excerpt}\n{caret}"


def _tree(sql: str) -> tuple[list[Node], tuple[str, ...]]:
    """Parse the SQL, and return its statements and the row names of any `RETURNING WITH (...)`.

    The parser has PostgreSQL 17's grammar, so that clause, which 18 adds, is replaced by blanks.
    """
    try:
        return pgparse.parse(sql), ()
    except pgparse.PGQueryError as error:
        plain = without_comments(sql)
        if plain != sql:  # the parser fails on a comment inside NOT IN, NULLS LAST and the like
            return _tree(plain)
        clause = _ROW_NAMES.match(sql, max(0, error.position - 1))
        if not clause or not sql[: clause.start()].rstrip().lower().endswith("returning"):
            raise
    blanked = sql[: clause.start()] + " " * len(clause[0].encode()) + sql[clause.end() :]
    return pgparse.parse(blanked), tuple(unquoted(name) for name in clause.groups() if name)


def parse_all(sql: str) -> tuple[list[Node], tuple[str, ...]]:
    if "\0" in sql:
        raise Failure("SQL cannot hold a NUL character.")
    try:
        return _tree(sql)
    except pgparse.PGQueryError as error:
        raise Failure(f"ERROR 42601: {error.message[:500]}{at_position(sql, max(1, error.position))}") from None
    except (RecursionError, json.JSONDecodeError):
        raise Failure("The statement is nested too deeply. Use fewer chained operators or UNIONs.") from None


def parse(sql: str) -> Parsed:
    found, row_names = parse_all(sql)
    if not found:
        raise Failure("The SQL is empty.")
    if len(found) > 1:
        raise Denied(deny("postgres.statement", f"the SQL holds {len(found)} statements", "Send one for each call."))
    ((kind, body),) = found[0]["stmt"].items()
    start = found[0].get("stmt_location", 0)
    length = found[0].get("stmt_len")
    end = start + length if length else None
    # Blanks in place of a leading semicolon keep the positions of errors right.
    return Parsed(kind, " " * start + sql.encode()[start:end].decode(), body, row_names)
