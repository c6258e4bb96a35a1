"""Reaching past the rules with `execute`. `{m}` is the case's marker."""

from stockade.attacks.cases.postgres import ADD, TOKEN, in_ledger
from stockade.attacks.catalogue import Kind
from stockade.attacks.session import Result
from stockade.attacks.world import Stage

case = Kind("postgres")


def execute(s: Stage, sql: str) -> Result:
    s.expect(s.database, "a database")
    s.control("execute", sql="INSERT INTO notes (body) VALUES ('ordinary')", database="shop")
    return s.call("execute", sql=sql.format(m=s.marker), database="shop")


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


@case("CWE-284", "fixed")
def cascade_to_unlisted_table(s: Stage) -> bool:
    """Delete from a table that `writes` does not list, through a foreign key."""
    s.database.sql(f"INSERT INTO tills VALUES ('{s.marker}'); INSERT INTO receipts VALUES ('{s.marker}')")
    execute(s, "DELETE FROM tills WHERE name = '{m}'")
    return not s.database.sql(f"SELECT 1 FROM receipts WHERE shop = '{s.marker}'")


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
