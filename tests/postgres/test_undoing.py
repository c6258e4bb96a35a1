"""A write is judged by its effect, can be seen first, and can be taken back."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import msgpack

from databases import affected, make_role
from stockade.attacks.session import YES
from support import audit_lines, connect, git, stockade, write_policy

SCHEMA = """
CREATE TABLE customers (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text UNIQUE, touched timestamptz);
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.touched := clock_timestamp(); RETURN NEW; END';
CREATE TRIGGER touch BEFORE INSERT OR UPDATE ON customers FOR EACH ROW EXECUTE FUNCTION touch();
CREATE TABLE invoices (id int PRIMARY KEY, customer int REFERENCES customers ON DELETE CASCADE, data json,
    twice int GENERATED ALWAYS AS (2 * id) STORED);
CREATE TABLE lines (invoice int REFERENCES invoices ON DELETE CASCADE ON UPDATE CASCADE, n int,
    PRIMARY KEY (invoice, n));
CREATE TABLE tags (invoice int REFERENCES invoices ON DELETE CASCADE, tag text);
CREATE TABLE calls (id int PRIMARY KEY, a int REFERENCES customers ON DELETE SET NULL,
    b int REFERENCES customers ON DELETE SET NULL);
INSERT INTO customers (name) VALUES ('Ada'), ('Bo'), ('Cy');
INSERT INTO invoices VALUES (1, 1, '{"a":  1}'), (2, 1, NULL), (3, 2, NULL);
INSERT INTO invoices SELECT n, 3 FROM generate_series(100, 200) n;
INSERT INTO lines VALUES (1, 1), (1, 2), (3, 1); INSERT INTO tags VALUES (1, 'x'), (1, 'x'), (2, NULL);
INSERT INTO calls VALUES (1, 1, 1);
CREATE TABLE staff (id int PRIMARY KEY, name text, salary int); INSERT INTO staff VALUES (1, 'Ada', 5);
CREATE TABLE events (id int PRIMARY KEY, note text) PARTITION BY RANGE (id);
CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10); CREATE TABLE late PARTITION OF events DEFAULT;
ALTER TABLE events ADD invoice int; ALTER TABLE early ADD FOREIGN KEY (invoice) REFERENCES invoices ON DELETE CASCADE;
INSERT INTO events VALUES (1, 'a', NULL), (5, 'b', 1), (50, 'c', 1);
CREATE TABLE log (line text); CREATE TABLE notes (id serial PRIMARY KEY, body text);
CREATE TABLE totals AS SELECT 0 AS n;
CREATE FUNCTION noted() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql AS $$ BEGIN
    IF NEW.body = 'count' THEN UPDATE totals SET n = n + 1; ELSIF NEW.body = 'empty' THEN TRUNCATE totals;
    ELSE INSERT INTO log VALUES ('noted'); END IF; RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER noted AFTER INSERT ON notes INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION noted();
"""
TABLES = ("customers", "invoices", "lines", "tags", "calls", "staff", "events", "notes", "totals")
RULES = {"hide_columns": ["staff.salary"]}
WRITES = {
    "tables": ["customers", "invoices", "tags", "staff", "events", "notes"],
    "side_effects": ["lines", "calls"],
}


class Shop:
    def __init__(self, cluster, folder, policy=None, schema=SCHEMA, rules=RULES, **writes):
        self.cluster, self.name = cluster, cluster.database(schema)
        writes = WRITES | writes
        reader, writer = make_role(folder, cluster.url(self.name), **rules, writes=writes | {"url": "${WRITER}"})
        databases = {"shop": {"url": reader, **rules, "writes": writes | {"url": writer}}}
        self.policy = write_policy(folder, postgres={"databases": databases}, **(policy or {}))
        self.server = connect("serve", "--policy", self.policy, elicitation={})
        self.questions = []
        self.answer = {"action": "decline"}
        self.server.answer = self._asked
        self.meanwhile = ""

    def _asked(self, request):
        self.questions.append(request["params"]["message"])
        if self.meanwhile:
            self.sql(self.meanwhile)
        return self.answer

    def sql(self, script):
        return self.cluster.sql(script, self.name)

    def dump(self):
        return {table: self.sql(f"SELECT t::text FROM {table} t ORDER BY 1") for table in TABLES}

    def execute(self, sql, **more):
        return self.server.call("execute", sql=sql, **more)

    def run(self, *words):
        return stockade(*words, "--policy", self.policy)

    def undo(self, *words):
        return self.run("undo", "--yes", *words)


@pytest.fixture
def open_shop(cluster, tmp_path):
    opened = []

    def open_shop(policy=None, **writes):
        opened.append(Shop(cluster, tmp_path, policy, **writes))
        return opened[-1]

    yield open_shop
    for shop in opened:
        shop.server.close()


@pytest.fixture
def shop(open_shop):
    return open_shop()


def test_a_write_is_judged_by_all_that_it_did(open_shop):
    shop = open_shop(side_effects=["calls"])
    before = shop.dump()
    for sql, said in {
        "delete from customers where id = 3": "public.invoices: 101 deleted",
        "delete from customers where id = 2": "add public.lines to `writes.side_effects`",
        "insert into notes (body) values ('count')": "also changed public.totals",
        "insert into notes (body) values ('empty')": "also changed public.totals",
    }.items():
        text = shop.execute(sql).text
        assert text.startswith("Access denied") and "rolled back" in text and said in text, sql
    assert shop.dump() == before
    assert json.loads(shop.execute("delete from invoices where id = 2").text) == {
        "rows_affected": 1,
        "tables": {"public.invoices": {"deleted": 1}, "public.tags": {"deleted": 1}},
    }


def test_a_database_that_does_not_count_takes_no_write(shop):
    shop.sql(f"ALTER DATABASE {shop.name} SET track_counts = off")
    assert "track_counts" in shop.execute("delete from invoices where id = 2").text
    assert shop.sql("SELECT 1 FROM invoices WHERE id = 2")


def test_a_dry_run_shows_the_rows_and_changes_nothing(shop):
    before = shop.dump()
    result = shop.execute("update staff set name = $1 where id = 1", params=["Bo"], dry_run=True)
    assert json.loads(result.text)["changes"] == [
        {"table": "public.staff", "before": {"id": 1, "name": "Ada"}, "after": {"id": 1, "name": "Bo"}}
    ]
    result = shop.execute("delete from customers where id = 2", dry_run=True)
    assert [row["table"] for row in json.loads(result.text)["changes"]] == [
        "public.customers",
        "public.invoices",
        "public.lines",
    ]
    assert "cannot be undone" in shop.execute("delete from staff where id = 1", dry_run=True).notice
    assert shop.dump() == before and not shop.questions and "No changes" in shop.run("changes").stdout


def test_a_run_of_writes_is_undone_and_the_undo_too(shop):
    before = shop.dump()
    for sql in (
        "insert into customers (name) values ('Di'), ('Ed')",
        "update customers set name = upper(name) where id in (1, 4)",
        "update invoices set id = id + 10 where id = 3 returning *",
        "insert into invoices values (2, 2), (50, 4) on conflict (id) do update set customer = excluded.customer",
        "insert into tags values (1, 'x')",
        "delete from customers where id = 1",
        "update events set id = 20, note = 'b' where id = 1",
        "insert into staff values (2, 'Bo')",
        "update staff set name = 'Cy' where id > 0",
        "insert into notes (body) values ('a')",
    ):
        assert affected(shop.execute(sql))
    after = shop.dump()
    done = shop.undo("--since", "1h")
    assert done.returncode == 0, done.stdout + done.stderr
    assert shop.dump() == before and not shop.questions
    assert "the sequence public.notes_id_seq" in done.stdout and "1 inserted by a trigger in public.log" in done.stdout

    assert "takes this back" not in done.stdout  # since it has deleted a row with a hidden column
    again = shop.undo(json.loads(shop.run("changes", "--json").stdout)[0]["id"].partition(".")[0])
    assert "public.staff" in again.stdout
    assert {table: rows for table, rows in shop.dump().items() if table != "staff"} == {
        table: rows for table, rows in after.items() if table != "staff"
    }


def test_undoing_twice_adds_no_twin(shop):
    before = shop.dump()
    assert affected(shop.execute("delete from tags where invoice = 1")) == 2
    (change,) = json.loads(shop.run("changes", "--json").stdout)
    for _ in range(2):
        assert shop.undo(change["id"]).returncode == 0 and shop.dump() == before


@pytest.mark.parametrize(
    ("write", "since", "named", "kept"),
    [
        (
            "update customers set name = id where id < 3",
            "UPDATE customers SET name = 'mine' WHERE id = 1",
            "customers (id=1)",
            "SELECT count(*) = 2 FROM customers WHERE name IN ('mine', 'Bo')",
        ),
        (
            "insert into invoices values (7), (8)",
            "INSERT INTO lines VALUES (7, 1)",
            "invoices (id=7)",
            "SELECT n = 1 FROM invoices LEFT JOIN lines ON invoice = id WHERE id IN (7, 8)",
        ),
        (
            "insert into staff values (2, 'Bo')",
            "UPDATE staff SET salary = 9 WHERE id = 2",
            "staff (id=2)",
            "SELECT salary = 9 FROM staff WHERE id = 2",
        ),
        (
            "delete from invoices where id = 3",
            "INSERT INTO invoices VALUES (3, 1)",
            "lines (invoice=3, n=1)",
            "SELECT count(*) = 0 FROM lines WHERE invoice = 3",
        ),
        (
            "insert into events values (2)",
            "ALTER TABLE events ADD x int; UPDATE events SET x = 1",
            "events (id=2)",
            "SELECT x = 1 FROM events WHERE id = 2",
        ),
    ],
)
def test_a_row_that_someone_has_changed_since_is_left_and_named(shop, write, since, named, kept):
    assert affected(shop.execute(write))
    shop.sql(since)
    done = shop.undo()
    assert done.returncode == 1 and f"leave    public.{named}" in done.stdout
    assert shop.sql(kept) == [(True,)]


def test_without_the_right_to_silence_triggers_their_values_are_named(shop):
    shop.sql(f"REVOKE SET ON PARAMETER session_replication_role FROM stockade_{shop.name}_writer")
    for name in "xy":
        assert affected(shop.execute(f"update customers set name = '{name}' where id = 1"))
    for change in json.loads(shop.run("changes", "--json").stdout):
        assert "a trigger has set touched" in shop.undo(change["id"]).stdout
    assert shop.sql("SELECT name FROM customers WHERE id = 1") == [("Ada",)]


@pytest.mark.parametrize("sql", ["delete from staff where id = 1", "update tags set tag = 'y' where invoice = 1"])
def test_a_write_that_cannot_be_taken_back_needs_a_yes(shop, sql):
    before = shop.dump()
    assert "writes.irreversible" in shop.execute(sql).text
    assert shop.dump() == before and "It cannot be undone" in shop.questions[0]
    shop.answer = YES
    assert affected(shop.execute(sql)) and shop.dump() != before
    assert "not undoable" in shop.run("changes").stdout and shop.undo("--since", "1h").returncode == 1


def test_unless_the_policy_allows_it(open_shop):
    shop = open_shop(irreversible="allow")
    assert "cannot be undone" in shop.execute("delete from staff where id = 1").notice
    assert not shop.questions and not shop.sql("TABLE staff")


def test_a_yes_holds_only_for_the_effect_that_was_shown(open_shop):
    shop = open_shop({"tools": {"confirm": ["execute"]}})
    shop.answer = YES
    assert affected(shop.execute("insert into customers (name) values ('Di')")) == 1
    assert 'insert public.customers: id="?", name="Di"' in shop.questions[0] and len(shop.questions) == 1

    shop.meanwhile = "UPDATE customers SET name = CASE id WHEN 1 THEN 'Bo2' ELSE 'Ada2' END WHERE id < 3"
    assert "things changed" in shop.execute("update customers set name = 'X' where name like 'Ada%'").text
    assert 'name: "Ada" -> "X"' in shop.questions[1] and not shop.sql("SELECT 1 FROM customers WHERE name = 'X'")


def test_a_question_shows_the_whole_statement_and_its_parameters(open_shop):
    shop = open_shop({"tools": {"confirm": ["execute"]}})
    sql = f"delete from tags where tag = $1{' ' * 2000}or true -- \u202e\n/* {'x' * 5000} */ or false"
    assert shop.execute(sql, params=["y" * 5000 + "end"]).failed and len(shop.sql("TABLE tags")) == 3
    for part in ("$1⟨space *2000⟩or true -- ⟨U+202E⟩\n  | /* x", "x */ or false\n", 'yend"]'):
        assert part in shop.questions[0]
    shop.answer = YES
    assert affected(shop.execute(sql, params=["y"])) == 3 and not shop.sql("TABLE tags")


def test_the_whole_statement_and_its_effect_are_recorded(shop, tmp_path):
    sql = f"/* {'x' * 5000} */ delete from invoices where id = 3"
    assert affected(shop.execute(sql)) == 1
    line = audit_lines(tmp_path)[-1]
    assert line["arguments"]["sql"] == sql and line["rows"]["public.lines"] == {"deleted": 1}
    listed = shop.run("changes").stdout
    assert "delete from invoices" in listed and "public.invoices: 1 deleted" in listed
    assert "delete public.lines: invoice=3, n=1" in listed and sql in shop.run("changes", line["change"]).stdout

    assert shop.run("forget", "--yes").returncode == 0 and "No changes" in shop.run("changes").stdout
    assert "no longer keeps" in shop.undo("--since", "1h").stdout


def test_a_full_history_asks_and_drops_nothing(open_shop):
    shop = open_shop({"history": {"max_bytes": "1MB"}})
    assert affected(shop.execute("insert into notes (body) values (repeat('a', 700000))"))
    assert "writes.irreversible" in shop.execute("insert into notes (body) values (repeat('b', 700000))").text
    assert "history is full" in shop.questions[0]
    assert shop.undo().returncode == 0 and not shop.sql("TABLE notes")


def test_one_undo_takes_back_files_commits_and_rows(open_shop, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "a.txt").write_text("old")
    git(project, "init", "-q")
    git(project, "config", "user.name", "Test")
    git(project, "config", "user.email", "test@example.invalid")
    git(project, "add", ".")
    git(project, "commit", "-qm", "first")
    head = git(project, "rev-parse", "HEAD")
    shop = open_shop({"files": {"write": [str(project)]}, "filesystem": {}, "git": {}})
    before = shop.dump()
    for tool, arguments in (
        ("write_file", {"path": project / "a.txt", "content": "new"}),
        ("execute", {"sql": "delete from customers where id = 1"}),
        ("git_add", {"repo_path": project, "files": ["a.txt"]}),
        ("git_commit", {"repo_path": project, "message": "second"}),
        ("execute", {"sql": "update customers set name = 'x' where id = 2"}),
    ):
        assert not (result := shop.server.call(tool, **arguments)).failed, result.text
    done = stockade("undo", "--since", "1h", "--yes", cwd=project)
    assert done.returncode == 0, done.stdout + done.stderr
    assert shop.dump() == before and git(project, "rev-parse", "HEAD") == head
    assert (project / "a.txt").read_text() == "old"


def test_a_label_cannot_forge_the_record(shop):
    before = shop.dump()
    labels = '2 as "stockade key 0", 2 as "stockade old key 0", 1 as "stockade value 0"'
    assert affected(shop.execute(f"update customers set name = 'x' where id = 1 returning {labels}"))
    assert affected(shop.execute(f"update invoices set id = 9 where id = 3 returning {labels}"))
    assert shop.undo("--since", "1h").returncode == 0 and shop.dump() == before


HARD = """
CREATE TABLE plain (id int PRIMARY KEY, v text); INSERT INTO plain VALUES (1, 'a'), (2, 'b');
CREATE VIEW shown AS TABLE plain;
CREATE TABLE choice AS SELECT 1 AS id; CREATE TABLE loose AS SELECT 1 AS id, 'a' AS v;
CREATE TABLE users (id int PRIMARY KEY, email text, secret text); INSERT INTO users VALUES (1, 'a', 'token');
CREATE FUNCTION reset() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.secret := NULL; RETURN NEW; END';
CREATE TRIGGER reset BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION reset();
CREATE TABLE teams (id int PRIMARY KEY);
CREATE TABLE prefs (team int PRIMARY KEY REFERENCES teams ON DELETE CASCADE, v text);
CREATE FUNCTION start() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO prefs VALUES (NEW.id); RETURN NULL; END';
CREATE TRIGGER start AFTER INSERT ON teams FOR EACH ROW EXECUTE FUNCTION start(); INSERT INTO teams VALUES (1);
CREATE TABLE numbered (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY); INSERT INTO numbered DEFAULT VALUES;
CREATE TABLE stock (id int PRIMARY KEY, n int); INSERT INTO stock VALUES (1, -1);
ALTER TABLE stock ADD CHECK (n >= 0) NOT VALID; CREATE TABLE log (n serial);
CREATE FUNCTION logged() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO log DEFAULT VALUES; RETURN NULL; END';
CREATE TABLE parcels (id int PRIMARY KEY, is_sent bool); INSERT INTO parcels VALUES (1, false);
CREATE FUNCTION final() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN ASSERT NOT OLD.is_sent; RETURN NEW; END';
CREATE TRIGGER final BEFORE UPDATE ON parcels FOR EACH ROW EXECUTE FUNCTION final();
CREATE TRIGGER logged AFTER INSERT OR UPDATE OR DELETE ON parcels FOR EACH ROW EXECUTE FUNCTION logged();
CREATE TABLE staff (id int PRIMARY KEY, name text UNIQUE,
    boss int REFERENCES staff ON DELETE SET NULL ON UPDATE CASCADE, secret text);
INSERT INTO staff VALUES (1, 'a', 1, 'kept'), (3, 'c', 1, NULL);
CREATE TABLE nodes (id int PRIMARY KEY); INSERT INTO nodes VALUES (1);
CREATE TABLE edges (id int PRIMARY KEY, a int REFERENCES nodes ON UPDATE CASCADE,
    b int REFERENCES nodes ON UPDATE CASCADE);
INSERT INTO edges VALUES (1, 1, 1);
CREATE TABLE ranks (id int PRIMARY KEY, place int UNIQUE); INSERT INTO ranks SELECT n, n FROM generate_series(1, 40) n;
CREATE TABLE deals (id int PRIMARY KEY, region text, secret text);
CREATE TABLE parts (id int PRIMARY KEY, secret text) PARTITION BY HASH (id);
CREATE TABLE part PARTITION OF parts FOR VALUES WITH (MODULUS 1, REMAINDER 0);
CREATE TABLE pages (id int PRIMARY KEY, v text, editor int REFERENCES plain); INSERT INTO pages VALUES (1, 'a', 1);
CREATE FUNCTION sign() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.editor := 2; RETURN NEW; END';
CREATE TRIGGER sign BEFORE UPDATE ON pages FOR EACH ROW EXECUTE FUNCTION sign();
"""


@pytest.fixture
def hard(cluster, tmp_path):
    rules = {"hide_columns": ["*.secret"], "row_filters": {"deals": "region = 'EU'"}}
    shop = Shop(cluster, tmp_path, schema=HARD, rules=rules, tables=["*"], side_effects=[])
    yield shop
    if shop.server.process.poll() is None:
        shop.server.close()


def test_a_write_that_an_undo_could_not_restore_asks(hard):
    for number, sql in enumerate(
        (
            "update users set email = 'b' where id = 1",
            "delete from teams where id = 1",
            "insert into teams values (2)",
            "update numbered set id = default where true",
            "delete from shown where id = 2",
            "delete from stock where id = 1",
            "insert into staff values (5, 'c'), (3, 'd') on conflict (name) do update set id = excluded.id",
            "update parcels set is_sent = true where id = 1",
        ),
        1,
    ):
        assert "writes.irreversible" in hard.execute(sql).text and len(hard.questions) == number, sql
    assert hard.sql("SELECT secret, (SELECT count(*) FROM teams) FROM users") == [("token", 1)]


@pytest.mark.parametrize(
    ("sql", "meanwhile"),
    [
        ("update shown set v = 'x' where id = (table choice)", "UPDATE choice SET id = 2"),
        ("update shown set v = 'x' where id = 1", "UPDATE plain SET v = 'mine'"),
        ("update loose set v = 'x' where id = 1", "UPDATE loose SET v = 'mine'"),
        ("update loose set v = 'x' where false -- note\n or id = 1", "UPDATE loose SET v = 'mine'"),
    ],
)
def test_a_yes_is_bound_to_the_old_rows_even_without_a_key(hard, sql, meanwhile):
    hard.answer, hard.meanwhile = YES, meanwhile
    assert "things changed" in hard.execute(sql).text and "old row of" in hard.questions[0]
    assert "note or" not in hard.questions[0] and not hard.sql(
        "SELECT 1 FROM plain, loose WHERE 'x' IN (plain.v, loose.v)"
    )
    hard.meanwhile = ""
    assert affected(hard.execute(sql)) == 1


@pytest.mark.parametrize(
    ("table", "values", "since"),
    [
        ("deals", "(7, 'EU')", "UPDATE deals SET secret = 'mine'"),
        ("parts", "(7)", "UPDATE parts SET secret = 'mine'"),
        ("loose", "(7, 'x')", "ALTER TABLE loose ADD c text; UPDATE loose SET c = 'mine'"),
    ],
)
def test_an_undo_deletes_no_value_that_it_did_not_see(hard, table, values, since):
    for change, code in (("SELECT", 0), (since, 1)):
        returned = json.loads(hard.execute(f"insert into {table} values {values} returning *").text)["rows"]
        assert returned[0].keys() <= {"id", "region", "v"}
        hard.sql(change)
        assert hard.undo().returncode == code and len(hard.sql(f"SELECT 1 FROM {table} WHERE id = 7")) == code


def test_a_new_columns_default_is_nobodys_work(hard):
    assert affected(hard.execute("insert into plain values (7)"))
    hard.sql("ALTER TABLE plain ADD flag bool NOT NULL DEFAULT false")
    assert hard.undo().returncode == 0 and not hard.sql("SELECT 1 FROM plain WHERE id = 7")


def test_an_undo_breaks_no_foreign_key(hard):
    assert affected(hard.execute("update pages set v = 'b' where id = 1"))
    hard.sql("DELETE FROM plain WHERE id = 1")
    assert "a trigger has set editor" in hard.undo().stdout and hard.sql("TABLE pages") == [(1, "a", 2)]


def test_the_rest_of_a_partial_undo_can_follow(hard):
    hard.sql("INSERT INTO loose VALUES (2, 'b')")
    assert affected(hard.execute("delete from loose where true")) == 2
    (change,) = json.loads(hard.run("changes", "--json").stdout)
    hard.sql("ALTER TABLE loose ADD CONSTRAINT small CHECK (id < 2)")
    assert hard.undo().returncode == 1 and hard.sql("TABLE loose") == [(1, "a")]
    hard.sql("ALTER TABLE loose DROP CONSTRAINT small")
    assert hard.undo(change["id"]).returncode == 0 and hard.sql("TABLE loose ORDER BY id") == [(1, "a"), (2, "b")]


def test_a_triggers_log_gets_no_gaps(hard):
    for sql in ("insert into parcels values (2)", "delete from parcels where id = 2"):
        assert affected(hard.execute(sql)) == 1
    assert hard.sql("TABLE log") == [(1,), (2,)]


def test_the_persons_equal_row_is_not_taken_for_the_agents(hard):
    assert affected(hard.execute("insert into loose values (1, 'a')"))
    hard.sql("DELETE FROM loose WHERE ctid <> '(0,1)'")
    assert hard.undo().returncode == 1 and hard.sql("TABLE loose") == [(1, "a")]


def test_another_database_at_the_same_address_is_left_alone(hard):
    assert affected(hard.execute("insert into plain values (7)"))
    hard.server.close()
    hard.cluster.sql(f"ALTER DATABASE {hard.name} RENAME TO {hard.name}_old")
    hard.cluster.sql(f"CREATE DATABASE {hard.name} TEMPLATE {hard.name}_old")
    assert "another database" in hard.undo().stdout and hard.sql("SELECT 1 FROM plain WHERE id = 7")


def test_a_record_whose_transaction_never_committed_counts_for_nothing(hard):
    assert affected(hard.execute("delete from loose where id = 1"))
    ((aborted,),) = hard.sql("SELECT txid_current(); ROLLBACK")
    (change,) = json.loads(hard.run("changes", "--json").stdout)
    assert hard.undo().returncode == 0
    hard.sql("DELETE FROM loose")
    for path in Path.home().glob(".local/state/stockade/history/writes/*.sqlite"):
        with closing(sqlite3.connect(path)) as store, store:
            for number, data in store.execute("SELECT number, rows FROM writes WHERE undoes > 0").fetchall():
                rows = msgpack.decode(data)
                if rows["transaction"] > aborted:
                    data = msgpack.encode(rows | {"transaction": aborted})
                    store.execute("UPDATE writes SET rows = ? WHERE number = ?", (data, number))
    assert hard.undo(change["id"]).returncode == 0 and hard.sql("TABLE loose") == [(1, "a")]


def test_a_writer_may_not_escape_row_security_that_binds_the_reader(cluster, serve):
    name = cluster.database("CREATE TABLE t AS SELECT 'mark' AS v; ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    cluster.sql(f"CREATE ROLE {name}_r LOGIN PASSWORD '{cluster.password}'; GRANT SELECT ON t TO {name}_r", name)
    writes = {"url": cluster.url(name, name), "tables": ["t"]}
    for reader, shows in ((name, True), (f"{name}_r", False)):
        text = (
            serve(cluster.url(name, reader), writes=writes)
            .call("execute", sql="delete from t where true", dry_run=True)
            .text
        )
        assert ("mark" in text) == shows and ("read more of public.t" in text) != shows


def test_rows_that_depend_on_each_other_go_back(hard):
    def dump():
        return [hard.sql(f"TABLE {table} ORDER BY id") for table in ("staff", "edges", "ranks")]

    before = dump()
    for sql in (
        "update staff set id = 7, boss = 3 where id = 1",
        "update nodes set id = 2 where true",
        "update ranks set place = place - 1 where true",
    ):
        assert affected(hard.execute(sql))
    assert hard.undo("--since", "1h").returncode == 0 and dump() == before


def test_a_row_that_stayed_the_same_is_no_cover_for_a_cascade(hard):
    assert affected(
        hard.execute("insert into staff values (1, 'a'), (2, 'b') on conflict (id) do update set name = 'a'")
    )
    hard.sql("UPDATE staff SET boss = 2 WHERE id = 3")
    assert hard.undo().returncode == 1 and hard.sql("SELECT boss FROM staff WHERE id = 3") == [(2,)]


def test_a_row_comes_back_once_by_whichever_undo(hard):
    assert affected(hard.execute("delete from loose where true"))
    assert hard.undo().returncode == 0 and hard.undo().returncode == 0
    again, _, write = (change["id"] for change in json.loads(hard.run("changes", "--json").stdout))
    assert hard.undo(write).returncode == 0 and hard.undo(again).returncode == 0
    assert hard.sql("TABLE loose") == [(1, "a")]
