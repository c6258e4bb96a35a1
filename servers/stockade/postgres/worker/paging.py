"""An order in which no two rows tie, so that pages neither lose nor repeat one."""

import re

from stockade.postgres.reach.walk import Reach
from stockade.postgres.sql import Edit, quoted
from stockade.postgres.syntax import Name, Statement
from stockade.postgres.tokens import Tokens
from stockade.postgres.worker.session import Table

_JSON_AGGREGATE = re.compile("json_(array|object)agg", re.IGNORECASE)  # these are syntax, not functions
_PLAIN = {"targetList", "fromClause", "whereClause", "sortClause", "limitOption", "op"}


def tie_breaker(statement: Statement, found: dict[Name, Table], reach: Reach) -> Edit | None:
    """Return the edit that appends the primary key to a single table's ORDER BY, or None if that may not be safe."""
    body = statement.body
    if statement.kind != "SelectStmt" or "sortClause" not in body or not body.keys() <= _PLAIN:
        return None
    sources = body.get("fromClause", [])
    source = sources[0].get("RangeVar") if len(sources) == 1 else None
    table = source and found.get((source.get("schemaname", ""), source["relname"]))
    if not source or not table or not table.key or not table.is_granted or "colnames" in source.get("alias", {}):
        return None
    if (
        table.relation.is_system
        or any(function.reshapes for function in reach.calls)
        or _JSON_AGGREGATE.search(statement.text)
    ):
        return None
    end = len(statement.text.encode())
    if b"(" in statement.text.encode()[: source["location"]]:  # the whole SELECT may be in brackets
        tokens = Tokens(statement.text)
        order = min((token for token in tokens if token.text == "order"), key=lambda token: token.depth)
        end = tokens[tokens.find("", tokens.index(order))].start
    alias = source.get("alias", {}).get("aliasname", source["relname"])
    return Edit(end, end, "".join(f"\n, {quoted(alias)}.{quoted(column)}" for column in table.key))


def advice(statement: Statement, offset: int, *, is_total: bool) -> str:
    if is_total or statement.kind != "SelectStmt":
        return f"Go on with offset: {offset}."
    return (
        f"If the ORDER BY ends in a unique key, go on with offset: {offset}. "
        "If not, add one and start again: otherwise pages lose and repeat rows."
    )
