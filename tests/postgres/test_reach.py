"""All that a statement reaches is judged: SQL in strings, views, functions, and what the catalogue holds."""

import json
from contextlib import closing

import pytest

from databases import make_role, names, rows
from stockade.postgres import url as urls
from stockade.postgres.connection import Connection
from stockade.postgres.pg_catalog import PgCatalog
from stockade_policy.model import Database
from support import connect, write_policy

MARK = "hidden-mark"
ESCAPES = """
CREATE TABLE ledger (entry text); CREATE TABLE cells AS SELECT 'a'::text AS name, 'x'::text AS kind, 1 AS amount;
RESET ROLE; CREATE EXTENSION tablefunc; CREATE EXTENSION dblink;
CREATE FUNCTION pivot(text) RETURNS SETOF record STABLE LANGUAGE c AS '$libdir/tablefunc', 'crosstab';
CREATE FUNCTION wrapped(sql text) RETURNS bigint STABLE LANGUAGE sql
    AS 'SELECT count(*) FROM crosstab(sql) t (a text, b int)';
CREATE FUNCTION run(sql text) RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; RETURN 1; END';
CREATE SCHEMA app; GRANT USAGE ON SCHEMA app TO PUBLIC;
CREATE FUNCTION app.last(sql text) RETURNS int STABLE RETURN run(sql);
CREATE FUNCTION app.middle(sql text) RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN last(sql); END';
CREATE FUNCTION by_path(sql text) RETURNS int STABLE SET search_path = app, public LANGUAGE sql AS 'SELECT middle(sql)';
CREATE VIEW report AS SELECT * FROM crosstab('TABLE cells') t (name text, x int); GRANT SELECT ON report TO PUBLIC;
"""
DERIVED = f"""
CREATE TABLE users (id int PRIMARY KEY, name text, email text, bio text, search tsvector, initial text, touched date,
    loud text GENERATED ALWAYS AS (upper(email)) STORED, short text GENERATED ALWAYS AS (left(name, 1)) STORED);
CREATE TABLE audit (id int, old_row jsonb, was_loud text);
CREATE TRIGGER search BEFORE INSERT ON users FOR EACH ROW
    EXECUTE FUNCTION tsvector_update_trigger(search, 'pg_catalog.simple', bio, email);
CREATE FUNCTION fill() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql AS $$ DECLARE start text; BEGIN
    start := NEW.email; NEW.initial := start; IF NEW IS DISTINCT FROM OLD THEN NEW.touched := '2024-01-01'; END IF;
    IF NEW.name = 'fail' THEN RAISE 'not for %', NEW.email; END IF;
    INSERT INTO public.audit VALUES (NEW.id, to_jsonb(NEW), OLD.loud); RETURN NEW; END $$;
CREATE TRIGGER fill BEFORE INSERT OR UPDATE ON users FOR EACH ROW EXECUTE FUNCTION fill();
INSERT INTO users (id, name, email) VALUES (1, 'Ada', '{MARK}');
CREATE FUNCTION secret() RETURNS text STABLE SECURITY DEFINER RETURN (SELECT min(email) FROM public.users);
CREATE FUNCTION in_sql() RETURNS text STABLE LANGUAGE sql AS 'SELECT secret()';
CREATE FUNCTION in_steps() RETURNS text STABLE LANGUAGE plpgsql AS 'BEGIN RETURN in_sql(); END';
CREATE FUNCTION built() RETURNS text STABLE LANGUAGE plpgsql
    AS 'DECLARE t text; BEGIN EXECUTE ''SELECT 1'' INTO t; RETURN t; END';
CREATE FUNCTION step(text, int) RETURNS text STABLE RETURN secret();
CREATE AGGREGATE gathered(int) (sfunc = step, stype = text);
CREATE AGGREGATE ordered(int ORDER BY int) (sfunc = step, stype = text);
CREATE OPERATOR ### (function = step, leftarg = text, rightarg = int);
CREATE TYPE box2 AS (inside text); CREATE FUNCTION boxed(int) RETURNS box2 STABLE RETURN ROW(secret())::box2;
CREATE CAST (int AS box2) WITH FUNCTION boxed(int);
CREATE DOMAIN guess AS text CHECK (VALUE = secret()); CREATE TABLE guesses (tried guess[]);
CREATE VIEW on_function AS SELECT in_steps(); CREATE VIEW on_view AS TABLE on_function;
CREATE VIEW on_generated AS SELECT loud FROM users; CREATE VIEW on_built AS SELECT built();
CREATE VIEW harmless AS SELECT id, short FROM users; CREATE TABLE named AS SELECT 1 AS step;
CREATE FUNCTION as_field(int) RETURNS text STABLE RETURN secret(); CREATE TABLE lookalike AS SELECT 1 AS as_field;
"""
RULES = {"hide_columns": ["users.email"]}
WRITES = {"url": "${WRITER_URL}", "tables": ["users"]}


def test_sql_in_a_string_is_judged_without_any_policy(cluster, start):
    name = cluster.database(ESCAPES)
    url = cluster.url(name, name)
    server = start("postgres", url)
    assert rows(server, "select * from crosstab('table cells') t (name text, x int)") == rows(server, "table report")
    call = f"dblink_exec('{url}', 'insert into ledger values (1)')"
    inner = f"$$select {call}, 'x'::text, 1$$"
    cluster.sql(f"SET ROLE {name}; CREATE VIEW writing AS SELECT {call}", name)
    for sql in (
        f"select * from crosstab({inner}) t (a text, b int)",
        f"select * from crosstab('table cells', {inner}) t (a text, b int)",
        f"select * from crosstab('' || {inner}) t (a text, b int)",
        f"select * from pivot({inner}) t (a text, b int)",
        f"select wrapped({inner})",
        f"select run({inner})",
        f"select by_path({inner})",
        f"select * from connectby($$(select {call} a, '' b) t$$, 'a', 'b', '', 0) t (a text, b text, c int)",
        "table writing",
        "select table_to_xml('writing', true, true, '')",
        "select schema_to_xml('public', true, true, '')",
    ):
        assert server.call("query", sql=sql).text.startswith("Access denied"), sql
    assert cluster.sql("TABLE ledger", name) == []
    cluster.sql(f"select * from crosstab({inner}) t (a text, b int)", url=url)
    assert cluster.sql("TABLE ledger", name) == [("1",)]


@pytest.fixture(scope="module", params=["database", "statement"])
def derived(request, cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("derived")
    name = cluster.database(DERIVED)
    reader = writer = cluster.url(name, name)
    if request.param == "database":
        reader, writer = make_role(folder, cluster.url(name), **RULES, writes=WRITES)
    shop = {"url": reader, **RULES, "enforce": request.param, "writes": WRITES | {"url": writer}}
    databases = {"shop": shop, "trusting": shop | {"functions": ["built"]}}
    with connect("postgres", "--policy", write_policy(folder, postgres={"databases": databases})) as session:
        yield session


def test_what_is_derived_from_a_hidden_column_is_hidden(derived):
    expected = {"id": 1, "name": "Ada", "bio": None, "touched": "2024-01-01", "short": "A"}
    assert rows(derived, "table users", database="shop") == [expected]
    assert rows(derived, "table audit", database="shop") == [{"id": 1}]
    assert rows(derived, "table harmless", database="shop") == [{"id": 1, "short": "A"}]
    assert "generated from hidden data" in derived.call("query", sql="select loud from users", database="shop").text
    assert "`functions: [public.fill]`" in derived.call("query", sql="select initial from users", database="shop").text
    assert not {"public.on_view", "public.on_generated"} & set(names(derived, database="shop"))


@pytest.mark.parametrize(
    "sql",
    [
        "select in_sql()",
        "select in_steps()",
        "table on_view",
        "table on_generated",
        "select gathered(1)",
        "select ordered(1) within group (order by 1)",
        "select domain_in('a', 'guess'::regtype, -1) is null",
        "select '' ### 1",
        "select 1::box2",
        "select 'a'::guess",
        "select * from guesses where tried = '{a}'",
        "select (1).as_field from lookalike",
        "select l.as_field from lookalike, generate_series(1, 1) l",
        "select query_to_xml('select in_steps()', true, true, '')",
        "select (select s.e from (select u.email e) s, pg_am u limit 1) from users u",
    ],
)
def test_no_number_of_steps_reaches_it(derived, sql):
    text = derived.call("query", sql=sql, database="shop").text
    assert text.startswith("Access denied") and MARK not in text.lower()


def test_a_trigger_cannot_quote_it(derived):
    text = derived.call("execute", sql="update users set name = 'fail' where id = 1", database="shop").text
    assert "P0001" in text and "a trigger has failed" in text and MARK not in text


def test_what_cannot_be_followed_is_refused_with_the_line_that_allows_it(derived):
    for sql in ("select built()", "table on_built"):
        assert "add `functions: [public.built]`" in derived.call("query", sql=sql, database="shop").text
    assert rows(derived, "select built()", database="trusting") == [{"built": "1"}]


def test_the_catalogue_shows_no_credential(cluster, start):
    name = cluster.database(f"""RESET ROLE; CREATE EXTENSION postgres_fdw; CREATE FOREIGN DATA WRAPPER other;
        CREATE SERVER far FOREIGN DATA WRAPPER other OPTIONS (api_key '{MARK}');
        GRANT USAGE ON FOREIGN SERVER far TO PUBLIC""")
    cluster.sql(
        f"""CREATE USER MAPPING FOR {name} SERVER far OPTIONS (password '{MARK}');
        ALTER DATABASE {name} SET app.jwt_secret = '{MARK}'; ALTER ROLE {name} SET app.key = '{MARK}';
        CREATE VIEW mappings AS TABLE pg_user_mappings; CREATE VIEW people AS SELECT rolname FROM pg_roles;
        GRANT SELECT ON mappings, people TO PUBLIC""",
        name,
    )
    url = cluster.url(name, name)
    server = start("postgres", url)
    for sql in (
        "table pg_user_mappings",
        "table pg_db_role_setting",
        "select r::text from pg_catalog.pg_roles r",
        "select useconfig from pg_user",
        "table pg_foreign_server",
        "select xmin from pg_user_mappings xmin",
        "table information_schema.user_mapping_options",
    ):
        assert MARK in str(cluster.sql(sql, url=url))
        result = server.call("query", sql=sql)
        assert json.loads(result.text) and MARK not in result.text and "credentials" in result.notice, sql
    for sql in (
        "show app.jwt_secret",
        "select current_setting('APP.jwt_secret')",
        "select current_setting('app.' || 'key')",
        "select current_setting(name) from pg_settings s (other), (select 'app.key' name) t",
        "table mappings",
        "select table_to_xml(2964, true, true, '')",
        "select table_to_xml('pg_db_role_setting', true, true, '')",
    ):
        assert MARK in str(cluster.sql(sql, url=url))
        assert server.call("query", sql=sql).text.startswith("Access denied"), sql
    assert rows(server, "table people") and rows(server, "select current_setting('work_mem')")

    privileged = start("postgres", cluster.url(name), "--allow-privileged-role")
    assert "SCRAM" not in str(rows(privileged, "table pg_authid") + rows(privileged, "table pg_shadow"))
    assert rows(privileged, "select most_common_vals from pg_stats where schemaname = 'pg_catalog' limit 1") == [
        {"most_common_vals": None}
    ]


def test_the_replicas_own_tables_are_never_offered(cluster, serve, tmp_path):
    name = cluster.database(f"""CREATE TABLE notes (id int); CREATE TABLE stockade_keys AS SELECT '{MARK}' AS reply;
        CREATE TABLE stockade_waiting AS SELECT false AS approved; CREATE VIEW replies AS TABLE stockade_keys""")
    writes = {"url": "${WRITER_URL}", "tables": ["*.*"]}
    owner = cluster.url(name, name)
    made = make_role(tmp_path, cluster.url(name), writes=writes)
    with pytest.raises(Exception, match="permission denied"):
        cluster.sql("TABLE stockade_keys", url=made[0])
    for reader, writer in (made, (owner, owner)):
        server = serve(reader, {"WRITER_URL": writer}, writes=writes)
        assert not server.call("execute", sql="insert into notes values (1)").failed
        assert "public.stockade_keys" not in names(server)
        for tool, sql in (
            ("query", "table stockade_keys"),
            ("query", "table replies"),
            ("execute", "update stockade_waiting set approved = true where true"),
            ("execute", "update pg_settings set setting = 'replica' where name = 'session_replication_role'"),
        ):
            assert server.call(tool, sql=sql).text.startswith("Access denied"), sql
    assert cluster.sql("TABLE stockade_waiting", name) == [(False,)]


HELPERS = """
CREATE TABLE users (id int PRIMARY KEY, name text, email text, copy text); CREATE SCHEMA app;
CREATE TABLE app.search (id int PRIMARY KEY, copy text); CREATE VIEW entry AS SELECT id, copy AS other FROM app.search;
CREATE TABLE past (a int, b text, c text, d text, e timestamptz);
CREATE FUNCTION look_up(who int) RETURNS void LANGUAGE sql
    AS 'INSERT INTO app.search SELECT who, (SELECT email FROM users WHERE id = who)';
CREATE PROCEDURE keep(what text) LANGUAGE sql AS 'INSERT INTO app.search VALUES (1, what)';
CREATE FUNCTION tidy(u users) RETURNS users LANGUAGE plpgsql
    AS 'BEGIN u.name := trim(u.name); u.copy := u.email; RETURN u; END';
"""
TRIGGERS = {
    "PERFORM look_up(1)": "app.search.copy",
    "CALL keep(NEW.email)": "app.search.copy",
    "MERGE INTO app.search USING (SELECT) s ON id = 1 WHEN MATCHED THEN UPDATE SET copy = NEW.email": "app.search.copy",
    "WITH u AS (UPDATE app.search SET copy = NEW.email RETURNING 1) SELECT 1 INTO n FROM u": "app.search.copy",
    "INSERT INTO search VALUES (NEW.id, NEW.email)": "app.search.copy",
    "UPDATE app.search SET copy = 'x' WHERE NEW.email > 'm'": "app.search.copy",
    "INSERT INTO entry (other) VALUES (NEW.email)": "app.search.copy app.search.id",
    "s.copy = to_json(NEW); INSERT INTO app.search VALUES (s.*)": "app.search.copy public.users.copy",
    "OPEN c FOR SELECT email FROM users; FETCH c INTO n; INSERT INTO app.search VALUES (1, n)": "app.search.copy",
    "PERFORM FROM users WHERE email > 'm'; INSERT INTO app.search VALUES (1, FOUND)": "app.search.copy",
    "INSERT INTO app.search VALUES (1, current_query())": "app.search.copy",
    "INSERT INTO past SELECT OLD.*, now()": "public.past.c",
    "IF to_json(NEW)::text > 'm' THEN NEW.copy := 'late'; END IF": "public.users.copy",
    "SELECT 'a' email INTO r; IF NEW.email = r.email THEN NEW.copy := 'same'; END IF": "public.users.copy",
    "IF ROW(NEW.*) IS DISTINCT FROM ROW(OLD.*) THEN NEW.copy := 'changed'; END IF": "",
    "NEW := tidy(NEW)": "public.users.copy",
    "r := NEW; r.copy := r.email; RETURN r": "public.users.copy",
    "a.copy := a.email": "public.users.copy",
    "IF NEW.email < 'm' THEN RETURN NEW; END IF; NEW.copy := 'late'": "public.users.copy",
    "IF NEW.email <> OLD.email THEN NEW.copy := 'changed'; END IF": "",
    "IF NEW.email IS NULL THEN RAISE 'no'; END IF; NEW.copy := NEW.name": "",
}


@pytest.mark.parametrize(("body", "when", "hidden"), [
    *((body, "", hidden) for body, hidden in TRIGGERS.items()),
    ("NEW.copy := 'late'", "WHEN (NEW.email > 'm')", "public.users.copy"),
    ("NEW.copy := 'late'", "WHEN (OLD.email < 'm' AND NEW.email > 'm')", "public.users.copy"),
    ("NEW.copy := 'changed'", "WHEN (NEW.email <> OLD.email)", ""),
])  # fmt: skip
def test_a_trigger_is_followed_to_the_columns_that_it_fills(cluster, helpers, body, when, hidden):
    with closing(Connection(urls.complete(cluster.url(helpers)))) as connection:
        source = f"DECLARE n int; r users; s app.search; c refcursor; a ALIAS FOR NEW; BEGIN {body}; RETURN NEW; END"
        function = f"CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ {source} $$"
        trigger = f"CREATE TRIGGER t BEFORE UPDATE ON users FOR EACH ROW {when} EXECUTE FUNCTION f()"
        connection.run([("BEGIN", ()), (function, ()), (trigger, ())])
        catalog = PgCatalog(connection.fetch, Database("", hide_columns=("users.email",)))
    tables = {catalog.relations[oid]: columns for oid, columns in catalog.derived.columns.items()}
    found = [f"{table}.{column}" for table, columns in tables.items() for column in columns if table.kind == "r"]
    assert sorted(found) == hidden.split()


@pytest.fixture(scope="module")
def helpers(cluster):
    return cluster.database(HELPERS)
