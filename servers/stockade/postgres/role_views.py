"""The views that `stockade role` has made. Each is a stand-in: it is offered in place of a table with a row filter."""

import re
from collections import defaultdict
from typing import Any

from stockade.postgres.mark import Fetch
from stockade.postgres.reach.objects import Objects
from stockade.postgres.sql import IDENTIFIER, oid_array, unquoted
from stockade_policy.tables import Relation, TableAccess

VIEWS_OF = "Stockade's views of the schema "  # the comment on a schema of stand-ins

_VIEWS = """
SELECT c.oid::int8, d.description AS schema_comment, ev_action::text AS tree,
    CASE WHEN 'security_barrier=true' = ANY (c.reloptions) THEN obj_description(c.oid, 'pg_class') END AS seal
FROM pg_namespace n JOIN pg_description d ON objoid = n.oid AND classoid = 'pg_namespace'::regclass
    JOIN pg_class c ON c.relnamespace = n.oid AND c.relkind = 'v' JOIN pg_rewrite ON ev_class = c.oid AND ev_type = '1'
WHERE starts_with(d.description, $1)
"""
_USED_COLUMNS = """
SELECT ev_class::int8 AS view, attrelid::int8 AS table, attnum AS number, attname AS name
FROM pg_rewrite w JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = w.oid
    AND refclassid = 'pg_class'::regclass JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
WHERE ev_class = ANY ($1::oid[]) AND attnum > 0
"""
# A view's stored tree keeps the names that each table's columns had when the view was made.
_WORD = r"(?:\\.|[^\s(){}\\])+"
_NAMES_THEN = re.compile(rf":colnames \(({_WORD}(?: {_WORD})*)\)\}} :rtekind 0 :relid (\d+)", re.DOTALL)


def seal(access: TableAccess) -> str:
    """Return the comment for a stand-in, which records the row filter that the view was made for."""
    return f"Made by stockade role. Rows: {access.row_filter or 'all'}"


class RoleViews:
    def __init__(self, fetch: Fetch, objects: Objects, relations: dict[int, Relation]) -> None:
        rows = [row for row in fetch(_VIEWS, VIEWS_OF) if row["oid"] in relations]
        self.schemas: dict[int, str] = {row["oid"]: row["schema_comment"].removeprefix(VIEWS_OF) for row in rows}
        self.seals: dict[int, str | None] = {row["oid"]: row["seal"] for row in rows}
        self.stand_ins: dict[int, Relation] = {}  # from the view's oid to its table
        self.outdated: set[int] = set()  # views in which a migration has changed what a name means
        objects.load_views(self.schemas)
        used = defaultdict(list)
        if rows:
            for column in fetch(_USED_COLUMNS, oid_array(self.schemas)):
                used[column["view"]].append(column)
        for row in rows:
            oid = row["oid"]
            in_filter = set(map(unquoted, re.findall(IDENTIFIER, row["seal"] or "")))
            for table in objects.view(oid).reads:
                if (table.schema, table.name) == (self.schemas[oid], relations[oid].name):
                    self.stand_ins[oid] = table
                elif table.name not in in_filter or self._has_moved(objects, table, in_filter):
                    self.outdated.add(oid)
            if _has_renamed_column(row["tree"], used[oid]):
                self.outdated.add(oid)
        self.orphans = self.schemas.keys() - self.stand_ins.keys()  # stand-ins whose tables were renamed
        called = objects.functions([function for oid in self.schemas for function in objects.view(oid).functions])
        self.run_code = not all(function.compiled for function in called)

    def _has_moved(self, objects: Objects, table: Relation, in_filter: set[str]) -> bool:
        """Return whether the table has moved to another schema, so that the filter's name for it means another."""
        if table.schema in in_filter:
            return False
        found = objects.named_relations([(schema, table.name) for schema in ("", *sorted(in_filter))])
        return any(self.schemas.get(each[0].oid, each[0].schema) != table.schema for each in found.values())


def _has_renamed_column(tree: str, used: list[Any]) -> bool:
    then = {}
    for names, table in _NAMES_THEN.findall(tree):
        for number, name in enumerate(re.findall(_WORD, names, re.DOTALL), 1):
            then[int(table), number] = re.sub(r"\\(.)", r"\1", name[1:-1], flags=re.DOTALL)
    return any(then.get((column["table"], column["number"])) != column["name"] for column in used)
