"""What a plain connection to the copy makes of a statement, in the form of Stockade's replies."""

import json
from collections import Counter
from dataclasses import dataclass, field

import psycopg
from psycopg.adapt import Loader
from psycopg.types.string import TextLoader

_COUNTS = "SELECT schemaname, relname, n_tup_ins, n_tup_upd, n_tup_del FROM pg_stat_xact_user_tables"
_VERBS = ("inserted", "updated", "deleted")


def parsed(text):
    """Objects become lists of pairs, so that their order and any repeated name count."""
    return json.loads(text, object_pairs_hook=lambda pairs: [list(pair) for pair in pairs])


class _Json(Loader):
    def load(self, data):
        return parsed(bytes(data))


class _Timestamp(Loader):
    def load(self, data):
        return bytes(data).decode().replace(" ", "T")


@dataclass
class Outcome:
    error: str = ""  # the SQLSTATE
    message: str = ""
    names: list = field(default_factory=list)
    rows: list | None = None
    affected: int = 0
    counts: Counter = field(default_factory=Counter)  # by table and verb
    must_fail: str = ""  # why the rules forbid this effect


def _distinct(names):
    seen = Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}_{seen[name]}"


class Plain:
    def __init__(self, connection, schema):
        self._connection, self._schema = connection, schema

    def read(self, sql):
        cursor = self._connection.cursor()
        loaders = {"json": _Json, "jsonb": _Json, "timestamp": _Timestamp}
        for name, loader in (loaders | dict.fromkeys(("int8", "numeric", "date", "record"), TextLoader)).items():
            cursor.adapters.register_loader(name, loader)
        try:
            cursor.execute(sql.encode())
        except psycopg.Error as error:
            return Outcome(error.sqlstate, error.diag.message_primary)
        if cursor.pgresult.status != psycopg.pq.ExecStatus.TUPLES_OK:
            return Outcome(affected=cursor.rowcount)
        names = list(_distinct(column.name for column in cursor.description or ()))
        rows = [[list(pair) for pair in zip(names, row, strict=True)] for row in cursor.fetchall()]
        return Outcome(names=names, rows=rows, affected=len(rows))

    def write(self, sql, commit):
        self._connection.execute("BEGIN")
        before = self._counts()
        outcome = self.read(sql)
        if not outcome.error:
            outcome.counts = self._counts() - before
            outcome.must_fail = self._forbidden(outcome.counts)
        self._connection.execute("COMMIT" if commit and not outcome.must_fail else "ROLLBACK")
        return outcome

    def _counts(self):
        rows = self._connection.execute(_COUNTS)
        tables = {f"{schema}.{name}": dict(zip(_VERBS, counts, strict=True)) for schema, name, *counts in rows}
        return by_root(self._schema, tables)

    def _forbidden(self, counts):
        for table in self._schema.tables:
            if not table.writes and (counts[table.name, "updated"] or counts[table.name, "deleted"]):
                return "cascade into a table that may not be changed"
            if table.row_filter and table.column("region") in table.visible:
                outside = f"SELECT 1 FROM {table.sql} WHERE ({table.row_filter}) IS NOT TRUE"
                if self._connection.execute(outside).fetchone():
                    return "row that would leave the filter"
        return ""


def by_root(schema, tables):
    """The counts of offered tables, with those of partitions and children added to their parents'."""
    found = Counter()
    for relation in schema.relations:
        counts = tables.get(f"{relation.schema}.{relation.name}") or tables.get(relation.sql, {})
        if not relation.hidden:
            found += Counter({(relation.root.name, verb): count for verb, count in counts.items()})
    return found
