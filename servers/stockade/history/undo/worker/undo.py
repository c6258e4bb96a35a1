"""Taking changes back, as one new change."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from stockade.calls.text import lines_of
from stockade.calls.tool import Approval, Failure
from stockade.git.worker.saved import state
from stockade.guards.worker.survey import Survey
from stockade.history.steps import Setup, part_of
from stockade.history.undo.steps import Line, Outcome, Undo
from stockade.history.undo.worker import repositories
from stockade.history.undo.worker.difference import Planned
from stockade.history.undo.worker.files import FilesPlan
from stockade.history.undo.worker.git_obstacles import removed_work_trees
from stockade.history.undo.worker.listing import git_changes_of
from stockade.history.undo.worker.restoring import Restorer
from stockade.history.worker import disk, progress
from stockade.history.worker.entries import Item, in_order, summary
from stockade.history.worker.git_steps import GitPart
from stockade.history.worker.landing import Landed, Landing
from stockade.history.worker.stage import is_at_or_below
from stockade.history.worker.store import History
from stockade_policy.paths import below, join, upwards

MAX_REPLANS = 20

_ACTIONS = {"added": "restore", "changed": "restore", "deleted": "remove", "moved": "move"}
_RIGHTS_NOT_RESTORED = "it is back, but its mode, its attributes or its access control list could not be restored"


@contextmanager
def _files_plan(setup: Setup, history: History, only: tuple[str, ...]) -> Iterator[FilesPlan]:
    survey = Survey(setup.guards)
    scratch = join(history.folder, "scratch")
    disk.remove(scratch)
    os.mkdir(scratch, 0o700)
    try:
        yield FilesPlan(history, survey.files, setup.guards.git, scratch, only)
    finally:
        disk.remove(scratch)


def undo(setup: Setup, history: History, request: Undo) -> Outcome:
    """Plan an undo, and land it unless it is a dry run.

    If a landing finds that something cannot be moved, it is rolled back, and the undo is planned again without that
    move.
    """
    immovable: set[str] = set()
    while True:
        try:
            return _plan_and_land(setup, history, request, immovable)
        except PermissionError as error:
            if not isinstance(error.filename, str) or error.filename in immovable or len(immovable) >= MAX_REPLANS:
                raise
            immovable.add(error.filename)


def _plan_and_land(setup: Setup, history: History, request: Undo, immovable: set[str]) -> Outcome:
    history.take_in_holders()
    with (
        _files_plan(setup, history, _chosen_paths_across_moves(history, request)) as files,
        repositories.GitPlan(setup, history, files, only_paths=bool(request.only)) as git,
    ):
        files.left |= request.left
        files.immovable = immovable
        numbers = progress.counted(request.numbers, "Reading changes")
        undone = []
        for number in numbers:
            if change_id := _take_back(history, number, files, git):
                undone.append(change_id)
        difference = files.changes()
        git_changes = git.writer.changes()
        left = git.left | files.left
        parts = difference.first, difference.second
        items = [item for planned in parts for item in summary(in_order(each.entry for each in planned))]
        notice = ""
        if request.act and (items or git_changes):
            approval = request.approval
            undoes = "" if request.only else " ".join(undone)
            landings = []
            if difference.first:
                landings.append(_land(history, part_of(approval), files, difference.first, difference.second, undoes))
                approval = part_of(approval)
            bring_git = partial(git.writer.bring, changes=git_changes)
            landings.append(_land(history, approval, files, difference.second, [], undoes, bring_git))
            for landed in landings:
                left |= landed.skipped | dict.fromkeys(landed.lacking, _RIGHTS_NOT_RESTORED)
            items = [item for landed in landings for item in landed.items]
            notice = lines_of(*(landed.notice for landed in landings))
            _mark_returned(history, files, set(left))
    lines = [_line(item, files.merged) for item in items]
    return Outcome(lines, [line for change in git_changes for line in state.describe(change)], left, notice)


def _chosen_paths_across_moves(history: History, request: Undo) -> tuple[str, ...]:
    """Return the chosen paths, and the other names that they have had during these changes."""
    if not request.only:
        return ()
    only = dict.fromkeys(request.only)
    above = {folder for path in only for folder in upwards(path)}
    entries = (stored.entry for number in request.numbers for stored in history.stored(number))
    moves = [(entry.path, entry.moved_to) for entry in entries if entry.moved_to]
    backwards = [(target, source) for source, target in moves]
    for start, end in (*reversed(moves), *backwards):
        names = [end] if any(folder in only for folder in upwards(start)) else []
        if not names and start in above:
            names = [join(end, below(path, start)) for path in only if start in upwards(path)]
        only |= dict.fromkeys(names)
        above.update(folder for path in names for folder in upwards(path))
    return tuple(only)


def _line(item: Item, merged: set[str]) -> Line:
    return Line("merge" if item.path in merged else _ACTIONS[item.verb], item.path, item.files, item.to)


def _take_back(history: History, number: int, files: FilesPlan, git: repositories.GitPlan) -> str:
    """Plan to take back one change.

    Return its id, or "" if the change stays or one of its repositories cannot be read.
    """
    rows = history.run("SELECT id, tool, roots, git FROM changes WHERE number = ?", number)
    if not rows:
        raise Failure("One of those changes is no longer in the history. `stockade changes` lists those that are.")
    [(change_id, tool, roots, packed)] = rows
    git_changes = git_changes_of(history, roots, packed)
    stored = history.stored(number)
    if history.has_new_names(roots):
        for change in git_changes:
            for key in removed_work_trees(change):
                link = join(state.work_tree(key, change.before[key]).top, ".git")
                files.left[link] = "it has the project's earlier name, which `git worktree repair` mends"
    for top in repositories.added_work_tree_folders(git_changes):
        if files.wants(top) and not files.is_folder_as_left(top, stored):
            files.left[top] = "the work tree has been used since"
            return ""
    if not git.take_back(number, git_changes, tool, [each.entry.path for each in stored]):
        return ""
    files.take_back(stored)
    return "" if any(each.top in git.unreadable for each in git_changes) else str(change_id)


def _land(
    history: History,
    approval: Approval,
    files: FilesPlan,
    planned: list[Planned],
    later: list[Planned],
    undoes: str,
    bring_git: Callable[[Landing], GitPart] = lambda _: GitPart(),
) -> Landed:
    entries = [each.entry for each in planned]
    for entry, version in planned:
        entry.is_vouched_for = bool(version and not version.by_model and not version.is_mixed)
        if entry.moved_to:  # the first landing may have replaced it
            entry.before = disk.state_of(entry.path) or entry.before
    with Landing(history, approval, lenient=True) as landing:
        mirrors = Restorer(history, landing, files, later).bring(planned)
        return landing.land(entries, mirrors, undoes=undoes, git=bring_git(landing))


def _mark_returned(history: History, files: FilesPlan, left: set[str]) -> None:
    """Mark the entries whose old versions are back, so that the history need not keep those for a later undo."""
    rows = [(each.change, each.position) for each in files.returning if not is_at_or_below(each.entry.path, left)]
    with history.transaction():
        history.database.run_for_each("UPDATE entries SET returned = 1 WHERE change = ? AND position = ?", rows)
