"""The login check: the login must be no stronger than the policy."""

import shlex
from dataclasses import dataclass, field

import msgspec

from stockade.calls.tool import Denied
from stockade.postgres import mark, pg_catalog
from stockade.postgres.arguments import Setup
from stockade.postgres.mark import Fetch, Mark
from stockade.postgres.pg_catalog import PgCatalog, Right
from stockade.postgres.reach.objects import Objects
from stockade.postgres.sql import quoted
from stockade_policy import table_rules, tables
from stockade_policy.decision import deny
from stockade_policy.scalars import BadValue
from stockade_policy.tables import ForeignKey, TableAccess

_LOGIN = """
SELECT session_user AS name, current_database() AS database, current_setting('search_path') AS search_path,
    current_schemas(false) AS schemas, current_setting('default_transaction_isolation') AS isolation,
    pg_has_role(session_user, 'pg_read_all_stats', 'USAGE') AS sees_queries,
    pg_has_role(session_user, 'pg_read_all_stats', 'MEMBER') AS may_monitor,
    pg_has_role(session_user, 'pg_read_all_settings', 'USAGE') AS reads_all_settings,
    (SELECT json_object_agg(extname, nspname) FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace)
        AS extensions,
    EXISTS (SELECT FROM pg_roles WHERE rolname = 'pg_read_all_data' AND pg_has_role(session_user, oid, 'MEMBER'))
        AS can_drop
"""
_WRITER = """
SELECT oid::int8 AS database, has_function_privilege('pg_control_system()', 'EXECUTE') AS knows_cluster,
    current_setting('server_version_num')::int >= 150000 AS is_recent
FROM pg_database WHERE datname = current_database()
"""
_CLUSTER = "SELECT system_identifier::text AS id FROM pg_control_system()"
_MAY_SILENCE_TRIGGERS = "SELECT WHERE has_parameter_privilege('session_replication_role', 'SET')"
# A referencing partition's copy of its parent's key is left out.
_FOREIGN_KEYS = """
SELECT conrelid::int8 AS table, confrelid::int8 AS referenced_table,
    ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY (conkey)
        ORDER BY array_position(conkey, attnum)) AS columns,
    ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = confrelid AND attnum = ANY (confkey)
        ORDER BY array_position(confkey, attnum)) AS referenced_columns,
    EXISTS (SELECT FROM pg_attribute WHERE attrelid = confrelid AND attnum = ANY (confkey) AND attgenerated <> '')
        AS is_generated,
    CASE WHEN confdeltype = 'c' THEN 'delete' WHEN confdeltype IN ('n', 'd') THEN 'update' ELSE 'nothing' END
        AS on_delete,
    CASE WHEN confupdtype IN ('c', 'n', 'd') THEN 'update' ELSE 'nothing' END AS on_update,
    confupdtype = 'c' AS copies_updates
FROM pg_constraint k WHERE contype = 'f' AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))
    AND NOT EXISTS (SELECT FROM pg_constraint parent WHERE parent.oid = k.conparentid AND parent.conrelid <> k.conrelid)
"""


@dataclass
class Login:
    """What the check learnt about a login that passed."""

    warning: str = ""
    role: str = ""  # a weaker role to run statements as
    isolation: str = ""
    extensions: dict[str, str] = field(default_factory=dict)  # with the schema of each
    search_path: str = ""
    plain_path: str = ""  # without the schemas of stand-ins
    sees_queries: bool = False  # those of other logins
    may_monitor: bool = False  # whether it can become a role that sees those queries
    reads_all_settings: bool = False
    is_ours: bool = False  # made by `stockade role`
    repair_command: str = ""  # the command that makes it match the policy
    catalog: PgCatalog | None = None  # read only for table rules or a writer
    views: dict[int, str] = field(default_factory=dict)  # from a table to the schema of this login's stand-in
    direct: set[int] = field(default_factory=set)  # the tables that it may read past their stand-ins
    missing: dict[int, list[str]] = field(default_factory=dict)  # columns that are newer than its grants
    drift: dict[int, str] = field(default_factory=dict)  # the tables on which it can do too much, and what
    # Of a writer:
    database: str = ""  # tells the database from another one at the same address
    may_silence_triggers: bool = False
    foreign_keys: list[ForeignKey] = field(default_factory=list)  # those that cascade


def check(fetch: Fetch, setup: Setup, objects: Objects) -> Login:
    (row,) = fetch(_LOGIN)
    name = row["name"]
    is_writer = bool(setup.reader)
    has_rules = table_rules.has_rules(setup.database)
    made = mark.of_role(fetch, name)
    login = Login(isolation=row["isolation"], extensions=row["extensions"] or {}, search_path=row["search_path"])
    login.sees_queries = row["sees_queries"] and not row["can_drop"]
    login.may_monitor = row["may_monitor"]
    login.reads_all_settings = row["reads_all_settings"]
    login.is_ours = bool(made)
    reader = setup.reader.removesuffix(mark.routing_suffix(setup.parameters["user"], name))
    login.repair_command = _command(setup, (reader or name) if made else "", row["database"])
    power = pg_catalog.power(fetch, name)
    if power and not setup.database.allow_privileged_role:
        instead = f"The user can make a safe login with {login.repair_command}, or set allow_privileged_role"
        raise _deny(
            setup, ".allow_privileged_role", f"the login '{name}' {power}", f"{instead} (--allow-privileged-role)."
        )
    if power or (not is_writer and pg_catalog.can_write(fetch)):
        login.warning = f"The login '{name}' {power or 'can write'}. `stockade role` makes one that cannot."
    if power and row["can_drop"] and not is_writer:
        login.role = "pg_read_all_data"
    if has_rules or is_writer:
        catalog = login.catalog = _read_catalog(fetch, setup, made, objects)
        _check_rights(login, catalog, setup, name, reader)
        stand_in_schemas = {catalog.relations[oid].schema for oid in catalog.views.schemas}
        login.plain_path = ", ".join(quoted(schema) for schema in row["schemas"] if schema not in stand_in_schemas)
    if is_writer:
        login.foreign_keys = msgspec.convert(fetch(_FOREIGN_KEYS), list[ForeignKey])
        (about,) = fetch(_WRITER)
        cluster = fetch(_CLUSTER)[0]["id"] if about["knows_cluster"] else ""
        login.database = f"{cluster}/{about['database']}"
        login.may_silence_triggers = about["is_recent"] and bool(fetch(_MAY_SILENCE_TRIGGERS))
    return login


def _command(setup: Setup, reader: str, database: str) -> str:
    words = ["stockade", "role", "URL", *setup.role_options]
    if reader and reader != mark.usual_name(database):
        words += ["--name", reader]
    return f"`{shlex.join(words)} --apply`"


def _read_catalog(fetch: Fetch, setup: Setup, made: Mark | None, objects: Objects) -> PgCatalog:
    try:
        return PgCatalog(fetch, setup.database, made.matched if made else {}, objects)
    except BadValue as bad:
        raise _deny(setup, "", bad.problem, f"The user must change the policy. {bad.fix}") from None


def _check_rights(login: Login, catalog: PgCatalog, setup: Setup, name: str, reader: str) -> None:
    rights = catalog.rights(name)
    if setup.database.enforce == "database":
        login.drift = catalog.excess(rights, reader)
    # The statement check refuses these tables however they are reached, and no rule hides their data.
    if not login.is_ours:
        unfollowed = {
            oid for oid, rules in catalog.access.items() if oid in catalog.lines or rules.withheld == tables.STATE_RULE
        }
        login.drift = {oid: what for oid, what in login.drift.items() if oid not in unfollowed}
    if login.drift and not login.is_ours:  # such a login never matched the policy, so all of it is refused
        excess = list(login.drift.values())
        reason = f"the login '{name}' can do more than the policy grants: {', '.join(excess[:3])}"
        if len(excess) > 3:
            reason += f", and {len(excess) - 3} more"
        instead = (
            f"The user can make a safe login with {login.repair_command}, or set `enforce: statement` (best effort)."
        )
        raise _deny(setup, ".enforce", reason, instead)
    if login.drift or catalog.stale:
        login.warning = f"The login '{name}' no longer matches the policy. `stockade role --check` shows how."
    for oid, table in catalog.stand_ins.items():
        if oid in rights:
            login.views[table.oid] = catalog.relations[oid].schema
            # A role that `has_views_for_hidden_columns` can bypass those views, since its grants hide the same.
            if rights.get(table.oid, Right()).reads and not catalog.access.get(table.oid, TableAccess()).row_filter:
                login.direct.add(table.oid)
    if login.is_ours:
        for oid, readable in catalog.readable(rights).items():
            visible = catalog.access[oid].visible(catalog.relations[oid].columns)
            if missing := [column for column in visible if column not in readable]:
                login.missing[oid] = missing


def _deny(setup: Setup, key: str, reason: str, instead: str) -> Denied:
    return Denied(deny(f"postgres.databases.{setup.name}{key}", reason, instead))
