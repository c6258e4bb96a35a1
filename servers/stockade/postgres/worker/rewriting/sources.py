"""Points each table that a statement names at what is offered of it: itself, its stand-in, or a subquery.

A subquery lists only the offered columns. PostgreSQL then resolves every name as if the others did not exist.
"""

from collections.abc import Iterator
from functools import cached_property

from stockade.postgres import syntax
from stockade.postgres.reach.builtin import Mask
from stockade.postgres.sql import Edit, qualified, quoted
from stockade.postgres.syntax import Name, Source, Statement
from stockade.postgres.tokens import Tokens
from stockade.postgres.worker import refusals
from stockade.postgres.worker.rewriting import grouping, listings, stars, target
from stockade.postgres.worker.session import Session, Table


class Rewriting:
    def __init__(self, session: Session, statement: Statement, found: dict[Name, Table]) -> None:
        self.edits: list[Edit] = []
        self.substituted: list[Table] = []  # read through a view or a subquery, which has no system columns
        self.starred: list[Table] = []  # tables of which a star or a whole row leaves out newer columns
        self.masks: dict[str, Mask] = {}  # by table and first column
        self._session = session
        self._statement = statement
        self._tables = {source: found[source.name] for source in statement.sources if source.name in found}
        self._expansion = stars.StarExpansion(self._tables)
        for source, table in self._tables.items():
            self.edits += self._rewrite(source, table)
        if self._expansion.wanted:
            self.edits += self._expansion.edits(self.tokens)

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens(self._statement.text)

    def _rewrite(self, source: Source, table: Table) -> Iterator[Edit]:
        login = self._session.login
        if not (table.lacks or table.masks or login.views):
            return
        used = syntax.used_columns(source, table.columns)
        if not used.isdisjoint(login.missing.get(table.oid, ())):
            self.starred.append(table)
        schema = table.view or table.schema
        name = qualified(schema, table.name) if table.oid in login.views else ""  # the search path may find the other
        if table.view and not source.node.get("inh") and self._session.has_children(table):
            raise refusals.only_of_view(self._session, table)
        subquery = None
        if source.is_target:
            yield from target.edits(self._session, self._statement, source, self._tables, self._expansion, self.tokens)
        elif masks := [mask for mask in table.masks if used.intersection(mask.columns)]:
            self.masks |= {f"{table.name}.{', '.join(mask.columns)}": mask for mask in masks}
            subquery = _select_list(source, table, masks), ""
        elif table.lacks and used & table.lacks and not self._expansion.suffices(source):
            if source.renames_columns and source.is_used_as_value:
                raise refusals.row_with_aliases(self._session, table)
            subquery = _select_list(source, table, []), ""
        else:
            subquery = listings.with_each_table_once(self._session, table)
        if subquery or name:
            yield from self._replace(source, name, subquery)
        if subquery or table.view:
            self.substituted.append(table)
            yield from grouping.edits(self._session, source, table, used)

    def _replace(self, source: Source, name: str, subquery: tuple[str, str] | None) -> Iterator[Edit]:
        """Yield the edits that point the source at `name`, and wrap it in `subquery`: a select list and a condition."""
        tokens = self.tokens
        first = tokens.at(source.node["location"])
        last = tokens.end_of_name(first)
        if name:
            yield Edit(tokens[first].start, tokens[last].end, name)
        alias = quoted(source.alias)
        if subquery:
            if sum(other.alias == source.alias for other in source.scope.sources) > 1:  # from different schemas
                alias = quoted(".".join(source.name))
            yield from self._wrap(source, first, last, subquery, alias)
        if "alias" not in source.node:
            table = self._tables[source]
            for reference in source.references:
                if reference.words[-3:-1] == (table.schema, table.name) and not self._expansion.covers(reference):
                    start = tokens.at(reference.start)
                    yield Edit(reference.start, tokens[tokens.end_of_name(start) - 2].end, alias)

    def _wrap(self, source: Source, first: int, last: int, subquery: tuple[str, str], alias: str) -> Iterator[Edit]:
        tokens = self.tokens
        if not source.node.get("inh"):  # ONLY, with or without brackets
            if tokens[first - 1].text == "(":
                first -= 1
                last += 1
            first -= 1
        if tokens[last + 1].text == "*":
            last += 1
        if tokens[first - 1].text == "table":
            yield Edit(tokens[first - 1].start, tokens[first - 1].end, "SELECT * FROM ")
        columns, condition = subquery
        yield Edit(tokens[first].start, tokens[first].start, f"(SELECT {columns} FROM ")
        after_alias = last + 1
        if "alias" in source.node:
            after_alias += 2 if tokens[last + 1].text == "as" else 1
            names = syntax.words_of(source.node["alias"].get("colnames", []))
            if names:
                after_alias = tokens.closing(after_alias) + 1
                alias += f" ({', '.join(map(quoted, names))})"
        end = after_alias - 1
        if tokens[after_alias].text == "tablesample":
            end = tokens.closing(tokens.end_of_name(after_alias + 1) + 1)
            if tokens[end + 1].text == "repeatable":
                end = tokens.closing(end + 2)
        yield Edit(tokens[last].end, tokens[after_alias - 1].end, f" {quoted(source.alias)} ")
        yield Edit(tokens[end].end, tokens[end].end, f"{condition}) {alias} ")


def _select_list(source: Source, table: Table, masks: list[Mask]) -> str:
    masked = {name: f"CASE WHEN {mask.unless} THEN {quoted(name)} END AS " for mask in masks for name in mask.columns}
    columns = table.offered
    takes_all = any(syntax.takes_whole_row(reference, source, table.columns) for reference in source.references)
    # A star or a whole row would take the system columns too, so they are added only if there is none.
    if not takes_all and not source.scope.opaque and table.relation.kind != "v":
        named = {reference.words[-1] for reference in source.references}
        columns += sorted(named & syntax.SYSTEM_COLUMNS)
    return ", ".join(masked.get(column, "") + quoted(column) for column in columns)
