import json
import select
import socket
import socketserver
import threading
from functools import partial

import pytest

from databases import SHOP, affected, make_role, names, rows
from support import stockade, write_policy

RULES = {
    "hide_tables": ["public.sessions"],
    "hide_columns": ["public.users.password_hash"],
    "row_filters": {"public.orders": "region = 'EU'"},
}
WRITES = {"url": "${WRITER_URL}", "tables": ["public.notes", "public.orders"], "max_affected_rows": 3}


def test_a_privileged_login_is_refused(cluster, shop, serve_several):
    powers = {
        "superuser": "SUPERUSER",
        "member": "IN ROLE postgres NOINHERIT",
        "files": "IN ROLE pg_read_server_files",
        "replication": "REPLICATION",
    }
    for name, power in powers.items():
        cluster.sql(f"CREATE ROLE {shop}_{name} LOGIN PASSWORD '{cluster.password}' {power}")
    session = serve_several(**{name: {"url": cluster.url(shop, f"{shop}_{name}")} for name in powers})
    for name in powers:
        text = session.call("query", sql="select 1", database=name).text
        assert text.startswith("Access denied") and "stockade role URL --apply" in text, name


def test_an_accepted_superuser_drops_to_a_reading_role(cluster, shop, start):
    session = start("postgres", cluster.url(shop), "--allow-privileged-role")
    assert rows(session, "select user u, count(*)::int n from users") == [{"u": "pg_read_all_data", "n": 2}]
    assert "superuser" in session.stderr


def test_a_login_that_can_write_gets_a_warning_and_a_read_only_transaction(cluster, shop, serve):
    session = serve(cluster.url(shop, shop), functions=["scribble"])
    assert "read-only transaction" in session.call("query", sql="select scribble()").text
    assert rows(session, "select count(*)::int n from notes") == [{"n": 1}]
    assert "can write" in session.stderr


def test_rules_need_a_login_that_matches_them(cluster, shop, serve_several):
    owner = {"url": cluster.url(shop, shop)}
    session = serve_several(
        strong=owner | RULES,
        misspelt=owner | {"hide_tables": ["sesions"]},
        lenient=owner | {"enforce": "statement", "hide_columns": RULES["hide_columns"]},
    )
    assert "more than the policy grants" in session.call("query", sql="select 1", database="strong").text
    assert "matches nothing" in session.call("query", sql="select 1", database="misspelt").text
    assert rows(session, "select name from users u where u.id = 1", database="lenient") == [{"name": "Ada"}]
    assert rows(session, "select * from users where id = 1", database="lenient") == [{"id": 1, "name": "Ada"}]
    refusal = session.call("query", sql="select password_hash from users", database="lenient").text
    assert "Name only these: id, name" in refusal
    assert "best effort" in session.stderr


def test_the_role_keeps_the_rules_and_follows_the_policy(cluster, serve, tmp_path):
    name = cluster.database(SHOP)
    cluster.sql(f"ALTER ROLE {name} CREATEROLE")  # an administrator who is no superuser
    (url,) = make_role(tmp_path, cluster.url(name, name), **RULES)
    session = serve(url, **RULES)
    assert rows(session, "select * from users order by id") == [{"id": 1, "name": "Ada"}, {"id": 2, "name": "Bo"}]
    assert rows(session, "select distinct public.orders.region from public.orders") == [{"region": "EU"}]
    assert names(session) == ["public.notes", "public.orders", "public.users"]
    assert "password_hash" not in session.call("describe_table", table="users").text
    assert "hide_columns" in session.call("query", sql="select password_hash from users").text
    for sql in ("TABLE public.users", "TABLE public.orders", "TABLE sessions", "TABLE logins", "DELETE FROM notes"):
        with pytest.raises(Exception, match="permission denied"):
            cluster.sql(f"BEGIN READ WRITE; {sql}", url=url)
    assert cluster.sql("SELECT count(*) FROM orders", url=cluster.url(name, name)) == [(1000,)]

    changed = RULES | {"row_filters": {"orders": "id < 3"}}
    session = serve(url, **changed)
    assert "its filter leaves out" in session.call("query", sql="table orders").text
    (tmp_path / "again").mkdir()  # the running server would reload a policy that was written over its own
    assert make_role(tmp_path / "again", cluster.url(name, name), **changed) == [url]
    assert len(rows(session, "table orders")) == 2


def test_printing_needs_no_privileges(cluster, serve, tmp_path):
    name = cluster.database(SHOP)
    cluster.sql(f"CREATE ROLE {name}_guest LOGIN PASSWORD '{cluster.password}'")
    policy = write_policy(tmp_path, postgres={"databases": {"shop": {"url": "${SHOP_URL}", **RULES}}})
    done = stockade("role", cluster.url(name, f"{name}_guest"), "--policy", policy)
    url = done.stderr.partition("url: ")[2].strip()
    assert url.split(":")[2].split("@")[0] not in done.stdout and "public.logins is withheld" in done.stderr
    cluster.sql(done.stdout, name)
    assert len(rows(serve(url, **RULES), "table users")) == 2


def test_a_grant_to_everybody_stops_the_role(cluster, tmp_path):
    name = cluster.database(SHOP + "GRANT SELECT ON sessions TO PUBLIC")
    with pytest.raises(AssertionError, match=r"could still read public\.sessions"):
        make_role(tmp_path, cluster.url(name), **RULES)
    assert not cluster.sql(f"SELECT 1 FROM pg_roles WHERE rolname = 'stockade_{name}'")


def test_guarded_writes(cluster, serve_several, tmp_path):
    name = cluster.database(SHOP)
    reader, writer = make_role(tmp_path, cluster.url(name), **RULES, writes=WRITES)
    session = serve_several(
        {"WRITER_URL": writer},
        shop={"url": reader, **RULES, "writes": WRITES},
        strong={"url": reader, **RULES, "writes": WRITES | {"url": cluster.url(name, name)}},
    )
    execute = partial(session.call, "execute", database="shop")
    done = execute(sql="insert into notes (body) values ($1) returning id, body;", params=["b"])
    assert not done.failed, done.text
    assert json.loads(done.text) == {
        "rows_affected": 1,
        "tables": {"public.notes": {"inserted": 1}},
        "rows": [{"id": 2, "body": "b"}],
    }
    assert affected(execute(sql="update public.orders set total = 0 where id < 4")) == 1
    for sql, cause in {
        "delete from notes": "no WHERE clause",
        "delete from orders where true": "max_affected_rows",
        "delete from orders where true returning id": "max_affected_rows",
        "update users set name = '' where id = 1": "may not be changed",
        "with d as (delete from notes where true) insert into notes (body) values ('')": "DELETE inside",
        "insert into notes (body) select token from sessions": "not offered",
        "insert into notes (body) select password_hash from users": "hidden",
        "update orders set region = 'US' where id = 2": "check option",
        "truncate notes": "not an INSERT",
    }.items():
        result = execute(sql=sql)
        assert result.failed and cause in result.text, sql
    assert cluster.sql("SELECT body FROM notes ORDER BY id", name) == [("first",), ("b",)]
    assert cluster.sql("SELECT count(*), sum(total) FROM orders", name) == [(1000, 500500 - 2)]

    assert "more than the policy grants" in execute(sql="delete from notes where id = 1", database="strong").text


def test_rules_do_not_open_other_doors(cluster, serve, tmp_path):
    name = cluster.database(
        SHOP
        + """ALTER TABLE users ENABLE ROW LEVEL SECURITY; CREATE POLICY ada ON users USING (name = 'Ada');
        ALTER TABLE orders ENABLE ROW LEVEL SECURITY; CREATE VIEW fine AS SELECT doubled(1);
        CREATE FUNCTION tokens() RETURNS SETOF text SECURITY DEFINER LANGUAGE sql AS 'TABLE sessions';
        CREATE FUNCTION plain() RETURNS SETOF text LANGUAGE sql AS 'TABLE public.sessions';
        CREATE VIEW report AS SELECT tokens(); CREATE MATERIALIZED VIEW kept AS SELECT plain();"""
    )
    writes = WRITES | {"tables": ["users"]}
    reader, writer = make_role(tmp_path, cluster.url(name), **RULES, writes=writes)
    session = serve(reader, {"WRITER_URL": writer}, **RULES, writes=writes)
    assert rows(session, "select name from users") == [{"name": "Ada"}] and rows(session, "table fine")
    assert affected(session.call("execute", sql="update users set name = 'Ada' where id > 0")) == 1
    for table in ("users", "orders", "report", "kept"):
        with pytest.raises(Exception, match="permission denied"):
            cluster.sql(f"TABLE {table}", url=reader)
    make_role(tmp_path, cluster.url(name), **RULES)
    with pytest.raises(Exception, match="not permitted to log in"):
        cluster.sql("SELECT 1", url=writer)


def test_the_statement_check_alone(cluster, serve):
    name = cluster.database(SHOP + "CREATE SCHEMA auth; CREATE TABLE auth.users AS SELECT 1 n")
    url = cluster.url(name, name)
    session = serve(
        url, enforce="statement", hide_columns=RULES["hide_columns"], writes={"url": url, "tables": ["notes"]}
    )
    for order in ("auth.users, public.users", "public.users, auth.users"):
        assert "hide_columns" in session.call("query", sql=f"select password_hash from {order}").text
    assert rows(session, "select 1 where exists (select * from users where id = 1)")
    assert session.call("query", sql="select exists (select * from users where password_hash > '')").failed
    done = session.call("execute", sql="insert into notes (body) values ($1::jsonb) returning body", params=[[]])
    assert json.loads(done.text)["rows"] == [{"body": "[]"}]


def test_one_filter_cannot_undo_another(cluster, tmp_path):
    name = cluster.database(SHOP)
    with pytest.raises(AssertionError, match="syntax error"):
        make_role(tmp_path, cluster.url(name), row_filters={"public.orders": "id < 3", "orders": "true) OR (true"})
    (url,) = make_role(
        tmp_path, cluster.url(name), row_filters={"public.orders": "id < 3", "orders": "id > 1 OR false"}
    )
    assert cluster.sql("SELECT id FROM orders", url=url) == [(2,)]


def test_the_printed_url_keeps_the_options_but_not_who_connects(cluster, tmp_path):
    name = cluster.database(SHOP)
    (url,) = make_role(tmp_path, f"{cluster.url(name)}?options=-c%20role%3Dpostgres%20-c%20work_mem%3D7MB")
    assert cluster.sql("SELECT current_setting('work_mem'), user", url=url) == [("7MB", f"stockade_{name}")]


def test_a_host_that_hashes_passwords_itself_gets_a_plain_one(cluster, tmp_path):
    name = cluster.database(SHOP)
    assert "SCRAM-SHA-256" in stockade("role", cluster.url(name)).stdout
    cluster.sql(f"ALTER DATABASE {name} SET neon.tenant_id = 'a'")
    assert "SCRAM-SHA-256" not in stockade("role", cluster.url(name)).stdout
    (url,) = make_role(tmp_path, cluster.url(name))
    assert cluster.sql("SELECT count(*) FROM users", url=url) == [(2,)]


class _Pooler(socketserver.BaseRequestHandler):
    """As Supabase's does, it wants `.project` after the user's name, and takes that off."""

    def handle(self):
        length = int.from_bytes(self.request.recv(4, socket.MSG_WAITALL))
        hello = self.request.recv(length - 4, socket.MSG_WAITALL)
        if b".project\0" not in hello:
            return
        hello = hello.replace(b".project\0", b"\0")
        with socket.create_connection(("127.0.0.1", self.server.target)) as database:
            database.sendall((len(hello) + 4).to_bytes(4) + hello)
            other = {self.request: database, database: self.request}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


def test_the_logins_work_through_a_pooler_that_routes_by_a_suffix(cluster, serve, tmp_path):
    name = cluster.database(SHOP)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Pooler) as pooler:
        pooler.target, pooler.daemon_threads = cluster.port, True
        threading.Thread(target=pooler.serve_forever, daemon=True).start()
        admin = f"postgresql://postgres.project:{cluster.password}@127.0.0.1:{pooler.server_address[1]}/{name}"
        reader, writer = make_role(tmp_path, f"{admin}?sslmode=disable", **RULES, writes=WRITES)
        server = serve(reader, {"WRITER_URL": writer}, **RULES, writes=WRITES)
        assert len(rows(server, "table users")) == 2
        assert affected(server.call("execute", sql="update notes set body = '' where id = 1")) == 1
        pooler.shutdown()


def test_an_extension_in_a_schema_of_its_own_keeps_its_operators(cluster, serve, tmp_path):
    name = cluster.database("""RESET ROLE; CREATE SCHEMA extensions; CREATE EXTENSION citext SCHEMA extensions;
        CREATE TABLE people AS SELECT 'Ada'::extensions.citext AS login""")
    cluster.sql(f"ALTER DATABASE {name} SET search_path = public, extensions")
    (url,) = make_role(tmp_path, cluster.url(name))
    assert rows(serve(url), "select login from people where login = 'ada'") == [{"login": "Ada"}]
