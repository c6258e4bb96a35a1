"""The SQL for logins that can do what a database's policy grants, and no more."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.postgres import mark
from stockade.postgres.mark import Fetch, Mark, shortened
from stockade.postgres.pg_catalog import PgCatalog, may_monitor
from stockade.postgres.role_views import VIEWS_OF, seal
from stockade.postgres.sql import literal, parse, qualified, quoted
from stockade_policy import tables
from stockade_policy.model import Database
from stockade_policy.tables import Relation, TableAccess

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
_MAY_GRANT = """
SELECT rolname FROM pg_roles WHERE rolname IN ('pg_read_all_stats', 'pg_monitor')
    AND (current_setting('server_version_num')::int < 160000 OR pg_has_role(oid, 'USAGE WITH ADMIN OPTION'))
ORDER BY rolname DESC
"""
_HYPOPG_VIEWS = """
SELECT nspname AS schema, relname AS name FROM pg_extension e JOIN pg_namespace n ON n.oid = extnamespace
    JOIN pg_depend ON refobjid = e.oid AND deptype = 'e' AND classid = 'pg_class'::regclass
    JOIN pg_class c ON c.oid = objid
WHERE extname = 'hypopg' AND (NOT $1 OR has_table_privilege(c.oid, 'SELECT WITH GRANT OPTION'))
"""
_SCHEMAS = "SELECT nspname AS name, obj_description(oid, 'pg_namespace') AS comment FROM pg_namespace"


def _names(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names))


def _if_allowed(statement: str) -> str:
    """Wrap an optional statement so that it is skipped if it needs a superuser, or PostgreSQL 15, and lacks that."""
    tolerated = "EXCEPTION WHEN insufficient_privilege OR syntax_error THEN NULL"
    return f"DO {literal(f'BEGIN EXECUTE {literal(statement)}; {tolerated}; END')}"


def drop_view_statements(catalog: PgCatalog, reader: str) -> Iterator[str]:
    """Yield a DROP for each of the reader's stand-ins. They are found by schema, since their tables may be renamed."""
    for oid, schema in catalog.views.schemas.items():
        view = catalog.relations[oid]
        if view.schema == shortened(f"{reader}_{schema}"):
            yield f"DROP VIEW {qualified(view.schema, view.name)}"


@dataclass
class RoleScript:
    fetch: Fetch
    database: Database
    passwords: dict[str, str]  # as the server gets them; the reader's first, then any writer's
    as_me: bool  # leave out what the present login could not grant
    notes: list[str] = field(default_factory=list)
    left_out: list[int] = field(default_factory=list)

    def statements(self) -> Iterator[str]:
        catalog = PgCatalog(self.fetch, self.database)
        logins = list(self.passwords)
        reader, *writers = logins
        database = quoted(self.fetch("SELECT current_database() AS name")[0]["name"])
        self.left_out = self._not_ours(catalog)
        comment = literal(Mark(mark.FORMAT, catalog.matched, self.left_out).comment)
        for login in logins:
            yield from self._login(login, database, reads_only=login == reader)
            yield f"COMMENT ON ROLE {quoted(login)} IS {comment}"
        yield from self._monitoring(reader)
        old_writer = shortened(f"{reader}_writer")
        if not writers and mark.of_role(self.fetch, old_writer):
            yield f"ALTER ROLE {quoted(old_writer)} NOLOGIN"
            yield from self._revoke(old_writer)
        for writer in writers:  # so that an undo can put back what a trigger would overwrite, such as `updated_at`
            yield _if_allowed(f"GRANT SET ON PARAMETER session_replication_role TO {quoted(writer)}")
        yield from drop_view_statements(catalog, reader)

        offered = list(self._offered(catalog))
        view_schemas = {
            relation.schema: shortened(f"{reader}_{relation.schema}")
            for relation, access in offered
            if access.row_filter
        }
        yield from self._view_schemas(view_schemas)
        table_schemas = [relation.schema for relation, _ in offered]
        # Without USAGE, a schema on the path is passed over, and `citext` would silently compare as `text` does.
        path = self._search_path(view_schemas)
        on_path = [row["name"] for row in self.fetch(_SCHEMAS) if row["name"] in path and row["name"] != "pg_catalog"]
        for schema in dict.fromkeys([*table_schemas, *view_schemas.values(), *on_path]):
            yield f"GRANT USAGE ON SCHEMA {quoted(schema)} TO {_names(logins)}"
        for relation, access in offered:
            yield from self._grant(relation, access, view_schemas)
        for row in self.fetch(_HYPOPG_VIEWS, self.as_me):
            yield f"GRANT SELECT ON {qualified(row['schema'], row['name'])} TO {_names(logins)}"
        search_path = _names(path)
        for login in logins:
            yield f"ALTER ROLE {quoted(login)} IN DATABASE {database} SET search_path = {search_path}"

    def _grant(self, relation: Relation, access: TableAccess, view_schemas: dict[str, str]) -> Iterator[str]:
        _, *writers = self.passwords
        target = qualified(relation.schema, relation.name)
        visible = access.visible(relation.columns)
        read = written = ""  # lists of columns
        if access.row_filter:
            target = qualified(view_schemas[relation.schema], relation.name)
            yield from self._view(target, relation, access)
        elif access.hidden and not visible:
            return
        elif access.hidden:
            # By `xmin`, an undo knows that a row's hidden columns are as they were.
            read = f" ({_names(visible if relation.kind == 'v' else [*visible, 'tableoid', 'xmin'])})"
            written = f" ({_names(visible)})"
        yield f"GRANT SELECT{read} ON {target} TO {_names(self.passwords)}"
        if not tables.may_be_affected(self.database, relation):  # an undo writes to those that a cascade has changed
            return
        for writer in writers:
            yield f"GRANT INSERT{written}, UPDATE{written}, DELETE ON {target} TO {quoted(writer)}"
            for row in self.fetch(_SEQUENCES, relation.oid):
                yield f"GRANT USAGE ON SEQUENCE {qualified(row['schema'], row['name'])} TO {quoted(writer)}"

    def _search_path(self, view_schemas: dict[str, str]) -> list[str]:
        """Return the usual search path, with each schema of stand-ins just before the schema of their tables."""
        rows = self.fetch("SELECT unnest(current_schemas(false)) AS name")
        usual = [row["name"] for row in rows if row["name"] not in view_schemas.values()]
        path = []
        for schema in usual or ["public"]:
            if schema in view_schemas:
                path.append(view_schemas[schema])
            path.append(schema)
        return list(dict.fromkeys([*path, *view_schemas.values()]))

    def _is_new(self, role: str) -> bool:
        if not mark.exists(self.fetch, role):
            return True
        if not mark.of_role(self.fetch, role):
            raise Failure(f"The role {role} exists and was not made by this command. Choose another with --name.")
        return False

    def _monitoring(self, reader: str) -> Iterator[str]:
        """Yield the statements that grant or revoke monitoring.

        The grant goes through a role that inherits nothing, so the reader sees others' queries only after a SET ROLE.
        """
        name = shortened(f"{reader}_monitor")
        monitor_role = quoted(name)
        if not self.database.monitor:
            if mark.of_role(self.fetch, name):
                yield f"DROP ROLE {monitor_role}"
            return
        if self._is_new(name):
            yield f"CREATE ROLE {monitor_role} NOLOGIN NOINHERIT"
            yield f"COMMENT ON ROLE {monitor_role} IS {literal(Mark().comment)}"
        elif may_monitor(self.fetch, reader):
            return
        yield f"GRANT {monitor_role} TO {quoted(reader)}"
        grantable = [row["rolname"] for row in self.fetch(_MAY_GRANT)] if self.as_me else ["pg_read_all_stats"]
        if grantable:
            yield f"GRANT {grantable[0]} TO {monitor_role}"
        else:
            self.notes.append(
                one_line(f"For `monitor`, an administrator must still run: GRANT pg_read_all_stats TO {monitor_role}")
            )

    def _login(self, login: str, database: str, *, reads_only: bool) -> Iterator[str]:
        role = quoted(login)
        if self._is_new(login):
            yield f"CREATE ROLE {role} LOGIN"
        password = self.passwords[login]
        yield f"ALTER ROLE {role} LOGIN PASSWORD {literal(password)}"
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
        for row in self.fetch(_GRANTED, login):
            yield f"REVOKE ALL ON {qualified(row['schema'], row['name'])} FROM {quoted(login)}"

    def _not_ours(self, catalog: PgCatalog) -> list[int]:
        not_ours = [row["oid"] for row in self.fetch(_NOT_OURS)] if self.as_me else []
        return [oid for oid in not_ours if oid in catalog.access and oid not in catalog.extensions]

    def _offered(self, catalog: PgCatalog) -> Iterator[tuple[Relation, TableAccess]]:
        for oid, access in catalog.access.items():
            relation = catalog.relations[oid]
            rule = access.withheld
            if oid in catalog.extensions or oid in catalog.views.schemas:
                continue
            if not rule:
                for column, cause in catalog.derived.columns.get(oid, {}).items():
                    self.notes.append(one_line(f"{relation}.{column} is hidden: {cause}."))
            if " of " in rule:
                self.notes.append(one_line(f"{relation} is withheld: it would show what {rule} hides."))
            elif rule.startswith(("functions", "row_filters")):
                allowing = f" {catalog.lines[oid]} would offer it." if oid in catalog.lines else ""
                self.notes.append(one_line(f"{relation} is withheld: it could get around a rule ({rule}).{allowing}"))
            elif rule:
                continue
            elif oid in self.left_out:
                self.notes.append(one_line(f"{relation} is left out: this login may not grant it."))
            else:
                yield relation, access

    def _view_schemas(self, schemas: dict[str, str]) -> Iterator[str]:
        existing = {row["name"]: row["comment"] for row in self.fetch(_SCHEMAS)}
        for source, schema in schemas.items():
            if schema not in existing:
                yield f"CREATE SCHEMA {quoted(schema)}"
                yield f"COMMENT ON SCHEMA {quoted(schema)} IS {literal(VIEWS_OF + source)}"
            elif existing[schema] != VIEWS_OF + source:
                raise Failure(f"The schema {schema} exists and was not made by this command. Use another --name.")

    def _view(self, target: str, relation: Relation, access: TableAccess) -> Iterator[str]:
        is_written = tables.may_be_affected(self.database, relation)
        version = ["xmin"] if is_written and access.hidden and relation.kind != "v" else []
        columns = _names([*access.visible(relation.columns), *version])
        select = f"SELECT {columns} FROM {qualified(relation.schema, relation.name)} WHERE {access.row_filter}"
        for condition in self.database.row_filters.values():
            # Refuses a stray bracket, which could cancel another filter.
            parse(f"SELECT CASE WHEN {condition}\n THEN 1 END")
        parse(select)
        if is_written:
            select += " WITH CHECK OPTION"  # so that a write cannot make rows that the filter hides
        yield f"CREATE VIEW {target} WITH (security_barrier = true) AS {select}"
        yield f"COMMENT ON VIEW {target} IS {literal(seal(access))}"
