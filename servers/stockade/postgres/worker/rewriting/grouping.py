"""Adds columns to a GROUP BY.

A statement that groups by a table's key may select its other columns. The view or subquery that replaces the table has
no key, so those columns must be listed.
"""

from collections.abc import Iterator

from stockade.postgres import syntax
from stockade.postgres.sql import Edit, Node, nodes, quoted
from stockade.postgres.syntax import Source
from stockade.postgres.worker.session import Session, Table

# Geometric types, json, xml and jsonpath have no equality, and a composite may hold one of them.
_WITH_EQUALITY = """
SELECT attname FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0),
        CASE WHEN t.typlen = -1 THEN nullif(t.typelem, 0) END, t.oid)
WHERE attrelid = $1 AND b.typcategory NOT IN ('G', 'C') AND b.typname NOT IN ('json', 'xml', 'jsonpath')
"""


def edits(session: Session, source: Source, table: Table, used: set[str]) -> Iterator[Edit]:
    select = source.scope.node
    if not table.key or "groupClause" not in select or source.renames_columns or _is_in_named_join(source):
        return
    starts = {}
    for item in _flattened(select["groupClause"]):
        words = syntax.words_of(_meaning(item, select, table).get("ColumnRef", {}).get("fields", []))
        if words[-2:-1] == (source.alias,) or (len(words) == 1 and not _may_be_of_other_side(words[0], source)):
            starts[words[-1]] = next(iter(item.values()))["location"]
    if starts.keys() >= set(table.key):
        comparable = {row["attname"] for row in session.fetch(_WITH_EQUALITY, table.oid)}
        sets = [node for kind, node in nodes(select["groupClause"]) if kind == "GroupingSet"]
        if any(kind == "A_Const" for kind, _ in nodes(sets)):  # a number may stand for any column
            return
        in_sets = {syntax.words_of(node["fields"])[-1] for kind, node in nodes(sets) if kind == "ColumnRef"}
        named = {each["ResTarget"].get("name") for each in select.get("targetList", ())}
        if in_sets & (named - set(table.columns)):  # a label may stand for any column too
            return
        wanted = (used & comparable) - starts.keys() - in_sets
        added = [f"{quoted(source.alias)}.{quoted(column)}, " for column in table.offered if column in wanted]
        if source.is_used_as_value and source.alias not in table.columns and comparable.issuperset(table.offered):
            added.append(f"{quoted(source.alias)}.*, ")
        yield Edit(starts[table.key[0]], starts[table.key[0]], "".join(added))


def _joins(source: Source) -> Iterator[tuple[Node, str]]:
    """Yield the joins that the source is in, each with the source's side."""
    for kind, join in nodes(source.scope.node["fromClause"]):
        if kind != "JoinExpr":
            continue
        for side in ("larg", "rarg"):
            if any(node is source.node for _, node in nodes(join[side])):
                yield join, side


def _is_in_named_join(source: Source) -> bool:
    return any("alias" in join for join, _ in _joins(source))


def _may_be_of_other_side(column: str, source: Source) -> bool:
    """Return whether the column may get its value from the other side of an outer join that merges it with USING."""
    for join, side in _joins(source):
        is_merged = "isNatural" in join or column in syntax.words_of(join.get("usingClause", []))
        if is_merged and join["jointype"] not in ("JOIN_INNER", "JOIN_LEFT" if side == "larg" else "JOIN_RIGHT"):
            return True
    return False


def _flattened(items: list[Node]) -> Iterator[Node]:
    for item in items:
        row = item.get("RowExpr", {})
        if row.get("row_format") == "COERCE_IMPLICIT_CAST":  # mere brackets
            yield from _flattened(row["args"])
        else:
            yield item


def _meaning(item: Node, select: Node, table: Table) -> Node:
    """Return the expression that a GROUP BY item stands for. It may refer to the select list, by number or by name."""
    targets = [target["ResTarget"] for target in select.get("targetList", ())]
    if number := item.get("A_Const", {}).get("ival", {}).get("ival"):
        follows_star = any(syntax.ends_in_star(each["val"]) for each in targets[:number])
        return dict(targets[number - 1]["val"]) if 0 < number <= len(targets) and not follows_star else {}
    words = syntax.words_of(item.get("ColumnRef", {}).get("fields", []))
    is_only_table = len(select["fromClause"]) == 1 and "JoinExpr" not in select["fromClause"][0]
    if len(words) == 1 and words[0] not in table.columns and is_only_table:  # another table's column would come first
        return next((dict(each["val"]) for each in targets if each.get("name") == words[0]), {})
    return item
