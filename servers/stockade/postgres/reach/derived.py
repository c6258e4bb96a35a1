"""The columns that the database fills from hidden data: generated ones, and those that a trigger sets."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stockade.calls.tool import Denied, Failure
from stockade.postgres import syntax
from stockade.postgres.mark import Ask
from stockade.postgres.reach import bodies
from stockade.postgres.reach.objects import CALLS_IN, Function, Objects, Path
from stockade.postgres.reach.side_channels import COLUMNS_IN
from stockade.postgres.reach.walk import Obstacle, Reach, Walk, of_parts
from stockade.postgres.sql import Node
from stockade_policy import tables
from stockade_policy.model import Database
from stockade_policy.tables import Relation, TableAccess

_GENERATED = f"""
SELECT adrelid::int8 AS oid, a.attname AS name, {CALLS_IN.format("adbin")} AS functions,
    {COLUMNS_IN.format(table="adrelid", numbers="'{}'", tree="adbin")} AS sources
FROM pg_attrdef JOIN pg_attribute a ON a.attrelid = adrelid AND a.attnum = adnum WHERE a.attgenerated <> ''
"""
_TRIGGERS = """
SELECT tgrelid::int8 AS oid, tgfoid::int8 AS function, encode(tgargs, 'hex') AS arguments,
    array_remove(ARRAY[tgoldtable, tgnewtable], NULL) AS transition_tables, tgparentid <> 0 AS is_of_parent
FROM pg_trigger WHERE NOT tgisinternal
"""
_ROWS = ("new", "old")
_OPEN = TableAccess()


@dataclass
class Derived:
    columns: dict[int, dict[str, str]] = field(default_factory=dict)  # by table, each with its cause
    readers: set[str] = field(default_factory=set)  # the triggers' functions that see hidden data, and could quote it


def find(
    ask: Ask, objects: Objects, database: Database, access: Mapping[int, TableAccess], walk: Callable[[], Walk]
) -> Derived:
    """By any number of steps."""
    finder = _Finder(objects, database, dict(access), walk)
    if not any(rules.rule for rules in access.values()):
        return finder.found
    generated = [row for row in ask(_GENERATED) if row["oid"] in access]
    triggers = [row for row in ask(_TRIGGERS) if row["oid"] in access]
    objects.functions({row["function"] for row in triggers} | {oid for row in generated for oid in row["functions"]})
    before = None
    while finder.access != before:
        before = dict(finder.access)
        for row in generated:
            finder.generated(row)
        for row in triggers:
            finder.trigger(row)
    return finder.found


class _Taint(Struct):
    """What holds hidden data inside one function."""

    fields: frozenset[str] = frozenset()  # of NEW and OLD
    transition_tables: tuple[str, ...] = ()
    variables: set[str] = set()
    counts_rows: bool = True  # a whole NEW or OLD
    is_total: bool = False  # it was called with hidden data, so any variable may


class _Finder:
    def __init__(
        self, objects: Objects, database: Database, access: dict[int, TableAccess], walk: Callable[[], Walk]
    ) -> None:
        self.access = access
        self.found = Derived()
        self._objects = objects
        self._database = database
        self._walk = walk

    def _hide(self, oid: int, column: str, cause: str) -> None:
        rules = self.access.get(oid)
        if rules and not rules.withheld and column in rules.visible(self._objects.relations([oid])[0].columns):
            self.access[oid] = replace(rules, hidden=rules.hidden | {column})
            self.found.columns.setdefault(oid, {})[column] = cause

    def _reads_hidden(self, reach: Reach) -> bool:
        return any(self.access.get(read.table.oid, _OPEN).keeps_back(read.columns) for read in reach.reads)

    def generated(self, row: dict[str, Any]) -> None:
        reach = self._walk().from_stored(of_parts([]), None, row["functions"])
        if self.access[row["oid"]].hidden.intersection(row["sources"]) or self._reads_hidden(reach):
            self._hide(row["oid"], row["name"], "it is generated from hidden data")
        for obstacle in reach.obstacles:
            self._hide(row["oid"], row["name"], f"{obstacle.reason}. {obstacle.line} would offer it")

    def trigger(self, row: dict[str, Any]) -> None:
        (table,) = self._objects.relations([row["oid"]])
        rules = self.access[table.oid]
        for function in self._objects.functions([row["function"]]):
            if any(tables.matches(each, function.schema, function.name) for each in self._database.functions):
                continue
            cause = f"a trigger fills it from hidden data. {Obstacle(function, '').line} would offer it"
            if function.name.startswith("tsvector_update_trigger"):
                column, *sources = bytes.fromhex(row["arguments"]).decode(errors="replace").split("\0")
                if rules.hidden.intersection(sources):
                    self._hide(table.oid, column, cause)
            # Within its own row, a filtered row's value stays filtered. In another table it does not.
            is_all = (rules.withheld or rules.row_filter) and not row["is_of_parent"]  # which has its own turn
            leaving = frozenset(table.columns) if is_all else rules.hidden
            for fields, is_within in ((rules.hidden, True), (leaving, False)):
                taint = _Taint(fields, tuple(row["transition_tables"]))
                for oid, column in self._filled(function, table, taint, set()):
                    if (oid == table.oid) == is_within:
                        self._hide(oid, column, cause)

    def _filled(self, function: Function, table: Relation, taint: _Taint, seen: set[int]) -> Iterator[tuple[int, str]]:
        """The columns into which a function puts hidden data."""
        if function.compiled or function.oid in seen:
            return
        seen.add(function.oid)
        body = bodies.of(function.definition)
        known = -1
        while known != len(taint.variables):  # a loop can carry a value to an earlier line
            known = len(taint.variables)
            for piece in body.pieces:
                kind, node = next(iter(piece.tree.items()))
                # To ask whether the row has changed at all, as `NEW IS DISTINCT FROM OLD` does, tells nothing.
                is_decided = self._is_tainted(list(piece.conditions), body.path, replace(taint, counts_rows=False))
                if kind in syntax.WRITES:
                    yield from self._written(node, body.path, taint, is_decided)
                elif is_decided or self._is_tainted([piece.tree], body.path, taint):
                    self.found.readers.add(function.name)
                    taint.variables.update(name[0] for name in piece.into if name and name[0] not in _ROWS)
                    yield from ((table.oid, name[1]) for name in piece.into if len(name) > 1 and name[0] == "new")
                    for called in self._called(piece.tree, body.path):
                        yield from self._filled(called, table, _Taint(is_total=True), seen)

    def _called(self, tree: Node, path: Path) -> list[Function]:
        with suppress(Denied):
            return self._objects.named_functions(of_parts([tree]).functions, path)
        return []

    def _written(self, write: Node, path: Path, taint: _Taint, is_decided: bool) -> Iterator[tuple[int, str]]:
        name = (write["relation"].get("schemaname", ""), write["relation"]["relname"])
        for target in self._objects.named_relations([name], path).get(name, ()):
            hidden = self.access.get(target.oid, _OPEN).hidden
            for column, parts in _assignments(write, target):
                if is_decided or self._is_tainted([*parts, write.get("withClause", {})], path, taint, hidden):
                    yield target.oid, column

    def _is_tainted(self, parts: list[Node], path: Path, taint: _Taint, columns: frozenset[str] = frozenset()) -> bool:
        """`columns` are the hidden ones of a table that is in sight without being named in `parts`."""
        with suppress(Denied, Failure):  # it is no expression, and fills no column
            statement = of_parts(parts)
            if taint.is_total and (statement.references or statement.parameters):
                return True
            for words in (reference.words for reference in statement.references):
                if words[0] in _ROWS:
                    is_whole = words[1:] in ((), (syntax.STAR,))
                    if (taint.fields and taint.counts_rows) if is_whole else words[1] in taint.fields:
                        return True
                elif words[0] in taint.variables or words[-1] in columns:
                    return True
            for source in statement.sources:
                if source.name[1] in taint.transition_tables and syntax.used_columns(source, taint.fields):
                    return True
            return self._reads_hidden(self._walk().from_stored(statement, path))
        return False


def _assignments(write: Node, target: Relation) -> Iterator[tuple[str, list[Node]]]:
    """Each column that an INSERT or UPDATE sets, with the parts of the statement that its value comes from."""
    select = write.get("selectStmt", {}).get("SelectStmt")
    for each in write.get("onConflictClause", write).get("targetList", ()):
        yield each["ResTarget"]["name"], [each["ResTarget"]["val"], *write.get("fromClause", ())]
    if not select:
        return
    names = [each["ResTarget"]["name"] for each in write["cols"]] if "cols" in write else target.columns
    selected = [each["ResTarget"]["val"] for each in select.get("targetList", ())]
    rows = [row["List"]["items"] for row in select.get("valuesLists", ())] or [selected]
    rest = {key: value for key, value in select.items() if key not in ("valuesLists", "targetList")}
    for row in rows:
        for number, name in enumerate(names):
            # After a star, the values no longer line up with the columns.
            spreads = next((n for n, value in enumerate(row[: number + 1]) if syntax.spreads(value)), None)
            values = row[number : number + 1] if spreads is None else row[spreads:]
            if values or "larg" in select:
                yield name, [{"SelectStmt": {**rest, "targetList": values}}]
