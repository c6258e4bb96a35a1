import json
import os
import shutil
import subprocess
from urllib.parse import quote

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from psycopg.conninfo import conninfo_to_dict

from databases import rows
from stockade.attacks.cluster import Cluster, free_port, programs
from stockade.calls.tool import Denied, Failure
from stockade.cli.main import check as policy_check
from stockade.monitor.replicas.database import SharedDatabase
from stockade.postgres import url
from stockade.postgres.url import is_same_database
from support import as_ordinary_user, certificate, descendants, eventually, listens, proc

PASSWORD = "a@b#c/d%e"
word = st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1).filter(lambda text: text.strip(","))


@given(word, word, word, st.integers(1, 65535))
def test_an_encoded_url_reads_as_libpq_reads_it(user, password, name, port):
    text = f"postgresql://{quote(user, '')}:{quote(password, '')}@db.example:{port}/{quote(name, '')}?sslmode=require"
    assert url.parse(text) == conninfo_to_dict(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql+psycopg://u:p@ss@h/my db", {"user": "u", "password": "p@ss", "host": "h", "dbname": "my db"}),
        ("postgres://h?options=-c a=b&ssl=true&sslcert=", {"host": "h", "options": "-c a=b", "sslmode": "require"}),
        ("postgres://h?schema=public&pgbouncer=true&connection_limit=5&statement_timeout=9", {"host": "h"}),
        ("postgres://h?sslmode=require&supa=base-pooler.x&uselibpqcompat=true&", {"host": "h", "sslmode": "require"}),
        ("postgres://h?prepareThreshold=0&sslaccept=accept_invalid_certs", {"host": "h"}),
        ("postgresql+asyncpg://h?ssl=verify-full", {"host": "h", "sslmode": "verify-full"}),
        ("postgres://h?ssl=False&pool_mode=transaction&pool=5&timeout=5000", {"host": "h", "sslmode": "disable"}),
        ("postgres://h/d?x-migrations-table=m&sslmode=verify-ca", {"host": "h", "dbname": "d", "sslmode": "verify-ca"}),
        ("postgres://[::1]:1,h", {"host": "::1,h", "port": "1,"}),
        (r"host=h password='a \'b'", {"host": "h", "password": "a 'b"}),
    ],
)
def test_other_spellings_of_a_url(text, expected):
    assert url.parse(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "postgres://u:hunter2",
        "postgres://u:1?hunter2=x@h",
        "postgres://u:1?schema=hunter2@h",
        "postgres://u:hunter2@[h",
        "mysql://u:hunter2@h",
        "postgres://h/d?sslmode=verify-full&sslpassword=hunter2?x",
        "postgres://h/d?hunter2&sslmode=verify-full",
        "hunter2",
    ],
)
def test_a_malformed_url_is_not_repeated(text):
    with pytest.raises(Failure, match="malformed") as raised:
        url.parse(text)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "option",
    [
        "sslmod=require",
        "ssl_mode=require",
        "SSLMODE=require",
        "tls=true",
        "ssl=verify_full",
        "requiressl=1",  # libpq would let it replace a stricter sslmode
        "sslaccept=strict",
        "readOnly=true",
        "hunter2",
    ],
)
def test_an_option_that_is_not_listed_is_refused_and_not_repeated(option):
    with pytest.raises(Failure, match=r"Option 2 .* is not one of libpq") as raised:
        url.parse(f"postgres://h?schema=public&{option}")
    assert option not in str(raised.value)


def test_requiressl_cannot_lower_the_mode_of_a_connection_string_or_a_service(tmp_path, monkeypatch):
    (tmp_path / "services").write_text("[a]\nsslmode=verify-full\n[b]\nsslmode=verify-full\nrequiressl=0\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    assert url.complete("postgres://h?service=a")["sslmode"] == "verify-full"
    with pytest.raises(Failure, match="obsolete option requiressl"):
        url.complete("postgres://h?service=b")
    assert url.parse("host=h sslmode=verify-full")["sslmode"] == "verify-full"
    with pytest.raises(Failure, match="obsolete option requiressl"):
        url.parse("host=h sslmode=verify-full requiressl=0")


def test_the_options_of_other_libraries(cluster, shop, serve_several):
    base = f"{cluster.url(shop, shop)}?schema=public&pgbouncer=true&statement_timeout="
    session = serve_several(short={"url": f"{base}3000"}, long={"url": f"{base}60000"})
    for name, limit in (("short", "3s"), ("long", "10s")):
        assert rows(session, "show statement_timeout", database=name) == [{"statement_timeout": limit}]


def test_a_password_with_special_characters(cluster, shop, start, tmp_path):
    cluster.sql(f"CREATE ROLE odd LOGIN PASSWORD '{PASSWORD}'")
    for spelling in (PASSWORD, quote(PASSWORD, "")):
        session = start("postgres", cluster.url(shop, "odd", spelling))
        assert rows(session, "select user u") == [{"u": "odd"}]
        assert not any("a@b" in proc(pid, "cmdline") + proc(pid, "environ") for pid in descendants(session.process.pid))
    wrong = start("postgres", cluster.url(shop, "odd", "x" + PASSWORD))
    text = wrong.call("query", sql="select 1").text
    assert "password authentication failed" in text and "d%e" not in text + wrong.stderr

    (tmp_path / ".pgpass").write_text(f"other:*:*:odd:no\r\n127.0.0.1:*:*:odd:{PASSWORD}\r\n")
    (tmp_path / ".pgpass").chmod(0o600)
    env = {"HOME": str(tmp_path), "DATABASE_URL": f"postgres://odd@127.0.0.1:{cluster.port}/{shop}"}
    assert rows(start("postgres", env=env), "select 1")


def test_a_unix_socket(local_cluster, start):
    name = local_cluster.database("SELECT")
    text = f"postgresql://{name}:{local_cluster.password}@/{name}?host={local_cluster.folder}&port={local_cluster.port}"
    assert rows(start("postgres", text), "select inet_client_addr() a") == [{"a": None}]


def test_as_an_ordinary_user(cluster, shop, start, tmp_path):
    session = start("postgres", cluster.url(shop, shop), prefix=as_ordinary_user(tmp_path), env={"HOME": str(tmp_path)})
    assert rows(session, "select 1")


def test_tls_and_a_database_that_comes_and_goes(start, serve_several, tmp_path):
    with Cluster(programs()) as cluster:
        name = cluster.database("SELECT")
        plain = cluster.url(name, name).replace("127.0.0.1", "localhost")
        (right, key), (wrong, _) = certificate(cluster.folder, "right"), certificate(tmp_path, "wrong")
        cluster.own(key)
        early = start("postgres", plain)
        assert rows(early, "select 1")
        cluster.stop()
        late = start("postgres", plain)
        assert "cannot be reached" in late.call("query", sql="select 1").text
        cluster.start("ssl=on", f"ssl_cert_file={right}", f"ssl_key_file={key}")
        assert rows(early, "select 1") and rows(late, "select 1")

        addresses = {
            "required": f"{plain}?sslmode=require",
            "verified": f"{plain}?sslmode=verify-full&sslrootcert={right}",
            "wrong_root": f"{plain}?sslmode=verify-full&sslrootcert={wrong}",
            "wrong_host": f"{cluster.url(name, name)}?sslmode=verify-full&sslrootcert={right}",
        }
        as_node = {
            "self_signed": f"{plain}?ssl=true",
            "wrong_name": f"{cluster.url(name, name)}?sslmode=require&sslrootcert={right}",
            "trusted": f"{plain}?ssl=1&sslrootcert={right}",
            "unverified": f"{plain}?sslmode=no-verify",
        }
        databases = {key: {"url": address} for key, address in addresses.items()}
        databases |= {key: {"url": address, "verify_tls": True} for key, address in as_node.items()}
        session = serve_several(**databases)

        def ask(database):
            sql = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
            return session.call("query", sql=sql, database=database).text

        assert ask("required") == '[{"ssl":true}]'
        assert ask("verified") == '[{"ssl":true}]'
        assert "certificate verify failed" in ask("wrong_root")
        assert "does not match host name" in ask("wrong_host")
        assert "certificate verify failed" in ask("self_signed") and "does not match host name" in ask("wrong_name")
        assert ask("trusted") == ask("unverified") == '[{"ssl":true}]'
        by_system_roots = start("postgres", f"{plain}?sslmode=verify-full", env={"SSL_CERT_FILE": str(right)})
        assert rows(by_system_roots, "select 1")


@pytest.fixture
def bouncer(cluster, shop, tmp_path):
    port, settings = free_port(), tmp_path / "pgbouncer.ini"
    (tmp_path / "users").write_text(f'"{shop}" "{cluster.password}"\n')
    settings.write_text(
        f"[databases]\n{shop} = host=127.0.0.1 port={cluster.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
        f"listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = {tmp_path}/users\n"
        "pool_mode = transaction\ndefault_pool_size = 1\n"
    )
    as_user = ["--user", "nobody"] if os.geteuid() == 0 else []  # it will not run as root
    with subprocess.Popen([shutil.which("pgbouncer"), "-q", *as_user, settings]) as process:
        try:
            eventually(lambda: listens(port))
            yield cluster.url(shop, shop).replace(f":{cluster.port}/", f":{port}/")
        finally:
            process.kill()


def test_pgbouncer_in_transaction_mode_keeps_nothing(cluster, bouncer, serve):
    session = serve(bouncer, functions=["pg_catalog.set_config", "pg_catalog.pg_advisory_lock"])
    sql = "select pg_backend_pid() p, set_config('work_mem', '77MB', false), pg_advisory_lock(1)"
    for _ in range(3):  # a direct connection would have prepared statements by now
        assert rows(session, "select count(*) from pg_prepared_statements") == [{"count": "0"}]
        assert not session.call("list_tables").failed
    pid = rows(session, sql)[0]["p"]
    assert "division by zero" in session.call("query", sql=f"{sql}, 1 / (random() * 0)::int").text
    left = "SELECT pg_backend_pid(), current_setting('statement_timeout'), current_setting('work_mem'), "
    left += "(SELECT count(*) FROM pg_locks WHERE locktype = 'advisory')"
    assert cluster.sql(left, url=bouncer) == [(pid, "0", "4MB", 0)]
    assert not cluster.sql("TABLE pg_prepared_statements", url=bouncer)


def test_the_url_of_the_replicas_database_is_checked_like_any_other(cluster):
    name = cluster.database("SELECT")
    with pytest.raises(Denied) as raised:
        SharedDatabase(f"{cluster.url(name, name)}?sslmode=verify-full&requiressl=0").run_now("SELECT 1")
    assert "Option 2" in raised.value.decision.reason
    assert SharedDatabase(f"{cluster.url(name, name)}?schema=public").run_now("SELECT 1").rows == [(1,)]


@pytest.mark.parametrize(
    ("listed", "given", "same"),
    [
        ("postgresql://DB.example/a", "postgresql://u@DB.example/a", True),
        ("postgresql://DB.example/a", "postgresql://u@db.example/a", True),
        ("postgresql://db.example/a?schema=s", "postgresql://u@db.example/a?other=1", True),
        ("postgresql://db.example/a", "postgresql://u@other.example/a", False),
        ("postgresql:///a?host=/run/DB", "postgresql://u@/a?host=/run/DB", True),
        ("postgresql:///a?host=/run/db", "postgresql://u@/a?host=/run/DB", False),
    ],
)
def test_a_ceiling_names_a_host_in_any_case_and_a_socket_exactly(listed, given, same):
    assert is_same_database(listed, given) == same


def test_policy_check_names_an_unknown_option_where_it_stands(tmp_path):
    def check(own, listed):
        files = []
        for name, option in (("policy", own), ("ceiling", listed)):
            databases = {"shop": {"url": f"postgresql://db.example/shop{option}"}}
            files.append(tmp_path / f"{name}.yaml")
            files[-1].write_text(json.dumps({"version": 1, "postgres": {"databases": databases}}))
        return CliRunner().invoke(policy_check, [str(files[0]), "--ceiling", str(files[1])])

    assert check("", "").exit_code == 0 and "Option 1" not in check("", "").output
    assert "Warning: postgres.databases.shop.url: Option 1" in check("?sslmod=require", "").output
    in_ceiling = check("", "?username=reader")
    assert in_ceiling.exit_code == 2 and "ceiling.yaml:1" in in_ceiling.output and "Option 1" in in_ceiling.output
