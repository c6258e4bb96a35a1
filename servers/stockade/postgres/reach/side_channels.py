"""Where a hidden column shows without being read: in the order of an index, a partition, or a failing check."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stockade.postgres.mark import Ask
from stockade.postgres.sql import oid_array
from stockade_policy import tables
from stockade_policy.tables import Relation, TableAccess

# The names of a table's columns, by their numbers and by a stored expression. Its attribute 0 is the whole row.
COLUMNS_IN = r"""ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = {table} AND attnum > 0 AND NOT attisdropped
    AND (attnum = ANY ({numbers}) OR {tree}::text ~ (' :varattno (0|' || attnum || ') ')))"""
_KEY_NUMBERS = "(indkey::int2[])[0:indnkeyatts - 1]"
_INDEXES = f"""
SELECT indrelid::int8 AS oid, relname AS name, indpred IS NOT NULL AS is_partial,
    {COLUMNS_IN.format(table="indrelid", numbers=_KEY_NUMBERS, tree="indexprs")} AS keys,
    {COLUMNS_IN.format(table="indrelid", numbers="indkey", tree="indexprs")} AS columns
FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = ANY ($1::oid[])
"""
_CHECKS = f"""
SELECT conrelid::int8 AS oid, {COLUMNS_IN.format(table="conrelid", numbers="conkey", tree="conbin")} AS columns
FROM pg_constraint WHERE contype = 'c' AND conrelid = ANY ($1::oid[])
"""
_PARTITION_KEYS = f"""
SELECT partrelid::int8 AS oid, {COLUMNS_IN.format(table="partrelid", numbers="partattrs", tree="partexprs")} AS columns
FROM pg_partitioned_table WHERE partrelid = ANY ($1::oid[])
"""


@dataclass
class SideChannels:
    """Each is by table, and covers its partitions and children."""

    ranking_indexes: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    checked_with_hidden: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))  # visible columns
    split_by_hidden: set[int] = field(default_factory=set)


def find(ask: Ask, relations: Sequence[Relation], access: Mapping[int, TableAccess]) -> SideChannels:
    found = SideChannels()
    below = tables.descendants(relations)
    heads = defaultdict(list)  # for each table, those with hidden columns that show its rows
    for relation in relations:
        if access[relation.oid].hidden:
            for oid in (relation.oid, *below(relation.oid)):
                heads[oid].append(relation)
    if not heads:
        return found
    for index in ask(_INDEXES, oid_array(heads)):
        for table in heads[index["oid"]]:
            rules = access[table.oid]
            # The planner needs a reason to scan it: a visible column, its predicate, or a condition that is not ours.
            is_usable = rules.visible(index["columns"]) or index["is_partial"] or rules.row_filter or table.secured
            if is_usable and rules.hidden.intersection(index["keys"]):
                found.ranking_indexes[table.oid].add(index["name"])
    for relation in relations:  # a parent may lack the hidden column, and still gives its children's rows
        for child in below(relation.oid) & found.ranking_indexes.keys():
            found.ranking_indexes[relation.oid] |= found.ranking_indexes[child]
    for check in ask(_CHECKS, oid_array(heads)):
        for table in heads[check["oid"]]:
            if access[table.oid].hidden.intersection(check["columns"]):
                found.checked_with_hidden[table.oid].update(access[table.oid].visible(check["columns"]))
    for key in ask(_PARTITION_KEYS, oid_array(heads)):
        found.split_by_hidden.update(
            t.oid for t in heads[key["oid"]] if access[t.oid].hidden.intersection(key["columns"])
        )
    return found
