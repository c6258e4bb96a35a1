import re
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databases import make_role, rows
from stockade.attacks.cluster import Cluster, programs
from stockade.postgres.sql import literal
from stockade.postgres.worker.normalise import normalised
from support import connect, eventually, write_policy

SCHEMA = """
CREATE TABLE users (id int PRIMARY KEY, email text, city text) WITH (autovacuum_enabled = off);
INSERT INTO users SELECT n, 'hidden-' || n, 'city ' || n FROM generate_series(1, 5000) n; ANALYZE users;
CREATE TABLE orders (id int PRIMARY KEY, user_id int REFERENCES users, seller int REFERENCES users, total int);
CREATE INDEX by_id ON orders (id); CREATE INDEX by_seller ON orders (seller);
CREATE INDEX wide ON orders (seller, total);
CREATE INDEX large ON orders (total) WHERE total > 5; CREATE INDEX small ON orders (total) WHERE total < 5;
CREATE TABLE sessions (token text); CREATE INDEX by_token ON sessions (token);
CREATE VIEW busy AS SELECT query FROM pg_stat_activity;
RESET ROLE; CREATE EXTENSION pg_stat_statements; CREATE EXTENSION hypopg
"""
RULES = {"hide_columns": ["users.email"], "hide_tables": ["sessions"], "monitor": True}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(programs()) as cluster:
        cluster.stop()
        cluster.start("shared_preload_libraries=pg_stat_statements")
        yield cluster


@pytest.fixture(scope="module")
def database(cluster):
    return cluster.database(SCHEMA)


@pytest.fixture(scope="module")
def server(cluster, database, tmp_path_factory):
    """`owner` is the application's own login, which sees the application's statements."""
    folder = tmp_path_factory.mktemp("diagnose")
    (url,) = make_role(folder, cluster.url(database), **RULES)
    owner = {"url": cluster.url(database, database), **RULES, "enforce": "statement"}
    databases = {"shop": {"url": url, **RULES}, "owner": owner, "blind": {"url": url, **RULES, "monitor": False}}
    with connect("postgres", "--policy", write_policy(folder, postgres={"databases": databases})) as session:
        yield session


def diagnose(server, topic, database="shop"):
    result = server.call("diagnose", topic=topic, database=database)
    assert not result.failed and "hidden" not in result.text, result.text
    if topic != "slow_queries":  # It may quote the statements of SCHEMA, and a table's name is no secret.
        assert "sessions" not in result.text
    return result.text


def test_locks_and_slow_queries_show_no_value(cluster, database, server):
    url = cluster.url(database, database)
    cluster.sql("SELECT pg_sleep(0.5), count(*) FROM users WHERE email = 'hidden-7' -- hidden-8", url=url)
    with ThreadPoolExecutor(1) as thread, psycopg.connect(url) as first:
        first.execute("ALTER TABLE users ALTER email SET DEFAULT 'hidden-9'")
        thread.submit(cluster.sql, "SELECT id FROM users WHERE email = $x$hidden-1$x$", url=url)
        eventually(lambda: "Waiting: none" not in diagnose(server, "locks"))
        locks = diagnose(server, "locks")
        assert f"email = ? -- waits for AccessShareLock on public.users, behind pid {first.info.backend_pid}" in locks
        assert "ALTER TABLE users ALTER email SET DEFAULT ?" in locks
        assert "monitor: true" in diagnose(server, "locks", "blind")
        assert "public.users" in diagnose(server, "sizes")  # which does not wait for the lock
        eventually(lambda: "Running for over a second: none" not in diagnose(server, "slow_queries"))
        assert "SELECT pg_sleep($1), count(*) FROM users WHERE email = $2" in diagnose(server, "slow_queries")

        for database in ("shop", "owner"):
            for source in ("pg_stat_activity", "pg_stat_statements"):
                result = server.call("query", sql=f"select query from {source}", database=database)
                assert '{"query":null}' in result.text and "hidden-" not in result.text and "diagnose" in result.notice
            for source in ("busy", "pg_stat_get_activity(null)"):
                text = server.call("query", sql=f"select query from {source}", database=database).text
                assert text.startswith("Access denied") and "other sessions' statements" in text
        assert rows(server, "select pid, state from pg_stat_activity", database="owner")
        first.rollback()


def test_indexes(server):
    unused, doubles, missing = re.split(r"\n(?! )", diagnose(server, "indexes"))
    assert set(re.findall(r"(\w+) on public", unused)) == {"by_id", "by_seller", "wide", "large", "small"}
    assert re.findall(r"(\w+) on .* by (\w+)", doubles) == [("by_id", "orders_pkey"), ("by_seller", "wide")]
    assert missing == "Foreign keys with no index:\n  public.orders (user_id)"


def test_vacuum_and_sizes(cluster, database, server):
    cluster.sql("UPDATE users SET city = city", database)
    eventually(lambda: "public.users: 50% dead (5000 rows), last vacuumed never" in diagnose(server, "vacuum"))
    assert "Autovacuum is off for:\n  public.users" in diagnose(server, "vacuum")
    assert re.search(r"Largest tables:\n  public.users: .*, about 5000 rows", diagnose(server, "sizes"))


def test_a_hypothetical_index_lasts_from_call_to_call(cluster, server):
    def ask(sql):
        return server.call("query", sql=sql, database="shop").text

    explain = "explain select * from users where city = 'city 7'"
    assert "btree_users_city" in ask("select * from hypopg_create_index('create index on users (city)')")
    cluster.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'stockade'")
    assert "btree_users_city" in ask(explain) and "btree_users_city" in ask("table hypopg_list_indexes")
    assert "is hidden" in ask("select hypopg_create_index('create index on users (email)')")
    assert "not offered" in ask("select hypopg_create_index('create index on sessions (token)')")
    ask("select hypopg_reset()")
    assert "Seq Scan" in ask(explain)


def test_the_monitoring_role_goes_with_the_key(cluster, tmp_path):
    name = cluster.database("SELECT")
    for monitor in (True, True, False):
        (url,) = make_role(tmp_path, cluster.url(name), monitor=monitor)
        rights = "SELECT pg_has_role('pg_read_all_stats', 'MEMBER'), pg_has_role('pg_read_all_stats', 'USAGE')"
        assert cluster.sql(rights, url=url) == [(monitor, False)]


piece = st.lists(st.sampled_from([*"'\\$\"\n e", "$$", "$A$", "--", "/*", "*/", "SECRET"]), max_size=6).map("".join)
spelling = st.sampled_from(
    [
        literal,
        lambda text: "'" + text.replace("'", "''") + "'",
        lambda text: "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'",  # as older sessions write
        lambda text: f"$a${text}$a$",
        lambda text: f"/* /* */ {text.replace('*', '')} */",
        lambda text: f"-- {text.replace(chr(10), '')}\n",
    ]
)


@given(st.lists(st.tuples(spelling, piece), max_size=4), st.integers(0, 200))
def test_no_value_survives_however_it_is_quoted_or_cut(values, length):
    sql = "select " + ", ".join(spell(text) for spell, text in values)
    assert "SEC" not in normalised(sql) + normalised(sql[:length])


def test_what_is_kept():
    sql = """select "Id", t.a[1] from t where b = true and c > -1.5e3 and d = "a@b"; SET app.user = ada"""
    assert normalised(sql) == 'select "Id", t.a[?] from t where b = ? and c > -? and d = "?"; SET ...'
