"""Where a hidden column shows without being read: in the order of an index, a partition, or a write that fails."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from stockade.postgres.mark import Fetch
from stockade.postgres.reach.objects import Objects
from stockade.postgres.reach.walk import of_parts
from stockade.postgres.sql import Node, oid_array, parse
from stockade_policy import tables
from stockade_policy.tables import Relation, TableAccess

# The names of a table's columns, by their numbers and by a stored expression. Its attribute 0 is the whole row.
COLUMNS_IN = r"""ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = {table} AND attnum > 0 AND NOT attisdropped
    AND (attnum = ANY ({numbers}) OR {tree}::text ~ (' :varattno (0|' || attnum || ') ')))"""
_KEY_NUMBERS = "(indkey::int2[])[0:indnkeyatts - 1]"
_INDEXES = f"""
SELECT indrelid::int8 AS oid, relname AS name, indpred IS NOT NULL AS is_partial,
    {COLUMNS_IN.format(table="indrelid", numbers=_KEY_NUMBERS, tree="indexprs")} AS keys,
    {COLUMNS_IN.format(table="indrelid", numbers="indkey", tree="indexprs")} AS columns,
    {COLUMNS_IN.format(table="indrelid", numbers="'{}'", tree="indexprs")} AS computed_from,
    {COLUMNS_IN.format(table="indrelid", numbers="'{}'", tree="indpred")} AS in_predicate,
    indpred::text ~ ':boolop or ' AS has_alternatives
FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = ANY ($1::oid[])
"""
# The columns of each CHECK constraint, with those that its generated columns are computed from.
_CHECKS = f"""
SELECT conrelid::int8 AS oid, {COLUMNS_IN.format(table="conrelid", numbers="conkey", tree="conbin")}
    || ARRAY(SELECT unnest({COLUMNS_IN.format(table="adrelid", numbers="'{}'", tree="adbin")}) FROM pg_attrdef
        WHERE adrelid = conrelid AND adnum = ANY (conkey)) AS columns
FROM pg_constraint WHERE contype = 'c' AND conrelid = ANY ($1::oid[])
"""
_PARTITION_KEYS = f"""
SELECT partrelid::int8 AS oid, {COLUMNS_IN.format(table="partrelid", numbers="partattrs", tree="partexprs")} AS columns
FROM pg_partitioned_table WHERE partrelid = ANY ($1::oid[])
"""


@dataclass
class SideChannels:
    """The side channels that were found. Each field is by table, and covers the table's partitions and children."""

    indexes_on_hidden: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    checked_with_hidden: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))  # visible columns
    indexed_by_hidden: set[int] = field(default_factory=set)  # which rows an index has depends on a hidden column
    split_by_hidden: set[int] = field(default_factory=set)

    def note_check(self, table: Relation, rules: TableAccess, columns: Sequence[str]) -> None:
        if rules.hidden.intersection(columns):
            self.checked_with_hidden[table.oid].update(rules.visible(columns))


def find(
    fetch: Fetch, objects: Objects, relations: Sequence[Relation], access: Mapping[int, TableAccess]
) -> SideChannels:
    found = SideChannels()
    below = tables.descendants(relations)
    shown_in = defaultdict(
        list
    )  # for each table, the relations with hidden columns that show its rows, with their rules
    for relation in relations:
        for stored, rules in _stored_in(objects, relation, access[relation.oid]):
            for oid in (stored.oid, *below(stored.oid)):
                shown_in[oid].append((relation, rules))
    if not shown_in:
        return found
    for index in fetch(_INDEXES, oid_array(shown_in)):
        for table, rules in shown_in[index["oid"]]:
            # The planner scans an index only for a visible column, its predicate, or a condition that the model did not
            # write.
            has_own_conditions = rules.row_filter or table.secured or table.kind == "v"
            is_usable = rules.visible(index["columns"]) or index["is_partial"] or has_own_conditions
            if is_usable and rules.hidden.intersection(index["keys"]):
                found.indexes_on_hidden[table.oid].add(index["name"])
            if index["has_alternatives"] and rules.hidden.intersection(index["in_predicate"]):
                found.indexed_by_hidden.add(table.oid)
            found.note_check(table, rules, index["computed_from"])
    for relation in relations:  # a parent may lack the hidden column, and still gives its children's rows
        for child in below(relation.oid) & found.indexes_on_hidden.keys():
            found.indexes_on_hidden[relation.oid] |= found.indexes_on_hidden[child]
        rules = access[relation.oid]
        if rules.row_filter and rules.hidden:  # a write must stay within the filter
            for condition in _conjuncts(parse(f"SELECT WHERE {rules.row_filter}").body["whereClause"]):
                found.note_check(relation, rules, [each.words[-1] for each in of_parts([condition]).references])
    for check in fetch(_CHECKS, oid_array(shown_in)):
        for table, rules in shown_in[check["oid"]]:
            found.note_check(table, rules, check["columns"])
    for key in fetch(_PARTITION_KEYS, oid_array(shown_in)):
        found.split_by_hidden.update(
            each.oid for each, rules in shown_in[key["oid"]] if rules.hidden & set(key["columns"])
        )
    return found


def _stored_in(objects: Objects, relation: Relation, rules: TableAccess) -> Iterator[tuple[Relation, TableAccess]]:
    """Yield the tables that store the relation's hidden columns.

    For a table under a view, each column that the view reads and does not show by name counts as hidden.
    """
    if rules.hidden and relation.kind != "v":
        yield relation, rules
    elif rules.hidden:
        for table, columns in objects.view(relation.oid).reads.items():
            yield from _stored_in(
                objects, table, TableAccess(hidden=columns.difference(rules.visible(relation.columns)))
            )


def _conjuncts(condition: Node) -> Iterator[Node]:
    if condition.get("BoolExpr", {}).get("boolop") == "AND_EXPR":
        for part in condition["BoolExpr"]["args"]:
            yield from _conjuncts(part)
    else:
        yield condition
