"""Taking changes back, as one new change."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stockade.calls.frames import unpack
from stockade.calls.tool import Approval, Failure
from stockade.git.worker import state
from stockade.git.worker.state import GitChange
from stockade.guards.worker.survey import Survey
from stockade.history.steps import STAGING, Setup
from stockade.history.undo.steps import Line, Outcome, Undo
from stockade.history.undo.worker import repositories
from stockade.history.undo.worker.files import NOT_KEPT, FilesPlan
from stockade.history.undo.worker.view import Content
from stockade.history.worker import disk
from stockade.history.worker.entries import Entry, Item, file_size, summary
from stockade.history.worker.landing import Landed, Landing, is_small
from stockade.history.worker.store import History
from stockade_policy.paths import below, join, upwards, within

_ACTIONS = {"added": "restore", "changed": "restore", "deleted": "remove"}


@contextmanager
def files_plan(setup: Setup, history: History, only: tuple[str, ...] = ()) -> Iterator[FilesPlan]:
    survey = Survey(setup.guards)
    scratch = join(history.folder, "scratch")
    disk.remove(scratch)
    os.mkdir(scratch, 0o700)
    try:
        yield FilesPlan(history, survey.files, setup.guards.git, scratch, only)
    finally:
        disk.remove(scratch)


def undo(setup: Setup, history: History, question: Undo) -> Outcome:
    with (
        files_plan(setup, history, _following_moves(history, question)) as files,
        repositories.GitPlan(setup, history, files, only_paths=bool(question.only)) as git,
    ):
        undone = [change for change in question.ids if _take_back(history, change, files, git)]
        changes = files.changes()
        git_changes = git.changes()
        left = git.left | files.left
        items = summary([entry for entry, _ in changes])
        notice = ""
        if question.act and (changes or git_changes):
            undoes = "" if question.only else " ".join(undone)
            landed = carry_out(git, history, question.approval, changes, git_changes, undoes)
            left |= dict.fromkeys(landed.skipped, "it was changed just now, or a process has it open for writing")
            items = landed.items
            notice = landed.notice
    lines = [_line(item, files.merged) for item in items]
    return Outcome(lines, [line for change in git_changes for line in state.describe(change)], left, notice)


def _following_moves(history: History, question: Undo) -> tuple[str, ...]:
    """The chosen paths, and the other names that they have had during these changes."""
    only = list(question.only)
    moves = []
    for change in question.ids if only else ():
        sql = "SELECT path, moved_to FROM entries WHERE moved_to IS NOT NULL AND change = ?"
        moves += [
            (os.fsdecode(source), os.fsdecode(target)) for source, target in history.run(sql, history.number_of(change))
        ]
    backwards = [(target, source) for source, target in moves]
    for start, end in (*reversed(moves), *backwards):
        for path in list(only):
            if within(path, start):
                only.append(join(end, below(path, start)))
            elif within(start, path):
                only.append(end)
        only = list(dict.fromkeys(only))
    return tuple(only)


def _line(item: Item, merged: set[str]) -> Line:
    return Line("merge" if item.path in merged else _ACTIONS[item.verb], item.path, item.files)


def _take_back(history: History, change: str, files: FilesPlan, git: repositories.GitPlan) -> bool:
    """False if the change, or all that it did in a repository, stays."""
    number = history.number_of(change)
    if number is None:
        raise Failure(f"The change {change} is no longer in the history.")
    [(tool, packed, lost)] = history.run("SELECT tool, git, lost FROM changes WHERE number = ?", number)
    git_changes = unpack(packed or b"[]", list[GitChange])
    stored = history.stored(number)
    for top in repositories.new_folders(git_changes):
        if files.wants(top) and not files.holds_only(top, stored):
            files.left[top] = "the work tree has been used since"
            return False
    if not git.take_back(number, git_changes, tool, [each.entry.path for each in stored]):
        return False
    files.take_back(stored, by_git=tool.startswith("git_") or tool == "undo")
    recorded = {each.entry.path for each in stored}
    for folder in unpack(lost or b"[]", list[str]):  # of dependencies, whose entries have gone too
        if folder not in recorded and files.wants(folder) and files.view.planned.get(folder, True) is not None:
            files.left[folder] = NOT_KEPT
    return not any(each.top in git.unreadable for each in git_changes)


def _top_of_mount(history: History, path: str) -> str:
    """The highest folder of the path's grant from which it can be renamed."""
    root = max((root for root in history.roots if within(path, root)), key=len)
    above = (folder for folder in upwards(os.path.dirname(path)) if folder != root and within(folder, root))
    return next(filter(os.path.ismount, above), root)


def carry_out(
    plan: repositories.GitPlan,
    history: History,
    approval: Approval,
    changes: list[tuple[Entry, Content]],
    git: list[GitChange],
    undoes: str,
) -> Landed:
    tops: dict[str, str] = {}
    by_top: dict[str, list[tuple[Entry, Content]]] = {}
    for entry, content in changes:
        folder = entry.path if entry.path in history.roots else os.path.dirname(entry.path)
        if folder not in tops:
            tops[folder] = _top_of_mount(history, join(folder, "name"))
        by_top.setdefault(tops[folder], []).append((entry, content))
    with Landing(history, approval, lenient=True) as landing:
        mirrors = {top: _stage(history, landing, top, own) for top, own in by_top.items()}
        return landing.land([entry for entry, _ in changes], mirrors, undoes=undoes, git=plan.bring(landing, git))


def _stage(history: History, landing: Landing, top: str, changes: list[tuple[Entry, Content]]) -> str:
    """A holder with the new versions. What is large is linked, from the history or from the grant, and not copied."""
    staging = join(history.folder, STAGING)
    disk.remove(staging)
    os.mkdir(staging, 0o700)
    small = is_small(file_size(entry.after) for entry, _ in changes)
    in_grant = []
    for entry, content in changes:
        if not entry.after or entry.path == top:
            continue
        if isinstance(content, str) and not within(content, history.folder):
            in_grant.append((entry, content))
        else:
            _place(entry, content, join(staging, below(entry.path, top)), link=not small)
    holder = landing.bring(staging, top, [entry for entry, _ in changes])
    disk.remove(staging)
    for entry, path in in_grant:
        _place(entry, path, join(holder, below(entry.path, top)), link=not small)
    return holder


def _place(entry: Entry, content: Content, place: str, *, link: bool) -> None:
    assert entry.after
    disk.make_folders(os.path.dirname(place))
    if link and isinstance(content, str) and _linked(content, place, entry.after.mode):
        return
    disk.make(place, entry.after, content or b"")


def _linked(source: str, place: str, mode: int) -> bool:
    with suppress(OSError), disk.parent_of(source) as folder, disk.parent_of(place) as holder:
        found = disk.state_in(folder, disk.name_of(source))
        if found and (found.kind, found.mode) == ("file", mode):
            os.link(
                disk.name_of(source), disk.name_of(place), src_dir_fd=folder, dst_dir_fd=holder, follow_symlinks=False
            )
            return True
    return False
