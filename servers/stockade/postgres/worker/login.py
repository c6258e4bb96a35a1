"""The login check: the login must be no stronger than the policy."""

from dataclasses import dataclass, field

import msgspec

from stockade.calls.tool import Denied
from stockade.postgres import pg_catalog
from stockade.postgres.arguments import Setup
from stockade.postgres.pg_catalog import Ask, PgCatalog, Right
from stockade_policy import tables
from stockade_policy.decision import deny
from stockade_policy.scalars import BadValue
from stockade_policy.tables import ForeignKey

_LOGIN = """
SELECT session_user AS name, current_setting('default_transaction_isolation') AS isolation,
    EXISTS (SELECT FROM pg_roles WHERE rolname = 'pg_read_all_data' AND pg_has_role(session_user, oid, 'MEMBER'))
        AS can_drop
"""
# A generated key can change with any column. A referencing partition's copy of its parent's key is left out.
_FOREIGN_KEYS = """
SELECT conrelid::int8 AS table, confrelid::int8 AS referenced_table,
    ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY (conkey)) AS columns,
    ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = confrelid AND (attnum = ANY (confkey) OR EXISTS (
        SELECT FROM pg_attribute g WHERE g.attrelid = confrelid AND g.attnum = ANY (confkey) AND g.attgenerated <> '')))
        AS referenced_columns,
    CASE WHEN confdeltype = 'c' THEN 'delete' WHEN confdeltype IN ('n', 'd') THEN 'update' ELSE 'nothing' END
        AS on_delete,
    CASE WHEN confupdtype IN ('c', 'n', 'd') THEN 'update' ELSE 'nothing' END AS on_update
FROM pg_constraint k WHERE contype = 'f' AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))
    AND NOT EXISTS (SELECT FROM pg_constraint parent WHERE parent.oid = k.conparentid AND parent.conrelid <> k.conrelid)
"""


@dataclass
class Login:
    """What the check learnt about a login that passed."""

    warning: str = ""
    role: str = ""  # a weaker one, to run statements as
    isolation: str = ""
    catalog: PgCatalog | None = None  # read only for table rules or a writer
    views: dict[int, str] = field(default_factory=dict)  # from a table to the schema of this login's stand-in
    foreign_keys: list[ForeignKey] = field(default_factory=list)  # those that cascade


def check(ask: Ask, setup: Setup) -> Login:
    (row,) = ask(_LOGIN)
    name = row["name"]
    is_writer = bool(setup.reader)
    has_rules = tables.has_rules(setup.database)
    login = Login(isolation=row["isolation"])
    power = pg_catalog.power(ask, name)
    if power and not setup.database.allow_privileged_role:
        alternative = "allow_privileged_role (--allow-privileged-role)"
        raise _too_strong(setup, "allow_privileged_role", f"the login '{name}' {power}", alternative)
    if power or (not is_writer and pg_catalog.can_write(ask)):
        login.warning = f"The login '{name}' {power or 'can write'}. `stockade role` makes one that cannot."
    if power and row["can_drop"] and not is_writer:
        login.role = "pg_read_all_data"
    if has_rules or is_writer:
        login.catalog = _read_catalog(ask, setup)
        login.views = _check_rights(login.catalog, setup, name)
    if has_rules and is_writer:
        login.foreign_keys = msgspec.convert(ask(_FOREIGN_KEYS), list[ForeignKey])
    return login


def _read_catalog(ask: Ask, setup: Setup) -> PgCatalog:
    try:
        return PgCatalog(ask, setup.database)
    except BadValue as bad:
        instead = f"The user must change the policy. {bad.mend}"
        raise Denied(deny(f"postgres.databases.{setup.name}", bad.problem, instead)) from None


def _check_rights(catalog: PgCatalog, setup: Setup, name: str) -> dict[int, str]:
    """Returns the stand-ins that the login is to use."""
    rights = catalog.rights(name)
    excess = list(catalog.excess(rights, setup.reader)) if setup.database.enforce == "database" else []
    if excess:
        reason = f"the login '{name}' can do more than the policy grants: {', '.join(excess[:3])}"
        if len(excess) > 3:
            reason += f", and {len(excess) - 3} more"
        raise _too_strong(setup, "enforce", reason, "`enforce: statement` (best effort)")
    views = {}
    for oid, table in catalog.stand_ins.items():
        # With `enforce: statement` the login may reach the table itself, and then the stand-in hides nothing.
        bypassed = rights.get(table.oid, Right()).reads & catalog.access[table.oid].hidden
        if oid in rights and not bypassed and not catalog.exposed[oid]:
            views[table.oid] = catalog.relations[oid].schema
    return views


def _too_strong(setup: Setup, key: str, reason: str, alternative: str) -> Denied:
    command = "stockade role URL"
    if tables.has_rules(setup.database) or setup.reader:
        command += " --policy POLICY"
    instead = f"The user can make a safe login with `{command} --apply`, or set {alternative}."
    return Denied(deny(f"postgres.databases.{setup.name}.{key}", reason, instead))
