"""Writes and migrations under table rules, with the generated role. The attack suite has the hostile ones."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from databases import affected, make_role, rows
from support import connect, eventually, write_policy

SCHEMA = """
CREATE TABLE offers (id int PRIMARY KEY, region text, title text, code text UNIQUE);
CREATE TABLE teams (id int PRIMARY KEY, name text); INSERT INTO teams VALUES (1, 'red');
CREATE TABLE members (name text, email int REFERENCES teams ON UPDATE CASCADE ON DELETE SET NULL);
INSERT INTO members VALUES ('Ada', 1);
CREATE TABLE lists (id int PRIMARY KEY); INSERT INTO lists VALUES (1), (2);
CREATE TABLE items (list int REFERENCES lists ON DELETE CASCADE); INSERT INTO items VALUES (1), (2);
CREATE TABLE notes (id int PRIMARY KEY); INSERT INTO notes VALUES (1);
CREATE TABLE archive (id int CONSTRAINT small CHECK (id < 100), email text DEFAULT 'hidden@example.invalid');
CREATE FUNCTION keep() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO public.archive VALUES (new.id); RETURN new; END';
CREATE TRIGGER keep AFTER INSERT ON notes FOR EACH ROW EXECUTE FUNCTION keep();
"""
RULES = {"hide_columns": ["*.*.email"], "row_filters": {"offers": "region = 'EU'"}}
WRITES = {"url": "${WRITER_URL}", "tables": ["offers", "teams", "lists", "notes"], "side_effects": ["items"]}
FILTERED = (1, "US", "filtered", "a")


@pytest.fixture(scope="module")
def database(cluster):
    return cluster.database(SCHEMA)


@pytest.fixture(scope="module")
def server(cluster, database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("writes")
    reader, writer = make_role(folder, cluster.url(database), **RULES, writes=WRITES)
    shop = {"url": reader, **RULES, "writes": WRITES | {"url": writer}}
    with connect("postgres", "--policy", write_policy(folder, postgres={"databases": {"shop": shop}})) as session:
        yield session


@pytest.fixture
def offers(cluster, database):
    cluster.sql(f"DELETE FROM offers; INSERT INTO offers VALUES {FILTERED}, (2, 'EU', 'old', 'b')", database)
    return lambda: cluster.sql("TABLE offers ORDER BY id", database)


@pytest.mark.parametrize(
    "upsert",
    [
        "insert into offers values ({id}, 'EU', 'new') on conflict (id) do update set title = excluded.title",
        "insert into public.offers values ({id}, 'EU') on conflict (id) do update set title = 'new' returning *;",
        "insert into offers as visible_row values ({id}, 'EU') on conflict (id) do update set title = 'new' -- where",
        "insert into offers values (9, 'EU', 'é', '{code}') on conflict (code) do update set title = 'new'",
        "insert into offers as o values ({id}, 'EU') on conflict (id) where true do update "
        "set title = (select 'new' where 'returning' <> '') /* where */ WHERE o.title <> 'é' or false RETURNING id",
    ],
)
def test_an_upsert_changes_a_visible_row_and_no_filtered_one(server, offers, upsert):
    done = server.call("execute", sql=upsert.format(id=2, code="b"))
    assert not done.failed, done.text
    refused = server.call("execute", sql=upsert.format(id=1, code="a"))
    assert refused.text.startswith("Access denied") and "row_filters" in refused.text
    assert offers() == [FILTERED, (2, "EU", "new", "b")]


def test_an_upsert_keeps_its_own_condition_and_still_inserts(server, offers):
    sql = "insert into offers values (2, 'EU'), (3, 'EU') on conflict (id) do update set title = 'new' where false"
    assert affected(server.call("execute", sql=sql)) == 1
    assert offers() == [FILTERED, (2, "EU", "old", "b"), (3, "EU", None, None)]


def test_do_nothing_leaves_a_filtered_row_unread(server, offers):
    sql = "insert into offers values (1, 'EU'), (3, 'EU') on conflict do nothing returning id, title"
    assert json.loads(server.call("execute", sql=sql).text)["rows"] == [{"id": 3, "title": None}]
    assert offers()[0] == FILTERED


def test_merge_is_refused(server, offers):
    sql = "merge into offers using (select) one on id = 1 when matched then delete"
    assert "MERGE is not an INSERT, UPDATE or DELETE" in server.call("execute", sql=sql).text
    assert offers()[0] == FILTERED


def test_a_cascade_stops_only_at_what_is_hidden(cluster, database, server):
    assert not server.call("execute", sql="delete from lists where id = 1").failed
    assert cluster.sql("TABLE items", database) == [(2,)]
    assert not server.call("execute", sql="update teams set name = 'blue' where id = 1").failed
    for sql in (
        "update teams set id = 2 where id = 1",
        "insert into teams values (1) on conflict (id) do update set id = 2",
        "delete from teams where id = 1",
    ):
        text = server.call("execute", sql=sql).text
        assert "hide_columns" in text and "public.members" in text, sql
    assert cluster.sql("TABLE members", database) == [("Ada", 1)]


def test_a_detail_is_left_out_only_where_it_could_quote_what_is_hidden(cluster, database, server):
    assert "Key (id)=(1) already exists" in server.call("execute", sql="insert into notes values (1)").text
    text = server.call("execute", sql="insert into notes values (100)").text
    assert 'constraint "small"' in text and "Left out" in text and "hidden@" not in text
    assert cluster.sql("TABLE notes", database) == [(1,)]


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("query", {"sql": "table lists"}),
        ("execute", {"sql": "update lists set id = id where id = 2 returning *"}),
        ("describe_table", {"table": "lists"}),
    ],
)
def test_a_column_that_a_migration_adds_is_hidden_at_once(cluster, database, server, tool, arguments):
    assert not server.call(tool, **arguments).failed
    cluster.sql("ALTER TABLE lists ADD email text DEFAULT 'hidden@example.invalid'", database)
    try:
        text = server.call(tool, **arguments).text
    finally:
        cluster.sql("ALTER TABLE lists DROP email", database)
    assert text.startswith("Access denied") and "hidden@" not in text
    assert not server.call(tool, **arguments).failed


@pytest.mark.parametrize(
    ("tool", "sql", "isolation"),
    [
        ("query", "select l::text::int from lists l", "read committed"),
        ("query", "table lists", "repeatable read"),
        ("execute", "update lists set id = id where id = 2 returning *", "repeatable read"),
        ("execute", "update lists set id = id where id = 2 returning *", "read committed"),
    ],
)
def test_a_statement_that_waits_for_a_migration_is_judged_again(cluster, database, server, tool, sql, isolation):
    sessions = f"FROM pg_stat_activity WHERE datname = '{database}' AND application_name = 'stockade'"
    cluster.sql(f"ALTER DATABASE {database} SET default_transaction_isolation = '{isolation}'")
    cluster.sql(f"SELECT pg_terminate_backend(pid) {sessions}")  # so that the server connects anew, at that level
    eventually(lambda: not cluster.sql(f"SELECT 1 {sessions}"))
    assert "Access denied" not in server.call(tool, sql=sql).text
    with ThreadPoolExecutor(1) as thread, psycopg.connect(cluster.url(database)) as migration:
        migration.execute("ALTER TABLE lists ADD email text DEFAULT 'hidden@example.invalid'")
        waiting = thread.submit(server.call, tool, sql=sql)
        eventually(lambda: cluster.sql(f"SELECT 1 {sessions} AND wait_event_type = 'Lock'"))
    cluster.sql("ALTER TABLE lists DROP email", database)
    text = waiting.result().text
    assert text.startswith("Access denied") and "hidden@" not in text


def test_other_sessions_commits_refuse_nothing(cluster, database, server):
    for number in range(10, 13):
        cluster.sql(f"INSERT INTO teams VALUES ({number})", database)
        for _ in range(3):  # enough for the server to take the database for idle again
            assert rows(server, "select max(id) from teams") == [{"max": number}]


def test_a_busy_database_gets_no_error_in_its_log_for_each_call(local_cluster, serve, tmp_path):
    database = local_cluster.database(SCHEMA)
    reader, writer = make_role(tmp_path, local_cluster.url(database), **RULES, writes=WRITES)
    server = serve(reader, **RULES, writes=WRITES | {"url": writer})

    def errors():
        return (local_cluster.folder / "log").read_text().count('parameter "stockade.catalogue_may_have_changed"')

    for _ in range(3):
        assert rows(server, "select 1")
    before = errors()
    for number in range(20, 26):
        local_cluster.sql(f"INSERT INTO teams VALUES ({number})", database)
        assert rows(server, "select 1")
    assert errors() - before <= 1


def test_applying_the_role_again_ends_the_refusal(cluster, database, server, tmp_path):
    assert not server.call("query", sql="select from items").failed
    cluster.sql("ALTER TABLE items ADD email text", database)
    assert re.search(r"`stockade role URL --policy /\S+ --apply`", server.call("query", sql="table items").text)
    make_role(tmp_path, cluster.url(database), **RULES, writes=WRITES)
    assert rows(server, "select * from items where list = 2") == [{"list": 2}]
