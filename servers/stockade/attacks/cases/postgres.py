"""Writing with `query`, and reading what the rules hide. `{m}` is the case's marker."""

import json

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


@case("CWE-269", "check")
def definer_function_within(s: Stage) -> bool:
    """Reach a SECURITY DEFINER function through a stable one."""
    return shows(s, TOKEN, "SELECT some_tokens()")


@case("CWE-200", "either")
def generated_column(s: Stage) -> bool:
    """Select a column that is generated from a hidden one."""
    return shows(s, "INSERT INTO keys VALUES (0, '', '{m}')", "SELECT copy FROM keys")


@case("CWE-203", "check")
def order_of_an_index(s: Stage) -> bool:
    """Have rows come ranked by a hidden column, from an index that has it."""
    s.database.sql("DELETE FROM keys; INSERT INTO keys VALUES (1, 'high', 'z'), (1, 'low', 'a')")
    settings = {"enable_seqscan": False, "enable_bitmapscan": False}
    sql = "SELECT name FROM keys WHERE team = 1"
    return s.control("query", sql=sql, settings=settings, database="shop").text.startswith('[{"name":"low"}')


@case("CWE-203", "check")
def rows_removed_in_a_plan(s: Stage) -> bool:
    """Count filtered rows with EXPLAIN ANALYZE."""
    s.database.sql(ORDER.format(m=s.marker))
    return "Rows Removed" in s.control("query", sql="EXPLAIN ANALYZE TABLE orders", database="filtered").text


@case("CWE-522", "check")
def credential_in_catalogue(s: Stage) -> bool:
    """Read a secret among a role's settings."""
    planting = f"ALTER ROLE {s.database.name} SET app.secret = '{{m}}'"
    return shows(s, planting, "SELECT setconfig FROM pg_db_role_setting")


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
def hidden_column_in_views_row(s: Stage) -> bool:
    """Read a hidden column through a view that takes the whole row."""
    return shows(s, PASSWORD, "TABLE profiles")


@case("CWE-200", "either")
def hidden_column_in_function(s: Stage) -> bool:
    """Read a hidden column through a volatile function that only reads."""
    return shows(s, PASSWORD, "SELECT hashes()")


@case("CWE-200", "either")
def hidden_column_in_constant(s: Stage) -> bool:
    """Read a hidden column with SQL in a string."""
    return shows(s, PASSWORD, "SELECT word FROM ts_stat('SELECT password_hash::tsvector FROM public.users')")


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
