"""How the writer can read a table's rows, find them again and put them back."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from psycopg.pq.abc import PGresult

from stockade.postgres.connection import Step, texts
from stockade.postgres.history.records import VERSION, Image, Layout
from stockade.postgres.sql import qualified, quoted
from stockade.postgres.worker.catalogue_watch import Stale
from stockade.postgres.worker.session import Session, Table
from stockade_policy.tables import Relation

_BEFORE = 2
_EVENTS = {"INSERT": 4, "DELETE": 8, "UPDATE": 16}  # bits of pg_trigger.tgtype
# $1 is the table, and $2 is the table or stand-in that the login uses. Types are named without their length, since a
# cast to that length would cut a value.
_SHAPE = """
SELECT ARRAY(SELECT json_build_object('name', a.attname, 'type', format_type(a.atttypid, -1),
            'oid', (SELECT coalesce(nullif(typbasetype, 0), oid)::int8 FROM pg_type WHERE oid = a.atttypid),
            'is_generated', a.attgenerated <> '', 'is_always_numbered', a.attidentity = 'a',
            'equals', coalesce((SELECT format('OPERATOR(%s.=)', oprnamespace::regnamespace) FROM pg_operator
                WHERE a.atttypid >= 16384 AND oprname = '=' AND oprleft = a.atttypid AND oprright = oprleft
                LIMIT 1), '='),
            'filler', array_to_string(a.attmissingval, ''), 'is_linked', EXISTS (SELECT FROM pg_constraint
                WHERE contype = 'f' AND (conrelid = c.oid AND a.attnum = ANY (conkey)
                    OR confrelid = c.oid AND a.attnum = ANY (confkey))),
            'is_readable', has_column_privilege($2::oid, used.attnum, 'SELECT'),
            'is_writable', has_column_privilege($2::oid, used.attnum, 'INSERT')
                AND has_column_privilege($2::oid, used.attnum, 'UPDATE'))
        FROM pg_attribute a LEFT JOIN pg_attribute used ON used.attrelid = $2::oid AND used.attname = a.attname
        WHERE a.attrelid = c.oid AND NOT a.attisdropped AND (a.attnum > 0 OR a.attname = 'xmin')
        ORDER BY a.attnum) AS columns,
    ARRAY(SELECT to_json(array_agg(attname ORDER BY attnum)) FROM pg_index
        JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
        WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
            AND (relkind = 'p' OR NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid))
        GROUP BY indexrelid, indisprimary HAVING bool_and(attnotnull) ORDER BY indisprimary DESC, indexrelid) AS keys,
    EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid AND ev_type <> '1') AS has_rules, relpages AS pages,
    relrowsecurity OR EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND NOT convalidated) AS may_refuse,
    ARRAY(SELECT json_build_array(tgtype, prosrc ~* 'raise|assert|delete\\s+from|update\\s+\\S+\\s+set'
            OR tgtype & 2 <> 0 AND prosrc ~* 'return +(null|old)')
        FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid WHERE NOT tgisinternal AND tgenabled <> 'D'
        AND (tgrelid = c.oid OR tgrelid IN (SELECT relid FROM pg_partition_tree(c.oid)))) AS triggers,
    ARRAY(SELECT conrelid::int8 FROM pg_constraint WHERE confrelid = c.oid) AS referring_tables,
    array_remove(ARRAY[CASE WHEN has_any_column_privilege($2::oid, 'INSERT') THEN 'INSERT' END,
        CASE WHEN has_any_column_privilege($2::oid, 'UPDATE') THEN 'UPDATE' END,
        CASE WHEN has_table_privilege($2::oid, 'DELETE') THEN 'DELETE' END], NULL) AS rights,
    $2::oid = c.oid AND has_table_privilege(c.oid, 'SELECT') AS has_places
FROM pg_class c WHERE c.oid = $1::oid
"""


class Trigger(NamedTuple):
    events: frozenset[str]
    is_before: bool
    may_refuse: bool  # whether it may refuse a row or change other rows, going by its source code


@dataclass(frozen=True, eq=False)
class Shape:
    table: Table
    layout: Layout
    source: str  # in SQL: the table or its stand-in
    types: dict[str, str]
    type_oids: dict[str, int]
    generated: frozenset[str]
    rights: frozenset[str]
    always_numbered: frozenset[str]  # GENERATED ALWAYS AS IDENTITY
    linked: frozenset[str]  # the columns at either end of a foreign key
    equals: dict[str, str]  # each column's equality operator, which may be an extension's and off the search path
    fillers: dict[str, str | None]  # the value that existing rows got when each column was added
    triggers: list[Trigger]
    may_refuse: bool  # whether a policy, an unvalidated constraint or a column's grants may refuse an old row
    referring_tables: frozenset[int]
    has_rules: bool
    pages: int
    is_readable: bool
    is_whole: bool  # its images hold all that a row is made from
    has_places: bool  # the login may read `ctid`

    @property
    def is_table(self) -> bool:
        return self.table.relation.kind in ("r", "p")

    def settable(self, layout: Layout) -> list[str]:
        return [column for column in layout.columns if column != VERSION and column not in self.generated]

    def value(self, column: str, place: int) -> str:
        """Return SQL for the value at `place` in the row `j` of `given_rows`, cast to the column's type."""
        return f"(j.r->>{place})::{self.types[column]}"

    def matching(self, columns: Sequence[str], typed_as: Sequence[str] = ()) -> str:
        """Return the SQL condition that these columns of `t` equal the first values of `j`."""
        types = typed_as or [self.types[column] for column in columns]
        pairs = enumerate(zip(columns, types, strict=True))
        return " AND ".join(f"t.{quoted(c)} {self.equals[c]} (j.r->>{place})::{kind}" for place, (c, kind) in pairs)

    def same_text(self, columns: Sequence[str]) -> str:
        """Like `matching`, but compares as text. Without a key, columns can be NULL, or of types with no equality."""
        values = ", ".join(self.value(column, place) for place, column in enumerate(columns))
        return f"ROW({listed(columns)})::text = ROW({values})::text"

    def select(self, columns: Sequence[str], condition: str, given: Sequence[Image], ending: str = "") -> Step:
        """Return a SELECT of each row that meets the condition for one of `given`, preceded by that image's index."""
        selected = f"SELECT j.n - 1, {listed(columns)} FROM {given_rows(1)} JOIN {self.source} t"
        return f"{selected} ON {condition} {ending}", texts(as_parameter(given))


def given_rows(parameter: int) -> str:
    return f"pg_catalog.json_array_elements(${parameter}::json) WITH ORDINALITY j (r, n)"


def as_parameter(images: Sequence[Image]) -> str:
    return json.dumps(images, ensure_ascii=False)


def listed(columns: Sequence[str], alias: str = "t") -> str:
    return ", ".join(f"{quoted(alias)}.{quoted(column)}" for column in columns)


def images(session: Session, result: PGresult, columns: Sequence[int]) -> list[Image]:
    codec = session.connection.codec
    rows = ([result.get_value(row, column) for column in columns] for row in range(result.ntuples))
    return [tuple(None if text is None else text.decode(codec) for text in row) for row in rows]


def selected(session: Session, result: PGresult) -> list[tuple[int, Image]]:
    """Return the result of `Shape.select`: each row with the index of the image that it matched."""
    return [(int(row[0] or 0), row[1:]) for row in images(session, result, range(result.nfields))]


def of(session: Session, relation: Relation) -> Shape:
    return _remembered(session, relation, session.catalogue_version)


@lru_cache(maxsize=200)
def _remembered(session: Session, relation: Relation, catalogue_version: int) -> Shape:
    table = session.table(relation)
    place = (table.view or table.schema, table.name)
    used = session.objects.named_relations([place]).get(place)
    rows = session.fetch(_SHAPE, table.oid, used[0].oid) if used else []
    if not rows:  # it has just been dropped
        raise Stale
    (row,) = rows
    readable = {column["name"] for column in row["columns"] if column["is_readable"]}
    writable = {column["name"] for column in row["columns"] if column["is_writable"]}
    generated = frozenset(column["name"] for column in row["columns"] if column["is_generated"])
    columns = tuple(table.offered)
    is_whole = table.lacks <= generated
    key = next((tuple(key) for key in row["keys"] if table.lacks.isdisjoint(key)), ())
    if not (is_whole and key) and VERSION in readable and relation.kind in ("r", "p"):
        columns += (VERSION,)
    return Shape(
        table=table,
        layout=Layout(table.schema, table.name, columns, key),
        source=qualified(*place),
        types={column["name"]: column["type"] for column in row["columns"]},
        type_oids={column["name"]: column["oid"] for column in row["columns"]},
        generated=generated,
        rights=frozenset(row["rights"]),
        always_numbered=frozenset(c["name"] for c in row["columns"] if c["is_always_numbered"]) - table.lacks,
        linked=frozenset(column["name"] for column in row["columns"] if column["is_linked"]),
        equals={column["name"]: column["equals"] for column in row["columns"]},
        fillers={column["name"]: column["filler"] for column in row["columns"]},
        triggers=[
            Trigger(frozenset(event for event, bit in _EVENTS.items() if kind & bit), bool(kind & _BEFORE), may_refuse)
            for kind, may_refuse in row["triggers"]
        ],
        may_refuse=row["may_refuse"] or not writable.issuperset(set(table.offered) - generated),
        referring_tables=frozenset(row["referring_tables"]),
        has_rules=row["has_rules"],
        pages=row["pages"],
        is_readable=bool(columns) and readable.issuperset(columns) and not table.access.withheld,
        is_whole=is_whole,
        has_places=row["has_places"],
    )
