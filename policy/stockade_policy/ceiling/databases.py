"""A policy's databases under the ceiling."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from stockade_policy import table_rules
from stockade_policy.ceiling.comparison import Comparison, covers
from stockade_policy.ceiling.reading import Ceiling
from stockade_policy.decision import decide_tool
from stockade_policy.loading.reader import Reader, Where
from stockade_policy.model import Database, Document, NamedQuery, Postgres


def _covers_table(wide: str, narrow: str) -> bool:
    pairs = zip(*(("public", *table_rules.parts(pattern, 2))[-2:] for pattern in (wide, narrow)), strict=True)
    return all(a == b or ('"' not in a and covers(a.lower(), b.strip('"').lower())) for a, b in pairs)


def _is_same_query(mine: NamedQuery, listed: NamedQuery) -> bool:
    return (mine.sql, mine.parameters) == (listed.sql, listed.parameters) and listed.description in (
        "",
        mine.description,
    )


class Databases(Comparison):
    def __init__(self, ceiling: Ceiling, reader: Reader, same_database: Callable[[str, str], bool]) -> None:
        super().__init__(ceiling, reader)
        self._same_database = same_database

    def apply(self, document: Document) -> Document:
        if not document.postgres:
            return document
        databases = {name: self._database(name, each) for name, each in document.postgres.databases.items()}
        return replace(document, postgres=Postgres(databases))

    def _database(self, name: str, mine: Database) -> Database:
        """It is known by its address, since a policy may call it anything."""
        section = ("postgres", "databases")
        where = (*section, name)
        most = self._top.limits.timeouts.long
        long = ("limits", "timeouts", "long")
        mine = replace(mine, timeout=self._at_most(mine.timeout, most, (*where, "timeout"), long))
        if export := mine.export:
            timeout = self._at_most(export.timeout, most, (*where, "export", "timeout"), long)
            mine = replace(mine, export=replace(export, timeout=timeout))
        self._check_queries(mine, where)
        if not self._top.postgres or not self._says(section):
            return mine
        logins = {("url",): mine.url, ("writes", "url"): mine.writes.url if mine.writes else ""}
        for key, url in logins.items():
            entries = self._top.postgres.databases.items()
            same = {above: entry for above, entry in entries if url and self._is_its(entry, url)}
            self._require(same or not url, (*where, *key), "this database", section)
            for above, entry in same.items():
                mine = self._under_entry(mine, entry, where, (*section, above))
        return mine

    def _check_queries(self, mine: Database, where: Where) -> None:
        """A named query would be `query` under another name."""
        if decide_tool(self._top.tools, "query").effect == "allow":
            return
        entries = self._top.postgres.databases.values() if self._top.postgres else ()
        listed = {query.sql for entry in entries for query in entry.queries.values()}
        for name, query in mine.queries.items():
            self._require(query.sql in listed, (*where, "queries", name), "a query of its own", ("tools",))

    def _is_its(self, entry: Database, url: str) -> bool:
        return any(self._same_database(own, url) for own in (entry.url, *([entry.writes.url] if entry.writes else [])))

    def _under_entry(self, mine: Database, theirs: Database, where: Where, bound: Where) -> Database:
        for key in ("allow_privileged_role", "monitor", "export", "writes"):
            self._require(getattr(theirs, key) or not getattr(mine, key), (*where, key), "this", (*bound, key))
        is_bound = table_rules.has_rules(theirs) or self._says((*bound, "enforce"))
        is_kept = mine.enforce in ("database", theirs.enforce) or not is_bound
        self._require(is_kept, (*where, "enforce"), "this value", (*bound, "enforce"))
        self._check_tables(mine.functions, theirs.functions, (*where, "functions"), (*bound, "functions"))
        if mine.tables is not None and theirs.tables is not None:
            self._check_tables(mine.tables, theirs.tables, (*where, "tables"), (*bound, "tables"))
        if mine.writes and theirs.writes:
            here, there = (*where, "writes"), (*bound, "writes")
            is_same = not mine.writes.url or self._same_database(theirs.writes.url, mine.writes.url)
            self._require(is_same, (*here, "url"), "writing to this database", (*there, "url"))
            self._check_tables(mine.writes.tables, theirs.writes.tables, (*here, "tables"), (*there, "tables"))
            affected = (*theirs.writes.tables, *theirs.writes.side_effects)
            self._check_tables(mine.writes.side_effects, affected, (*here, "side_effects"), (*there, "side_effects"))
            asks_as_often = mine.writes.irreversible in ("confirm", theirs.writes.irreversible)
            self._require(asks_as_often, (*here, "irreversible"), "this value", (*there, "irreversible"))
            mine = replace(mine, writes=self._smaller(mine.writes, theirs.writes, here, there, "max_affected_rows"))
        if mine.export and theirs.export:
            here, there = (*where, "export"), (*bound, "export")
            export = self._smaller(mine.export, theirs.export, here, there, "max_rows", "max_bytes", "timeout")
            mine = replace(mine, export=export)
        for name, query in mine.queries.items() if self._says((*bound, "queries")) else ():
            is_listed = any(_is_same_query(query, each) for each in theirs.queries.values())
            self._require(is_listed, (*where, "queries", name), "a query of its own", (*bound, "queries"))
        filters = dict(mine.row_filters)
        for table, condition in theirs.row_filters.items():
            same = filters.setdefault(table, condition) == condition
            self._require(same, (*where, "row_filters", table), "another filter", (*bound, "row_filters", table))
        return replace(
            self._smaller(mine, theirs, where, bound, "max_rows", "timeout"),
            tables=theirs.tables if mine.tables is None else mine.tables,
            hide_tables=tuple(dict.fromkeys((*mine.hide_tables, *theirs.hide_tables))),
            hide_columns=tuple(dict.fromkeys((*mine.hide_columns, *theirs.hide_columns))),
            row_filters=filters,
            verify_tls=mine.verify_tls or theirs.verify_tls,
        )

    def _check_tables(self, patterns: Sequence[str], listed: Sequence[str], where: Where, bound: Where) -> None:
        for index, pattern in enumerate(patterns):
            self._require(any(_covers_table(wide, pattern) for wide in listed), (*where, index), f"'{pattern}'", bound)
