"""Listing the changes in a history, for a person to read."""

import os
import time

from msgspec.structs import replace

from stockade.calls.frames import unpack
from stockade.git.worker import discovery
from stockade.git.worker.saved import linked, state
from stockade.git.worker.saved.state import GitChange
from stockade.history.undo.steps import Change, Line, Listing, Query
from stockade.history.worker.entries import Item, in_order, is_folder, verb_for
from stockade.history.worker.store import History
from stockade_policy.paths import join, overlaps, within_any

MAX_NOT_KEPT = 1000  # the most paths listed as no longer kept, for one change


def git_changes_of(history: History, roots: bytes, packed: bytes) -> list[GitChange]:
    present_name = history.renamer_for(roots)
    return [state.relocated(change, present_name) for change in unpack(packed, list[GitChange])] if packed else []


def _touches(history: History, number: int, roots: bytes, repositories: list[GitChange], query: Query) -> bool:
    folders = query.folders
    if all(within_any(root, folders) for root in history.roots):
        return True
    for change in repositories:
        if query.by_path:
            paths = [
                join(change.top, key.removeprefix(state.INDEX)) for key in change.after if key.startswith(state.INDEX)
            ]
        else:
            paths = [join(change.top, "")]
        if any(overlaps(path, folders) for path in paths):
            return True
    present_name = history.renamer_for(roots)
    for path, moved_to in history.run("SELECT path, moved_to FROM entries WHERE change = ?", number):
        if moved_to and any(overlaps(present_name(os.fsdecode(end)), folders) for end in (path, moved_to)):
            return True
        if within_any(present_name(os.fsdecode(path)), folders):
            return True
    return False


def _with_work_trees(history: History, folders: tuple[str, ...]) -> tuple[str, ...]:
    """Return the folders and the other work trees of their repositories, including removed ones."""
    found = set(folders)
    for folder in folders:
        common_dir = discovery.read_layout(folder).common_dir
        if tops := linked.tops_in(common_dir):
            found.update(tops.values(), [common_dir.removesuffix("/.git")])
    sql = "SELECT roots, git FROM changes WHERE instr(git, ?) ORDER BY number DESC"
    for roots, git in history.run(sql, f'"{state.WORK_TREE}'.encode()):
        for change in git_changes_of(history, roots, git):
            keys = [key for key in change.after if key.startswith(state.WORK_TREE)]
            related = {change.top, *(state.work_tree(key, change.after[key] or change.before[key]).top for key in keys)}
            if related & found:
                found |= related
    return tuple(found)


def _every_path(history: History, number: int) -> list[Line]:
    lines = []
    for entry in in_order(stored.entry for stored in history.stored(number)):
        slash = "/" if is_folder(entry.after or entry.before) and not entry.moved_to else ""
        lines.append(Line(verb_for(entry), entry.path + slash, to=entry.moved_to))
    return lines


def _not_kept(history: History, number: int, roots: bytes) -> list[str]:
    sql = """SELECT path FROM entries WHERE change = ? AND old IS NOT NULL AND NOT returned
        AND NOT EXISTS (SELECT * FROM contents WHERE key = old) LIMIT ?"""
    return [history.renamer_for(roots)(os.fsdecode(path)) for (path,) in history.run(sql, number, MAX_NOT_KEPT)]


def _describe_change(history: History, number: int, query: Query) -> Change | None:
    columns = "id, time, tool, label, undoes, roots, summary, items, git"
    [(change_id, made, tool, label, undoes, roots, summary, count, git)] = history.run(
        f"SELECT {columns} FROM changes WHERE number = ?", number
    )
    repositories = git_changes_of(history, roots, git)
    if not _touches(history, number, roots, repositories, query):
        return None
    change = Change(change_id, made, tool, label, number, history.roots[0], undoes=undoes.split())
    if query.ids:
        change.paths = _every_path(history, number)
    else:
        now = history.renamer_for(roots)
        items = unpack(summary, list[Item])
        change.paths = [Line(item.verb, now(item.path), item.files, now(item.to) if item.to else "") for item in items]
        change.more_paths = count - len(change.paths)
    change.git = [line for each in repositories for line in state.describe(each)]
    change.not_kept = _not_kept(history, number, roots)
    return change


def listing(history: History, query: Query) -> Listing:
    """List the changes that match the query, newest first.

    Once one change is newer than `since`, all later changes count as newer too, even if the clock was set back.
    """
    if query.with_work_trees:
        query = replace(query, folders=_with_work_trees(history, query.folders))
    keep = history.settings.keep if history.settings else 0
    [(dropped, gap)] = history.run("SELECT dropped, gap FROM totals")
    undone_by: dict[str, str] = {}
    changes: list[Change] = []
    sql = """SELECT number, id, time, max(until, time + ?), undoes FROM changes
        WHERE number >= (SELECT min(number) FROM changes WHERE time >= ?) ORDER BY number DESC"""
    for number, change_id, made, until, undoes in history.run(sql, keep, query.since):
        if until <= time.time() and not query.with_expired:
            gap = max(gap, made)
            continue
        if change_id not in undone_by:  # an undo that was itself undone no longer counts
            for undone in undoes.split():
                undone_by.setdefault(undone, change_id)
        if len(changes) == query.most:
            break
        if (not query.ids or change_id.startswith(query.ids)) and (change := _describe_change(history, number, query)):
            change.undone_by = undone_by.get(change_id, "")
            changes.append(change)
    return Listing(changes, dropped, gap)
