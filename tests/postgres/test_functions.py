"""What provably only reads runs, and the rest is refused with the line to add."""

import pytest

from databases import SHOP, rows
from stockade.postgres import syntax
from support import connect

FUNCTIONS = """
CREATE FUNCTION spent(who int) RETURNS numeric LANGUAGE sql
    AS 'SELECT 1; SELECT sum(total) FROM orders WHERE user_id = who';
CREATE FUNCTION twice_spent(int) RETURNS numeric RETURN 2 * spent($1);
CREATE FUNCTION in_block() RETURNS bigint BEGIN ATOMIC SELECT count(*) FROM users; END;
CREATE FUNCTION countdown(n int) RETURNS int LANGUAGE sql AS 'SELECT CASE WHEN n > 0 THEN countdown(n - 1) ELSE 0 END';
CREATE FUNCTION indirect() RETURNS int LANGUAGE sql AS 'SELECT scribble()';
CREATE FUNCTION by_default(a int DEFAULT scribble()) RETURNS int LANGUAGE sql AS 'SELECT a';
CREATE FUNCTION block_write() RETURNS void BEGIN ATOMIC DELETE FROM notes; END;
CREATE FUNCTION locking() RETURNS int LANGUAGE sql AS 'SELECT id FROM users FOR UPDATE';
CREATE SCHEMA other; CREATE FUNCTION other.doubled(int) RETURNS int RETURN scribble();
CREATE FUNCTION elsewhere() RETURNS int SET search_path = other LANGUAGE sql AS 'SELECT doubled(1)';
CREATE FUNCTION opaque() RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE ''SELECT''; RETURN 1; END';
CREATE FUNCTION in_steps() RETURNS int LANGUAGE plpgsql AS
    'DECLARE u users; BEGIN u.id := doubled(1); SELECT name INTO u.name FROM users; RETURN u.id; END';
CREATE FUNCTION stable_lie() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN scribble(); END';
CREATE TABLE days (day int) PARTITION BY LIST (day); CREATE TABLE days_1 PARTITION OF days FOR VALUES IN (1);
CREATE TABLE days_2 PARTITION OF days FOR VALUES IN (2);
RESET ROLE; CREATE EXTENSION pgstattuple; CREATE EXTENSION pg_buffercache;
"""


@pytest.fixture(scope="module")
def database(cluster):
    name = cluster.database(SHOP + FUNCTIONS)
    cluster.sql(f"GRANT pg_monitor TO {name}")
    return name


@pytest.fixture(scope="module")
def server(cluster, database):
    with connect("postgres", cluster.url(database, database)) as session:
        yield session


@pytest.mark.parametrize(
    "sql",
    [
        "select spent(1), twice_spent(1), in_block(), countdown(3), in_steps()",
        "select * from pgstattuple('orders')",
        "select count(*) from pg_buffercache",
        "select * from ts_stat('select to_tsvector(name) from users')",
        "select query_to_xml('table users', true, true, '')",
        "explain delete from notes where id = 1",
        "explain (analyze false) update notes set body = '' where id = 1",
        "explain insert into notes (body) values ('') on conflict do nothing",
    ],
)
def test_it_runs_and_changes_nothing(cluster, database, server, sql):
    assert rows(server, sql)
    assert cluster.sql("TABLE notes", database) == [(1, "first")]


@pytest.mark.parametrize(
    "name", ["indirect", "by_default", "block_write", "locking", "elsewhere", "opaque", "stable_lie"]
)
def test_a_function_that_may_do_more_needs_a_line(server, name):
    assert f"add `functions: [public.{name}]`" in server.call("query", sql=f"select {name}()").text


@pytest.mark.parametrize(
    "sql",
    [
        "select ts_stat('select scribble()::text::tsvector')",
        "select ts_stat('select ' || 'null::tsvector')",
        "select ts_stat('select null::tsvector'), ('select scribble()::text::tsvector'::text).ts_stat",
        "explain analyze delete from notes",
        "explain (analyze off, analyze) delete from notes",
        "explain (analyse 1) delete from notes",
        "explain with d as (delete from notes) delete from notes",
    ],
)
def test_it_is_refused(server, sql):
    assert server.call("query", sql=sql).text.startswith("Access denied")


def test_a_generic_plan(server):
    plan = rows(server, "explain (generic_plan, format json /* ) */, costs 0) select * from orders where id = $1")
    assert plan[0]["QUERY PLAN"][0]["Plan"]["Index Cond"] == "(id = $1)"
    assert "on days_1" in str(rows(server, "explain (generic_plan) select * from days where day > $1"))


def test_the_names_of_old_and_new_rows_stand_for_the_target():
    statement = syntax.read('explain update t set a = \'é\' returning with (old as O, new as "N") o.a, "N".b')
    (target,) = statement.sources
    assert {("o", "a"), ("N", "b")} <= {reference.words for reference in target.references}
    assert statement.row_names == ("o", "N") and "returning with (old" in statement.text


def test_planner_options_last_for_one_call(server):
    sql = "explain select * from orders where id = 1"
    assert "Seq Scan" in str(rows(server, sql, settings={"enable_indexscan": False, "enable_bitmapscan": "off"}))
    assert "Index Scan" in str(rows(server, sql))
    assert rows(server, "show work_mem", settings={"work_mem": "64MB"}) == [{"work_mem": "64MB"}]
    for settings in ({"role": "postgres"}, {"statement_timeout": 0}, {"work_mem": "1TB"}, {"search_path": "x"}):
        assert server.call("query", sql=sql, settings=settings).text.startswith("Access denied")
