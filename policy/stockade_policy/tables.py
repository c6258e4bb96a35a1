"""What a database's table, column and row rules mean for each relation. Pure: the caller reads the catalogue."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from msgspec import Struct

from stockade_policy.model import Database
from stockade_policy.scalars import BadValue
from stockade_policy.table_rules import parts

STATE_TABLES = ("stockade_format", "stockade_keys", "stockade_asked", "stockade_waiting")  # of `http.state`
STATE_RULE = "http.state"
_HIDING_KEYS = ("hide_tables", "hide_columns", "row_filters")


class Relation(Struct, frozen=True):
    oid: int
    schema: str
    name: str
    columns: tuple[str, ...]
    kind: str = "r"  # as in pg_class
    parents: tuple[int, ...] = ()  # by inheritance or partitioning
    is_partition: bool = False
    key: tuple[str, ...] = ()  # the primary one
    secured: bool = False  # by row-level security, which a view's owner would escape
    secured_for_login: bool = False
    is_granted: bool = False  # to the login, with all its columns

    @property
    def is_system(self) -> bool:
        return self.schema.startswith("pg_") or self.schema == "information_schema"

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


class TableAccess(Struct, frozen=True):
    withheld: str = ""  # the rule that hides the whole relation
    hidden: frozenset[str] = frozenset()
    row_filter: str = ""

    @property
    def narrowed(self) -> bool:
        return bool(self.hidden or self.row_filter)

    @property
    def rule(self) -> str:
        """The rule that hides some or all of the relation, if there is one."""
        if self.withheld:
            return self.withheld
        if self.row_filter:
            return "row_filters"
        return "hide_columns" if self.hidden else ""

    def keeps_back(self, columns: Iterable[str]) -> bool:
        """Whether reading these columns in all rows would show anything hidden."""
        return bool(self.withheld or self.row_filter) or not self.hidden.isdisjoint(columns)

    def visible(self, columns: Iterable[str]) -> list[str]:
        return [column for column in columns if column not in self.hidden]


Matched = dict[str, list[int]]  # from a hide rule or filter, such as `hide_tables[x]`, to its relations


class Ruling(NamedTuple):
    access: dict[int, TableAccess]
    matched: Matched
    stale: list[str]  # the rules that a migration has left with nothing to match


class ForeignKey(Struct, frozen=True):
    table: int
    columns: tuple[str, ...]
    referenced_table: int
    referenced_columns: tuple[str, ...]
    is_generated: bool  # whether a referenced column is generated, and so can change with any other
    on_delete: Literal["delete", "update", "nothing"]  # what becomes of the rows of `table`
    on_update: Literal["update", "nothing"]
    copies_updates: bool  # ON UPDATE CASCADE


class Change(Struct, frozen=True):
    table: int
    columns: frozenset[str] | None  # those that are set, or None if rows are deleted


def matches(pattern: str, *names: str, schema: str = "public") -> bool:
    """Whether a dotted pattern matches these names.

    `schema` is used if the pattern has none. Case counts only in quotes.
    """
    wanted = (schema, *parts(pattern, len(names)))[-len(names) :]
    return all(_part_matches(part, name) for part, name in zip(wanted, names, strict=True))


def _part_matches(part: str, name: str) -> bool:
    if part.startswith('"'):
        return part[1:-1].replace('""', '"') == name
    return fnmatchcase(name.lower(), part.lower())


def _matching_hide_patterns(patterns: Iterable[str], *names: str) -> list[str]:
    return [pattern for pattern in patterns if matches(pattern, *names, schema="*")]


def _is_ordinary_table_in(patterns: Iterable[str], relation: Relation) -> bool:
    is_reserved = relation.is_system or relation.name in STATE_TABLES
    return not is_reserved and any(matches(pattern, relation.schema, relation.name) for pattern in patterns)


def writable(database: Database, relation: Relation) -> bool:
    return _is_ordinary_table_in(database.writes.tables if database.writes else (), relation)


def may_be_affected(database: Database, relation: Relation) -> bool:
    """Whether a write's cascades and triggers may change the relation."""
    side_effects = database.writes.side_effects if database.writes else ()
    return writable(database, relation) or _is_ordinary_table_in(side_effects, relation)


def is_listed(database: Database, relation: Relation) -> bool:
    patterns = database.tables
    return patterns is None or any(matches(pattern, relation.schema, relation.name) for pattern in patterns)


def _own_access(database: Database, relation: Relation, matched: Matched) -> TableAccess:
    """Return what the rules hide of this relation by its own name, and add it to `matched` under each such rule."""
    where = (relation.schema, relation.name)
    table_patterns = _matching_hide_patterns(database.hide_tables, *where)
    filters = _matching_hide_patterns(database.row_filters, *where)
    columns = {column: _matching_hide_patterns(database.hide_columns, *where, column) for column in relation.columns}
    for key, patterns in zip(_HIDING_KEYS, (table_patterns, set().union(*columns.values()), filters), strict=True):
        for pattern in patterns:
            matched[f"{key}[{pattern}]"].append(relation.oid)
    withheld = ""
    if relation.name in STATE_TABLES:
        withheld = STATE_RULE
    elif table_patterns:
        withheld = f"hide_tables[{table_patterns[0]}]"
    elif filters and relation.secured:
        withheld = "row_filters with row-level security"
    hidden = frozenset(column for column, patterns in columns.items() if patterns)
    # The line break ends any comment in a filter.
    row_filter = " AND ".join(f"({database.row_filters[pattern]}\n)" for pattern in filters)
    return TableAccess(withheld, hidden, row_filter)


def ruling(database: Database, relations: Sequence[Relation], matched_before: Matched) -> Ruling:
    """What the hide rules and filters say of each relation by its own name.

    Raises `BadValue` for a rule that has never matched anything: a misspelt one would hide nothing.
    """
    patterns = {f"{key}[{pattern}]": pattern for key in _HIDING_KEYS for pattern in getattr(database, key)}
    matched: Matched = {rule: [] for rule in patterns}
    own = {relation.oid: _own_access(database, relation, matched) for relation in relations}
    stale = sorted(rule for rule, oids in matched.items() if not oids)
    for rule in stale:
        if rule not in matched_before:
            problem = f"the rule '{patterns[rule]}' matches nothing in the database"
            raise BadValue(problem, "Mend its spelling, or remove it.")
        # The rule matched before. Its table or column may have been renamed, so hide those relations entirely.
        own |= {oid: TableAccess(rule) for oid in matched_before[rule] if oid in own}
    return Ruling(own, matched, stale)


def _children(relations: Iterable[Relation]) -> dict[int, list[int]]:
    children: dict[int, list[int]] = defaultdict(list)
    for relation in relations:
        for parent in relation.parents:
            children[parent].append(relation.oid)
    return children


def descendants(relations: Iterable[Relation]) -> Callable[[int], set[int]]:
    children = _children(relations)
    return lambda oid: _reachable([oid], children)


def withheld_relatives(relations: Sequence[Relation], own: Mapping[int, TableAccess]) -> dict[int, TableAccess]:
    """Return the parents and partitions that must be hidden, since they show hidden data under another name."""
    by_oid = {relation.oid: relation for relation in relations}
    parents = {relation.oid: relation.parents for relation in relations}
    children = _children(relations)
    found: dict[int, TableAccess] = {}
    for oid, rules in own.items():
        if not rules.rule:
            continue
        withheld = TableAccess(f"{rules.rule} of {by_oid[oid]}")
        family = (_reachable([oid], parents) | _reachable([oid], children)) & own.keys()
        for other in family:
            same_rows = not rules.withheld and rules.row_filter in ("", own[other].row_filter)
            same_columns = rules.hidden.intersection(by_oid[other].columns) <= own[other].hidden
            if not (same_rows and same_columns):
                found[other] = withheld
    return {oid: withheld for oid, withheld in found.items() if not own[oid].withheld}


def cascades(
    relations: Iterable[Relation], sources: Mapping[int, Sequence[int]], keys: Sequence[ForeignKey], start: Change
) -> Iterator[Change]:
    """Yield every further change that foreign keys could cause after `start`.

    `sources` has what each view selects from.
    """
    children = _children(relations)
    seen: set[Change] = set()
    waiting = [start]
    while waiting:
        change = waiting.pop()
        under_view = _reachable([change.table], sources)
        # The same rows may be referenced through a partition. A partition has its own copy of its parent's keys.
        changed = {change.table, *under_view, *_reachable([change.table, *under_view], children)}
        for key in keys:
            if key.referenced_table not in changed:
                continue
            if change.columns is None:
                action = key.on_delete
            # A view may rename columns.
            elif under_view or key.is_generated or not change.columns.isdisjoint(key.referenced_columns):
                action = key.on_update
            else:
                continue
            following = Change(key.table, None if action == "delete" else frozenset(key.columns))
            if action != "nothing" and following not in seen:
                seen.add(following)
                waiting.append(following)
                yield following


def _reachable(starts: Iterable[int], edges: Mapping[int, Sequence[int]]) -> set[int]:
    found: set[int] = set()
    waiting = list(starts)
    while waiting:
        new = set(edges.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found
