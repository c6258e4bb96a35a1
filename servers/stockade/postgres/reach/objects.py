"""Looks up relations and functions in the catalogue, each once."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from stockade.postgres.mark import Fetch
from stockade.postgres.sql import oid_array
from stockade.postgres.syntax import Name
from stockade_policy.tables import Relation

Call = tuple[str, str, int]  # the schema, which may be empty, the name and the number of arguments
Path = tuple[str, ...] | None  # where names are found. None is the session's own search path.

ANY_SCHEMA: Path = ("$user",)  # matches every schema, since the user is not known

_WHOLE_ROW = 7  # a stored tree adds this to the number of each column that it reads

USER_RELATION = (
    """c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'"""
)
# A parent's key is not unique among the rows of the tables that inherit from it.
_PRIMARY_KEY = """ARRAY(SELECT attname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid
    AND attnum = ANY (conkey) WHERE conrelid = c.oid AND contype = 'p' AND (c.relkind = 'p' OR NOT c.relhassubclass)
    ORDER BY array_position(conkey, attnum))"""
_RELATION = f"""c.oid::int8, n.nspname AS schema, c.relname AS name, c.relkind AS kind,
    ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
        AS columns,
    ARRAY(SELECT inhparent::int8 FROM pg_inherits WHERE inhrelid = c.oid) AS parents, c.relispartition AS is_partition,
    {_PRIMARY_KEY} AS key, c.relrowsecurity AS secured, row_security_active(c.oid) AS secured_for_login,
    has_table_privilege(c.oid, 'SELECT') AS is_granted"""
_RELATIONS = (
    f"SELECT {_RELATION} FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE {{}} ORDER BY 2, 3"
)
# `a` is a JSON list. It begins with the schema and the name, and ends with the path.
_ON_PATH = """CASE WHEN a->>0 <> '' THEN n.nspname = a->>0 WHEN a->>-1 IS NULL THEN {}
    ELSE n.nspname = 'pg_catalog' OR (a->-1)::jsonb ?| ARRAY[n.nspname::text, '$user'] END"""
_NAMED_RELATIONS = f"""
SELECT a AS asked, {_RELATION}
FROM json_array_elements($1::json) a JOIN pg_class c ON c.relname = (a->>1)::name
    JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE {_ON_PATH.format("pg_table_is_visible(c.oid)")}
"""
_COMPILED = "(p.prolang IN (12, 13) OR p.oid < 16384)"
_FUNCTION = f"""p.oid::int8, n.nspname AS schema, p.proname AS name, p.provolatile AS volatility,
    p.prosecdef AS definer, p.prokind = 'a' OR p.proretset AS reshapes, {_COMPILED} AS compiled,
    CASE WHEN p.prolang IN (12, 13) THEN p.prosrc ELSE '' END AS symbol,
    CASE WHEN NOT {_COMPILED} THEN pg_get_functiondef(p.oid) ELSE '' END AS definition,
    NOT {_COMPILED} AND EXISTS (SELECT FROM pg_depend
        WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e') AS of_extension,
    CASE WHEN p.oid < 16384 THEN '{{}}' ELSE ARRAY(SELECT refobjid::int8 FROM pg_depend
        WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND refclassid = 'pg_proc'::regclass) END AS parts,
    CASE WHEN p.oid < 16384 THEN '{{}}' ELSE ARRAY(SELECT typname FROM pg_type
        WHERE oid = ANY (coalesce(p.proallargtypes, p.proargtypes::oid[]) || p.prorettype)) END AS types,
    NOT {_COMPILED} AND EXISTS (SELECT FROM pg_type
        WHERE oid = ANY (p.proargtypes::oid[]) AND typcategory NOT IN ('B', 'D', 'E', 'N', 'T') AND typname <> 'uuid')
        AS takes_text,
    EXISTS (SELECT FROM pg_type WHERE oid = p.proargtypes[0] AND (typcategory IN ('C', 'P') OR p.provariadic <> 0))
        AS takes_row"""
_FUNCTIONS = f"""
SELECT {_FUNCTION} FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace WHERE p.oid = ANY ($1::oid[])
"""
_NAMED_FUNCTIONS = f"""
SELECT a AS asked, {_FUNCTION}
FROM json_array_elements($1::json) a JOIN pg_proc p ON p.proname = (a->>1)::name
    JOIN pg_namespace n ON n.oid = p.pronamespace
WHERE {_ON_PATH.format("n.nspname = ANY (current_schemas(true))")}
    AND (p.prokind IN ('a', 'p')  -- their calls do not list all their arguments
        OR (a->>2)::int >= p.pronargs - p.pronargdefaults AND ((a->>2)::int <= p.pronargs OR p.provariadic <> 0))
    AND NOT 'internal'::regtype = ANY (p.proargtypes::oid[])
"""
# The functions that a stored expression calls. pg_depend would leave out the built-in ones.
CALLS_IN = r"""ARRAY(SELECT DISTINCT m[1]::int8
    FROM regexp_matches({}::text, ' :(?:funcid|opfuncid|aggfnoid|winfnoid) (\d+)', 'g') m)"""
# In a view's tree, each table is followed by the columns on which the database checks the owner's rights.
_VIEWS = rf"""
SELECT ev_class::int8 AS oid, {CALLS_IN.format("ev_action")} AS functions,
    ARRAY(SELECT json_build_array(m[1]::int8, string_to_array(trim(m[2]), ' ')::int[])
        FROM regexp_matches(ev_action::text, ' :relid (\d+)| :selectedCols \(b([ \d]*)\)', 'g') m) AS reads,
    ARRAY(SELECT typname FROM pg_depend JOIN pg_type t ON t.oid = refobjid
        WHERE classid = 'pg_rewrite'::regclass AND objid = w.oid AND refclassid = 'pg_type'::regclass) AS types
FROM pg_rewrite w WHERE ev_class = ANY ($1::oid[]) AND ev_type = '1'
"""
_NUMBERED_COLUMNS = """
SELECT attrelid::int8 AS oid, attnum AS number, attname AS name FROM pg_attribute
WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped
"""
_WRAPPER = """
SELECT fdwhandler::int8 AS oid FROM pg_foreign_table JOIN pg_foreign_server s ON s.oid = ftserver
    JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw WHERE ftrelid = $1
"""
_IN_SCHEMA = """
SELECT c.oid::int8 FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE n.nspname = $1::name AND c.relkind IN ('r', 'p', 'v', 'm') AND has_table_privilege(c.oid, 'SELECT')
"""
_SETTING = "SELECT FROM pg_settings WHERE lower(name) = lower($1)"
# Finds the functions that run without being named. An operator with a name of its own runs only where that name occurs.
# The others may run wherever their types occur, even inside other types.
_HOOKS = f"""
WITH RECURSIVE hooks (function, operator, types) AS (
    SELECT oprcode::oid, oprname, CASE WHEN EXISTS (SELECT FROM pg_operator b WHERE b.oprname = o.oprname
        AND b.oid < 16384) THEN ARRAY[oprleft, oprright] END FROM pg_operator o WHERE oid >= 16384
    UNION ALL SELECT castfunc, '', ARRAY[castsource, casttarget] FROM pg_cast WHERE oid >= 16384
    UNION ALL SELECT unnest({CALLS_IN.format("conbin")})::oid, '', ARRAY[contypid] FROM pg_constraint
        WHERE contypid >= 16384
), doubtful AS (
    SELECT hooks.* FROM hooks JOIN pg_proc p ON p.oid = function
    WHERE provolatile = 'v' OR (provolatile = 's' AND p.oid >= 16384) OR NOT {_COMPILED}
), holders (held, holder) AS (
    SELECT DISTINCT type, type FROM doubtful, unnest(types) type WHERE type >= 16384
    UNION SELECT held, coalesce(c.reltype, objid) FROM holders
        JOIN pg_depend ON refclassid = 'pg_type'::regclass AND refobjid = holder
            AND classid IN ('pg_type'::regclass, 'pg_class'::regclass)
        LEFT JOIN pg_class c ON classid = 'pg_class'::regclass AND c.oid = objid)
SELECT DISTINCT function::int8, operator,
    ARRAY(SELECT typname FROM holders JOIN pg_type t ON t.oid = holder WHERE held = ANY (types)) AS types
FROM doubtful
"""


class Function(Struct, frozen=True):
    oid: int
    schema: str
    name: str
    volatility: str  # i, s or v
    definer: bool
    reshapes: bool  # it makes one row of many, or many of one
    compiled: bool  # built in, or written in C
    symbol: str  # its name in C
    definition: str  # unless it is compiled
    of_extension: bool
    parts: tuple[int, ...]  # the functions that an aggregate is made of, or that a default calls
    types: tuple[str, ...]  # of its arguments and its result
    takes_text: bool  # whether a caller could pass it SQL
    takes_row: bool

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


class Hook(Struct, frozen=True):
    """A function that runs without being named: for an operator, a cast or a domain's check."""

    function: int
    operator: str
    types: frozenset[str]  # if there are any, it runs only where one of them occurs


class View(NamedTuple):
    reads: dict[Relation, frozenset[str]]  # with the columns
    functions: list[int]
    types: list[str]


class Objects:
    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._relations: dict[int, Relation] = {}
        self._functions: dict[int, Function] = {}
        self._views: dict[int, View] = {}
        self._named_relations: dict[tuple[Name, Path], list[Relation]] = {}
        self._named_functions: dict[tuple[Call, Path], list[Function]] = {}

    @property
    def size(self) -> int:
        return len(self._named_relations) + len(self._named_functions)

    def _keep(self, rows: list[Any]) -> list[Relation]:
        found = msgspec.convert(rows, list[Relation])
        self._relations |= {relation.oid: relation for relation in found}
        return found

    def user_relations(self) -> list[Relation]:
        return self._keep(self._fetch(_RELATIONS.format(USER_RELATION)))

    def relations(self, oids: Collection[int]) -> list[Relation]:
        if new := [oid for oid in oids if oid not in self._relations]:
            self._keep(self._fetch(_RELATIONS.format("c.oid = ANY ($1::oid[])"), oid_array(new)))
        return [self._relations[oid] for oid in oids if oid in self._relations]

    def in_schema(self, schema: str) -> list[Relation]:
        return self.relations([row["oid"] for row in self._fetch(_IN_SCHEMA, schema)])

    def named_relations(self, names: Collection[Name], path: Path = None) -> dict[Name, list[Relation]]:
        """Return the relations that each name could mean.

        A name that matches none is left out, since the database's own error is the clearest.
        """
        known = self._named_relations
        if new := [(*name, path) for name in names if (name, path) not in known]:
            rows = self._fetch(_NAMED_RELATIONS, json.dumps(new))
            for row, relation in zip(rows, self._keep(rows), strict=True):
                known.setdefault(((row["asked"][0], row["asked"][1]), path), []).append(relation)
        return {name: known[name, path] for name in names if (name, path) in known}

    def functions(self, oids: Collection[int]) -> list[Function]:
        if new := [oid for oid in oids if oid not in self._functions]:
            rows = self._fetch(_FUNCTIONS, oid_array(new))
            self._functions |= {row["oid"]: msgspec.convert(row, Function) for row in rows}
        return [self._functions[oid] for oid in oids if oid in self._functions]

    def named_functions(self, calls: Collection[Call], path: Path = None) -> list[Function]:
        """Return every overload that any of the calls could mean."""
        known = self._named_functions
        new = {call: list[Function]() for call in calls if (call, path) not in known}
        if new:
            for row in self._fetch(_NAMED_FUNCTIONS, json.dumps([(*call, path) for call in new])):
                new[tuple(row["asked"][:3])].append(msgspec.convert(row, Function))
            known |= {(call, path): found for call, found in new.items()}
        return [function for call in sorted(calls) for function in known[call, path]]

    def view(self, oid: int) -> View:
        self.load_views([oid])
        return self._views.get(oid, View({}, [], []))

    def load_views(self, oids: Iterable[int]) -> None:
        """Look up what these views read and call, in a few round trips for all of them."""
        new = [oid for oid in oids if oid not in self._views]
        if not new:
            return
        rows = self._fetch(_VIEWS, oid_array(new))
        numbers = {row["oid"]: _column_numbers(row) for row in rows}
        read_oids = {oid for by_table in numbers.values() for oid in by_table}
        sources = {relation.oid: relation for relation in self.relations(read_oids)}
        names: dict[int, dict[int, str]] = defaultdict(dict)
        for column in self._fetch(_NUMBERED_COLUMNS, oid_array(sources)):
            names[column["oid"]][column["number"] + _WHOLE_ROW] = column["name"]
        self.functions({function for row in rows for function in row["functions"]})
        for row in rows:
            reads = {
                sources[oid]: frozenset(name for n, name in names[oid].items() if n in used or _WHOLE_ROW in used)
                for oid, used in numbers[row["oid"]].items()
                if oid in sources
            }
            self._views[row["oid"]] = View(reads, row["functions"], row["types"])

    def view_text(self, oid: int) -> str:
        return str(self._fetch("SELECT pg_get_viewdef($1::oid) AS text", oid)[0]["text"] or "SELECT")

    def wrapper(self, foreign_table: int) -> list[Function]:
        return self.functions([row["oid"] for row in self._fetch(_WRAPPER, foreign_table)])

    def is_known_setting(self, name: str) -> bool:
        """Return whether the setting is PostgreSQL's or an extension's, rather than made up by an application."""
        return "." not in name or bool(self._fetch(_SETTING, name))

    @cached_property
    def reads_all_settings(self) -> bool:
        return bool(self._fetch("SELECT WHERE pg_has_role('pg_read_all_settings', 'USAGE')"))

    @cached_property
    def hooks(self) -> list[Hook]:
        return msgspec.convert(self._fetch(_HOOKS), list[Hook])


def _column_numbers(view: dict[str, Any]) -> dict[int, set[int]]:
    numbers: dict[int, set[int]] = {}
    table = 0
    for oid, columns in view["reads"]:
        table = oid or table
        numbers.setdefault(table, set()).update(columns or ())
    return {oid: used for oid, used in numbers.items() if oid not in (0, view["oid"])}
