"""Expands the stars of select lists. Unlike a subquery, that leaves a table its key and its system columns."""

from collections.abc import Iterator

from stockade.postgres import syntax
from stockade.postgres.sql import Edit, Node, quoted
from stockade.postgres.syntax import Reference, Scope, Source
from stockade.postgres.tokens import Tokens
from stockade.postgres.worker.session import Table


def columns_of(alias: str, table: Table) -> str:
    return ", ".join(f"{quoted(alias)}.{quoted(column)}" for column in table.offered)


class StarExpansion:
    def __init__(self, tables: dict[Source, Table]) -> None:
        self._tables = tables
        self.wanted: dict[int, Reference] = {}  # the stars to expand, by where they start

    def suffices(self, source: Source) -> bool:
        """Return whether expanding its stars keeps the source off hidden columns. If so, mark them for expansion."""
        table = self._tables[source]
        if source.scope.opaque or source.renames_columns or not table.offered:
            return False
        if any(reference.words[-1] in table.lacks for reference in source.references):
            return False
        whole = [each for each in source.references if syntax.takes_whole_row(each, source, table.columns)]
        if not all(self.can_expand(reference, source) for reference in whole):
            return False
        self.wanted |= {reference.start: reference for reference in whole}
        return True

    def can_expand(self, reference: Reference, source: Source) -> bool:
        is_plain = reference.is_star and reference.in_list and reference.start >= 0 and reference.scope is source.scope
        if not is_plain or reference.clause not in ("targetList", "returningList"):
            return False
        aliases = _aliases(source.scope)
        if len(reference.words) > 1:
            return len(reference.words) == 2 and [each.alias for each in source.scope.sources].count(source.alias) == 1
        return all(aliases) and len(set(aliases)) == len(aliases)

    def covers(self, reference: Reference) -> bool:
        return reference.start in self.wanted

    def edits(self, tokens: Tokens) -> Iterator[Edit]:
        for start, reference in self.wanted.items():
            tables = {source.alias: self._tables.get(source) for source in reference.scope.sources}
            lists = []
            for alias in reference.words[-2:-1] or _aliases(reference.scope):
                table = tables.get(alias)
                is_narrowed = table and table.lacks and table.offered and not _renames(reference.scope, alias)
                lists.append(columns_of(alias, table) if table and is_narrowed else f"{quoted(alias)}.*")
            first = tokens.at(start)
            last = tokens.end_of_name(first)
            while tokens[first - 1].text == "(" and tokens[last + 1].text == ")" and tokens[first - 2].text != "row":
                first -= 1
                last += 1
            last += _label_length(reference, tokens, last)
            yield Edit(tokens[first].start, tokens[last].end, f" {', '.join(lists)} ")


def _label_length(star: Reference, tokens: Tokens, last: int) -> int:
    """Return how many tokens the label after a star has. PostgreSQL ignores the label in `t.* AS label`."""
    for item in star.scope.node.get(star.clause, ()):
        target = item["ResTarget"]
        if "name" in target and target["val"].get("ColumnRef", {}).get("location") == star.start:
            return 2 if tokens[last + 1].text == "as" else 1
    return 0


def _renames(scope: Scope, alias: str) -> bool:
    return any(source.renames_columns for source in scope.sources if source.alias == alias)


def _aliases(scope: Scope) -> list[str]:
    """Return the aliases of what a bare star stands for, in order. An empty alias means that it cannot be expanded."""
    node = scope.node
    target = [{"RangeVar": node["relation"]}] if "relation" in node else []
    items = [*target, *node.get("fromClause", ()), *node.get("usingClause", ())]
    return [alias for item in items for alias in _aliases_in(item)]


def _aliases_in(item: Node) -> Iterator[str]:
    join = item.get("JoinExpr")
    if not join:
        yield syntax.alias_of(item)
    elif "usingClause" in join or "isNatural" in join or "alias" in join:  # these merge columns
        yield ""
    else:
        yield from _aliases_in(join["larg"])
        yield from _aliases_in(join["rarg"])
