"""A worker's connection, and what it has lately learnt from the catalogue."""

import json
import time
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from stockade.calls.tool import Denied
from stockade.postgres import pg_catalog
from stockade.postgres.arguments import Setup
from stockade.postgres.connection import Connection, Lost, Step, texts
from stockade.postgres.pg_catalog import PgCatalog
from stockade.postgres.worker.syntax import Name
from stockade_policy import tables
from stockade_policy.decision import deny
from stockade_policy.scalars import BadValue
from stockade_policy.tables import TableAccess

FRESH_SECONDS = 10.0
MAX_REMEMBERED = 10_000
T = TypeVar("T")

# Advisory locks and prepared statements outlive a rollback. The chain keeps a pooler on the same server meanwhile.
_CLEAN = ("SELECT pg_catalog.pg_advisory_unlock_all()", "DEALLOCATE ALL", "ROLLBACK")
ROLLBACK: list[Step] = [(sql, ()) for sql in ("ROLLBACK AND CHAIN", *_CLEAN)]
COMMIT: list[Step] = [(sql, ()) for sql in ("COMMIT AND CHAIN", *_CLEAN)]
# The server must read a statement as our parser did, and write values as we expect them.
_FIXED = {
    "standard_conforming_strings": "on", "client_encoding": "UTF8", "DateStyle": "ISO", "IntervalStyle": "postgres",
    "bytea_output": "hex", "extra_float_digits": "3",
}  # fmt: skip
_TABLES = """
SELECT a->>0 AS asked_schema, a->>1 AS asked, c.oid::int8, n.nspname AS schema, c.relname AS name,
    row_security_active(c.oid) AS secured,
    ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
        AS columns
FROM json_array_elements($1::json) a JOIN pg_class c ON c.relname = a->>1 JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE CASE WHEN a->>0 = '' THEN pg_table_is_visible(c.oid) ELSE n.nspname = a->>0 END
"""
_FUNCTIONS = """
SELECT a AS asked, n.nspname AS schema, p.proname AS name, p.provolatile = 'v' AS volatile, p.prosecdef AS definer,
    p.prolang IN (12, 13) OR n.nspname = 'pg_catalog' AS compiled
FROM json_array_elements($1::json) a JOIN pg_proc p ON p.proname = a->>1 JOIN pg_namespace n ON n.oid = p.pronamespace
WHERE CASE WHEN a->>0 = '' THEN n.nspname = ANY (current_schemas(true)) ELSE n.nspname = a->>0 END
    AND (a->>2)::int >= p.pronargs - p.pronargdefaults AND ((a->>2)::int <= p.pronargs OR p.provariadic <> 0)
    AND p.prokind <> 'p' AND NOT 'internal'::regtype = ANY (p.proargtypes::oid[])
"""
_OPERATORS = "SELECT oprname FROM pg_operator o JOIN pg_proc p ON p.oid = o.oprcode WHERE provolatile = 'v'"
_LOGIN = """
SELECT session_user AS name,
    EXISTS (SELECT FROM pg_roles WHERE rolname = 'pg_read_all_data' AND pg_has_role(session_user, oid, 'MEMBER'))
        AS drops
"""


class Table(Struct, frozen=True):
    """A relation under the name that the policy knows. `view` is where a stand-in for it is."""

    oid: int
    schema: str
    name: str
    columns: tuple[str, ...]
    secured: bool = False  # by row-level security
    standing: TableAccess = TableAccess()
    view: str = ""

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


class Function(Struct, frozen=True):
    schema: str
    name: str
    volatile: bool
    definer: bool
    compiled: bool  # built in, or an extension's: not a user's function that borrows a harmless name


class Session:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.rule = setup, f"postgres.databases.{setup.name}"
        self.best_effort = setup.database.enforce == "statement" and tables.has_rules(setup.database)
        self.warning = ""
        self.volatile_operators: set[str] = set()
        self.types: dict[int, Any] = {}  # for `values`
        self._connection: Connection | None = None
        self._expires = 0.0
        self._catalogue: PgCatalog | None = None
        self._views: dict[int, str] = {}  # a table, and the schema of this login's stand-in for it
        self._tables: dict[Name, Table | None] = {}
        self._functions: dict[tuple[str, str, int], list[Function]] = {}
        self._settle("")

    def _settle(self, role: str) -> None:
        milliseconds = max(1, round(self.setup.database.timeout * 1000))
        values = {
            **_FIXED,
            "statement_timeout": milliseconds,
            "lock_timeout": milliseconds,
            **({"role": role} if role else {}),
        }
        calls = ", ".join(f"pg_catalog.set_config('{name}', '{value}', true)" for name, value in values.items())
        self._settings: Step = f"SELECT {calls}", ()

    def begin(self, *, write: bool = False) -> list[Step]:
        return [("BEGIN READ WRITE" if write else "BEGIN READ ONLY", ()), self._settings]

    @property
    def connection(self) -> Connection:
        self._connection = self._connection or Connection(self.setup.parameters)
        return self._connection

    def ask(self, sql: str, *values: object) -> list[Any]:
        return self.connection.json(sql, texts(*values), self.begin(), [("ROLLBACK", ())])

    def attempt(self, work: Callable[[], T]) -> T:
        """For work that changes nothing. The database may have restarted since the last call."""
        for last in (self._connection is None, True):
            try:
                self._inspect()
                return work()
            except Lost as lost:
                self.forget()
                if last:
                    mend = "The user can check that it runs, and the URL; a password must be percent-encoded."
                    raise Lost(f"The database '{self.setup.name}' cannot be reached: {lost}\n{mend}") from None
        raise AssertionError

    def forget(self) -> None:
        self._connection, self._expires, self.types = None, 0.0, {}

    def _inspect(self) -> None:
        if time.monotonic() < self._expires and len(self._tables) + len(self._functions) < MAX_REMEMBERED:
            return
        self._tables, self._functions = {}, {}
        if self.setup.checked:
            self._settle("")
            login = self.ask(_LOGIN)[0]
            power = self._judge_power(login["name"])
            self._judge_rights(login["name"])
            self.volatile_operators = {row["oprname"] for row in self.ask(_OPERATORS)}
            self._settle("pg_read_all_data" if power and login["drops"] and not self.setup.reader else "")
        self._expires = time.monotonic() + FRESH_SECONDS

    def _mend(self, alternative: str) -> str:
        policy = " --policy POLICY" * bool(tables.has_rules(self.setup.database) or self.setup.reader)
        return f"The user can make a safe login with `stockade role URL{policy} --apply`, or set {alternative}."

    def _judge_power(self, login: str) -> str:
        power = pg_catalog.power(self.ask, login)
        if power and not self.setup.database.allow_privileged_role:
            instead = self._mend("allow_privileged_role (--allow-privileged-role)")
            raise Denied(deny(f"{self.rule}.allow_privileged_role", f"the login '{login}' {power}", instead))
        if power or (not self.setup.reader and pg_catalog.can_write(self.ask)):
            self.warning = f"The login '{login}' {power or 'can write'}. `stockade role` makes one that cannot."
        return power

    def _judge_rights(self, login: str) -> None:
        database = self.setup.database
        if not (tables.has_rules(database) or self.setup.reader):
            return
        try:
            found = self._catalogue = PgCatalog(self.ask, database)
        except BadValue as bad:
            raise Denied(deny(self.rule, bad.problem, f"The user must change the policy. {bad.mend}")) from None
        rights = found.rights(login)
        self._views = {
            table.oid: found.relations[oid].schema for oid, table in found.stand_ins.items() if oid in rights
        }
        if database.enforce == "database" and (excess := list(found.excess(rights, self.setup.reader))):
            more = f", and {len(excess) - 3} more" * (len(excess) > 3)
            reason = f"the login '{login}' can do more than the policy grants: {', '.join(excess[:3])}{more}"
            raise Denied(deny(f"{self.rule}.enforce", reason, self._mend("`enforce: statement` (best effort)")))

    def table(self, row: dict[str, Any]) -> Table:
        found = msgspec.convert(row, Table)
        if not self._catalogue or found.schema.startswith("pg_") or found.schema == "information_schema":
            return found
        source = self._catalogue.stand_ins.get(found.oid) or found
        standing = self._catalogue.standings.get(source.oid, TableAccess("tables"))
        view = self._views.get(source.oid, "")
        return Table(source.oid, source.schema, source.name, source.columns, found.secured, standing, view)

    def tables(self, names: Collection[Name]) -> dict[Name, Table]:
        """Those that exist. For the others, the database's own error is the clearest."""
        if new := [name for name in names if not self._tables.get(name)]:
            rows = self.ask(_TABLES, json.dumps(new))
            if self._catalogue and any(
                row["oid"] >= 16384 and row["oid"] not in self._catalogue.relations for row in rows
            ):
                self._expires = 0.0
                self._inspect()
                rows = self.ask(_TABLES, json.dumps(list(names)))
            self._tables |= {(row["asked_schema"], row["asked"]): self.table(row) for row in rows}
        return {name: table for name in names if (table := self._tables.get(name))}

    def functions(self, calls: Collection[tuple[str, str, int]]) -> list[Function]:
        """Every overload that a call could mean."""
        if new := {call: list[Function]() for call in calls if call not in self._functions}:
            for row in self.ask(_FUNCTIONS, json.dumps(list(new))):
                new[tuple(row["asked"])].append(msgspec.convert(row, Function))
            self._functions |= new
        return [function for call in calls for function in self._functions[call]]
