"""What a database's table, column and row rules mean for each relation. Pure: the caller reads the catalogue."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache

from msgspec import Struct

from stockade_policy.model import Database
from stockade_policy.scalars import BadValue

_PART = r'"(?:[^"]|"")+"|[^."]+'


class Relation(Struct, frozen=True):
    oid: int
    schema: str
    name: str
    columns: tuple[str, ...]
    parents: tuple[int, ...] = ()  # by inheritance or partitioning
    reads: tuple[int, ...] = ()  # what a view selects from
    calls: tuple[tuple[str, str], ...] = ()  # a view's functions that run with another's rights
    secured: bool = False  # by row-level security, which a view's owner would escape

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


class TableAccess(Struct, frozen=True):
    withheld: str = ""  # the rule that keeps all of it back
    hidden: frozenset[str] = frozenset()
    row_filter: str = ""

    @property
    def narrowed(self) -> bool:
        return bool(self.hidden or self.row_filter)


@cache
def parts(pattern: str, count: int) -> tuple[str, ...]:
    """`count` parts, or one fewer if the schema is left out."""
    found = tuple(re.findall(_PART, pattern))
    if ".".join(found) != pattern or len(found) not in (count - 1, count):
        example = "public.users.email" if count == 3 else "public.users"
        raise BadValue(f"'{pattern}' is not a name of {count} parts", f"Write it like {example}; * matches any part.")
    return found


def matches(pattern: str, *names: str, schema: str = "public") -> bool:
    """`schema` stands in for one that is left out. Case counts only in quotes."""
    wanted = (schema, *parts(pattern, len(names)))[-len(names) :]
    return all(
        part[1:-1].replace('""', '"') == name if part[0] == '"' else fnmatchcase(name.lower(), part.lower())
        for part, name in zip(wanted, names, strict=True)
    )


def _hiding(patterns: Iterable[str], *names: str) -> list[str]:
    return [pattern for pattern in patterns if matches(pattern, *names, schema="*")]


def has_rules(database: Database) -> bool:
    return database.tables is not None or bool(database.hide_tables or database.hide_columns or database.row_filters)


def writable(database: Database, relation: Relation) -> bool:
    patterns = database.writes.tables if database.writes else ()
    return any(matches(pattern, relation.schema, relation.name) for pattern in patterns)


def standings(database: Database, relations: Sequence[Relation]) -> dict[int, TableAccess]:
    """Raises `BadValue` for a hide rule or a filter that matches nothing: a misspelt one would hide nothing."""
    unused = {*database.hide_tables, *database.hide_columns, *database.row_filters}
    own: dict[int, TableAccess] = {}
    for relation in relations:
        where = relation.schema, relation.name
        whole, filters = _hiding(database.hide_tables, *where), _hiding(database.row_filters, *where)
        columns = {column: _hiding(database.hide_columns, *where, column) for column in relation.columns}
        unused.difference_update(whole, filters, *columns.values())
        unlisted = [
            call for call in relation.calls if not any(matches(pattern, *call) for pattern in database.functions)
        ]
        reasons = [f"hide_tables[{pattern}]" for pattern in whole]
        reasons += [f"functions[{'.'.join(call)}]" for call in unlisted if has_rules(database)]
        reasons += ["row_filters with row-level security"] * bool(filters and relation.secured)
        own[relation.oid] = TableAccess(
            next(iter(reasons), ""),
            frozenset(column for column, patterns in columns.items() if patterns),
            " AND ".join(f"({database.row_filters[pattern]}\n)" for pattern in filters),
        )
    if unused:
        raise BadValue(f"the rule '{min(unused)}' matches nothing in the database", "Mend its spelling, or remove it.")
    found = own | _side_doors(relations, own)
    for relation in relations if database.tables is not None else ():
        if not any(matches(pattern, relation.schema, relation.name) for pattern in database.tables or ()):
            found[relation.oid] = TableAccess(found[relation.oid].withheld or "tables")
    return found


def _side_doors(relations: Sequence[Relation], own: Mapping[int, TableAccess]) -> dict[int, TableAccess]:
    """Parents, partitions and views show the same rows under another name."""
    by_oid = {relation.oid: relation for relation in relations}
    parents, children, readers = (defaultdict[int, list[int]](list) for _ in range(3))
    for relation in relations:
        parents[relation.oid] += relation.parents
        for parent in relation.parents:
            children[parent].append(relation.oid)
        for source in relation.reads:
            readers[source].append(relation.oid)
    closed: dict[int, TableAccess] = {}
    for oid, rules in own.items():
        if rules.withheld or rules.narrowed:
            door = TableAccess(
                f"{rules.withheld or ('row_filters' if rules.row_filter else 'hide_columns')} of {by_oid[oid]}"
            )
            family = (_reach([oid], parents) | _reach([oid], children)) & own.keys()
            for other in family:
                same_rows = not rules.withheld and rules.row_filter in ("", own[other].row_filter)
                if not (same_rows and rules.hidden.intersection(by_oid[other].columns) <= own[other].hidden):
                    closed[other] = door
            closed |= dict.fromkeys(_reach([oid, *family], readers), door)
    return {oid: door for oid, door in closed.items() if not own[oid].withheld}


def _reach(starts: Iterable[int], edges: Mapping[int, list[int]]) -> set[int]:
    found: set[int] = set()
    waiting = list(starts)
    while waiting:
        new = set(edges.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found
