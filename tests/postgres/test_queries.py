import asyncio
import json
import re
import subprocess

import pytest

from databases import SHOP, VALUES, names, rows
from support import eventually, peak_megabytes, sdk, workers, write_policy


def test_values_arrive_as_stored(server):
    found = {sql: server.call("query", sql=f"select {sql} v").text for sql in VALUES}
    assert found == {sql: f'[{{"v":{value}}}]' for sql, value in VALUES.items()}
    assert rows(server, "select 1 id, 2 id") == [{"id": 1, "id_2": 2}]
    assert rows(server, 'select 1 "a""\\b", 2 "é"') == [{'a"\\b': 1, "é": 2}]
    assert rows(server, "select 1 where false") == []


@pytest.mark.parametrize(
    "sql",
    [
        "select now() at time zone 'Asia/Tokyo', extract(year from now()), clock_timestamp(), random()",
        "select sum(id) over (order by id rows between 1 preceding and current row) from orders",
        "with recursive t(n) as (values (1) union all select n + 1 from t where n < 5) select * from t",
        "values (1, 'a')",
        "table users",
        "select doubled(2), pg_size_pretty(pg_total_relation_size('orders')), gen_random_uuid()",
        "explain analyze select * from orders",
        "explain (format json) select 1",
        "show server_version",
        """-- a comment\nSELECT 'x; drop y' AS "update";""",
        "select * from users where name like 'A%' -- the end",
        "select u.name, count(*) from users u join orders o on o.user_id = u.id group by rollup (1)",
        "select * from orders tablesample system (100)",
        "select from users",
        "select point(1, 2), '<a/>'::xml, '{}'::json, row(1, 'a'), 1 as q",
        "select * from pg_stat_activity",
    ],
)
def test_ordinary_reads_run(server, sql):
    assert rows(server, sql)


def test_the_catalogue_queries_of_postgresql_itself_run(local_cluster, start):
    shop = local_cluster.database(SHOP)
    url = local_cluster.url(shop, shop)
    server = start("postgres", url)
    views = "SELECT definition FROM pg_views WHERE schemaname = 'information_schema'"
    queries = [definition for (definition,) in local_cluster.sql(views, shop)]
    commands = "d da dA dAc dAf dAo dAp db dc dconfig dC dd dD ddp dE des det deu dew df dF dFd dFp dFt dg di dl dL dm"
    commands += " dn do dO dp dP drds dRp dRs ds dt dT du dv dx dX dy l"
    lines = [f"\\{command}{plus}" for command in commands.split() for plus in ("", "+")]
    lines += [f"\\d+ {name}" for name in ("orders", "users", "logins", "by_region", "users_id_seq")] + ["\\sf doubled"]
    psql = [local_cluster.programs / "psql", "-X", "-E", url]
    echoed = subprocess.run(psql, input="\n".join(lines), text=True, capture_output=True).stdout
    queries += re.findall(r"\*+ QUERY \*+/?\n(.*?)\n/?\*{10}", echoed, re.DOTALL)
    assert len(queries) > 150
    for sql in queries:
        if (result := server.call("query", sql=sql)).failed:
            with pytest.raises(Exception, match="permission denied"):
                local_cluster.sql(sql, url=url)
            assert not result.text.startswith("Access denied")


def test_rows_are_capped_and_paged(cluster, shop, serve):
    # A slow host must not turn this into a test of speed.
    server = serve(cluster.url(shop, shop), timeout=120)
    server.timeout = 120
    assert rows(server, "select 1 a") == [{"a": 1}]
    before = max(map(peak_megabytes, workers(server)))
    cut = server.call("query", sql="with recursive t(n) as (select 1 union all select n + 1 from t) select * from t")
    assert len(json.loads(cut.text)) == 200 and "offset: 200" in cut.notice
    assert not server.call("query", sql="select id from orders limit 200").notice
    assert rows(server, "select id from orders order by id desc", offset=998) == [{"id": 2}, {"id": 1}]
    wide = server.call("query", sql="select id, repeat('x', 10000) from orders order by id")
    assert [row["id"] for row in json.loads(wide.text)] == [1, 2, 3, 4, 5] and "offset: 5" in wide.notice
    assert "first row is over" in server.call("query", sql="select repeat('x', 100000000)").text
    assert rows(server, "select 1 a") == [{"a": 1}]
    assert max(map(peak_megabytes, workers(server))) < before + 10


def test_parameters_stay_values(server):
    sql = "select $1::text a, $2::int[] b, $3::jsonb c, $4::bool d, $5::text e, $6::json f"
    given = ["'; drop table users; --", [1, None], {"k": [1]}, True, None, [{"a": [1]}]]
    assert list(rows(server, sql, params=given)[0].values()) == given


def test_errors_keep_message_hint_and_position(server):
    text = server.call("query", sql="select id,\n  nme from users").text
    assert 'column "nme" does not exist' in text and "HINT: Perhaps" in text and "POSITION: 14" in text
    assert text.endswith("LINE 2:   nme from users\n          ^")
    assert 'syntax error at or near "selec"' in server.call("query", sql="selec 1").text


@pytest.mark.parametrize("sql", ["select " + "1+" * 99_000 + "1", "select " + "(" * 90_000, "", "select '\0'"], ids=len)
def test_strange_statements_get_an_error(server, sql):
    result = server.call("query", sql=sql)
    assert result.failed and "died" not in result.text


def test_every_kind_of_table_is_listed(cluster, start):
    name = cluster.database("""
        CREATE SCHEMA sales; CREATE SCHEMA stock; CREATE TABLE sales.items (price int);
        CREATE TABLE stock.items (n int);
        CREATE VIEW v AS SELECT 1 a; CREATE MATERIALIZED VIEW m AS SELECT 'x'::text b;
        CREATE TABLE "Odd Name" (c int[]);
        CREATE TABLE p (d date) PARTITION BY RANGE (d); RESET ROLE; CREATE FOREIGN DATA WRAPPER w;
        CREATE SERVER s FOREIGN DATA WRAPPER w; CREATE FOREIGN TABLE f (e bool) SERVER s;
        GRANT SELECT ON f TO PUBLIC""")
    session = start("postgres", cluster.url(name, name))
    assert names(session, pattern="items") == ["sales.items", "stock.items"]
    assert len(session.call("list_tables").text.splitlines()) == 7
    assert "c integer[]" in session.call("describe_table", table='"Odd Name"').text

    async def resources():
        async with sdk("postgres", cluster.url(name, name)) as client:
            uris = [resource.uri for resource in (await client.list_resources()).resources]
            return {uri: json.loads((await client.read_resource(uri)).contents[0].text) for uri in uris}

    columns = {
        "Odd%20Name": ("c", "ARRAY"), "f": ("e", "boolean"), "m": ("b", "text"), "p": ("d", "date"),
        "v": ("a", "integer"), "sales.items": ("price", "integer"), "stock.items": ("n", "integer"),
    }  # fmt: skip
    assert asyncio.run(resources()) == {
        f"postgres://{name}@127.0.0.1:{cluster.port}/{table}/schema": [{"column_name": column, "data_type": kind}]
        for table, (column, kind) in columns.items()
    }


def test_describe_table(server):
    assert server.call("describe_table", table="orders").text.splitlines() == [
        "public.orders (table, about 1000 rows)",
        "  id integer not null",
        "  user_id integer",
        "  region text",
        "  total numeric(8,2)",
        "PRIMARY KEY (id)",
        "FOREIGN KEY (user_id) REFERENCES users(id)",
        "INDEX by_region USING btree (region)",
    ]
    assert "name text not null -- As on the invoice" in server.call("describe_table", table="USERS").text


def test_row_level_security_explains_an_empty_result(cluster, shop, server):
    cluster.sql("CREATE TABLE rls AS SELECT 1 a; ALTER TABLE rls ENABLE ROW LEVEL SECURITY", shop)
    cluster.sql("GRANT SELECT ON rls TO PUBLIC", shop)
    result = server.call("query", sql="table rls")
    assert result.text == "[]" and "Row-level security" in result.notice


def test_a_slow_query_blocks_nothing_and_stops_in_the_database(cluster, shop, server, serve):
    def sleeping():
        return cluster.sql(f"SELECT 1 FROM pg_stat_activity WHERE datname = '{shop}' AND wait_event = 'PgSleep'")

    slow = server.begin_call("query", sql="select pg_sleep(60)")
    eventually(sleeping)
    assert rows(server, "select 1 a")
    server.cancel(slow)
    eventually(lambda: not sleeping(), 5)
    result = serve(cluster.url(shop, shop), timeout=0.3).call("query", sql="select pg_sleep(60)")
    assert "postgres.databases.shop.timeout" in result.text and not sleeping()


def test_named_queries_and_several_databases(cluster, shop, start, tmp_path):
    get = {"sql": "select id from orders where id = %(id)s and region like %(r)s || '%'"}
    databases = {
        "shop": {
            "url": cluster.url(shop, shop),
            "queries": {"get": get | {"parameters": {"id": "integer", "r": "text"}}},
        },
        "away": {"url": "${NOT_SET}"},
    }
    session = start("postgres", "--policy", write_policy(tmp_path, postgres={"databases": databases}))
    assert session.tools()["get"]["inputSchema"]["required"] == ["id", "r"] and "execute" not in session.tools()
    assert session.call("get", id=2, r="E").text == '[{"id":2}]'
    assert session.call("get", id=2, r="' or true --").text == "[]"
    assert "Expected `int`" in session.call("get", id="2 or true", r="").text
    assert rows(session, "select 1", database="shop")
    assert "Say which database" in session.call("query", sql="select 1").text
    assert "NOT_SET is not set" in session.call("query", sql="select 1", database="away").text
