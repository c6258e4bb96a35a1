"""After a change was cut off. A landing is finished, and git's work is taken back."""

import os
from contextlib import suppress

from msgspec.structs import replace

from stockade.calls.frames import unpack
from stockade.calls.tool import Approval, Denied, Failure, Reply
from stockade.git.worker import recording, state
from stockade.git.worker.recording import Begun
from stockade.git.worker.repository import Repository
from stockade.guards.stamp import stamp
from stockade.history.steps import STAGING, Setup
from stockade.history.undo.worker import repositories
from stockade.history.undo.worker.undo import carry_out, files_plan
from stockade.history.worker import disk, landing
from stockade.history.worker.entries import State, file_size
from stockade.history.worker.landing import Stage
from stockade.history.worker.step import Step, take
from stockade.history.worker.store import History
from stockade_policy.paths import join

SLACK_NS = 400 * 10**6  # from the last heartbeat to the latest moment at which git could still have run
_CLOCK_TICK_NS = 20 * 10**6


def recover(setup: Setup, history: History) -> list[str]:
    said = []
    journal = landing.journal_of(history)
    touched = journal.touched
    if stage := journal.read():
        said.append(_finish_landing(setup, history, stage, touched))
    journal.clear()
    git_journal = recording.journal_of(history)
    died = git_journal.touched + SLACK_NS
    if begun := git_journal.read():
        said.append(_take_git_back(setup, history, begun, died))
    git_journal.clear()
    disk.remove(join(history.folder, STAGING))
    return said


def _finish_landing(setup: Setup, history: History, stage: Stage, touched: int) -> str:
    if stage.steps is None or (stage.appended and not _append_was_whole(history, stage)):
        stage.number = history.number_of(stage.change) or 0
        landing.abandon(history, stage)
        return "A change was cut off before it landed. Nothing of it stays."
    if stage.steps or stage.modes:
        skipped = [step.path for step in stage.steps if not _taken(step)]
        landing.steps_taken(history, stage, skipped)
    for change in unpack(stage.git or b"[]", list[state.GitChange]):
        with suppress(Denied, FileNotFoundError):  # the repository has gone
            with repositories.opened(setup, change.top, change.settings) as repo:
                _remove_locks(repo, touched, touched + 60 * 10**9)
            repositories.apply(setup, change)
    landing.finish(history, stage)
    return "A change was cut off while it landed. It has been finished."


def _taken(step: Step) -> bool:
    try:
        return take(step, open_folders=True)
    except PermissionError:  # it would stop every later change
        return False


def _append_was_whole(history: History, stage: Stage) -> bool:
    """If only a part was written, that is cut off again."""
    for stored in history.stored(stage.number):
        entry = stored.entry
        assert entry.before
        new = history.new_content(stored) or b""
        added = new if entry.appended else new[entry.before.size :]
        now = disk.state_of(entry.path)
        if not now or now.inode != entry.before.inode:
            return True
        with disk.Opened(entry.path, os.O_RDWR) as fd:
            tail = os.pread(fd, len(added), entry.before.size)
            if tail != added and added.startswith(tail) and tail:
                os.ftruncate(fd, entry.before.size)
        return tail == added
    return True


def _remove_locks(repo: Repository, started: int, died: int) -> None:
    for path in state.lock_files(repo):
        with suppress(FileNotFoundError):
            if started - _CLOCK_TICK_NS <= os.lstat(path).st_mtime_ns <= died:
                os.unlink(path)


def _take_git_back(setup: Setup, history: History, begun: Begun, died: int) -> str:
    if not history.run("SELECT 1 FROM changes WHERE number = ? AND summary IS NULL", begun.number):
        return "A git call was cut off, but not halfway."
    try:
        with repositories.opened(setup, begun.top, begun.settings) as repo:
            _remove_locks(repo, begun.started, died)
            stamps = (stamp(join(repo.layout.git_dir, name)) for name in ("HEAD", "logs/HEAD"))
            if any(found and found[2] > died for found in stamps):
                recording.conclude(repo, history, begun, Reply())
                return f"A git call in {begun.top} was cut off. Git has been used there since, so it is left as it is."
            written = {stored.entry.path for stored in history.stored(begun.number)}
            now = state.without_others_work_trees(state.read(repo), begun.before, written)
    except (Denied, Failure):
        history.forget(begun.number)
        return f"A git call in {begun.top} was cut off, and the repository can no longer be read."
    _restore_files(setup, history, begun, died)
    changed, wanted = state.differing(now, begun.before)
    back = state.GitChange(begun.top, begun.settings, changed, _ours(wanted, now, begun), git_dirs=begun.git_dirs)
    repositories.apply(setup, back)
    history.forget(begun.number)
    return f"A git call in {begun.top} was cut off or failed halfway. It has been taken back."


def _ours(wanted: state.Values, now: state.Values, begun: Begun) -> state.Values:
    """Of the branches, only one that is checked out can have been left halfway. Others are the person's business."""
    heads = (now[state.HEAD], begun.before[state.HEAD])
    return {key: value for key, value in wanted.items() if not key.startswith(state.REF) or key in heads}


def _is_later_work(now: State | None, died: int) -> bool:
    return now is not None and now.mtime > died


def _restore_files(setup: Setup, history: History, begun: Begun, died: int) -> None:
    entries = history.stored(begun.number)
    for stored in entries:
        entry = stored.entry
        entry.after = disk.state_of(entry.path)
        written_by_git = file_size(entry.after) is not None and entry.after != entry.before
        saved = file_size(entry.before) is None or stored.has_old or entry.kept
        if written_by_git and saved and not _is_later_work(entry.after, died):
            disk.remove(entry.path)  # first, since it may be what has filled the disk
            entry.after = None
    with files_plan(setup, history) as plan:
        plan.take_back([each for each in entries if not _is_later_work(each.entry.after, died)], by_git=True)
        if changes := plan.changes():
            unrecorded = History(replace(setup.history, settings=None))
            carry_out(setup, unrecorded, Approval(), changes, [], "")
