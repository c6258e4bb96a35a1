"""The database's own counts of the rows that a transaction has changed, cascades and triggers included."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from psycopg.pq.abc import PGresult

from stockade.postgres.connection import Step, as_json, own
from stockade.postgres.history.records import Counts
from stockade.postgres.worker.refusals import refusal
from stockade.postgres.worker.session import Session
from stockade_policy.tables import Relation

KINDS = ("inserted", "updated", "deleted")

_LARGE_OBJECTS = (2613, 2995)  # the catalogues that hold them
# What pg_stat_xact_user_tables shows. Earlier transactions' counts linger, so only a difference tells anything.
_TABLES = f"""(SELECT pg_catalog.json_agg(t) FROM (
    SELECT oid::int8, {", ".join(f"pg_catalog.pg_stat_get_xact_tuples_{kind}(oid) AS {kind}" for kind in KINDS)}
    FROM pg_catalog.pg_class WHERE (oid >= 16384 OR oid IN {_LARGE_OBJECTS})
        AND relkind = 'r' AND relpersistence <> 't') t
    WHERE inserted + updated + deleted > 0) AS tables"""
# A TRUNCATE is not counted, and neither are sequences or other servers' rows. Each leaves a lock, though.
# Subqueries take half as long to plan as joins.
_LOCKED = """pg_catalog.array_to_json(ARRAY(SELECT (
    SELECT pg_catalog.json_build_array(c.oid::int8, relkind,
        (SELECT nspname FROM pg_catalog.pg_namespace n WHERE n.oid = relnamespace) || '.' || relname)
    FROM pg_catalog.pg_class c WHERE c.oid = relation AND relpersistence <> 't' AND mode = CASE
        WHEN relkind IN ('S', 'f') THEN 'RowExclusiveLock' WHEN relkind IN ('r', 'p') THEN 'AccessExclusiveLock' END
) FROM pg_catalog.pg_locks WHERE pid = pg_catalog.pg_backend_pid())) AS locked"""
BEFORE = own(as_json(f"SELECT {_TABLES}, pg_catalog.current_setting('track_counts')::bool AS is_counting"))
AFTER: list[Step] = [
    ("SET CONSTRAINTS ALL IMMEDIATE", ()),
    as_json(f"""SELECT {_TABLES}, {_LOCKED}, pg_catalog.txid_current() AS transaction,
        pg_catalog.current_setting('TimeZone') AS time_zone, localtimestamp::text AS now"""),
]


class Effect(NamedTuple):
    by_table: dict[Relation, Counter[str]]  # each partition on its own
    uncounted: list[Relation]  # emptied, altered, or on another server
    changes_large_objects: bool
    sequences: list[str]
    transaction: int
    time_zone: str
    now: str


def between(session: Session, before: PGresult, after: PGresult) -> Effect:
    (start,), (end,) = map(session.connection.decoded, (before, after))
    if not start["is_counting"]:
        reason = "the database does not count changed rows, so a write cannot be judged"
        raise refusal(session, "writes", reason, "The user can set track_counts = on, which is its default.")
    counted = {row["oid"]: _counter(row) for row in end["tables"] or ()}
    for row in start["tables"] or ():
        counted[row["oid"]] = counted.get(row["oid"], Counter()) - _counter(row)
    large_objects = [counted.pop(oid, None) for oid in _LARGE_OBJECTS]
    locked = list(filter(None, end["locked"]))
    changed_tables = session.objects.relations([oid for oid, changes in counted.items() if changes])
    return Effect(
        by_table={table: counted[table.oid] for table in changed_tables},
        uncounted=session.objects.relations([oid for oid, kind, _ in locked if kind != "S"]),
        changes_large_objects=any(large_objects),
        sequences=[name for _, kind, name in locked if kind == "S"],
        transaction=end["transaction"],
        time_zone=end["time_zone"],
        now=end["now"],
    )


def _counter(row: dict[str, Any]) -> Counter[str]:
    return +Counter({kind: row[kind] for kind in KINDS})  # the unary plus drops the zero counts


def lineage(session: Session, table: Relation) -> Iterator[Relation]:
    """Yield the table, and then each table that it is a partition of."""
    yield table
    if table.is_partition:
        for parent in session.objects.relations(table.parents):
            yield from lineage(session, parent)


def root_table(session: Session, table: Relation) -> Relation:
    *_, top = lineage(session, table)
    return top


def by_root_table(session: Session, effect: Effect) -> dict[Relation, Counter[str]]:
    totals: dict[Relation, Counter[str]] = defaultdict(Counter)
    for table, counts in effect.by_table.items():
        totals[root_table(session, table)] += counts
    for table, counts in totals.items():
        if table.kind == "p":  # an update that moves a row deletes it in one partition and inserts it in another
            moved = min(counts["inserted"], counts["deleted"])
            counts.update(inserted=-moved, deleted=-moved, updated=moved)
    return totals


def named(totals: dict[Relation, Counter[str]]) -> Counts:
    in_order = sorted(totals, key=str)
    return {str(table): {kind: totals[table][kind] for kind in KINDS if totals[table][kind]} for table in in_order}
