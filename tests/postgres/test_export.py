import csv
import json

import psycopg
import pytest

from databases import SHOP, VALUES, make_role, rows
from stockade.attacks.session import Result
from support import audit_lines, connect, eventually, peak_megabytes, stockade, workers, write_policy

RULES = {"hide_columns": ["users.password_hash"], "row_filters": {"orders": "region = 'EU'"}}
EXPORT = {"max_rows": 100_000, "max_bytes": "60MB"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    (folder / "out").mkdir()
    return folder


@pytest.fixture(scope="module")
def database(cluster):
    return cluster.database(SHOP)


@pytest.fixture(scope="module")
def server(cluster, database, folder):
    (url,) = make_role(folder, cluster.url(database), **RULES)
    postgres = {"databases": {"shop": {"url": url, **RULES, "export": EXPORT}}}
    with connect("postgres", "--policy", write_policy(folder, postgres=postgres, files={"write": ["out"]})) as session:
        yield session


@pytest.fixture
def export(server, folder):
    def export(sql, format="csv"):
        path = folder / f"out/{len(list(folder.glob('out/*')))}.{format}"
        export.reply = server.call("export_query", sql=sql, path=path)
        assert not export.reply.failed, export.reply.text
        with open(path, newline="") as file:
            return list(csv.reader(file) if format == "csv" else map(json.loads, file))

    return export


def test_a_file_has_what_the_rules_offer_and_can_be_undone(export, folder):
    assert export("select * from users order by id") == [["id", "name"], ["1", "Ada"], ["2", "Bo"]]
    before = set(folder.glob("out/*"))
    assert [row["id"] for row in export("select * from public.orders order by id;", "jsonl")] == [*range(2, 1001, 2)]
    assert "with 500 rows. It begins:" in export.reply.text and len(export.reply.text.splitlines()) == 6
    assert audit_lines(folder)[-1]["change"]
    assert stockade("undo", "--policy", folder / "policy.yaml", "--yes").returncode == 0
    assert set(folder.glob("out/*")) == before


def test_json_lines_have_the_values_that_query_gives(export, server):
    more = [
        "'{\n}'::json",
        "array['[1,\r\n2]'::json]",
        "row(null, 1)",
        "'a'::char(3)",
        "array[1::int8]",
        "E'a\\1\\\\\"'",
    ]
    sql = "select " + ", ".join(f"{value} v" for value in (*VALUES, *more))
    assert export(sql, "jsonl") == rows(server, sql)


def test_no_cell_is_a_formula(export):
    risky = ["=1+1", "+1", "-a", "@SUM(A1)", "\tx", "\rx", "  =1", "\uff1d1"]
    plain = ["a=1", " a", "", 'a,"b"\n', "a;=1"]
    values = ", ".join(f"('{text}')" for text in risky + plain)
    header, *found = export(f'select t "=name", -1.5 n, t::char(9) c from (values {values}) v (t)')
    assert header == ["'=name", "n", "c"]
    assert [row[0] for row in found] == [f"'{text}" for text in risky] + plain
    assert found[0][1:] == ["-1.5", "'=1+1     "]
    assert export("select null::text a, null::point b, row(null) c, true d")[1] == ["", "", "()", "t"]


def test_memory_stays_flat(export, server):
    export("select 1")
    before = sum(map(peak_megabytes, [server.process.pid, *workers(server)]))
    assert len(export("select n, repeat('x', 500) from generate_series(1, 100000) n")) == 100_001
    assert sum(map(peak_megabytes, [server.process.pid, *workers(server)])) < before + 20


@pytest.mark.parametrize(
    ("sql", "name", "cause"),
    [
        ("select generate_series(0, 100000)", "new.csv", "export.max_rows"),
        ("select repeat('x', 1000000) from generate_series(1, 70)", "new.csv", "export.max_bytes"),
        ("select 1 / (90000 - n), n from generate_series(1, 90000) n", "new.csv", "division by zero"),
        ("select password_hash from users", "new.csv", "hide_columns"),
        ("select nme from users", "new.csv", "POSITION: 8"),
        ("explain select 1", "new.csv", "one SELECT"),
        ("select 1", "kept.csv", "exists already"),
        ("select 1", "../new.csv", "Access denied"),
        ("select 1", ".env", "Access denied"),
        ("select 1", "no/new.csv", "does not exist"),
    ],
)
def test_a_failure_leaves_nothing(server, folder, sql, name, cause):
    (folder / "out/kept.csv").write_text("mine")
    before = set(folder.rglob("*.csv")) | set(folder.glob("out/*"))
    result = server.call("export_query", sql=sql, path=name)
    assert result.failed and cause in result.text
    assert set(folder.rglob("*.csv")) | set(folder.glob("out/*")) == before
    assert (folder / "out/kept.csv").read_text() == "mine"


def test_a_cancelled_export_stops_in_the_database(cluster, database, server, folder):
    def sleeping():
        return cluster.sql(f"SELECT 1 FROM pg_stat_activity WHERE datname = '{database}' AND wait_event = 'PgSleep'")

    before = set(folder.glob("out/*"))
    slow = server.begin_call("export_query", sql="select pg_sleep(60)::text", path="slow.csv")
    eventually(sleeping)
    server.cancel(slow)
    eventually(lambda: not sleeping() and set(folder.glob("out/*")) == before, 10)


def test_it_is_offered_only_where_the_policy_says(cluster, database, start, tmp_path):
    url = cluster.url(database, database)
    assert "export_query" not in start("postgres", url).tools()
    databases = {"open": {"url": url, "export": EXPORT}, "shut": {"url": url}}
    (tmp_path / "out").mkdir()
    keys = {"postgres": {"databases": databases}, "files": {"write": ["out"]}}
    session = start("postgres", "--policy", write_policy(tmp_path, **keys))
    assert "shut.export" in session.call("export_query", sql="select 1", path="a.csv", database="shut").text
    assert not list(tmp_path.glob("out/*"))
    policy = write_policy(tmp_path, **keys, tools={"deny": ["query"]})
    arguments = '{"sql": "select 1", "path": "a.csv", "database": "open"}'
    assert "tools.deny[query]" in stockade("policy", "explain", policy, "export_query", arguments).stdout


@pytest.mark.parametrize("name", ["diagnose", "export_query"])
def test_a_named_query_cannot_replace_a_tool(tmp_path, name):
    shop = {"url": "postgres://h/shop", "queries": {name: {"sql": "select 1"}}}
    done = stockade("policy", "check", write_policy(tmp_path, postgres={"databases": {"shop": shop}}))
    assert done.returncode and f"'{name}' is taken" in done.stderr


def test_an_export_that_waits_for_a_migration_is_judged_again(cluster, start, tmp_path):
    name = cluster.database("CREATE TABLE staff (email text); CREATE TABLE lists AS SELECT 1 id")
    rules = {"hide_columns": ["*.*.email"], "export": EXPORT}
    (url,) = make_role(tmp_path, cluster.url(name), **rules)
    (tmp_path / "out").mkdir()
    postgres = {"databases": {"shop": {"url": url, **rules}}}
    session = start("postgres", "--policy", write_policy(tmp_path, postgres=postgres, files={"write": ["out"]}))
    assert not session.call("export_query", sql="table lists", path="before.csv").failed
    with psycopg.connect(cluster.url(name)) as migration:
        migration.execute("ALTER TABLE lists ADD email text DEFAULT 'marker'")
        waiting = session.begin_call("export_query", sql="table lists", path="after.csv")
        eventually(lambda: cluster.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
    # A refusal, and not the failure that would follow rows which had already left.
    assert Result(session.wait(waiting)).text.startswith("Access denied")
    assert [path.name for path in tmp_path.glob("out/*")] == ["before.csv"]


def test_negative_money_and_intervals_are_no_formulas(cluster, shop, start, tmp_path):
    databases = {"shop": {"url": cluster.url(shop, shop), "export": {"max_rows": 1}}}
    (out := tmp_path / "out").mkdir()
    server = start(
        "postgres", "--policy", write_policy(tmp_path, postgres={"databases": databases}, files={"write": [out]})
    )
    sql = "select (-1000)::money a, interval '-1 day' b, '-x' c"
    assert not server.call("export_query", sql=sql, path=out / "a.csv").failed
    assert (out / "a.csv").read_text() == """a,b,c\n"-$1,000.00",-1 days,"'-x"\n"""


def test_the_url_says_what_the_bytes_of_a_sql_ascii_database_mean(cluster, shop, start, tmp_path):
    name = f"{shop}_ascii"
    cluster.sql(f"CREATE DATABASE {name} OWNER {shop} ENCODING 'SQL_ASCII' TEMPLATE template0")
    plain = cluster.url(name, shop)
    url = f"{plain}?client_encoding=LATIN1"
    cluster.sql(r"""CREATE TABLE t AS SELECT 1 id, E'caf\xe9' AS n; ALTER TABLE t ADD PRIMARY KEY (id)""", url=url)
    (out := tmp_path / "out").mkdir()
    latin = {"url": url, "export": {"max_rows": 1}, "writes": {"url": url, "tables": ["t"]}}
    databases = {"latin": latin, "plain": {"url": plain}}
    policy = write_policy(tmp_path, postgres={"databases": databases}, files={"write": [out]})
    server = start("postgres", "--policy", policy)
    assert rows(server, "select n as é from t where n = 'café' or n = $1", params=["ü"], database="latin") == [
        {"é": "café"}
    ]
    assert not server.call("export_query", sql="table t", path=out / "a.csv", database="latin").failed
    assert (out / "a.csv").read_text() == 'id,n\n1,"café"\n'
    assert "no equivalent in LATIN1" in server.call("query", sql="select '€'", database="latin").text
    assert not server.call("execute", sql="delete from t where id = 1", database="latin").failed
    assert stockade("undo", "--yes", "--policy", policy).returncode == 0
    assert "client_encoding=LATIN1" in server.call("query", sql="table t", database="plain").text
