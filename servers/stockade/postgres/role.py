"""The SQL for logins that can do what a database's policy grants, and no more."""

import base64
import hashlib
import hmac
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.postgres.pg_catalog import VIEWS_OF, Ask, PgCatalog, seal
from stockade.postgres.sql import literal, parse, qualified, quoted
from stockade_policy import tables
from stockade_policy.model import Database
from stockade_policy.tables import Relation, TableAccess

_MARK = "Made by stockade role."
_ROLES = "SELECT rolname, shobj_description(oid, 'pg_authid') AS comment FROM pg_roles WHERE rolname = $1"
_GRANTED = """
SELECT DISTINCT n.nspname AS schema, c.relname AS name
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    LEFT JOIN pg_attribute ON attrelid = c.oid AND attacl IS NOT NULL,
    LATERAL (SELECT grantee FROM aclexplode(c.relacl) UNION SELECT grantee FROM aclexplode(attacl)) g
WHERE g.grantee = (SELECT oid FROM pg_roles WHERE rolname = $1) ORDER BY 1, 2
"""
_SEQUENCES = """
SELECT DISTINCT n.nspname AS schema, c.relname AS name FROM pg_attrdef d
    JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid AND refclassid = 'pg_class'::regclass
    JOIN pg_class c ON c.oid = refobjid AND c.relkind = 'S' JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE adrelid = $1
"""
_NOT_OURS = """
SELECT c.oid::int8 FROM pg_class c WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
    AND NOT (has_table_privilege(c.oid, 'SELECT WITH GRANT OPTION') AND has_schema_privilege(relnamespace, 'USAGE'))
"""
_SCHEMAS = "SELECT nspname AS name, obj_description(oid, 'pg_namespace') AS comment FROM pg_namespace"


def _names(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names))


def _needs_view(relation: Relation, access: TableAccess) -> bool:
    """A view would escape row-level security, so such a table gets column grants instead."""
    return access.narrowed and not relation.secured


def shortened(name: str) -> str:
    """PostgreSQL would cut a long name, and two could then become one."""
    data = name.encode()
    if len(data) < 64:
        return name
    return f"{data[:50].decode(errors='ignore')}_{hashlib.sha256(data).hexdigest()[:12]}"


def _verifier(password: str) -> str:
    """SCRAM, so that neither the script nor the server's log holds the password."""
    salt = os.urandom(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 4096)
    stored_key = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    server_key = hmac.digest(salted, b"Server Key", "sha256")
    parts = (base64.b64encode(part).decode() for part in (salt, stored_key, server_key))
    return "SCRAM-SHA-256$4096:{}${}:{}".format(*parts)


@dataclass
class Plan:
    ask: Ask
    database: Database
    passwords: dict[str, str]  # the reader's first, then any writer's
    as_me: bool  # leave out what the present login could not grant
    notes: list[str] = field(default_factory=list)

    def statements(self) -> Iterator[str]:
        catalog = PgCatalog(self.ask, self.database)
        logins = list(self.passwords)
        reader, *writers = logins
        database = quoted(self.ask("SELECT current_database() AS name")[0]["name"])
        for login in logins:
            yield from self._login(login, database, reads_only=login == reader)
        old_writer = shortened(f"{reader}_writer")
        if not writers and any(row["comment"] == _MARK for row in self.ask(_ROLES, old_writer)):
            yield f"ALTER ROLE {quoted(old_writer)} NOLOGIN"
            yield from self._revoke(old_writer)
        for oid, source in catalog.stand_ins.items():
            view = catalog.relations[oid]
            if view.schema == shortened(f"{reader}_{source.schema}"):
                yield f"DROP VIEW {qualified(view.schema, view.name)}"

        offered = list(self._offered(catalog))
        view_schemas = {
            relation.schema: shortened(f"{reader}_{relation.schema}")
            for relation, access in offered
            if _needs_view(relation, access)
        }
        yield from self._view_schemas(view_schemas)
        table_schemas = [relation.schema for relation, _ in offered]
        for schema in dict.fromkeys([*table_schemas, *view_schemas.values()]):
            yield f"GRANT USAGE ON SCHEMA {quoted(schema)} TO {_names(logins)}"
        for relation, access in offered:
            yield from self._grant(relation, access, view_schemas)
        search_path = _names(self._search_path(view_schemas))
        for login in logins:
            yield f"ALTER ROLE {quoted(login)} IN DATABASE {database} SET search_path = {search_path}"

    def _grant(self, relation: Relation, access: TableAccess, view_schemas: dict[str, str]) -> Iterator[str]:
        _, *writers = self.passwords
        target = qualified(relation.schema, relation.name)
        columns = ""
        if _needs_view(relation, access):
            target = qualified(view_schemas[relation.schema], relation.name)
            yield from self._view(target, relation, access)
        elif access.hidden:
            columns = f" ({_names(access.visible(relation.columns))})"
        yield f"GRANT SELECT{columns} ON {target} TO {_names(self.passwords)}"
        if not tables.writable(self.database, relation):
            return
        for writer in writers:
            yield f"GRANT INSERT{columns}, UPDATE{columns}, DELETE ON {target} TO {quoted(writer)}"
            for row in self.ask(_SEQUENCES, relation.oid):
                yield f"GRANT USAGE ON SEQUENCE {qualified(row['schema'], row['name'])} TO {quoted(writer)}"

    def _search_path(self, view_schemas: dict[str, str]) -> list[str]:
        """The usual one, with each schema of stand-ins just before the schema of their tables."""
        rows = self.ask("SELECT unnest(current_schemas(false)) AS name")
        usual = [row["name"] for row in rows if row["name"] not in view_schemas.values()]
        path = []
        for schema in usual or ["public"]:
            if schema in view_schemas:
                path.append(view_schemas[schema])
            path.append(schema)
        return list(dict.fromkeys([*path, *view_schemas.values()]))

    def _login(self, login: str, database: str, *, reads_only: bool) -> Iterator[str]:
        role = quoted(login)
        existing = self.ask(_ROLES, login)
        if existing and existing[0]["comment"] != _MARK:
            raise Failure(f"The role {login} exists and was not made by this command. Choose another with --name.")
        if not existing:
            yield f"CREATE ROLE {role} LOGIN"
            yield f"COMMENT ON ROLE {role} IS {literal(_MARK)}"
        yield f"ALTER ROLE {role} LOGIN PASSWORD {literal(_verifier(self.passwords[login]))}"
        milliseconds = max(1, round(self.database.timeout * 1000))
        settings = {
            "statement_timeout": milliseconds,
            "lock_timeout": milliseconds,
            "idle_in_transaction_session_timeout": 60_000,
            "default_transaction_read_only": int(reads_only),
        }
        for setting, value in settings.items():
            yield f"ALTER ROLE {role} SET {setting} = {value}"
        yield f"GRANT CONNECT ON DATABASE {database} TO {role}"
        yield from self._revoke(login)

    def _revoke(self, login: str) -> Iterator[str]:
        for row in self.ask(_GRANTED, login):
            yield f"REVOKE ALL ON {qualified(row['schema'], row['name'])} FROM {quoted(login)}"

    def _offered(self, catalog: PgCatalog) -> Iterator[tuple[Relation, TableAccess]]:
        not_ours = {row["oid"] for row in self.ask(_NOT_OURS)} if self.as_me else set()
        for oid, access in catalog.access.items():
            relation = catalog.relations[oid]
            rule = access.withheld
            if " of " in rule:
                self.notes.append(one_line(f"{relation} is withheld: it would show what {rule} hides."))
            elif rule.startswith(("functions", "row_filters")):
                self.notes.append(one_line(f"{relation} is withheld: it could get around a rule ({rule})."))
            elif rule or oid in catalog.extensions:
                continue
            elif oid in not_ours:
                self.notes.append(one_line(f"{relation} is left out: this login may not grant it."))
            else:
                yield relation, access

    def _view_schemas(self, schemas: dict[str, str]) -> Iterator[str]:
        existing = {row["name"]: row["comment"] for row in self.ask(_SCHEMAS)}
        for source, schema in schemas.items():
            if schema not in existing:
                yield f"CREATE SCHEMA {quoted(schema)}"
                yield f"COMMENT ON SCHEMA {quoted(schema)} IS {literal(VIEWS_OF + source)}"
            elif existing[schema] != VIEWS_OF + source:
                raise Failure(f"The schema {schema} exists and was not made by this command. Use another --name.")

    def _view(self, target: str, relation: Relation, access: TableAccess) -> Iterator[str]:
        select = f"SELECT {_names(access.visible(relation.columns))} FROM {qualified(relation.schema, relation.name)}"
        if access.row_filter:
            select += f" WHERE {access.row_filter}"
        parse(select)  # a filter must not end the statement
        if access.row_filter and tables.writable(self.database, relation):
            select += " WITH CHECK OPTION"  # so that a write cannot make rows that the filter hides
        yield f"CREATE VIEW {target} WITH (security_barrier = true) AS {select}"
        yield f"COMMENT ON VIEW {target} IS {literal(seal(access))}"
