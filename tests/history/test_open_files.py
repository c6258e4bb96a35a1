"""A file that another process is writing is never replaced."""

import sqlite3
from contextlib import closing

import pytest

from support import begin, plant, until_printed

PYTHON = {"arguments": "any", "write": "staged"}


def connect(desk, mode="wal"):
    database = sqlite3.connect(desk.project / "data/dev.db", isolation_level=None)
    database.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE IF NOT EXISTS t (x)")
    return database


def rows(desk):
    with closing(connect(desk)) as database:
        return [x for (x,) in database.execute("SELECT x FROM t")]


def sql(desk, statement):
    code = (
        f"import sqlite3; print(sqlite3.connect('data/dev.db', isolation_level=None).execute('{statement}').fetchall())"
    )
    return desk.ok("run_command", command=["python3", "-c", code])


@pytest.fixture
def served(desk):
    def served(**rule):
        plant(desk.project, {"data/other": ""})
        desk.serve(command={"programs": {"python3": PYTHON | rule, "sh": PYTHON}})
        return desk

    return served


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_an_open_database_is_left_with_its_companions(served, mode):
    desk = served()
    with closing(connect(desk, mode)) as database:
        database.execute("INSERT INTO t VALUES (1)")
        assert "[(1,)]" in sql(desk, "SELECT x FROM t").text
        assert "another process is writing to them: data/dev.db" in sql(desk, "INSERT INTO t VALUES (9)").notice
        assert "data/dev.db-journal" in desk.sh("echo x > data/dev.db-journal").notice
        assert "deleted data/other" in desk.sh("rm -r data").notice
        for tool, arguments in [
            ("write_file", {"path": "data/dev.db", "content": ""}),
            ("write_file", {"path": "data/dev.db-wal", "content": ""}),
            ("write_file", {"path": "data/dev.db", "content": "x", "append": True}),
            ("delete_file", {"path": "data", "recursive": True}),
            ("move_file", {"source": "data/dev.db", "destination": "moved.db"}),
            ("move_file", {"source": "a.txt", "destination": "data/dev.db-journal"}),
        ]:
            assert "open for writing" in desk.session.call(tool, **arguments).text
        database.execute("INSERT INTO t VALUES (2)")
    assert "changed data/dev.db" in sql(desk, "INSERT INTO t VALUES (3)").notice
    assert rows(desk) == [1, 2, 3]


def test_an_open_log_is_neither_replaced_nor_undone(served):
    desk = served()
    desk.ok("write_file", path="log", content="agent\n")
    with open(desk.project / "log", "a") as log:
        assert "writing to them: log" in desk.sh("echo other > log").notice
        assert "log" in desk.undo(code=1)
        log.write("mine\n")
    assert (desk.project / "log").read_text() == "agent\nmine\n"
    with open(desk.project / "log"):
        assert "changed log" in desk.sh("echo other > log").notice


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_a_shared_database_is_changed_in_place_and_listed_as_not_undoable(served, mode):
    desk = served(shared=["data/dev.db", "missing.db"])
    with closing(connect(desk, mode)) as database:
        database.execute("INSERT INTO t VALUES (1)")
        assert not sql(desk, "INSERT INTO t VALUES (2)").notice
        assert database.execute("SELECT count(*) FROM t").fetchone() == (2,)
    assert not sql(desk, "INSERT INTO t VALUES (3)").notice
    assert rows(desk) == [1, 2, 3]
    assert all("data/dev.db" in change["not_undoable"] for change in desk.changes()) and desk.changes()


def test_a_job_and_the_person_open_and_close_a_shared_database_in_any_order(served):
    desk = served(shared=["data/dev.db"])
    connect(desk).close()
    code = """import os, sqlite3, time
for number in (1, 3, 5):
    while not any(name == f'go{number}' for name in os.listdir()): time.sleep(0.01)
    database = sqlite3.connect('data/dev.db', isolation_level=None)
    database.execute(f'INSERT INTO t VALUES ({number})')
    database.close()
    print('added', number, flush=True)"""
    job = begin(desk.session, "python3", "-c", code)
    for number in (1, 3, 5):
        (desk.project / f"go{number}").touch()
        until_printed(desk.session, job, f"added {number}")
        with closing(connect(desk)) as database:
            database.execute(f"INSERT INTO t VALUES ({number + 1})")
    desk.ok("job_output", job=job, wait=30)
    assert rows(desk) == [1, 2, 3, 4, 5, 6]


def test_a_link_is_not_shared(served):
    desk = served(shared=["data/dev.db"])
    desk.sh("ln -s ../.env data/dev.db")
    plant(desk.project, {".env": "MARK"})
    refusal = desk.session.call("run_command", command=["python3", "-c", "print(open('data/dev.db').read())"])
    assert refusal.text.startswith("Access denied") and "shared" in refusal.text
