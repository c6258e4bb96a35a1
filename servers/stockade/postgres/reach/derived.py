"""The columns that the database fills from hidden data: generated ones, and those that a trigger sets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from stockade.postgres.mark import Fetch
from stockade.postgres.reach.objects import CALLS_IN, Objects, Path
from stockade.postgres.reach.side_channels import COLUMNS_IN
from stockade.postgres.reach.triggers import Flow, Taint
from stockade.postgres.reach.walk import Obstacle, Reach, Walk, of_parts
from stockade.postgres.syntax import Statement
from stockade_policy import tables
from stockade_policy.model import Database
from stockade_policy.tables import TableAccess

_GENERATED = f"""
SELECT adrelid::int8 AS oid, a.attname AS name, {CALLS_IN.format("adbin")} AS functions,
    {COLUMNS_IN.format(table="adrelid", numbers="'{}'", tree="adbin")} AS sources
FROM pg_attrdef JOIN pg_attribute a ON a.attrelid = adrelid AND a.attnum = adnum WHERE a.attgenerated <> ''
"""
# A WHEN clause that has a column both as it was and as it is, and no constant, only asks whether it has changed.
_TRIGGERS = """
SELECT tgrelid::int8 AS oid, tgfoid::int8 AS function, encode(tgargs, 'hex') AS arguments,
    array_remove(ARRAY[tgoldtable, tgnewtable], NULL) AS transition_tables, tgparentid <> 0 AS is_of_parent,
    tgtype & 16 <> 0 AS is_on_update,
    ARRAY(SELECT attname FROM pg_attribute WHERE tgqual IS NOT NULL AND attrelid = tgrelid AND attnum > 0
        AND tgqual::text ~ (' :varattno ' || attnum || ' ') AND (tgqual::text ~ '{CONST'
            OR (tgqual::text ~ (':varno 1 :varattno ' || attnum || ' '))
                <> (tgqual::text ~ (':varno 2 :varattno ' || attnum || ' ')))) AS decided_by
FROM pg_trigger WHERE NOT tgisinternal
"""
_FOREIGN_KEYS = """
SELECT conrelid::int8 AS oid, attname AS name FROM pg_constraint
    JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey) WHERE contype = 'f'
"""
_OPEN = TableAccess()


@dataclass
class Derived:
    columns: dict[int, dict[str, str]] = field(default_factory=dict)  # by table, each with its cause
    readers: set[str] = field(default_factory=set)  # the triggers' functions that see hidden data, and could quote it
    overwritten: set[int] = field(default_factory=set)  # the tables in which an update may set a hidden column


def find(
    fetch: Fetch, objects: Objects, database: Database, access: Mapping[int, TableAccess], walk: Callable[[], Walk]
) -> Derived:
    """Find the columns that are filled from hidden data, directly or through other such columns."""
    if not any(rules.rule for rules in access.values()):
        return Derived()
    finder = _Finder(fetch, objects, database, dict(access), walk)
    generated = [row for row in fetch(_GENERATED) if row["oid"] in access]
    triggers = [row for row in fetch(_TRIGGERS) if row["oid"] in access]
    objects.functions({row["function"] for row in triggers} | {oid for row in generated for oid in row["functions"]})
    before = None
    while finder.access != before:
        before = dict(finder.access)
        for row in generated:
            finder.generated(row)
        for row in triggers:
            finder.trigger(row)
    for row in triggers:
        if row["is_on_update"] and access[row["oid"]].hidden & finder.columns_set(row):
            finder.found.overwritten.add(row["oid"])
    return finder.found


class _Finder:
    def __init__(
        self,
        fetch: Fetch,
        objects: Objects,
        database: Database,
        access: dict[int, TableAccess],
        walk: Callable[[], Walk],
    ) -> None:
        self.access = access
        self.found = Derived()
        self._objects = objects
        self._database = database
        self._walk = walk
        self._foreign_keys = {(row["oid"], row["name"]) for row in fetch(_FOREIGN_KEYS)}

    def _hide(self, oid: int, column: str, cause: str) -> None:
        rules = self.access.get(oid)
        if rules and not rules.withheld and column in rules.visible(self._objects.relations([oid])[0].columns):
            self.access[oid] = replace(rules, hidden=rules.hidden | {column})
            self.found.columns.setdefault(oid, {})[column] = cause

    def _reads_hidden(self, reach: Reach) -> bool:
        return any(self.access.get(read.table.oid, _OPEN).keeps_back(read.columns) for read in reach.reads)

    def generated(self, row: dict[str, Any]) -> None:
        reach = self._walk().from_stored(of_parts([]), functions=row["functions"])
        if self.access[row["oid"]].hidden.intersection(row["sources"]) or self._reads_hidden(reach):
            self._hide(row["oid"], row["name"], "it is generated from hidden data")
        for obstacle in reach.obstacles:
            self._hide(row["oid"], row["name"], f"{obstacle.reason}. {obstacle.line} would offer it")

    def trigger(self, row: dict[str, Any]) -> None:
        (table,) = self._objects.relations([row["oid"]])
        rules = self.access[table.oid]
        if table.kind == "v":  # a view's trigger sees the values that are meant for the tables under it
            under = (self.access.get(each.oid, _OPEN).hidden for each in self._objects.view(table.oid).reads)
            rules = replace(rules, hidden=rules.hidden.union(*under))
        for function in self._objects.functions([row["function"]]):
            if any(tables.matches(each, function.schema, function.name) for each in self._database.functions):
                continue
            cause = f"a trigger fills it from hidden data. {Obstacle(function, '').line} would offer it"
            if function.name.startswith("tsvector_update_trigger"):
                vector, *sources = _arguments(row)
                if rules.hidden.intersection(sources):
                    self._hide(table.oid, vector, cause)
            # Within its own row, a filtered row's value stays filtered. In another table it does not.
            # A trigger that a partition inherits is followed on the parent instead.
            is_all = (rules.withheld or rules.row_filter) and not row["is_of_parent"]
            leaving = frozenset(table.columns) if is_all else rules.hidden
            flow = Flow(self._objects, self.access, self._statement_reads_hidden, table)
            is_decided = not rules.hidden.isdisjoint(row["decided_by"])
            for fields in dict.fromkeys((rules.hidden, leaving)):
                taint = Taint(fields, {"new", "old"}, tuple(row["transition_tables"]), is_decided)
                for column in flow.filled(function, taint):
                    # A foreign key to a hidden row shows no more than the application's own do.
                    is_harmless = column.is_in_own_row or (column.table, column.name) in self._foreign_keys
                    if fields == rules.hidden or not is_harmless:
                        self._hide(column.table, column.name, cause)
            if flow.sees_hidden:
                self.found.readers.add(function.name)

    def columns_set(self, row: dict[str, Any]) -> set[str]:
        """Return the columns that a trigger may set in its own table. A compiled one sets its first argument."""
        (table,) = self._objects.relations([row["oid"]])
        found = set()
        for function in self._objects.functions([row["function"]]):
            flow = Flow(self._objects, self.access, self._statement_reads_hidden, table)
            taint = Taint(frozenset(), {"new", "old"}, is_decided=True)
            found |= {column.name for column in flow.filled(function, taint) if column.table == table.oid}
            if function.compiled:
                found.update(_arguments(row)[:1])
        return found

    def _statement_reads_hidden(self, statement: Statement, path: Path) -> bool:
        return self._reads_hidden(self._walk().from_stored(statement, path))


def _arguments(trigger: dict[str, Any]) -> list[str]:
    return bytes.fromhex(trigger["arguments"]).decode(errors="replace").split("\0")
