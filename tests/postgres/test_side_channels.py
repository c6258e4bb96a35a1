"""Hidden data must not show in a plan's figures, in the order of rows, or in which writes fail."""

import json

import pytest

from databases import affected, make_role, rows
from support import connect, write_policy

SCHEMA = """
CREATE TABLE staff (id int PRIMARY KEY, dept int, name text, bonus int, salary int CHECK (bonus <= salary));
INSERT INTO staff SELECT n, n / 10, 'x', 0, 9000 - n FROM generate_series(1, 5000) n;
CREATE INDEX ON staff (dept, salary);
CREATE TABLE people (id int, dept int); CREATE TABLE paid (salary int) INHERITS (people);
INSERT INTO paid SELECT id, dept, salary FROM staff; CREATE INDEX ON paid (dept, salary);
CREATE FUNCTION first_team() RETURNS int[] STABLE LANGUAGE plpgsql
    AS 'BEGIN RETURN ARRAY(SELECT id FROM staff WHERE dept = 1); END';
CREATE TABLE raw AS SELECT id, dept, 9000 - id AS pay FROM staff; CREATE INDEX ON raw (dept, pay);
CREATE VIEW wrapped AS SELECT id, dept, pay AS salary FROM raw;
CREATE VIEW teams AS SELECT id, dept FROM staff;
CREATE FUNCTION team(int) RETURNS SETOF int LANGUAGE plpgsql
    AS 'BEGIN RETURN QUERY SELECT id FROM staff WHERE dept = $1; END';
CREATE TABLE deals (id int PRIMARY KEY, region text, worth int); CREATE INDEX ON deals (worth);
INSERT INTO deals SELECT n, CASE WHEN n < 5 THEN 'EU' END, n FROM generate_series(1, 5000) n;
CREATE TABLE bands (id int, salary int) PARTITION BY RANGE (salary); CREATE TABLE low PARTITION OF bands DEFAULT;
CREATE TABLE secured AS SELECT 1 id; ALTER TABLE secured ENABLE ROW LEVEL SECURITY; ANALYZE
"""
RULES = {"hide_columns": ["*.salary"], "row_filters": {"deals": "region = 'EU'"}}
WRITES = {"url": "${WRITER_URL}", "tables": ["staff"]}
FORCING = {"enable_seqscan": False, "enable_bitmapscan": False, "enable_sort": False}


@pytest.fixture(scope="module")
def database(cluster):
    return cluster.database(SCHEMA)


@pytest.fixture(scope="module")
def server(cluster, database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("side-channels")
    reader, writer = make_role(folder, cluster.url(database), **RULES, writes=WRITES)
    shop = {"url": reader, **RULES, "writes": WRITES | {"url": writer}}
    with connect("postgres", "--policy", write_policy(folder, postgres={"databases": {"shop": shop}})) as session:
        yield session


@pytest.mark.parametrize("settings", [{}, FORCING])
@pytest.mark.parametrize(
    "sql",
    [
        "select id from staff where dept = 1",
        "select id from teams where dept = 1",
        "select team(1) id",
        "select id from people where dept = 1",
        "select id from wrapped where dept = 1",
    ],
)
def test_rows_do_not_come_ranked_by_a_hidden_column(cluster, database, server, sql, settings):
    assert cluster.sql(sql, database) == [(id,) for id in range(19, 9, -1)]
    assert [row["id"] for row in rows(server, sql, settings=settings)] == list(range(10, 20))


def test_neither_does_a_write_or_an_error_meet_them_so(server):
    sql = "update staff set name = 'first' where id = (select id from staff where dept = 2 limit 1) returning id"
    assert json.loads(server.call("execute", sql=sql).text)["rows"] == [{"id": 20}]
    assert '"x30"' in server.call("query", sql="select (name || id)::int from staff where dept = 3").text


def test_a_plan_that_changes_with_the_time_does_not_rank_either(server):
    for clock in ("now()", "statement_timestamp()"):
        bound = f"case when extract(microseconds from {clock})::int % 2 = 0 then 0 else 9999 end"
        sql = f"select array_agg(id) a from staff where dept = 1 and id < {bound}"
        assert {str(rows(server, sql)[0]["a"]) for _ in range(40)} == {"None", str(list(range(10, 20)))}


def test_an_error_points_at_the_statement_as_it_was_written(server):
    for tool, sql in (("query", "explain analyze select nope from staff"), ("execute", "delete from staff where nope")):
        assert f"POSITION: {sql.index('nope') + 1}\n" in server.call(tool, sql=sql).text


def test_nor_does_a_plan_that_was_made_otherwise(cluster, database, server):
    in_order = [{"id": id} for id in range(10, 20)]
    generic = FORCING | {"plan_cache_mode": "force_generic_plan"}
    assert (
        rows(
            server, "select id from staff where dept between $1 and $2 and id < 20", params=[1, 9999], settings=generic
        )
        == in_order
    )
    assert rows(server, "explain select from deals where id = any (first_team())", settings=FORCING)
    assert rows(server, "select unnest(first_team()) id") == in_order
    assert "SQL in a string" in server.call("query", sql="select query_to_xml('table teams', true, true, '')").text
    cluster.sql("ALTER INDEX staff_dept_salary_idx RENAME TO by_pay", database)
    assert rows(server, "select id from staff where dept = 1", settings=FORCING) == in_order


def test_other_indexes_of_the_table_are_still_used(server):
    assert "Index Scan Backward" in str(rows(server, "explain analyze select * from staff order by id desc limit 1"))


@pytest.mark.parametrize("explain", ["explain", "explain analyze verbose", "explain (analyze, buffers, format json)"])
def test_a_plan_has_no_figures_of_filtered_rows(server, explain):
    result = server.call("query", sql=f"{explain} select * from deals where worth >= 4990")
    assert "deals" in result.text and "no figures" in result.notice
    assert not any(word in result.text.lower() for word in ("rows", "cost", "buffers", "blocks"))


def test_neither_have_the_statistics(server):
    sql = "select seq_tup_read, idx_scan, n_dead_tup from pg_stat_user_tables where relname = 'deals'"
    assert rows(server, sql) == [{"seq_tup_read": None, "idx_scan": None, "n_dead_tup": "0"}]
    text = server.call("query", sql="select pg_stat_get_xact_tuples_returned('deals_worth_idx'::regclass)").text
    assert "counts of filtered rows" in text


def test_a_check_cannot_be_used_to_guess(cluster, database, server):
    assert affected(server.call("execute", sql="update staff set name = 'y' where id = 1")) == 1
    replies = {server.call("execute", sql=f"update staff set bonus = {n} where id = 1").text for n in (1, 10**6)}
    assert len(replies) == 1 and "CHECK constraint" in replies.pop()
    assert cluster.sql("SELECT bonus FROM staff WHERE id = 1", database) == [(0,)]


def test_a_table_that_is_partitioned_by_a_hidden_column_is_withheld(server):
    for table in ("bands", "low"):
        assert "partition key" in server.call("query", sql=f"select id from {table}").text


def test_the_reply_says_that_row_security_applies(server):
    result = server.call("query", sql="select count(*)::int n from secured")
    assert result.text == '[{"n":0}]' and "Row-level security applies to public.secured" in result.notice
    assert not server.call("query", sql="select count(*) from staff").notice
