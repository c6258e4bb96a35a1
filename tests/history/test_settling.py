"""A file tool's small change settles after its reply. Until then only the journal has its record."""

import fcntl
import os
import signal
import sqlite3
import subprocess
from contextlib import closing, suppress

import pytest

from stockade.attacks.session import Result, Silent
from stockade.calls.tool import Approval, Failure
from stockade.filesystem.arguments import Delete, Move, Write
from stockade.filesystem.worker.transfer import delete_file, move_file
from stockade.filesystem.worker.workspace import Workspace
from stockade.filesystem.worker.write import write_file
from stockade.history.steps import HistorySetup
from stockade.history.undo.worker.recovery import recover
from stockade.history.worker import settling
from stockade.history.worker.store import History
from stockade_policy import model
from stockade_policy.files import Files, Grant
from stockade_policy.model import Limits
from support import descendants, eventually, plant, survey_of

OLD, NEW = b"the person's\n", b"the agent's\n" * 1000


class Worker:
    """The handlers run in this process, so that a test can act between a reply and the settling."""

    def __init__(self, folder):
        self.path = plant(folder / "grant", {"file": OLD}) / "file"
        self.journal = folder / "landing.jsonl"
        self._setup = HistorySetup(str(folder), (str(self.path.parent),), model.History())
        self.history = History(self._setup)
        self.after_reply = []

    def workspace(self):
        survey = survey_of(Files((Grant(str(self.path.parent), write=True),)))
        return Workspace(survey, Limits(), self.history, Approval(change="id", tool="write_file"))

    def write(self, content=NEW):
        with self.workspace() as space:
            write_file(space, Write(path=str(self.path), content=content.decode()))()

    def recover(self):
        recover(History(self._setup))
        assert not self.journal.stat().st_size and set(os.listdir(self.path.parent)) <= {"file"}

    def kept(self):
        """What each recorded change has replaced."""
        return [self.history.contents.get(key) for (key,) in self.history.run("SELECT old FROM entries")]

    def change_in_place(self, content, *, keep_time):
        status = self.path.stat()
        self.path.write_bytes(content)
        os.utime(self.path, ns=(0, status.st_mtime_ns + (0 if keep_time else 10**9)))


@pytest.fixture
def worker(tmp_path, monkeypatch):
    worker = Worker(tmp_path)
    monkeypatch.setattr(settling, "after_reply", worker.after_reply.append)
    yield worker
    for work in worker.after_reply:
        *_, opened = work.args
        opened.close()


def test_only_the_journal_is_synced_before_the_reply(worker, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    worker.write()
    assert synced == [str(worker.journal)] and worker.kept() == []
    assert worker.path.read_bytes() == NEW and os.listdir(worker.path.parent) == ["file"]
    renamed = worker.path.rename(worker.path.with_name("renamed"))
    worker.after_reply.pop()()
    assert synced[1:] == [str(renamed)] and worker.kept() == [OLD] and not worker.journal.stat().st_size


def test_a_large_change_settles_before_the_reply(worker):
    worker.write(NEW * 20)
    assert not worker.after_reply and worker.kept() == [OLD] and not worker.journal.stat().st_size


@pytest.mark.parametrize(
    "left", [NEW, b"", NEW[:4096], bytes(len(NEW)), NEW[:4096] + bytes(4096) + NEW[8192:]], ids=len
)
def test_recovery_writes_again_what_a_power_failure_has_taken(worker, left):
    worker.path.chmod(0o751)
    worker.write()
    worker.change_in_place(left, keep_time=True)
    worker.recover()
    assert worker.path.read_bytes() == NEW and worker.path.stat().st_mode & 0o777 == 0o751 and worker.kept() == [OLD]


@pytest.mark.parametrize(("content", "keep_time"), [(b"", False), (NEW[:12], False), (b"mine\n", True)])
def test_recovery_leaves_what_the_person_has_written_since(worker, content, keep_time):
    worker.write()
    worker.change_in_place(content, keep_time=keep_time)
    worker.recover()
    assert worker.path.read_bytes() == content and worker.kept() == [OLD]


def test_a_deletion_stays_on_record_if_the_person_has_made_the_file_again(worker):
    with worker.workspace() as space:
        delete_file(space, Delete(path=str(worker.path)))()
    worker.path.write_text("mine")
    worker.recover()
    assert worker.path.read_text() == "mine" and worker.kept() == [OLD]


def test_recovery_does_not_repeat_a_move_that_the_person_has_reversed(worker):
    moved = worker.path.with_name("moved")
    with worker.workspace() as space:
        move_file(space, Move(source=str(worker.path), destination=str(moved)))()
    assert worker.after_reply
    moved.rename(worker.path)
    worker.recover()
    assert worker.path.read_bytes() == OLD and not moved.exists()


def test_a_change_that_is_stopped_just_as_it_is_recorded_leaves_no_record(worker, monkeypatch):
    store = worker.history.store

    def store_and_get_sigterm(*arguments):
        store(*arguments)
        raise SystemExit

    monkeypatch.setattr(worker.history, "store", store_and_get_sigterm)
    with pytest.raises(SystemExit):
        worker.write(NEW * 20)
    assert worker.path.read_bytes() == OLD and worker.kept() == []


def test_a_journal_of_a_newer_format_is_left_alone(worker):
    worker.write()
    newer = worker.journal.read_bytes().replace(b'"version": 3', b'"version": 4')
    worker.journal.write_bytes(newer)
    with pytest.raises(Failure, match="newer Stockade"):
        worker.recover()
    assert worker.journal.read_bytes() == newer


def test_a_journal_whose_clearing_was_lost_adds_nothing(worker):
    worker.write()
    line = worker.journal.read_bytes()
    worker.after_reply.pop()()
    worker.journal.write_bytes(line)
    worker.recover()
    assert worker.path.read_bytes() == NEW and worker.kept() == [OLD]


def test_a_change_that_cannot_settle_is_left_to_recovery(worker, tmp_path):
    worker.write()
    worker.history.run("PRAGMA busy_timeout = 0")
    with closing(sqlite3.connect(tmp_path / "changes.sqlite")) as other:
        other.execute("BEGIN IMMEDIATE")
        worker.after_reply.pop()()
    assert worker.kept() == []
    worker.recover()
    assert worker.kept() == [OLD]


def test_a_write_that_is_refused_at_the_swap_leaves_no_record(worker):
    with open(worker.path, "a"), pytest.raises(Failure, match="open for writing"):
        worker.write()
    assert not worker.after_reply and not worker.journal.stat().st_size
    assert worker.path.read_bytes() == OLD and os.listdir(worker.path.parent) == ["file"] and worker.kept() == []


def hold_up_settling(desk):
    """Return a connection that keeps a write from settling until it is closed, and the journal."""
    desk.ok("write_file", path="first", content="")
    journal = next(desk.history.glob("*/landing.jsonl"))
    eventually(lambda: not journal.stat().st_size)
    database = sqlite3.connect(journal.with_name("changes.sqlite"))
    database.execute("BEGIN IMMEDIATE")
    desk.ok("write_file", path="a.txt", content="new")
    with journal.open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return database, journal


def test_another_server_waits_for_a_change_to_settle(desk):
    other = desk.serve()
    desk.ok("list_directory", path=".")
    desk.connect()
    database, _ = hold_up_settling(desk)
    with closing(database):
        assert desk.repo.git("status", "--porcelain").split() == ["M", "a.txt", "??", "first"]
        request = other.begin_call("write_file", path="a.txt", content="newer")
        other.timeout = 0.3
        with pytest.raises(Silent):
            other.wait(request)
    other.timeout = 30
    assert not Result(other.wait(request)).failed and "cut off" not in other.stderr
    assert len(desk.changes()) == 3
    desk.undo()
    assert (desk.project / "a.txt").read_text() == "new"


@pytest.mark.parametrize("how", ["end of input", signal.SIGTERM])
def test_a_server_lets_a_change_settle_before_it_ends(desk, how):
    desk.serve()
    database, journal = hold_up_settling(desk)
    process = desk.session.process
    with closing(database):
        process.stdin.close() if how == "end of input" else process.send_signal(how)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.1)
    process.wait(30)
    assert not journal.stat().st_size and len(desk.changes()) == 2


def test_a_change_is_on_record_if_its_server_is_killed_after_the_reply(desk):
    desk.serve()
    database, journal = hold_up_settling(desk)
    with closing(database):
        for pid in (desk.session.process.pid, *descendants(desk.session.process.pid)):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        desk.session.process.wait()
    assert journal.stat().st_size and len(desk.changes()) == 2
    desk.undo()
    assert (desk.project / "a.txt").read_text() == "one\n"
