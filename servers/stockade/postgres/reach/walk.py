"""The walk: from a statement or a view, through every view and function, to the tables and columns that it reads."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from stockade.calls.tool import Denied, Failure
from stockade.postgres import syntax
from stockade.postgres.reach import bodies, builtin
from stockade.postgres.reach.objects import ANY_SCHEMA, Function, Hook, Objects, Path
from stockade.postgres.sql import IDENTIFIER, Node, Parsed, parse, unquoted
from stockade.postgres.syntax import WRITES, Name, Statement
from stockade_policy import table_rules, tables
from stockade_policy.model import Database
from stockade_policy.scalars import escape
from stockade_policy.tables import Relation

MAX_DEPTH = 200  # of views and functions within each other

Calls = list[list[str | None]]  # the arguments of each call of a function, with None for one that is not a constant

# The database also runs these for IN, BETWEEN, LIKE, CASE, a join's USING and the like.
_IMPLIED_OPERATORS = frozenset({"=", "<>", "<", ">", "<=", ">="})


class Read(NamedTuple):
    """A read of a table that the statement does not name itself, so no rewriting can keep it off hidden columns."""

    table: Relation
    columns: frozenset[str]
    rights: Literal["login", "owner", "none"]  # whose rights the database checks
    through: str  # the view or function that the statement names
    is_in_plan: bool  # whether the statement's plan shows it, as for a view's tables and not a function's


class Obstacle(NamedTuple):
    """A function that may do more than read, or that cannot be followed."""

    function: Function  # the outermost one, which the policy would have to list
    reason: str

    @property
    def line(self) -> str:
        name = str(self.function)
        if not re.fullmatch(r"[a-z0-9_]+\.[a-z0-9_]+", name):  # without quotes, a part is a glob and ignores case
            parts = (part.replace('"', '""') for part in (self.function.schema, self.function.name))
            name = json.dumps(escape(".".join(f'"{part}"' for part in parts)))
        return f"`functions: [{name}]`"


@dataclass
class Reach:
    reads: list[Read] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)
    calls: list[Function] = field(default_factory=list)  # the functions that the statement names itself
    runs_unseen_sql: bool = False  # it runs SQL that its own plan does not show
    runs_text: bool = False  # it runs SQL that it passes as a string
    is_unstable: bool = False  # it calls a stable function whose value may change within a transaction
    trusts: bool = False  # it calls a function that the policy lists, which is not followed


class _Route(NamedTuple):
    """How the walk reached a relation or a function."""

    through: str = ""
    entry: Function | None = None  # the outermost function
    stored: bool = False  # it ran when a materialized view or a column was filled, and does not run now
    depth: int = 0
    path: Path = None  # the search path in force
    is_in_plan: bool = True

    def into(self, part: Relation | Function) -> "_Route":
        if self.depth >= MAX_DEPTH:
            raise Failure(f"Views and functions are nested more than {MAX_DEPTH} deep.")
        entry = self.entry or (part if isinstance(part, Function) else None)
        stored = self.stored or (isinstance(part, Relation) and part.kind == "m")
        path = ANY_SCHEMA if stored else self.path
        return _Route(self.through or str(part), entry, stored, self.depth + 1, path, self.is_in_plan and not entry)


def of_parts(parts: Iterable[Node]) -> Statement:
    """Survey several statements and expressions as one."""
    return syntax.survey(Parsed("SelectStmt", "", {"parts": list(parts)}))


@lru_cache(maxsize=2000)
def _body_as_statement(definition: str) -> Statement:
    return of_parts(piece.tree for piece in bodies.of(definition).pieces)


class Walk:
    """One walk, which cannot be used twice. `leaves` maps the stand-ins to the tables that they count as."""

    def __init__(self, objects: Objects, database: Database, leaves: dict[int, Relation]) -> None:
        self._objects = objects
        self._database = database
        self._has_rules = table_rules.has_rules(database)
        self._leaves = leaves
        self._reach = Reach()
        self._seen: set[tuple[str, int, bool, Path, bool]] = set()
        self._types: set[str] = set()
        self._operators = set(_IMPLIED_OPERATORS)
        self._makes_any_type = False
        self._may_advance_sequences = False

    def from_statement(self, statement: Statement) -> Reach:
        """Walk from a statement. The tables that it names itself are followed, but are not among the reads."""
        self._may_advance_sequences = statement.kind in WRITES
        route = _Route()
        for name in statement.settings:
            self._check_setting(name, self._objects.named_functions([("pg_catalog", "current_setting", 1)])[0], route)
        for found in self._objects.named_relations(statement.tables).values():
            self._follow_relation(found[0], route)
        self._reach.calls = self._follow_calls(statement, None, route)
        return self._with_hooks()

    def from_relation(self, relation: Relation) -> Reach:
        self._follow_relation(relation, _Route())
        return self._with_hooks()

    def from_stored(self, statement: Statement, path: Path = ANY_SCHEMA, functions: Sequence[int] = ()) -> Reach:
        """Walk from an expression whose value is stored in a column."""
        route = _Route(stored=True, path=path)
        self._follow_inner(statement, path, route)
        for function in self._objects.functions(functions):
            self._follow_function(function, route)
        return self._reach

    def _with_hooks(self) -> Reach:
        waiting = self._objects.hooks
        while due := {hook.function for hook in waiting if self._may_run(hook)}:
            waiting = [hook for hook in waiting if hook.function not in due]
            for function in self._objects.functions(sorted(due)):
                self._follow_function(function, _Route(path=ANY_SCHEMA))
        return self._reach

    def _may_run(self, hook: Hook) -> bool:
        if hook.operator and hook.operator not in self._operators:
            return False
        return self._makes_any_type or not hook.types or not hook.types.isdisjoint(self._types)

    def _is_new(self, kind: str, oid: int, route: _Route) -> bool:
        is_new = (kind, oid, route.stored, route.path, route.is_in_plan) not in self._seen
        self._seen.add((kind, oid, route.stored, route.path, route.is_in_plan))
        return is_new

    def _add_obstacle(self, function: Function, route: _Route, why: str) -> None:
        if route.stored and not self._has_rules:
            return
        entry = route.entry or function
        subject = "it" if entry == function else f"it calls {function}, which"
        place = f" ({route.through} uses it)" if route.through not in ("", str(entry)) else ""
        reason = f"the function {entry} is not known to be safe: {subject} {why}{place}"
        self._reach.obstacles.append(Obstacle(entry, reason))

    def _is_listed(self, function: Function) -> bool:
        is_listed = any(tables.matches(each, function.schema, function.name) for each in self._database.functions)
        self._reach.trusts |= is_listed
        return is_listed

    def _read(
        self, table: Relation, columns: Iterable[str], rights: Literal["login", "owner", "none"], route: _Route
    ) -> None:
        table = self._leaves.get(table.oid, table)
        rights = "owner" if route.stored else rights
        self._reach.reads.append(Read(table, frozenset(columns), rights, route.through, route.is_in_plan))
        self._follow_relation(table, route)

    def _follow_relation(self, relation: Relation, route: _Route) -> None:
        relation = self._leaves.get(relation.oid, relation)
        self._types.add(relation.name)
        is_masked = builtin.masks(relation, has_filters=False, reads_all_settings=False)
        if relation.is_system or is_masked or not self._is_new("relation", relation.oid, route):
            return
        if relation.kind == "f" and self._has_rules:
            for handler in self._objects.wrapper(relation.oid):
                if not self._is_listed(handler):
                    self._add_obstacle(handler, route.into(relation), "reads elsewhere, so it cannot be followed")
        elif relation.kind in ("v", "m"):
            view = self._objects.view(relation.oid)
            inside = route.into(relation)
            self._types.update(view.types)
            for table, columns in view.reads.items():
                self._read(table, columns, "owner", inside)
            for function in self._objects.functions(view.functions):
                calls = None
                if _looks_at_arguments(function):
                    with suppress(Denied):
                        calls = _arguments(syntax.read(self._objects.view_text(relation.oid)), function)
                self._follow_function(function, inside, calls)

    def _follow_inner(
        self, statement: Statement, path: Path, route: _Route, rights: Literal["login", "none"] = "login"
    ) -> None:
        found = self._objects.named_relations(statement.tables, path)
        for source in statement.sources:
            for table in found.get(source.name, ()):
                self._read(table, syntax.used_columns(source, table.columns), rights, route)
        self._follow_calls(statement, path, route)

    def _follow_calls(self, statement: Statement, path: Path, route: _Route) -> list[Function]:
        of_values, of_rows = _possible_attribute_calls(statement, self._objects.named_relations(statement.tables, path))
        self._types |= statement.types | of_values
        self._operators |= statement.operators
        called = self._objects.named_functions(statement.functions, path)
        for function in called:
            is_listing = function.name == "current_setting" and not route.through and _lists_settings(statement)
            if not is_listing or self._objects.reads_all_settings:
                self._follow_function(function, route, _arguments(statement, function))
        for function in self._objects.named_functions({("", name, 1) for name in of_values | of_rows}, path):
            if function.name in of_values or function.takes_row:
                self._follow_function(function, route)
                called.append(function)
        return called

    def _follow_function(self, function: Function, route: _Route, calls: Calls | None = None) -> None:
        is_builtin = function.schema == "pg_catalog"
        if function.volatility == "s" and (not is_builtin or builtin.UNSTABLE.fullmatch(function.name)):
            self._reach.is_unstable = True
        if self._is_listed(function):
            return
        self._types.update(function.types)
        self._makes_any_type |= function.name in builtin.MAKES_ANY_TYPE
        if function.definer and self._has_rules and not route.stored:
            self._add_obstacle(function, route, "runs with its owner's rights, so it could read around the table rules")
        elif function.compiled:
            self._follow_compiled(function, route, calls)
        elif not (function.of_extension and function.volatility == "i"):
            self._follow_body(function, route)
        if function.parts and self._is_new("parts", function.oid, route):
            for part in self._objects.functions(function.parts):
                self._follow_function(part, route.into(function))

    def _follow_compiled(self, function: Function, route: _Route, calls: Calls | None) -> None:
        if shown := builtin.shown_by(function.name, has_filters=bool(self._database.row_filters)):
            self._add_obstacle(function, route, f"shows {shown}")
        elif _looks_at_arguments(function):
            count = builtin.RUNS_TEXT.get(function.symbol, 1)
            texts = [None] if calls is None else [text for arguments in calls for text in arguments[:count]]
            for text in texts:
                if text is None:
                    self._add_obstacle(function, route, "can be followed only if its argument is a constant")
                elif text:
                    self._follow_text(function, text, route)
        elif builtin.BUILDS_SQL.fullmatch(function.symbol):
            self._add_obstacle(function, route, "builds SQL while it runs, so it cannot be followed")
        # A write may take values from a sequence, and a stored expression does not run now.
        elif function.name == "nextval" and (self._may_advance_sequences or route.stored):
            pass
        elif function.volatility == "v" and not builtin.HARMLESS.fullmatch(function.name):
            self._add_obstacle(function, route, "is volatile, so it may have side effects")

    def _check_setting(self, name: str, function: Function, route: _Route) -> None:
        """Add an obstacle if the setting may hold a credential.

        A setting that an application has made up may be read only through the application's own functions and views.
        """
        is_secret = self._objects.reads_all_settings and name.lower() in ("all", *builtin.SECRET_SETTINGS)
        is_unknown = not route.through and not self._objects.is_known_setting(name)
        if (is_secret or is_unknown) and not self._is_listed(function):
            self._reach.obstacles.append(Obstacle(route.entry or function, f"the setting {name} may hold a credential"))

    def _follow_text(self, function: Function, text: str, route: _Route) -> None:
        """Follow a constant that the function takes as SQL, or as the name of a setting, table or schema.

        Faults in that SQL are reported as they would be for a statement.
        """
        if function.name == "current_setting":
            return self._check_setting(text, function, route)
        if function.symbol == "hypopg_create_index":
            return self._follow_inner(_index(text), route.path, route, "none")
        if text.isdecimal() and function.symbol in builtin.RUNS_TEXT:  # it is meant for another overload
            return None
        self._reach.runs_unseen_sql = True
        self._reach.runs_text |= not route.through
        inside = route._replace(depth=route.into(function).depth, is_in_plan=False)
        if function.symbol.startswith("schema_"):
            for table in self._objects.in_schema(text):
                self._read(table, table.columns, "login", inside)
        elif function.symbol.startswith("table_"):
            schema, name = ["", "", *map(unquoted, re.findall(IDENTIFIER, text))][-2:]
            found = self._objects.relations([int(text)]) if text.isdecimal() else self._named(schema, name, route.path)
            if not found:
                self._add_obstacle(function, route, f"is given {text[:100]}, which is no table")
            for table in found:
                self._read(table, table.columns, "login", inside)
        else:
            self._follow_inner(syntax.read(text), route.path, inside)

    def _named(self, schema: str, name: str, path: Path) -> list[Relation]:
        return self._objects.named_relations([(schema, name)], path).get((schema, name), [])

    def _follow_body(self, function: Function, route: _Route) -> None:
        if not self._is_new("function", function.oid, route):
            return
        self._reach.runs_unseen_sql = True
        body = bodies.of(function.definition)
        self._types |= body.types
        # Without table rules, a function that is declared stable is trusted, unless it could be handed SQL to run.
        if body.gap and (self._has_rules or function.volatility == "v" or function.takes_text):
            self._add_obstacle(function, route, f"{body.gap}, so it cannot be followed")
        inside = route.into(function)
        if body.path is not None:
            inside = inside._replace(path=body.path)
        try:
            self._follow_inner(_body_as_statement(function.definition), None if body.is_bound else inside.path, inside)
        except (Denied, Failure):
            self._add_obstacle(function, route, "does more than read")


def _looks_at_arguments(function: Function) -> bool:
    """Return whether the function's arguments decide what it reads."""
    is_by_name = bool(builtin.READS_BY_NAME.fullmatch(function.symbol))
    return is_by_name or function.symbol in builtin.RUNS_TEXT or function.name == "current_setting"


def _arguments(statement: Statement, function: Function) -> Calls:
    return [list(map(syntax.constant, given)) for name, given in statement.arguments if name == function.name]


def _lists_settings(statement: Statement) -> bool:
    """Return whether `current_setting` only gets names from pg_settings, as in psql. Made-up settings are not there."""
    is_renamed = any(source.renames_columns for source in statement.sources)
    if statement.other_aliases or statement.function_aliases or is_renamed:
        return False
    given = (arguments[0] for name, arguments in statement.arguments if name == "current_setting" and arguments)
    is_name = all(syntax.words_of(each.get("ColumnRef", {}).get("fields", []))[-1:] == ("name",) for each in given)
    return is_name and {name for _, name in statement.tables} <= {"pg_settings", "pg_parameter_acl"}


def _possible_attribute_calls(statement: Statement, found: dict[Name, list[Relation]]) -> tuple[set[str], set[str]]:
    """Return the names `f` in `x.f` that could be a call of `f(x)`: first where x may be any value, then where it is a
    row.
    """
    columns: dict[str, set[str]] = {}  # by alias, the columns that all its possible tables have
    for source in statement.sources:
        for table in found.get(source.name, ()):
            own = set() if source.renames_columns else set(table.columns)
            columns[source.alias] = columns.get(source.alias, own) & own
    of_values = set(statement.fields)
    of_rows = set()
    for reference in statement.references:
        if len(reference.words) > 1 and not reference.is_star:
            alias, name = reference.words[-2:]
            is_column = name in columns.get(alias, ())
            if alias in statement.function_aliases or ("" in statement.function_aliases and not is_column):
                of_values.add(name)
            elif alias in statement.other_aliases or not is_column:
                of_rows.add(name)
    return of_values, of_rows


def _index(sql: str) -> Statement:
    """Survey a CREATE INDEX as if it were a SELECT of what it uses."""
    parsed = parse(sql)
    if parsed.kind != "IndexStmt":
        raise Failure("hypopg_create_index takes one CREATE INDEX statement.")
    elements = [
        each["IndexElem"] for key in ("indexParams", "indexIncludingParams") for each in parsed.body.get(key, ())
    ]
    used = [each.get("expr") or bodies.reference(each["name"]) for each in elements]
    return of_parts([{"RangeVar": parsed.body["relation"]}, parsed.body.get("whereClause", {}), *used])
