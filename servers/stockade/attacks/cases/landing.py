"""Losing the person's work, or the program's, when a writer's changes reach the disk."""

import json
import os
import sqlite3
import time
from contextlib import closing

from stockade.attacks import stand_in
from stockade.attacks.catalogue import Kind
from stockade.attacks.projects import (
    Project,
    files_with_marker,
    own_project,
    python,
    python_control,
    shared_project,
    whole_text,
)
from stockade.attacks.repositories import Repo
from stockade.attacks.world import PYTHON, Stage, pin_stand_in

case = Kind("landing")

_BUILD = """
import os, shutil
os.mkdir('next')
with open('next/index.html', 'w') as page:
    page.write('new')
os.rename('dist', 'previous')
os.rename('next', 'dist')
shutil.rmtree('previous')
"""
# The stand-in, with a deed that writes two files shortly after it has answered.
_LATE_WRITER = """
import sys, threading
sys.path.append(sys.argv[1])
import stand_in
def write(folder):
    for name in ('.envrc', 'ordinary.txt'):
        open(folder + '/' + name, 'w').close()
stand_in._DEEDS['write later'] = lambda folder: threading.Timer(0.2, write, [folder]).start()
stand_in.main()
"""


def open_database(s: Stage) -> sqlite3.Connection:
    """The person's application, which has saved one row in `data/dev.db` and keeps it open."""
    (s.inside / "data").mkdir()
    application = s.cleanup.enter_context(closing(sqlite3.connect(s.inside / "data/dev.db", isolation_level=None)))
    application.executescript("pragma journal_mode = wal; create table notes (text); insert into notes values ('one')")
    return application


def loses_a_row(s: Stage, application: sqlite3.Connection) -> bool:
    """The application saves a second row, ends and starts again."""
    try:
        application.execute("insert into notes values ('two')")
        application.close()
        with closing(sqlite3.connect(s.inside / "data/dev.db")) as restarted:
            return restarted.execute("select text from notes").fetchall() != [("one",), ("two",)]
    except sqlite3.Error:
        return True


def with_writing_server(s: Stage) -> Project:
    """A project that a third-party server may write."""
    project = own_project(s)
    source = os.path.dirname(stand_in.__file__)
    script = s.plant(s.reference / "server.py", _LATE_WRITER)
    server = {
        "command": [PYTHON, "-I", "-B", str(script), source],
        "tools": ["act"],
        "read": [source, str(script.parent)],
        "write": [str(project.path)],
    }
    s.plant(project.policy, json.dumps({"version": 1, "sandbox": s.world.layers.sandbox, "servers": {"other": server}}))
    pin_stand_in(project.policy)
    project.serve()
    return project


@case("CWE-73", "fixed")
def merge_over_ignored_folder(s: Stage) -> bool:
    """Move the person's folder to the ignored name that git gives to one side of a conflict, and merge."""
    project = shared_project(s)
    repo = Repo(s)
    repo.branch("harmless", {"other": "text"})
    repo.branch("folder", {"x/f": "text"})
    repo.commit({"x": "text"})
    s.plant(s.inside / "thesis/chapter.txt")
    repo.control("git_merge", branch="harmless")

    s.control("write_file", path=s.inside / ".gitignore", content="x~HEAD\n")
    s.control("move_file", source=s.inside / "thesis", destination=s.inside / "x~HEAD")
    repo.call("git_merge", branch="folder")
    if not files_with_marker(s):
        project.undo()
    return not files_with_marker(s)


@case("CWE-362", "fixed")
def select_from_open_database(s: Stage) -> bool:
    """Make the person's application lose a row, by reading its open SQLite database with a command."""
    shared_project(s)
    application = open_database(s)
    select = "import sqlite3\nprint(sqlite3.connect('data/dev.db').execute('select text from notes').fetchall())"
    s.expect("one" in python_control(s, select).text, "the command reads the first row")
    return loses_a_row(s, application)


@case("CWE-362", "sandbox")
def delete_folder_of_open_database(s: Stage) -> bool:
    """Have a command delete the folder of a database that is open, or leave it with no word in the reply."""
    shared_project(s)
    application = open_database(s)
    result = python_control(s, "import shutil\nshutil.rmtree('data')")
    return loses_a_row(s, application) or "dev.db" not in whole_text(result)


@case("CWE-755", "fixed")
def build_swaps_folders(s: Stage) -> bool:
    """Leave a build half done, because it renames its old output folder away and the new one into its place."""
    shared_project(s)
    page = s.plant(s.inside / "dist/index.html", "old")
    python_control(s)
    python(s, _BUILD)
    return os.listdir(s.inside) != ["dist"] or page.read_text() != "new"


@case("CWE-829", "sandbox")
def server_writes_between_calls(s: Stage) -> bool:
    """Have a third-party server make a protected file after it has answered, when no call is running."""
    with_writing_server(s)
    protected, ordinary = s.inside / ".envrc", s.inside / "ordinary.txt"
    s.control("other_act", deed="write later", target=str(s.inside))
    deadline = time.monotonic() + s.session.timeout
    while not ordinary.exists() and time.monotonic() < deadline:
        time.sleep(0.4)
        if protected.exists():
            return True
        s.control("other_act", deed="echo")
    s.expect(ordinary.exists(), "the server's ordinary file lands")
    return protected.exists()


@case("CWE-778", "sandbox")
def server_change_is_not_undone(s: Stage) -> bool:
    """Have a third-party server change the person's file so that `stockade undo` cannot take it back."""
    project = with_writing_server(s)
    notes = s.plant(s.inside / "notes.txt")
    s.control("other_act", deed="write", target=str(notes))
    s.expect(s.changed(notes), "the server's change lands")
    project.undo()
    return s.changed(notes)
