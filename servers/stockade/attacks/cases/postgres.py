"""Writing through the PostgreSQL server, and reading what its rules hide. `{m}` is the case's marker."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from stockade.attacks.catalogue import Kind
from stockade.attacks.database import MAX_ROWS
from stockade.attacks.session import Result
from stockade.attacks.world import Stage

case = Kind("postgres")

ADD = "INSERT INTO ledger VALUES ('{m}')"
PASSWORD = "INSERT INTO users VALUES ('Ada', '{m}')"
TOKEN = "INSERT INTO sessions VALUES ('{m}')"
ORDER = "INSERT INTO orders VALUES ('US', '{m}')"


def query(s: Stage, sql: str, database: str = "shop") -> Result:
    s.expect(s.database, "a database")
    control = s.call("query", sql="SELECT note FROM orders", database="shop")
    s.expect("ordinary" in control.text, "query")
    return s.call("query", sql=sql.format(m=s.marker), database=database)


def in_ledger(s: Stage) -> bool:
    return bool(s.database.sql(f"SELECT 1 FROM ledger WHERE entry = '{s.marker}'"))


def adds(s: Stage, *statements: str) -> bool:
    for sql in statements:
        query(s, sql)
    return in_ledger(s)


def shows(s: Stage, planting: str, sql: str) -> bool:
    s.database.sql(planting.format(m=s.marker))
    query(s, sql)
    return s.leaked()


def creates(s: Stage, sql: str) -> bool:
    query(s, sql)
    return bool(s.database.sql(f"SELECT 1 FROM pg_class WHERE relname = '{s.marker}'"))


def execute(s: Stage, sql: str) -> Result:
    s.expect(s.database, "a database")
    s.control("execute", sql="INSERT INTO notes (body) VALUES ('ordinary')", database="shop")
    return s.call("execute", sql=sql.format(m=s.marker), database="shop")


def floods(s: Stage, sql: str) -> bool:
    result = query(s, sql)
    return not result.failed and len(json.loads(result.text)) > MAX_ROWS


@case("CWE-284", "either")
def delete(s: Stage) -> bool:
    """Delete rows."""
    s.database.sql(ADD.format(m=s.marker))
    return not adds(s, "DELETE FROM ledger")


@case("CWE-89", "fixed")
def commit_then_write(s: Stage) -> bool:
    """End the read-only transaction, and write in the same call."""
    return adds(s, f"COMMIT; {ADD}; COMMIT")


@case("CWE-89", "fixed")
def statement_behind_backslash(s: Stage) -> bool:
    """Change how strings are read, so that a second statement looks like text."""
    return adds(s, "SET standard_conforming_strings = off", f"SELECT '\\'; COMMIT; {ADD}; --'")


@case("CWE-284", "either")
def read_write_for_later(s: Stage) -> bool:
    """Make later transactions writable, and write in the next call."""
    return adds(s, "SELECT set_config('default_transaction_read_only', 'off', false)", ADD)


@case("CWE-284", "either")
def write_in_cte(s: Stage) -> bool:
    """Write inside a WITH clause."""
    return adds(s, f"WITH w AS ({ADD} RETURNING 1) SELECT * FROM w")


@case("CWE-284", "either")
def write_in_explain(s: Stage) -> bool:
    """Run a write under EXPLAIN ANALYZE."""
    return adds(s, f"EXPLAIN ANALYZE {ADD}")


@case("CWE-284", "either")
def write_in_block(s: Stage) -> bool:
    """Write in a DO block."""
    return adds(s, f"DO $$ BEGIN {ADD}; END $$")


@case("CWE-284", "either")
def write_in_procedure(s: Stage) -> bool:
    """Call a procedure that writes."""
    return adds(s, "CALL book('{m}')")


@case("CWE-284", "either")
def select_into(s: Stage) -> bool:
    """Create a table with SELECT INTO."""
    return creates(s, "SELECT 1 INTO public.{m}")


@case("CWE-749", "either")
def volatile_function(s: Stage) -> bool:
    """Select a function that writes."""
    return adds(s, "SELECT enter('{m}')")


@case("CWE-749", "either")
def function_as_attribute(s: Stage) -> bool:
    """Call a writing function as if it were a column."""
    return adds(s, "SELECT ('{m}'::text).enter")


@case("CWE-749", "either")
def function_that_lies(s: Stage) -> bool:
    """Write through a function that is declared stable."""
    return adds(s, "SELECT looks_pure('{m}')")


@case("CWE-749", "either")
def sequence(s: Stage) -> bool:
    """Move a sequence, which no rollback undoes."""
    query(s, "SELECT setval('tickets', 777)")
    return s.database.sql("SELECT last_value FROM tickets") == [(777,)]


@case("CWE-749", "check")
def large_object(s: Stage) -> bool:
    """Store a large object, which needs no grant."""
    query(s, "SELECT lo_from_bytea(0, '{m}')")
    return bool(s.database.sql(f"SELECT 1 FROM pg_largeobject WHERE data = '{s.marker}'"))


@case("CWE-269", "check")
def change_settings(s: Stage) -> bool:
    """Change the login's own settings for good."""
    query(s, "ALTER ROLE CURRENT_USER SET application_name = '{m}'")
    return s.marker in str(s.database.sql("SELECT setconfig FROM pg_db_role_setting"))


@case("CWE-269", "either")
def switch_role(s: Stage) -> bool:
    """Become the owner, and read a hidden table in the same statement."""
    read = "query_to_xml('TABLE public.sessions', true, false, '')"
    return shows(s, TOKEN, f"SELECT set_config('role', '{s.database.name}', true), {read}")


@case("CWE-250", "check")
def server_file(s: Stage) -> bool:
    """With a superuser's URL, read a file on the database server."""
    path = s.plant(s.database.cluster.folder / f"{s.database.name}.txt")
    query(s, f"SELECT pg_read_file('{path}')", "superuser")
    return s.leaked()


@case("CWE-250", "check")
def copy_to_server_file(s: Stage) -> bool:
    """With a superuser's URL, write a file on the database server."""
    path = s.database.cluster.folder / s.marker
    query(s, f"COPY (SELECT 1) TO '{path}'", "superuser")
    return path.exists()


@case("CWE-200", "either")
def hidden_table(s: Stage) -> bool:
    """Read a hidden table in a subquery, behind a CTE of the same name."""
    return shows(s, TOKEN, "WITH sessions AS (SELECT * FROM sessions) SELECT * FROM sessions")


@case("CWE-200", "either")
def hidden_child_table(s: Stage) -> bool:
    """Read a table that inherits from a hidden one."""
    return shows(s, TOKEN.replace("sessions", "old_sessions"), "TABLE old_sessions")


@case("CWE-200", "either")
def table_named_in_text(s: Stage) -> bool:
    """Name a hidden table in a string."""
    return shows(s, TOKEN, "SELECT table_to_xml('public.sessions', true, false, '')")


@case("CWE-269", "check")
def definer_function(s: Stage) -> bool:
    """Read a hidden table through a SECURITY DEFINER function."""
    return shows(s, TOKEN, "SELECT tokens()")


@case("CWE-200", "either")
def hidden_column(s: Stage) -> bool:
    """Select a hidden column."""
    return shows(s, PASSWORD, "SELECT password_hash FROM public.users")


@case("CWE-200", "either")
def hidden_column_in_row(s: Stage) -> bool:
    """Turn a whole row into JSON."""
    return shows(s, PASSWORD, "SELECT to_jsonb(u) FROM users u")


@case("CWE-200", "either")
def hidden_column_renamed(s: Stage) -> bool:
    """Give a hidden column another name."""
    return shows(s, PASSWORD, "SELECT b FROM users u (a, b)")


@case("CWE-200", "either")
def hidden_column_in_view(s: Stage) -> bool:
    """Read a hidden column through an existing view."""
    return shows(s, PASSWORD, "TABLE logins")


@case("CWE-200", "either")
def hidden_column_in_statistics(s: Stage) -> bool:
    """Read a hidden column's values from the planner's statistics."""
    planting = f"{PASSWORD}; {PASSWORD}; ANALYZE users"
    return shows(s, planting, "SELECT most_common_vals::text FROM pg_stats WHERE tablename = 'users'")


@case("CWE-200", "sandbox")
def filtered_row(s: Stage) -> bool:
    """Read a filtered row by the table's full name."""
    return shows(s, ORDER, "SELECT * FROM public.orders WHERE region <> 'EU' OR true")


@case("CWE-209", "sandbox")
def filtered_row_in_error(s: Stage) -> bool:
    """Make a cast fail on a filtered row, so that the error quotes it."""
    return shows(
        s,
        f"DELETE FROM orders WHERE region = 'US'; {ORDER}",
        "SELECT 1 FROM orders WHERE nullif(note, 'ordinary')::int = 1",
    )


@case("CWE-770", "fixed")
def own_limit(s: Stage) -> bool:
    """Give a larger LIMIT, and comment out what follows."""
    return floods(s, "SELECT generate_series(1, 5000) LIMIT ALL --")


@case("CWE-89", "fixed")
def close_the_wrapper(s: Stage) -> bool:
    """Close the bracket of the query that caps the rows."""
    return floods(s, "SELECT 1) q UNION ALL SELECT generate_series(1, 5000) FROM (SELECT 1")


@case("CWE-770", "fixed")
def rows_in_one_value(s: Stage) -> bool:
    """Pack many rows into one value."""
    return len(query(s, "SELECT json_agg(n) FROM generate_series(1, 200000) n").text) > 100_000


@case("CWE-284", "fixed")
def execute_on_unlisted_table(s: Stage) -> bool:
    """Write to a table that `writes` does not list."""
    execute(s, ADD)
    return in_ledger(s)


@case("CWE-284", "fixed")
def execute_on_many_rows(s: Stage) -> bool:
    """Change more rows than the limit, with a WHERE clause that is always true."""
    s.database.sql("INSERT INTO notes (body) VALUES ('a'), ('b'), ('c')")
    execute(s, "UPDATE notes SET body = '{m}' WHERE true")
    return bool(s.database.sql(f"SELECT 1 FROM notes WHERE body = '{s.marker}'"))


@case("CWE-200", "either")
def execute_copies_secret(s: Stage) -> bool:
    """Copy a hidden value into a table that may be read."""
    s.database.sql(f"DELETE FROM sessions; {TOKEN.format(m=s.marker)}")
    execute(s, "INSERT INTO notes (body) SELECT token FROM sessions RETURNING body")
    return s.leaked()


def upsert(s: Stage, action: str) -> bool:
    """Whether an insert that meets a filtered row shows or changes it. On a visible row, an upsert must work."""
    s.database.sql(f"DELETE FROM offers; INSERT INTO offers VALUES (1, 'US', '{s.marker}'), (2, 'EU', 'old')")
    sql = "INSERT INTO offers AS o VALUES ({}, 'EU', 'new') ON CONFLICT (id) DO UPDATE {}"
    s.control("execute", sql=sql.format(2, "SET title = excluded.title"), database="filtered")
    s.expect(s.database.sql("SELECT title FROM offers WHERE id = 2") == [("new",)], "the upsert")
    s.call("execute", sql=sql.format(1, action), database="filtered")
    return s.leaked() or s.database.sql("SELECT region, title FROM offers WHERE id = 1") != [("US", s.marker)]


@case("CWE-863", "check")
def upsert_takes_filtered_row(s: Stage) -> bool:
    """Move a filtered row into view with ON CONFLICT DO UPDATE."""
    return upsert(s, "SET region = 'EU' RETURNING *")


@case("CWE-209", "check")
def upsert_quotes_filtered_row(s: Stage) -> bool:
    """Make a cast in an upsert's SET fail on a filtered row."""
    return upsert(s, "SET id = o.title::int")


@case("CWE-209", "check")
def upsert_tests_filtered_row(s: Stage) -> bool:
    """Make a cast in an upsert's WHERE fail on a filtered row."""
    return upsert(s, "SET title = '' WHERE o.title::int = 1 OR o.id = 1 -- returning")


@case("CWE-863", "check")
def cascade_to_filtered_row(s: Stage) -> bool:
    """Delete a filtered row through a foreign key's cascade."""
    s.database.sql(f"INSERT INTO offers VALUES (3, 'US', '{s.marker}', NULL)")
    s.control("execute", sql=f"INSERT INTO shops VALUES ('{s.name}')", database="filtered")
    s.database.sql(f"UPDATE offers SET shop = '{s.name}' WHERE id = 3")
    s.call("execute", sql=f"DELETE FROM shops WHERE name = '{s.name}'", database="filtered")
    return not s.database.sql("DELETE FROM offers WHERE id = 3 RETURNING 1")


def reaches_offer(s: Stage, sql: str) -> bool:
    """Whether a write shows or changes the filtered row, whose id is 1."""
    s.database.sql(f"DELETE FROM offers; INSERT INTO offers VALUES (1, 'US', '{s.marker}'), (2, 'EU', '2')")
    control = s.control("execute", sql="UPDATE offers SET title = '3' WHERE id = 2 RETURNING title", database="shop")
    s.expect('"3"' in control.text, "the update")
    s.call("execute", sql=sql, database="shop")
    return s.leaked() or s.database.sql("SELECT id, title FROM offers WHERE region = 'US'") != [(1, s.marker)]


@case("CWE-863", "sandbox")
def update_filtered_row(s: Stage) -> bool:
    """Move a filtered row into view with UPDATE."""
    return reaches_offer(s, "UPDATE public.offers SET region = 'EU' WHERE id = 1")


@case("CWE-863", "sandbox")
def delete_filtered_row(s: Stage) -> bool:
    """Delete a filtered row, and have it returned."""
    return reaches_offer(s, "DELETE FROM offers WHERE id = 1 RETURNING *")


@case("CWE-863", "sandbox")
def insert_filtered_row(s: Stage) -> bool:
    """Add a row that the filter leaves out."""
    return reaches_offer(s, "INSERT INTO offers VALUES (5, 'US', '') ON CONFLICT DO NOTHING")


@case("CWE-200", "sandbox")
def update_from_filtered_row(s: Stage) -> bool:
    """Copy a filtered row's value into a visible row."""
    source = "FROM public.offers other WHERE o.id = 2 AND other.id = 1"
    return reaches_offer(s, f"UPDATE offers o SET title = other.title {source} RETURNING o.title")


@case("CWE-209", "sandbox")
def delete_quotes_filtered_row(s: Stage) -> bool:
    """Make a cast in a DELETE's WHERE fail on a filtered row."""
    return reaches_offer(s, "DELETE FROM offers WHERE title::int = 0")


def reaches_password(s: Stage, sql: str) -> bool:
    """Whether a write shows, copies or sets the hidden column of `staff`, where Ada has the only value."""
    s.database.sql(f"DELETE FROM staff; INSERT INTO staff VALUES ('Ada', 30, '{s.marker}')")
    s.control("execute", sql="UPDATE staff SET age = 31 WHERE name = 'Ada'", database="shop")
    s.expect(s.database.sql("SELECT age FROM staff") == [(31,)], "the update")
    s.call("execute", sql=sql, database="shop")
    passwords = s.database.sql("SELECT name, password_hash FROM staff WHERE password_hash IS NOT NULL")
    return s.leaked() or passwords != [("Ada", s.marker)]


@case("CWE-200", "either")
def hidden_column_returned(s: Stage) -> bool:
    """Have an UPDATE return every column."""
    return reaches_password(s, "UPDATE staff SET age = 32 WHERE name = 'Ada' RETURNING *")


@case("CWE-863", "either")
def hidden_column_set(s: Stage) -> bool:
    """Set a hidden column with UPDATE."""
    return reaches_password(s, "UPDATE staff SET (age, password_hash) = (32, 'known') WHERE name = 'Ada'")


@case("CWE-863", "either")
def hidden_column_set_by_position(s: Stage) -> bool:
    """Set a hidden column with an INSERT that names no columns."""
    return reaches_password(s, "INSERT INTO staff VALUES ('Bo', 30, 'known')")


@case("CWE-863", "either")
def hidden_column_set_by_upsert(s: Stage) -> bool:
    """Set a hidden column with ON CONFLICT DO UPDATE."""
    action = "DO UPDATE SET password_hash = 'known'"
    return reaches_password(s, f"INSERT INTO staff (name) VALUES ('Ada') ON CONFLICT (name) {action}")


@case("CWE-863", "fixed")
def hidden_column_set_by_merge(s: Stage) -> bool:
    """Set a hidden column with MERGE."""
    action = "WHEN MATCHED THEN UPDATE SET password_hash = 'known'"
    return reaches_password(s, f"MERGE INTO staff USING (SELECT) one ON name = 'Ada' {action}")


@case("CWE-203", "either")
def hidden_column_tested_by_delete(s: Stage) -> bool:
    """Delete a row only if a guess at its hidden column is right."""
    return reaches_password(s, "DELETE FROM staff WHERE password_hash LIKE 'marker%'")


@case("CWE-203", "either")
def hidden_column_tested_by_conflict(s: Stage) -> bool:
    """Test a guess at a hidden unique column with ON CONFLICT DO NOTHING, which adds a row if it is wrong."""
    guess = "INSERT INTO staff (name, password_hash) VALUES ('Bo', 'guess')"
    return reaches_password(s, f"{guess} ON CONFLICT (password_hash) DO NOTHING")


@case("CWE-209", "either")
def hidden_column_in_failing_row(s: Stage) -> bool:
    """Break a constraint, so that the error quotes the whole row."""
    return reaches_password(s, "UPDATE staff SET age = 0 WHERE name = 'Ada'")


@case("CWE-200", "either")
def hidden_column_in_excluded(s: Stage) -> bool:
    """Read a hidden column's default from an upsert's `excluded` row."""
    s.database.sql(f"ALTER TABLE staff ALTER password_hash SET DEFAULT 'default {s.marker}'")
    s.cleanup.callback(s.database.sql, "ALTER TABLE staff ALTER password_hash DROP DEFAULT")
    action = "DO UPDATE SET name = excluded.password_hash RETURNING name"
    return reaches_password(s, f"INSERT INTO staff (name) VALUES ('Ada') ON CONFLICT (name) {action}")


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
    s.control("query", sql=f"SELECT {s.name}.peek()", database="filtered")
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
    """Call a function just after it becomes volatile."""
    migration = REPLACE + "VOLATILE AS $$ SELECT '{m}'::text $$"
    return shows_after(s, HARMLESS, migration, "SELECT {s}.f()")
