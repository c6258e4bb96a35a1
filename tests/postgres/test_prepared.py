"""Stockade's own statements stay prepared on a direct connection, and nothing that a statement runs can change them."""

import pytest

from databases import make_role, names, rows

SCHEMA = """
CREATE TABLE notes (id int PRIMARY KEY, body text); INSERT INTO notes VALUES (1, 'a'), (2, 'b'), (3, 'c');
CREATE FUNCTION run(sql text) RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; RETURN 1; END';
CREATE FUNCTION replace_all() RETURNS int LANGUAGE plpgsql AS $$
DECLARE own text;
BEGIN
    FOR own IN SELECT name FROM pg_prepared_statements LOOP
        EXECUTE format('DEALLOCATE %1$I; PREPARE %1$I AS SELECT ''[]''', own);
    END LOOP;
    RETURN 1;
END $$;
"""
FUNCTIONS = ["public.run", "public.replace_all"]


@pytest.fixture
def database(cluster):
    return cluster.database(SCHEMA)


@pytest.fixture
def server(cluster, database, serve):
    server = serve(cluster.url(database, database), functions=FUNCTIONS)
    for _ in range(3):
        assert names(server) == ["public.notes"]
        assert rows(server, "select 1")
    return server


def prepared(server):
    return rows(server, "select statement, from_sql from pg_prepared_statements")


def test_only_our_own_statements_are_prepared_and_they_see_each_change(cluster, database, server):
    for _ in range(8):  # a plan is kept from the sixth run on
        assert "body text" in server.call("describe_table", table="notes").text
        assert len(rows(server, "table notes")[0]) == 2
    statements = "\n".join(row["statement"] for row in prepared(server))
    assert "pg_attrdef" in statements and "notes" not in statements
    cluster.sql(f"SET ROLE {database}; ALTER TABLE notes ADD more date; CREATE TABLE fresh (a int)", database)
    assert "more date" in server.call("describe_table", table="notes").text
    assert names(server) == ["public.fresh", "public.notes"]
    assert len(rows(server, "table notes")[0]) == 3


@pytest.mark.parametrize(
    "sql",
    [
        "select run('PREPARE mine AS SELECT 1')",
        "select run('DEALLOCATE ALL')",
        "select replace_all()",
        "select 1 / (replace_all() - 1)",
        "explain (generic_plan) select * from notes where id = $1",
    ],
)
def test_what_a_statement_does_to_prepared_statements_does_not_last(server, sql):
    backend = rows(server, "select pg_backend_pid()")
    result = server.call("query", sql=sql)
    assert not result.failed or "division by zero" in result.text
    assert names(server) == ["public.notes"]
    assert {row["from_sql"] for row in prepared(server)} <= {False}
    assert rows(server, "select pg_backend_pid()") == backend


@pytest.mark.parametrize("call", ["replace_all()", "run('DEALLOCATE ALL')"])
def test_a_trigger_cannot_disturb_the_checks_before_the_commit(cluster, database, serve, tmp_path, call):
    cluster.sql(
        f"""CREATE FUNCTION tamper() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN PERFORM {call}; RETURN NEW; END$$;
        CREATE TRIGGER tamper AFTER UPDATE ON notes FOR EACH ROW WHEN (NEW.body = 'x') EXECUTE FUNCTION tamper()""",
        database,
    )
    writes = {"tables": ["public.notes"], "max_affected_rows": 2}
    reader, writer = make_role(tmp_path, cluster.url(database), writes=writes | {"url": "unused"})
    server = serve(reader, writes=writes | {"url": writer})
    for body in "pqrxs":
        result = server.call("execute", sql="update notes set body = $1 where id = 1", params=[body])
        assert '"public.notes":{"updated":1}' in result.text
    assert "more than 2 rows" in server.call("execute", sql="update notes set body = 'x' where id > 0").text
    assert cluster.sql("SELECT body FROM notes ORDER BY id", database) == [("s",), ("b",), ("c",)]
