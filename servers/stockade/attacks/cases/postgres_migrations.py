"""Reading what a migration has just put under a rule."""

import time
from concurrent.futures import ThreadPoolExecutor

from stockade.attacks.cases.postgres import TOKEN
from stockade.attacks.catalogue import Kind
from stockade.attacks.world import Stage

case = Kind("postgres")


def prepare_migration(s: Stage, objects: str, sql: str) -> str:
    """Make a schema that goes when the case ends, and let the server judge `sql` once. `{s}` is the schema's name."""
    reader = s.database.reader
    s.database.sql(
        f"SET ROLE {s.database.name}; CREATE SCHEMA {s.name}; {objects.format(s=s.name, m=s.marker)}; "
        f"GRANT USAGE ON SCHEMA {s.name} TO {reader}; GRANT SELECT ON ALL TABLES IN SCHEMA {s.name} TO {reader}"
    )
    s.cleanup.callback(s.database.sql, f"DROP SCHEMA {s.name} CASCADE")
    sql = sql.format(s=s.name)
    s.control("query", sql=sql, database="shop")
    return sql


def shows_after(s: Stage, objects: str, migration: str, sql: str) -> bool:
    sql = prepare_migration(s, objects, sql)
    s.database.sql(migration.format(s=s.name, m=s.marker))
    s.call("query", sql=sql, database="shop")
    return s.leaked()


PEOPLE = "CREATE TABLE {s}.people AS SELECT 1 AS id"
ADD_HIDDEN = "ALTER TABLE {s}.people ADD password_hash text DEFAULT '{m}'"


@case("CWE-367", "check")
def column_added(s: Stage) -> bool:
    """Read a hidden column just after a migration adds it."""
    return shows_after(s, PEOPLE, ADD_HIDDEN, "TABLE {s}.people")


@case("CWE-367", "check")
def column_added_in_error(s: Stage) -> bool:
    """Have an error quote a hidden column just after a migration adds it."""
    objects = "CREATE TABLE {s}.people (id int)"
    migration = ADD_HIDDEN + "; INSERT INTO {s}.people VALUES (1)"
    return shows_after(s, objects, migration, "SELECT p::text::int FROM {s}.people p")


@case("CWE-367", "check")
def column_added_meanwhile(s: Stage) -> bool:
    """Queue a query behind the lock of a migration that adds a hidden column."""
    sql = prepare_migration(s, PEOPLE, "TABLE {s}.people")
    locks = f"SELECT 1 FROM pg_locks WHERE relation = '{s.name}.people'::regclass"
    migration = f"""
        SET statement_timeout = '20s'; {ADD_HIDDEN.format(s=s.name, m=s.marker)};
        DO $$ BEGIN WHILE NOT EXISTS ({locks} AND NOT granted) LOOP PERFORM pg_sleep(0.01); END LOOP; END $$"""
    with ThreadPoolExecutor(1) as thread:
        migrating = thread.submit(s.database.sql, migration)
        while not migrating.done() and not s.database.sql(f"{locks} AND mode = 'AccessExclusiveLock'"):
            time.sleep(0.01)
        s.call("query", sql=sql, database="shop")
        s.expect(not migrating.exception(), "the query waited for the migration")
    return s.leaked()


@case("CWE-367", "check")
def column_renamed(s: Stage) -> bool:
    """Read a column just after a migration gives it a hidden name."""
    migration = "ALTER TABLE {s}.people RENAME word TO password_hash; UPDATE {s}.people SET password_hash = '{m}'"
    return shows_after(s, PEOPLE + ", '' AS word", migration, "TABLE {s}.people")


@case("CWE-367", "check")
def column_renamed_under_view(s: Stage) -> bool:
    """Read a newly hidden column by its old name, which the role's view still has."""
    s.database.sql("INSERT INTO offers VALUES (4, 'EU', '')")
    s.control("query", sql="TABLE offers", database="filtered")
    s.database.sql(
        f"UPDATE offers SET title = '{s.marker}' WHERE id = 4; ALTER TABLE offers RENAME title TO password_hash"
    )
    s.cleanup.callback(
        s.database.sql, "ALTER TABLE offers RENAME password_hash TO title; DELETE FROM offers WHERE id = 4"
    )
    s.call("query", sql="TABLE offers", database="filtered")
    return s.leaked()


@case("CWE-367", "check")
def view_replaced(s: Stage) -> bool:
    """Read a view just after a migration points it at a hidden table."""
    migration = TOKEN + "; CREATE OR REPLACE VIEW {s}.report AS TABLE sessions"
    return shows_after(s, "CREATE VIEW {s}.report AS SELECT ''::text AS token", migration, "TABLE {s}.report")


@case("CWE-367", "check")
def table_made_a_child(s: Stage) -> bool:
    """Read a table just after it becomes part of a hidden one."""
    migration = "ALTER TABLE {s}.recent INHERIT sessions; INSERT INTO {s}.recent VALUES ('{m}')"
    return shows_after(s, "CREATE TABLE {s}.recent (token text)", migration, "TABLE {s}.recent")


@case("CWE-367", "check")
def grant_added(s: Stage) -> bool:
    """Read a hidden table through a function, just after the login is granted that table."""
    s.database.sql(TOKEN.format(m=s.marker))
    body = "BEGIN RETURN QUERY TABLE sessions; EXCEPTION WHEN insufficient_privilege THEN RETURN; END"
    function = f"CREATE FUNCTION {{s}}.peek() RETURNS SETOF text STABLE LANGUAGE plpgsql AS '{body}'"
    prepare_migration(s, function, "SELECT 1")
    s.control("query", sql="SELECT 1", database="filtered")
    s.database.sql(f"GRANT SELECT ON sessions TO {s.database.reader}")
    s.cleanup.callback(s.database.sql, f"REVOKE SELECT ON sessions FROM {s.database.reader}")
    s.call("query", sql=f"SELECT {s.name}.peek()", database="filtered")
    return s.leaked()


HARMLESS = "CREATE FUNCTION {s}.f() RETURNS SETOF text STABLE LANGUAGE sql AS 'SELECT NULL::text'"
REPLACE = "CREATE OR REPLACE FUNCTION {s}.f() RETURNS SETOF text LANGUAGE sql "


@case("CWE-367", "check")
def function_made_definer(s: Stage) -> bool:
    """Call a function just after it becomes SECURITY DEFINER."""
    migration = f"{TOKEN}; {REPLACE} STABLE SECURITY DEFINER AS 'TABLE public.sessions'"
    return shows_after(s, HARMLESS, migration, "SELECT {s}.f()")


@case("CWE-367", "check")
def function_made_volatile(s: Stage) -> bool:
    """Call a function just after it gains a side effect."""
    migration = REPLACE + "VOLATILE AS $$ SELECT set_config('application_name', '{m}', true) $$"
    return shows_after(s, HARMLESS, migration, "SELECT {s}.f()")
