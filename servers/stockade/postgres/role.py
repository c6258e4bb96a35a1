"""The SQL for logins that can do what a database's policy grants, and no more."""

import base64
import hashlib
import hmac
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.postgres.pg_catalog import VIEWS_OF, Ask, PgCatalog, seal
from stockade.postgres.worker import syntax
from stockade.postgres.worker.queries import quoted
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


def _literal(text: str) -> str:
    return "E" * ("\\" in text) + "'" + text.replace("'", "''").replace("\\", "\\\\") + "'"


def _name(schema: str, name: str) -> str:
    return f"{quoted(schema)}.{quoted(name)}"


def shortened(name: str) -> str:
    """PostgreSQL would cut a long name, and two could then become one."""
    data = name.encode()
    return name if len(data) < 64 else f"{data[:50].decode(errors='ignore')}_{hashlib.sha256(data).hexdigest()[:12]}"


def _verifier(password: str) -> str:
    """SCRAM, so that neither the script nor the server's log holds the password."""
    salt = os.urandom(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 4096)
    client, server = (hmac.digest(salted, word, "sha256") for word in (b"Client Key", b"Server Key"))
    parts = (base64.b64encode(part).decode() for part in (salt, hashlib.sha256(client).digest(), server))
    return "SCRAM-SHA-256$4096:{}${}:{}".format(*parts)


@dataclass
class Plan:
    ask: Ask
    database: Database
    passwords: dict[str, str]  # the reader's first, then any writer's
    as_me: bool  # leave out what the present login could not grant
    notes: list[str] = field(default_factory=list)

    def statements(self) -> Iterator[str]:
        found = PgCatalog(self.ask, self.database)
        reader, *writers = logins = list(self.passwords)
        everyone, name = ", ".join(map(quoted, logins)), quoted(self.ask("SELECT current_database() AS n")[0]["n"])
        for login in logins:
            yield from self._login(login, name, reads_only=login == reader)
        old_writer = shortened(f"{reader}_writer")
        if not writers and any(row["comment"] == _MARK for row in self.ask(_ROLES, old_writer)):
            yield f"ALTER ROLE {quoted(old_writer)} NOLOGIN"
            yield from self._revoke(old_writer)
        for oid, source in found.stand_ins.items():
            if (view := found.relations[oid]).schema == shortened(f"{reader}_{source.schema}"):
                yield f"DROP VIEW {_name(view.schema, view.name)}"
        offered = list(self._offered(found))
        viewed = {relation.oid for relation, rules in offered if rules.narrowed and not relation.secured}
        schemas = {each.schema: shortened(f"{reader}_{each.schema}") for each, _ in offered if each.oid in viewed}
        yield from self._view_schemas(schemas)
        for schema in dict.fromkeys([*(relation.schema for relation, _ in offered), *schemas.values()]):
            yield f"GRANT USAGE ON SCHEMA {quoted(schema)} TO {everyone}"
        for relation, rules in offered:
            target = _name(schemas[relation.schema] if relation.oid in viewed else relation.schema, relation.name)
            only = ""
            if relation.oid in viewed:
                yield from self._view(target, relation, rules)
            elif rules.hidden:
                only = f" ({', '.join(quoted(column) for column in relation.columns if column not in rules.hidden)})"
            yield f"GRANT SELECT{only} ON {target} TO {everyone}"
            for writer in writers if tables.writable(self.database, relation) else ():
                yield f"GRANT INSERT{only}, UPDATE{only}, DELETE ON {target} TO {quoted(writer)}"
                for row in self.ask(_SEQUENCES, relation.oid):
                    yield f"GRANT USAGE ON SEQUENCE {_name(row['schema'], row['name'])} TO {quoted(writer)}"
        usual = self.ask("SELECT unnest(current_schemas(false)) AS name")
        path = [row["name"] for row in usual if row["name"] not in schemas.values()] or ["public"]
        first = [step for schema in path for step in (schemas.get(schema), schema) if step]
        for login in logins:
            steps = ", ".join(map(quoted, dict.fromkeys([*first, *schemas.values()])))
            yield f"ALTER ROLE {quoted(login)} IN DATABASE {name} SET search_path = {steps}"

    def _login(self, login: str, database: str, *, reads_only: bool) -> Iterator[str]:
        role, existing = quoted(login), self.ask(_ROLES, login)
        if existing and existing[0]["comment"] != _MARK:
            raise Failure(f"The role {login} exists and was not made by this command. Choose another with --name.")
        if not existing:
            yield f"CREATE ROLE {role} LOGIN"
            yield f"COMMENT ON ROLE {role} IS {_literal(_MARK)}"
        yield f"ALTER ROLE {role} LOGIN PASSWORD {_literal(_verifier(self.passwords[login]))}"
        milliseconds = max(1, round(self.database.timeout * 1000))
        settings = {"statement_timeout": milliseconds, "lock_timeout": milliseconds}
        settings |= {"idle_in_transaction_session_timeout": 60_000, "default_transaction_read_only": int(reads_only)}
        for setting, value in settings.items():
            yield f"ALTER ROLE {role} SET {setting} = {value}"
        yield f"GRANT CONNECT ON DATABASE {database} TO {role}"
        yield from self._revoke(login)

    def _revoke(self, login: str) -> Iterator[str]:
        for row in self.ask(_GRANTED, login):
            yield f"REVOKE ALL ON {_name(row['schema'], row['name'])} FROM {quoted(login)}"

    def _offered(self, found: PgCatalog) -> Iterator[tuple[Relation, TableAccess]]:
        not_ours = {row["oid"] for row in self.ask(_NOT_OURS)} if self.as_me else set()
        for oid, rules in found.standings.items():
            relation = found.relations[oid]
            if " of " in rules.withheld:
                self.notes.append(one_line(f"{relation} is withheld: it would show what {rules.withheld} hides."))
            elif rules.withheld.startswith(("functions", "row_filters")):
                self.notes.append(one_line(f"{relation} is withheld: it could get around a rule ({rules.withheld})."))
            elif oid in not_ours and not rules.withheld and oid not in found.extensions:
                self.notes.append(one_line(f"{relation} is left out: this login may not grant it."))
            elif not rules.withheld and oid not in found.extensions:
                yield relation, rules

    def _view_schemas(self, schemas: dict[str, str]) -> Iterator[str]:
        existing = {row["name"]: row["comment"] for row in self.ask(_SCHEMAS)}
        for source, schema in schemas.items():
            if schema not in existing:
                yield f"CREATE SCHEMA {quoted(schema)}"
                yield f"COMMENT ON SCHEMA {quoted(schema)} IS {_literal(VIEWS_OF + source)}"
            elif existing[schema] != VIEWS_OF + source:
                raise Failure(f"The schema {schema} exists and was not made by this command. Use another --name.")

    def _view(self, target: str, relation: Relation, rules: TableAccess) -> Iterator[str]:
        columns = ", ".join(quoted(column) for column in relation.columns if column not in rules.hidden)
        select = f"SELECT {columns} FROM {_name(relation.schema, relation.name)}"
        select += f" WHERE {rules.row_filter}" * bool(rules.row_filter)
        syntax.parse(select)  # a filter must not end the statement
        # The check option keeps a write from making rows that the filter hides.
        checked = " WITH CHECK OPTION" * bool(rules.row_filter and tables.writable(self.database, relation))
        yield f"CREATE VIEW {target} WITH (security_barrier = true) AS {select}{checked}"
        yield f"COMMENT ON VIEW {target} IS {_literal(seal(rules))}"
