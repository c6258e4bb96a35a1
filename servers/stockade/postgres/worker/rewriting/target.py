"""The table that a write changes. No subquery can stand in for it, so each use of it is edited, or else refused."""

from collections.abc import Iterator

from stockade.postgres import syntax
from stockade.postgres.sql import Edit, Node, quoted, unquoted
from stockade.postgres.syntax import Reference, Source, Statement
from stockade.postgres.tokens import Tokens
from stockade.postgres.worker import refusals
from stockade.postgres.worker.rewriting import stars, upsert
from stockade.postgres.worker.session import Session, Table

_DEFAULTS = """
SELECT attname AS name, attidentity <> '' OR attgenerated <> '' AS is_computed,
    pg_get_expr(adbin, adrelid) AS expression
FROM pg_attribute LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum WHERE attrelid = $1
"""
# In these clauses of a SELECT, all the tables of its FROM are in sight.
_SEES_ALL = ("targetList", "whereClause", "groupClause", "havingClause", "sortClause")


def edits(
    session: Session,
    statement: Statement,
    source: Source,
    tables: dict[Source, Table],
    expansion: stars.StarExpansion,
    tokens: Tokens,
) -> Iterator[Edit]:
    table = tables[source]
    if table.view:
        yield from _defaults(session, statement, table, tokens)
        yield from upsert.edits(session, statement, table, tokens)
    if table.lacks:
        yield from _column_list(statement, source, table, tokens)
        for reference in source.references:
            if _is_of_inner_table(reference, source, tables):
                continue
            if reference.words[-1] in table.lacks:
                raise refusals.hidden_column(session, table, reference.words[-1])
            if syntax.takes_whole_row(reference, source, table.columns):
                may_be_column = len(reference.words) == 1 and _may_be_column(reference.words[0], statement, tables)
                yield from _whole_row(session, reference, source, table, expansion, tokens, may_be_column)


def assignments(statement: Statement) -> list[Node]:
    """Return the SET items of an UPDATE, or of an upsert."""
    return [each["ResTarget"] for each in statement.body.get("onConflictClause", statement.body).get("targetList", ())]


def _is_of_inner_table(reference: Reference, target: Source, tables: dict[Source, Table]) -> bool:
    """Return whether the reference certainly means a table of its own subquery, and not the target."""
    scope = reference.scope
    if scope is target.scope or scope.opaque or reference.clause not in _SEES_ALL:
        return False
    if len(reference.words) > 1:
        return len(reference.words) == 2 and any(source.alias == reference.words[0] for source in scope.sources)
    plain = (tables[source] for source in scope.sources if source in tables and not source.renames_columns)
    return any(reference.words[0] in table.offered for table in plain)


def _may_be_column(name: str, statement: Statement, tables: dict[Source, Table]) -> bool:
    is_joined = "fromClause" in statement.body or "usingClause" in statement.body
    is_unknown = statement.other_aliases or statement.function_aliases or any(s.renames_columns for s in tables)
    return is_joined and (bool(is_unknown) or any(name in table.offered for table in tables.values()))


def _whole_row(
    session: Session,
    reference: Reference,
    source: Source,
    table: Table,
    expansion: stars.StarExpansion,
    tokens: Tokens,
    may_be_column: bool,
) -> Iterator[Edit]:
    alias = reference.words[-2] if len(reference.words) > 1 else reference.words[0]
    if table.offered and alias in (source.alias, syntax.STAR) and expansion.can_expand(reference, source):
        expansion.wanted[reference.start] = reference
        return
    if reference.words == (syntax.STAR,):
        raise refusals.hidden_column(session, table, "")
    is_row = reference.is_star or (len(reference.words) == 1 and not may_be_column)
    is_own = alias == source.alias or all(other.alias != alias for other in source.scope.sources)
    if not is_own:
        return
    if not is_row or reference.scope is not source.scope or alias in table.columns or not table.offered:
        if len(reference.words) > 1 and not reference.is_star and not session.may_be_function(reference.words[-1]):
            return  # a misspelt column, for the database to report
        raise refusals.hidden_column(session, table, "")
    columns = stars.columns_of(alias, table)
    row = f"(SELECT {quoted(alias)} FROM (SELECT {columns}) {quoted(alias)})"
    first = tokens.at(reference.start)
    last = tokens.end_of_name(first)
    if tokens[first - 1].text == "(" and [token.text for token in tokens[last + 1 : last + 3]] == [")", "."]:
        field = tokens[last + 3]
        name = unquoted(field.text)
        if field.text != "*" and name not in table.offered:
            raise refusals.hidden_column(session, table, name if name in table.lacks else "")
        value = columns if field.text == "*" else f"({quoted(alias)}.{quoted(name)})"
        yield Edit(tokens[first - 1].start, field.end, f" {value} ")
    else:
        yield Edit(reference.start, tokens[last].end, columns if reference.is_star and reference.in_list else row)


def _column_list(statement: Statement, source: Source, table: Table, tokens: Tokens) -> Iterator[Edit]:
    """Give an INSERT a list of columns if it has none. Otherwise its values would fill the hidden columns too."""
    select = statement.body.get("selectStmt", {}).get("SelectStmt")
    if select is None or "cols" in statement.body:
        return
    while "larg" in select:
        select = select["larg"]
    rows = select.get("valuesLists")
    values = rows[0]["List"]["items"] if rows else [each["ResTarget"]["val"] for each in select.get("targetList", ())]
    count = None if any(map(syntax.ends_in_star, values)) else len(values)
    last = tokens.end_of_name(tokens.at(source.node["location"]))
    if "alias" in source.node:
        last += 2  # AS and the alias
    if values:
        yield Edit(tokens[last].end, tokens[last].end, f" ({', '.join(map(quoted, table.offered[:count]))}) ")


def _defaults(session: Session, statement: Statement, table: Table, tokens: Tokens) -> Iterator[Edit]:
    """Replace DEFAULT by the table's default expression.

    In an UPDATE of a view it would mean the view's, which is NULL.
    """
    for assignment in assignments(statement):
        value = assignment["val"]
        if several := value.get("MultiAssignRef"):
            values = several["source"].get("RowExpr", {}).get("args", [])
            value = values[several["colno"] - 1] if len(values) == several["ncolumns"] else {}
        if "SetToDefault" not in value or "indirection" in assignment:
            continue
        for column in session.fetch(_DEFAULTS, table.oid):
            if column["name"] != assignment["name"]:
                continue
            if column["is_computed"]:
                reason = f"{table} has a row filter, so its computed column {column['name']} cannot be set to DEFAULT"
                raise refusals.refusal(session, "row_filters", reason, "Leave that column out.")
            if column["expression"]:
                word = tokens[tokens.at(value["SetToDefault"]["location"])]
                yield Edit(word.start, word.end, f"({column['expression']})")
