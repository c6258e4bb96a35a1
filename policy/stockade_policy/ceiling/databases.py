"""Checks a policy's databases against the ceiling."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from stockade_policy import table_rules
from stockade_policy.ceiling.comparison import Comparison, covers
from stockade_policy.ceiling.reading import Ceiling
from stockade_policy.decision import decide_tool
from stockade_policy.loading.reader import Reader, Where
from stockade_policy.model import Database, Document, NamedQuery, Postgres
from stockade_policy.scalars import BadValue


def _schema_and_name(pattern: str) -> tuple[str, ...]:
    return ("public", *table_rules.parts(pattern, 2))[-2:]


def _covers_table(wide: str, narrow: str) -> bool:
    for wide_part, narrow_part in zip(_schema_and_name(wide), _schema_and_name(narrow), strict=True):
        if wide_part == narrow_part:
            continue
        is_quoted = '"' in wide_part  # a quoted name is not a glob
        if is_quoted or not covers(wide_part.lower(), narrow_part.strip('"').lower()):
            return False
    return True


def _is_same_query(requested: NamedQuery, listed: NamedQuery) -> bool:
    is_same_statement = (requested.sql, requested.parameters) == (listed.sql, listed.parameters)
    return is_same_statement and listed.description in ("", requested.description)


class Databases(Comparison):
    def __init__(self, ceiling: Ceiling, reader: Reader, same_database: Callable[[str, str], bool]) -> None:
        super().__init__(ceiling, reader)
        self._same_database = same_database

    def apply(self, document: Document) -> Document:
        if not document.postgres:
            return document
        databases = {name: self._apply_to_database(name, each) for name, each in document.postgres.databases.items()}
        return replace(document, postgres=Postgres(databases))

    def _apply_to_database(self, name: str, requested: Database) -> Database:
        """Apply the ceiling to one database.

        Entries are matched by URL, since a policy may give a database any name.
        """
        section = ("postgres", "databases")
        where = (*section, name)
        max_timeout = self._ceiling_document.limits.timeouts.long
        timeout_bound = ("limits", "timeouts", "long")
        requested = replace(
            requested, timeout=self._at_most(requested.timeout, max_timeout, (*where, "timeout"), timeout_bound)
        )
        if export := requested.export:
            timeout = self._at_most(export.timeout, max_timeout, (*where, "export", "timeout"), timeout_bound)
            requested = replace(requested, export=replace(export, timeout=timeout))
        self._check_queries(requested, where)
        if not self._ceiling_document.postgres or not self._ceiling_sets(section):
            return requested
        logins = {("url",): requested.url, ("writes", "url"): requested.writes.url if requested.writes else ""}
        for key, url in logins.items():
            entries = self._ceiling_document.postgres.databases.items()
            same = {
                entry_name: entry
                for entry_name, entry in entries
                if url and self._entry_has_url(entry_name, entry, url)
            }
            self._require(same or not url, (*where, *key), "this database", section)
            for entry_name, entry in same.items():
                requested = self._apply_entry(requested, entry, where, (*section, entry_name))
        return requested

    def _check_queries(self, requested: Database, where: Where) -> None:
        """If the ceiling restricts `query`, allow only named queries that it lists.

        Any other would bypass the restriction.
        """
        if decide_tool(self._ceiling_document.tools, "query").effect == "allow":
            return
        entries = self._ceiling_document.postgres.databases.values() if self._ceiling_document.postgres else ()
        listed = {query.sql for entry in entries for query in entry.queries.values()}
        for name, query in requested.queries.items():
            self._require(query.sql in listed, (*where, "queries", name), "a query of its own", ("tools",))

    def _entry_has_url(self, name: str, entry: Database, url: str) -> bool:
        entry_urls = [entry.url, entry.writes.url] if entry.writes else [entry.url]
        try:
            matches = [self._same_database(entry_url, url) for entry_url in entry_urls]
        except BadValue as bad:
            raise self._ceiling.reader.error(("postgres", "databases", name), bad.problem, bad.fix) from None
        return any(matches)

    def _apply_entry(self, requested: Database, permitted: Database, where: Where, bound: Where) -> Database:
        for key in ("allow_privileged_role", "monitor", "export", "writes"):
            self._require(getattr(permitted, key) or not getattr(requested, key), (*where, key), "this", (*bound, key))
        is_bound = table_rules.has_rules(permitted) or self._ceiling_sets((*bound, "enforce"))
        is_as_strict = requested.enforce in ("database", permitted.enforce) or not is_bound
        self._require(is_as_strict, (*where, "enforce"), "this value", (*bound, "enforce"))
        self._check_tables(requested.functions, permitted.functions, (*where, "functions"), (*bound, "functions"))
        if requested.tables is not None and permitted.tables is not None:
            self._check_tables(requested.tables, permitted.tables, (*where, "tables"), (*bound, "tables"))
        if requested.writes and permitted.writes:
            own_key, ceiling_key = (*where, "writes"), (*bound, "writes")
            is_same = not requested.writes.url or self._same_database(permitted.writes.url, requested.writes.url)
            self._require(is_same, (*own_key, "url"), "writing to this database", (*ceiling_key, "url"))
            self._check_tables(
                requested.writes.tables, permitted.writes.tables, (*own_key, "tables"), (*ceiling_key, "tables")
            )
            affected = (*permitted.writes.tables, *permitted.writes.side_effects)
            self._check_tables(
                requested.writes.side_effects, affected, (*own_key, "side_effects"), (*ceiling_key, "side_effects")
            )
            asks_as_often = requested.writes.irreversible in ("confirm", permitted.writes.irreversible)
            self._require(asks_as_often, (*own_key, "irreversible"), "this value", (*ceiling_key, "irreversible"))
            requested = replace(
                requested,
                writes=self._cap_keys(requested.writes, permitted.writes, own_key, ceiling_key, "max_affected_rows"),
            )
        if requested.export and permitted.export:
            own_key, ceiling_key = (*where, "export"), (*bound, "export")
            export = self._cap_keys(
                requested.export, permitted.export, own_key, ceiling_key, "max_rows", "max_bytes", "timeout"
            )
            requested = replace(requested, export=export)
        if self._ceiling_sets((*bound, "queries")):
            for name, query in requested.queries.items():
                is_listed = any(_is_same_query(query, each) for each in permitted.queries.values())
                self._require(is_listed, (*where, "queries", name), "a query of its own", (*bound, "queries"))
        filters = dict(requested.row_filters)
        for table, condition in permitted.row_filters.items():
            same = filters.setdefault(table, condition) == condition
            self._require(same, (*where, "row_filters", table), "another filter", (*bound, "row_filters", table))
        return replace(
            self._cap_keys(requested, permitted, where, bound, "max_rows", "timeout"),
            tables=permitted.tables if requested.tables is None else requested.tables,
            hide_tables=tuple(dict.fromkeys((*requested.hide_tables, *permitted.hide_tables))),
            hide_columns=tuple(dict.fromkeys((*requested.hide_columns, *permitted.hide_columns))),
            row_filters=filters,
            verify_tls=requested.verify_tls or permitted.verify_tls,
        )

    def _check_tables(self, patterns: Sequence[str], listed: Sequence[str], where: Where, bound: Where) -> None:
        for index, pattern in enumerate(patterns):
            self._require(any(_covers_table(wide, pattern) for wide in listed), (*where, index), f"'{pattern}'", bound)
