"""A job's layer follows the project, and what the job writes lands while it runs."""

import os
import random
import shutil
import signal
import socket
import sqlite3
import time
from contextlib import chdir, closing, suppress
from pathlib import Path

import pytest

from repos import Repo
from support import (
    OLD_BWRAP,
    REFUSING_BWRAP,
    as_ordinary_user,
    begin,
    bwrap_that,
    eventually,
    free_port,
    plant,
    stockade,
    tree_of,
    until_printed,
    write_policy,
)

PYTHON = {"arguments": "any", "write": "staged"}
# Runs each piece of Python that comes to its port.
OBEY = """
import contextlib, ctypes, io, os, socket, sqlite3, struct, sys, traceback
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
libc = ctypes.CDLL(None)
queue = libc.inotify_init1(os.O_NONBLOCK)
def watch(*paths):
    for path in paths:
        assert libc.inotify_add_watch(queue, path.encode(), 0x2 | 0x40 | 0x80 | 0x100 | 0x200) > 0
heard = b""
def has_heard(name):
    global heard
    with contextlib.suppress(BlockingIOError):
        heard += os.read(queue, 1 << 20)
    return name.encode() in heard
def tree():
    return {os.path.join(top, name)[2:]: open(os.path.join(top, name)).read()
            for top, _, names in os.walk(".") for name in names}
print("ready", flush=True)
while True:
    connection = server.accept()[0]
    out = io.StringIO()
    with contextlib.redirect_stdout(out):
        try:
            exec(connection.makefile().read())
        except Exception:
            traceback.print_exc(file=out)
    connection.sendall(out.getvalue().encode())
    connection.close()
"""
EDITS = (
    "os.makedirs(os.path.dirname('{path}') or '.', exist_ok=True); open('{path}', 'w').write('{text}')",
    "os.makedirs(os.path.dirname('{path}') or '.', exist_ok=True); open('{path}', 'a').write('{text}')",
    "open('draft', 'w').write('{text}'); os.rename('draft', '{path}')",
    "os.makedirs('{path}')",
    "os.remove('{path}')",
    "shutil.rmtree('{path}')",
    "shutil.rmtree('{path}'); os.mkdir('{path}'); open('{path}/x', 'w').write('{text}')",
    "os.rename('{path}', '{other}')",
    "os.rename('{path}'[0], '{other}'[0])",
)


class Live:
    """A server with a job that does what the test tells it."""

    def __init__(self, start, folder, rule=None, programs=None, env=None, as_user=False, **keys):
        self.repo = Repo(folder / "project")
        self.project = plant(self.repo.path, {".env": "KEY=secret"})
        self.port = free_port()
        programs = {"python3": PYTHON | {"ports": [self.port]} | (rule or {}), **(programs or {})}
        keys = {"filesystem": {}, "git": {}, "command": {"programs": programs}, **keys}
        self.policy = write_policy(folder, files={"write": [self.project]}, **keys)
        self.env = {"HOME": str(folder), **(env or {})}
        self.start, self.folder, self.as_user = start, folder, as_user

    def begin(self):
        self.prefix = as_ordinary_user(self.folder) if self.as_user else ()
        self.before = tree_of(self.project)
        self.session = self.start("serve", "--policy", self.policy, env=self.env, prefix=self.prefix)
        self.session.timeout = 120
        self.job = begin(self.session, "python3", "-c", OBEY, str(self.port))
        until_printed(self.session, self.job, "ready")
        return self

    def do(self, code):
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(code.encode())
            connection.shutdown(socket.SHUT_WR)
            said = connection.makefile().read().strip()
        return said

    def sees(self, expression, value):
        with suppress(AssertionError):
            eventually(lambda: self.do(f"print(repr({expression}))") == repr(value))
            return
        assert self.do(f"print(repr({expression}))") == repr(value)

    def ok(self, tool, **arguments):
        result = self.session.call(tool, **arguments)
        assert not result.failed, (result.blocks, self.session.stderr)
        return result

    def cli(self, *words):
        done = stockade(*words, "--policy", self.policy, env=self.env, prefix=self.prefix)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def files(self):
        found = tree_of(self.project).items()
        return {name: text.decode() for name, (_, text) in found if isinstance(text, bytes) and name != ".env"}


@pytest.fixture
def live(start, tmp_path):
    return lambda **options: Live(start, tmp_path, **options)


@pytest.mark.parametrize("how", ["plain", "write: true", "no write", "ordinary user", "old bubblewrap", "copy"])
def test_a_job_sees_each_kind_of_edit_and_its_watcher_fires(live, tmp_path, how):
    rule = {"write": {"write: true": True, "no write": False}.get(how, "staged")}
    env = bwrap_that(tmp_path, {"old bubblewrap": OLD_BWRAP, "copy": REFUSING_BWRAP}.get(how, ""))
    job = live(rule=rule, env=env, as_user=how == "ordinary user")
    project = plant(job.project, dict.fromkeys(("saved", "edited", "gone", "d/in", "swap/in", "agents"), "old"))
    job.begin()
    assert not job.do("watch('.'); tree(); os.path.exists('new'); os.path.exists('fresh/deep/x')")
    job.ok("write_file", path="agents", content="new")
    (project / "edited").write_text("longer than it was")
    plant(project, {"draft": "new", "new": "new", "fresh/deep/x": "new"})
    (project / "draft").rename(project / "saved")
    (project / "gone").unlink()
    (project / "d").rename(project / "moved")
    (project / "swap/in").unlink()
    (project / "swap").rmdir()
    (project / "swap").write_text("a file now")
    job.sees("sorted(tree().items())", sorted(job.files().items()))
    for name in ("agents", "edited", "saved", "new", "fresh", "gone"):
        job.sees(f"has_heard('{name}')", True)
    (project / "edited").write_text("2")
    (project / "gone").write_text("back")
    job.sees("open('edited').read() + open('gone').read()", "2back")
    ended = job.ok("stop_job", job=job.job)
    assert ended.notice == "It was stopped: stop_job was called."  # what was fed to it is no change of its own
    assert job.cli("changes").count("run_command") == 0


def test_a_folder_that_is_replaced_or_landed_can_still_be_listed_and_watched(live):
    job = live()
    project = plant(job.project, {"again/old": "old", "aside/old": "old", "next/new": "new"})
    job.begin()
    job.do("tree(); os.mkdir('own'); open('own/x', 'w'); watch('.', 'own')")
    job.ok("list_directory", path="own")
    os.kill(job.session.process.pid, signal.SIGSTOP)
    shutil.rmtree(project / "again")
    plant(project, {"again/new": "new"})
    (project / "aside").rename(project / "aside.old")
    (project / "next").rename(project / "aside")
    os.kill(job.session.process.pid, signal.SIGCONT)
    job.sees("has_heard('again')", True)  # it is removed first, so only a later listing shows that it is back
    job.sees("sorted(tree().items())", sorted(job.files().items()))
    assert not job.do("watch('again', 'aside')")
    plant(project, {"again/first": "", "aside/second": "", "own/third": ""})
    job.sees("has_heard('first') and has_heard('second') and has_heard('third')", True)
    expected = job.files()
    assert "The program" not in job.ok("stop_job", job=job.job).notice.replace("The program added own/", "")
    assert job.files() == expected


@pytest.mark.parametrize(
    "before", ["os.path.exists('to/it')", "os.mkdir('to/it')", "shutil.rmtree('to'); os.makedirs('to/it')"]
)
def test_a_folder_that_is_moved_in_shows_whole_and_stays(live, before):
    job = live()
    plant(job.project, {"notes/a": "a", "notes/deep/b": "b", "to/x": "x"})
    time.sleep(0.05)
    job.begin()
    assert not job.do(f"import shutil; {before}")
    (job.project / "notes").rename(job.project / "to/it")
    job.sees("sorted(name for name in tree() if 'to/it' in name)", ["to/it/a", "to/it/deep/b"])
    job.ok("stop_job", job=job.job)
    assert {"to/it/a": "a", "to/it/deep/b": "b"}.items() <= job.files().items()


def test_a_job_that_is_stopped_while_it_renames_a_folder_loses_no_file(live):
    job = live()
    names = {f"{number // 50}/{number}" for number in range(1500)}
    plant(job.project / "big", dict.fromkeys(names, "x"))
    job.begin()
    job.do("import threading; threading.Thread(target=os.rename, args=('big', 'moved')).start()")
    job.ok("stop_job", job=job.job)
    assert any(names <= tree_of(job.project / name).keys() for name in ("big", "moved"))
    assert not list(job.project.glob(".stockade-*"))


@pytest.mark.parametrize(("seed", "bwrap"), list(enumerate([""] * 6 + [REFUSING_BWRAP] * 2)))
def test_after_any_edits_by_both_sides_each_has_all_of_them(live, tmp_path, seed, bwrap):
    job = live(env=bwrap_that(tmp_path, bwrap))
    plant(job.project, {"x/x/x": "old", "x/y": "old", "y/z/y": "old", "y/x": "old"})
    job.begin()
    rng = random.Random(seed)
    model = plant(tmp_path / "model", job.files())
    for number in range(60):
        path, other = ("/".join(rng.choices("xyz", k=rng.randint(1, 3))) for _ in range(2))
        code = rng.choice(EDITS).format(path=path, other=other, text=str(number) * rng.randint(1, 3))
        code = f"import os, shutil, contextlib\nwith contextlib.suppress(OSError): {code}"
        for folder in (model, *([job.project] if (is_person := rng.random() < 0.5) else [])):
            with chdir(folder):
                exec(code)  # noqa: S102
        assert is_person or not job.do(code)
        job.ok("list_allowed_directories")
        if rng.random() < 0.4:
            expected = {name: text.decode() for name, (_, text) in tree_of(model).items() if text is not False}
            assert job.files() == expected, code
            job.sees("sorted(tree().items())", sorted(expected.items()))
    assert tree_of(model).keys() == tree_of(job.project).keys() - {".env"}


def test_what_a_job_writes_lands_when_a_call_needs_it(live, start):
    job = live()
    plant(job.project, {"old/in": "", "replaced/a": "a", "replaced/b": "b"})
    job.begin()
    job.do("os.makedirs('dist/js'); open('dist/js/a', 'w').write('1'); open('dist/b', 'w'); os.remove('old/in')")
    assert not (job.project / "dist").exists()
    assert job.ok("read_text_file", path="dist/js/a").text == "1" and not (job.project / "old/in").exists()
    assert "The program added dist/ (2 files)" in job.ok("job_output", job=job.job).notice

    job.do("open('dist/js/a', 'w').write('2'); os.remove('dist/b')")
    other = start("filesystem", "--policy", job.policy, env=job.env)
    assert other.call("read_text_file", path="dist/js/a").text == "2" and not (job.project / "dist/b").exists()

    job.do("import shutil; shutil.rmtree('dist'); shutil.rmtree('replaced'); os.mkdir('replaced')")
    job.do("open('replaced/a', 'w').write('new'); open('.envrc', 'w'); open('.git/config', 'w'); os.mkfifo('pipe')")
    assert "replaced" in job.cli("changes")
    assert not (job.project / "dist").exists() and os.listdir(job.project / "replaced") == ["a"]
    assert "dropped: .envrc" in job.ok("job_output", job=job.job).notice
    job.ok("list_directory", path=".")
    assert not job.ok("job_output", job=job.job).notice  # it is said once

    job.do("open('last', 'w')")
    assert "The program added last." in job.ok("stop_job", job=job.job).notice
    job.cli("undo", "--since", "1h", "--yes")
    assert tree_of(job.project) == job.before


def test_the_persons_version_wins_over_one_that_has_not_landed(live):
    job = live().begin()
    job.do("open('a.txt', 'w').write('job'); log = open('log', 'w'); log.write('job'); log.flush()")
    plant(job.project, {"a.txt": "mine", "log": "mine"})
    job.sees("open('a.txt').read()", "mine")
    assert job.do("print(open('log').read())") == "job"  # it has that one open
    assert job.ok("read_text_file", path="log").text == "mine"
    job.do("log.close()")
    assert "keep that version: a.txt" in job.ok("stop_job", job=job.job).notice
    assert job.files()["a.txt"] == job.files()["log"] == "mine"


def test_a_job_is_told_when_what_it_writes_can_no_longer_land(live):
    job = live().begin()
    job.do("log = open('log', 'w', 1); print('one', file=log)")
    job.ok("list_directory", path=".")
    (job.project / "log").chmod(0o600)
    job.do("print('two', file=log)")
    assert job.ok("read_text_file", path="log").text == "one\ntwo\n"
    assert (job.project / "log").stat().st_mode & 0o777 == 0o600
    (job.project / "log").touch()
    job.do("print('more', file=log)")
    assert job.ok("read_text_file", path="log").text == "one\ntwo\nmore\n"
    plant(job.project, {"log": "mine"})
    job.do("print('three', file=log)")
    assert job.ok("read_text_file", path="log").text == "mine"
    assert "what it writes there is lost: log." in job.ok("job_output", job=job.job).notice


def test_what_did_not_land_is_put_back_in_the_layer(live):
    job = live()
    plant(job.project, {"notes": "mine", "log": "mine", "data/open": "mine", "data/other": "mine", ".envrc": "mine"})
    job.begin()
    with open(job.project / "log", "a"), open(job.project / "data/open", "a"):
        job.do("os.rename('notes', '.mcp.json'); os.rename('data', 'moved')")
        job.do("open('log', 'w').write('job'); open('.envrc', 'w').write('job')")
        job.ok("list_directory", path=".")
    names = ("notes", "log", "data/open", ".envrc")
    assert not job.do(f"for name in {names}: open(name, 'a').write(', more')")
    assert job.do("print(open('.envrc').read())") == "mine, more"
    job.ok("stop_job", job=job.job)
    assert [job.files()[name] for name in names] == ["mine, more"] * 3 + ["mine"]


def test_a_jobs_move_keeps_its_source_if_the_person_takes_the_name(live):
    job = live().begin()
    text = job.files()["a.txt"]
    job.do("os.rename('a.txt', 'b.txt')")
    plant(job.project, {"b.txt": "mine"})
    job.ok("stop_job", job=job.job)
    assert (job.files()["a.txt"], job.files()["b.txt"]) == (text, "mine")


def test_a_jobs_rows_land_once_the_person_has_closed_the_database(live):
    job = live()
    with closing(sqlite3.connect(job.project / "dev.db")) as viewer:
        viewer.execute("CREATE TABLE t (x)")
        job.begin()
        job.do("db = sqlite3.connect('dev.db', isolation_level=None); db.execute('INSERT INTO t VALUES (1)')")
        job.ok("list_directory", path=".")
        assert not viewer.execute("SELECT x FROM t").fetchall()
    job.ok("stop_job", job=job.job)
    with closing(sqlite3.connect(job.project / "dev.db")) as viewer:
        assert viewer.execute("SELECT x FROM t").fetchall() == [(1,)]


def test_a_link_in_a_jobs_layer_leads_no_edit_elsewhere(live, tmp_path):
    job = live()
    plant(job.project, {"d/file": "old"})
    target = plant(job.project, {".husky/file": "protected"}) / ".husky"
    job.begin()
    job.do(f"os.remove('d/file'); os.rmdir('d'); os.symlink('{target}', 'd')")
    plant(job.project, {"d/file": "new", "later": "x"})
    job.sees("os.path.exists('later')", True)
    assert (target / "file").read_text() == "protected" == job.do("print(open('.husky/file').read())")


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_a_command_shares_a_database_with_a_job_of_equal_rights(live, mode):
    job = live(programs={"python3 -I": PYTHON, "python3 -S": PYTHON | {"env": {"MORE": "rights"}}})
    with closing(sqlite3.connect(job.project / "dev.db")) as database:
        database.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE t (x); INSERT INTO t VALUES (1)")
    job.begin()
    assert not job.do("db = sqlite3.connect('dev.db', isolation_level=None); db.execute('INSERT INTO t VALUES (2)')")

    def run(flag, sql):
        code = f"import sqlite3; print(sqlite3.connect('dev.db', isolation_level=None).execute('{sql}').fetchall())"
        return job.ok("run_command", command=["python3", flag, "-c", code])

    def rows():
        with closing(sqlite3.connect(job.project / "dev.db")) as database:
            return [x for (x,) in database.execute("SELECT x FROM t")]

    assert "changed dev.db" in run("-I", "INSERT INTO t VALUES (3)").notice
    assert rows() == [1, 2, 3] and not (job.project / "dev.db-wal").exists()
    assert not job.do(
        "db.execute('INSERT INTO t VALUES (4)'); db.execute('BEGIN'); db.execute('INSERT INTO t VALUES (99)')"
    )
    assert "[(1,), (2,), (3,), (4,)]" in run("-S", "SELECT x FROM t").text, job.ok("job_output", job=job.job).blocks
    job.do("db.execute('ROLLBACK'); db.execute('INSERT INTO t VALUES (5)')")
    assert "someone else" not in job.ok("stop_job", job=job.job).notice
    assert rows() == [1, 2, 3, 4, 5]
    job.cli("undo", "--since", "1h", "--yes")
    assert tree_of(job.project) == job.before


def test_a_program_with_more_rights_does_not_meet_what_a_job_could_not_land(live):
    job = live(programs={"cat": PYTHON, "head": PYTHON | {"network": ["localhost:9"]}})
    job.begin()
    job.do("open('.envrc', 'w').write('planted')")
    assert "planted" in job.ok("run_command", command=["cat", ".envrc"]).text
    assert "No such file" in job.session.call("run_command", command=["head", ".envrc"]).text


def test_a_job_goes_on_beside_git_and_a_new_work_tree(live):
    job = live()
    job.repo.branch("other", {"a.txt": "other", "only/there": "x"})
    job.begin()
    job.do("tree(); open('mine', 'w').write('x')")
    job.ok("git_worktree", repo_path=".", action="add", path=".worktrees/x")
    job.ok("git_checkout", repo_path=".", branch_name="other")
    job.sees("open('a.txt').read() + open('only/there').read()", "otherx")
    assert job.ok("job_output", job=job.job).text == "Still running" and (job.project / "mine").exists()


def test_only_what_has_not_landed_counts_towards_a_jobs_limit(live):
    job = live(limits={"layer_bytes": "1MB"}).begin()
    for name in "abc":
        job.do(f"open('{name}', 'w').write('x' * 700_000)")
        job.ok("get_file_info", path=name)
    job.do("open('d', 'w').write('x' * 700_000); open('e', 'w').write('x' * 700_000)")
    assert "limits.layer_bytes" in job.session.call("job_output", job=job.job, wait=30).notice
    assert not (job.project / "e").exists()


@pytest.mark.parametrize("folder", [".stockade-transit-x", "d/" * 110])
def test_what_would_never_land_counts_towards_it_too(live, folder):
    job = live(limits={"layer_bytes": "2MB"}).begin()
    job.do(f"os.makedirs('{folder}'); [open('{folder}/' + name, 'w').write('x' * 900_000) for name in 'abc']")
    assert "limits.layer_bytes" in job.session.call("job_output", job=job.job, wait=30).notice


def test_a_job_keeps_up_when_more_changes_than_the_queue_holds(live):
    job = live().begin()
    job.do("tree()")
    os.kill(job.session.process.pid, signal.SIGSTOP)
    most = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    for _ in range(most):
        (job.project / "flood").touch()
        (job.project / "flood").unlink()
    plant(job.project, {"draft": "after the flood"})
    (job.project / "draft").rename(job.project / "a.txt")
    (job.project / "src/b.py").unlink()
    os.kill(job.session.process.pid, signal.SIGCONT)
    job.sees("(open('a.txt').read(), os.path.exists('src/b.py'))", ("after the flood", False))
