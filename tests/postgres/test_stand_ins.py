"""A hidden column costs nothing else: plans, views, the catalogue and keys stay as they were."""

import json
import re

import pytest

from databases import affected, make_role, names, rows
from support import connect, stockade, write_policy

SCHEMA = """
CREATE TABLE customers (id int PRIMARY KEY, email text, created int, status int NOT NULL, tags jsonb);
COMMENT ON TABLE customers IS 'Who buys'; COMMENT ON COLUMN customers.status IS 'Loyalty tier';
COMMENT ON COLUMN customers.email IS 'For the newsletter';
INSERT INTO customers SELECT n, 'hidden-' || n, n, n % 3, jsonb_build_object('n', n) FROM generate_series(1, 20000) n;
CREATE INDEX ON customers (created); CREATE INDEX ON customers USING gin (tags);
CREATE TABLE orders (id int PRIMARY KEY, customer int DEFAULT 7, region text);
INSERT INTO orders SELECT n, n, CASE WHEN n % 2 = 0 THEN 'EU' END FROM generate_series(1, 1000) n; ANALYZE;
CREATE VIEW tiers AS SELECT status, count(*) FROM customers GROUP BY 1; CREATE VIEW on_tiers AS TABLE tiers;
CREATE VIEW mails AS SELECT email AS address FROM customers; CREATE VIEW on_mails AS TABLE mails;
CREATE VIEW tested AS SELECT id FROM customers WHERE email LIKE '%1';
CREATE VIEW whole AS SELECT id, to_jsonb(c) FROM customers c;
CREATE MATERIALIZED VIEW dumped AS SELECT id, table_to_xml('customers', true, true, '')::text FROM customers LIMIT 1;
CREATE FUNCTION order_count() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM orders';
"""
RULES = {"hide_columns": ["customers.email"], "row_filters": {"orders": "region = 'EU'"}}
WRITES = {"url": "${WRITER_URL}", "tables": ["customers", "orders"]}


@pytest.fixture(scope="module")
def database(cluster):
    return cluster.database(SCHEMA)


@pytest.fixture(scope="module")
def server(cluster, database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    reader, writer = make_role(folder, cluster.url(database), **RULES, writes=WRITES)
    shop = {"url": reader, **RULES, "writes": WRITES | {"url": writer}}
    with connect("postgres", "--policy", write_policy(folder, postgres={"databases": {"shop": shop}})) as session:
        yield session


@pytest.mark.parametrize(
    "sql",
    [
        "select * from customers order by created desc limit 5",
        "select max(id) from customers",
        "select b.* from customers a join public.customers b on b.id = a.created where a.id = 5",
        """select id from customers where tags @> '{"n": 7}'""",
    ],
)
def test_the_plan_is_the_owners(cluster, database, server, sql):
    def steps(lines):
        return [re.sub(r"( on customers).*", r"\1", line) for line in lines if not re.search("Cond:|Filter:", line)]

    mine = [row["QUERY PLAN"] for row in rows(server, f"explain (costs off) {sql}")]
    assert steps(mine) == steps(line for (line,) in cluster.sql(f"explain (costs off) {sql}", database))
    assert "Seq Scan" not in str(mine)


def test_a_view_is_withheld_only_if_it_uses_the_column(server):
    assert names(server) == ["public.customers", "public.on_tiers", "public.orders", "public.tiers"]
    assert len(rows(server, "table on_tiers")) == 3
    for view in ("mails", "on_mails", "tested", "whole", "dumped"):
        assert "not offered" in server.call("query", sql=f"table {view}").text


def test_the_catalogue_shows_each_table_once_and_in_its_place(cluster, database, server):
    sql = "select table_schema s, column_name c from information_schema.columns where table_name = $1 order by 2"
    for table, columns in (("customers", "created id status tags"), ("orders", "customer id region")):
        assert rows(server, sql, params=[table]) == [{"s": "public", "c": column} for column in columns.split()]
    sql = "select t.table_type from information_schema.tables t where t.table_name in ('customers', 'orders')"
    assert rows(server, sql) == [{"table_type": "BASE TABLE"}] * 2
    sql = "select is_nullable n, column_default d from information_schema.columns where table_name = 'orders'"
    sql += " order by column_name"
    assert rows(server, sql) == [{"n": "YES", "d": "7"}, {"n": "NO", "d": None}, {"n": "YES", "d": None}]
    sql = "select pg_total_relation_size('customers')::int a, pg_relation_size('orders')::int b"
    assert [tuple(rows(server, sql)[0].values())] == cluster.sql(sql, database)
    assert rows(server, "select pg_typeof(1)::text, order_count()::int n")[0]["n"] == 500


def test_the_table_keeps_its_key_and_its_stars(server):
    assert rows(server, "select id, status from customers where id = 4 group by id") == [{"id": 4, "status": 1}]
    assert rows(server, "select count(*)::int n from customers tablesample system (100)")[0]["n"] >= 20000
    assert rows(server, "select 1 a where exists (select * from customers)")
    assert "hidden" not in str(rows(server, "select c from customers c limit 1"))


@pytest.mark.parametrize(("table", "column"), [("customers", "status"), ("orders", "customer")])
@pytest.mark.parametrize("returning", ["id", "*"])
def test_an_upsert_may_name_its_constraint(cluster, database, server, table, column, returning):
    values = "(id, status) values (2, 0)" if table == "customers" else "values (2, 0, 'EU')"
    action = f"do update set {column} = {len(returning)} returning {returning}"
    done = server.call("execute", sql=f"insert into {table} {values} on conflict on constraint {table}_pkey {action}")
    assert not done.failed and "hidden" not in done.text, done.text
    assert cluster.sql(f"SELECT {column} FROM {table} WHERE id = 2", database) == [(len(returning),)]


def test_explain_knows_of_the_hidden_column(server):
    policy = server.process.args[-1]
    for column, code in (("id", 0), ("email", 1)):
        arguments = json.dumps({"sql": f"select {column} from customers"})
        assert stockade("policy", "explain", policy, "query", arguments).returncode == code


def test_pages_lose_no_row(server):
    sql, seen, offset = "select id from customers c where id <= 1000 order by status", [], 0
    while offset is not None:
        page = server.call("query", sql=sql, offset=offset)
        seen += [row["id"] for row in json.loads(page.text)]
        offset = int(re.search(r"Go on with offset: (\d+)", page.notice)[1]) if page.notice else None
    assert sorted(seen) == list(range(1, 1001))
    assert "ends in a unique key" in server.call("query", sql="select 1 from customers, tiers order by 1").notice
    assert rows(server, "select count(*) from customers order by 1")


def test_tables_are_found_by_their_columns_and_comments(server):
    assert re.fullmatch(
        r"public.customers \(table, [\d.]+ MB\) columns: status -- Who buys",
        server.call("list_tables", pattern="loyalty").text,
    )
    assert names(server, pattern="buys") == ["public.customers"]
    assert names(server, pattern="regio") == ["public.orders"]
    for hidden in ("email", "newsletter", "s_atus"):
        assert server.call("list_tables", pattern=hidden).text == "No tables found"


def test_default_means_the_tables_default(cluster, database, server):
    for sql in (
        "update orders set customer = default where id = 4",
        "update orders set (region, customer) = ('EU', default) where id = 6",
        "insert into orders values (8, 0, 'EU') on conflict (id) do update set customer = default",
    ):
        assert affected(server.call("execute", sql=sql)) == 1
    assert cluster.sql("SELECT customer FROM orders WHERE id IN (4, 6, 8)", database) == [(7,)] * 3


def test_a_filtered_table_can_be_grouped_by_its_key(server):
    sql = "select o.*, count(*)::int n from orders o, generate_series(1, 2) where id = 10 group by o.id"
    assert rows(server, sql) == [{"id": 10, "customer": 10, "region": "EU", "n": 2}]


@pytest.mark.parametrize(
    "sql",
    [
        "(select id from customers where id < 3 order by status)",
        "select id from customers where id not /* */ in (3) and id < 4",
    ],
)
def test_brackets_and_comments_change_nothing(server, sql):
    assert sorted(row["id"] for row in rows(server, sql)) == [1, 2]


def test_a_merged_column_is_not_taken_for_the_key(server):
    other = "(values (10, 'EU'), (10, 'US')) x (id, region)"
    sql = f"select count(o.customer)::int a, count(*)::int b from orders o right join {other} using (id, region)"
    sql += " group by id"
    assert rows(server, sql) == [{"a": 1, "b": 2}]


def test_the_current_schema_is_the_tables(server):
    sql = "select table_name n from information_schema.tables where table_schema = current_schema()"
    sql += " and table_name = 'orders'"
    assert rows(server, sql) == [{"n": "orders"}]


def test_a_rollup_keeps_its_subtotals(server):
    sql = "select region from orders where id = 10 group by id, rollup(region) order by 1"
    assert rows(server, sql) == [{"region": "EU"}, {"region": None}]
