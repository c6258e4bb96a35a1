"""After a migration: what goes on working, and how the rest is mended."""

import re
import shlex

import pytest

from databases import make_role, names, rows
from support import stockade, write_policy

SCHEMA = """
CREATE TABLE customers (id int PRIMARY KEY, email text); INSERT INTO customers VALUES (1, 'hidden-1');
CREATE TABLE staff (id int, email text); CREATE TABLE notes AS SELECT 1 id;
CREATE FUNCTION note_text() RETURNS text STABLE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT n::text FROM notes n); END';
CREATE VIEW report AS SELECT note_text();
"""


class Shop:
    def __init__(self, cluster, serve, folder, hidden):
        self.cluster, self.name, self.policy = cluster, cluster.database(SCHEMA), folder / "policy.yaml"
        self.admin = cluster.url(self.name)
        (self.url,) = make_role(folder, self.admin, hide_columns=[hidden])
        self.server = serve(self.url, hide_columns=[hidden])

    def migrate(self, sql):
        self.cluster.sql(f"SET ROLE {self.name}; {sql}", self.name)

    def ask(self, sql):
        result = self.server.call("query", sql=sql)
        return f"{result.text}\n{result.notice}"

    def follow(self, advice):
        words = shlex.split(re.search("`stockade (.*?)`", advice)[1])
        return stockade(*(self.admin if word == "URL" else word for word in words))

    def check(self):
        """As a team's CI would, with no more than the reading login."""
        return stockade("role", self.url, "--check", "--policy", self.policy)


@pytest.fixture
def shop(cluster, serve, tmp_path):
    return lambda hidden: Shop(cluster, serve, tmp_path, hidden)


def test_only_the_affected_table_waits_for_the_command_in_its_refusal(shop):
    shop = shop("*.*.email")
    assert shop.check().returncode == 0 and rows(shop.server, "table report")
    shop.migrate(
        "ALTER TABLE notes ADD email text DEFAULT 'hidden-2'; CREATE TABLE fresh AS SELECT 1 a; "
        "ALTER TABLE customers ADD city text DEFAULT 'Oslo'"
    )
    assert rows(shop.server, "select id from customers") == [{"id": 1}]
    assert names(shop.server) == ["public.customers", "public.report", "public.staff"]
    for sql in ("table notes", "select note_text()", "table report", "table pg_stats"):
        assert shop.ask(sql).startswith("Access denied") and "--apply`" in shop.ask(sql), sql
    for sql in ("table fresh", "select city from customers", "table customers"):
        assert "--apply`" in shop.ask(sql), sql

    checked = shop.check()
    assert checked.returncode == 1
    for what in ("can read public.notes.email", "cannot read public.fresh", "cannot read public.customers.city"):
        assert what in checked.stdout
    assert "Becomes readable: public.customers.city" in shop.follow(shop.ask("table notes")).stderr
    assert shop.check().returncode == 0
    assert rows(shop.server, "table notes") == [{"id": 1}] and rows(shop.server, "table fresh")
    assert rows(shop.server, "table customers") == [{"id": 1, "city": "Oslo"}]


def test_a_renamed_column_stays_hidden_until_the_person_has_been_told(shop):
    shop = shop("*.*.email")
    shop.migrate("ALTER TABLE customers RENAME email TO email_address")
    for sql in ("table customers", "select email_address from customers"):
        assert "hidden-1" not in shop.ask(sql) and "customers.email_address" in shop.ask(sql)
    assert "Becomes readable: public.customers.email_address" in shop.follow(shop.ask("table customers")).stderr


@pytest.mark.parametrize(
    ("migration", "table", "rule"),
    [
        ("RENAME email TO address; GRANT SELECT ON customers TO PUBLIC", "customers", "customers.address"),
        ("RENAME TO buyers", "buyers", "buyers.email"),
    ],
)
def test_a_rule_that_has_lost_its_match_withholds_what_it_hid(shop, tmp_path, migration, table, rule):
    shop = shop("customers.email")
    shop.migrate(f"ALTER TABLE customers {migration}")
    assert rows(shop.server, "table notes")
    refusal = shop.ask(f"table {table}")
    assert "hide_columns[customers.email], which no longer matches" in refusal
    assert "matches nothing" in shop.follow(refusal).stderr
    assert "no longer matches" in shop.check().stdout

    shop.migrate(f"REVOKE SELECT ON {table} FROM PUBLIC")
    write_policy(tmp_path, postgres={"databases": {"shop": {"url": shop.url, "hide_columns": [rule]}}})
    assert shop.follow(refusal).returncode == 0 and shop.check().returncode == 0
    assert shop.cluster.sql(f"SELECT id FROM {table}", url=shop.url) == [(1,)]


FILTERED = """
CREATE TABLE regions AS SELECT 'EU' AS name; CREATE TABLE orders (id int, total int, region text, origin text);
INSERT INTO orders VALUES (1, 10, 'EU', 'US'), (2, 20, 'US', 'EU')
"""
FILTER = {
    "row_filters": {"orders": "region IN (SELECT name FROM regions)"},
    "hide_columns": ["orders.region", "orders.origin"],
}


@pytest.mark.parametrize(
    ("migration", "expected"),
    [
        ("ALTER TABLE orders RENAME total TO old; ALTER TABLE orders ADD total int DEFAULT 5", (1, 5)),
        (
            "ALTER TABLE orders RENAME region TO x; ALTER TABLE orders RENAME origin TO region; "
            "ALTER TABLE orders RENAME x TO origin",
            (2, 20),
        ),
        ("CREATE SCHEMA old; ALTER TABLE regions SET SCHEMA old; CREATE TABLE regions AS SELECT 'US' AS name", (2, 20)),
        ("ALTER TABLE regions RENAME TO old; CREATE TABLE regions AS SELECT 'US' AS name", (2, 20)),
    ],
)
def test_a_view_whose_names_have_moved_is_not_used(cluster, serve, tmp_path, migration, expected):
    name = cluster.database(FILTERED)
    (url,) = make_role(tmp_path, cluster.url(name), **FILTER)
    server = serve(url, **FILTER)
    assert rows(server, "select id, total from orders") == [{"id": 1, "total": 10}]
    cluster.sql(migration, name)
    assert "a migration has renamed" in server.call("query", sql="select id, total from orders").text
    assert stockade("role", cluster.url(name), "--apply", "--policy", tmp_path / "policy.yaml").returncode == 0
    assert [tuple(row.values()) for row in rows(server, "select id, total from orders")] == [expected]


def test_a_hidden_column_stops_no_migration(shop):
    shop = shop("customers.email")
    shop.migrate("ALTER TABLE customers ALTER id TYPE numeric, ALTER email TYPE varchar")
    assert rows(shop.server, "table customers") == [{"id": "1"}]
    shop.migrate("ALTER TABLE customers DROP id")


def test_one_command_clears_the_way_past_a_row_filter(cluster, serve, tmp_path):
    name = cluster.database(FILTERED)
    (url,) = make_role(tmp_path, cluster.url(name), **FILTER)
    server = serve(url, **FILTER)
    role = ("role", cluster.url(name), "--policy", tmp_path / "policy.yaml")
    with pytest.raises(Exception, match="depend on it"):
        cluster.sql("ALTER TABLE orders DROP total", name)
    assert stockade(*role, "--drop-views").returncode == 0
    cluster.sql("ALTER TABLE orders DROP total", name)
    assert "--apply`" in server.call("query", sql="table orders").text
    assert stockade(*role, "--apply").returncode == 0 and rows(server, "table orders") == [{"id": 1}]
