"""The history, for a person to read."""

import os
import time

from stockade.calls.frames import unpack
from stockade.git.worker import discovery, linked, state
from stockade.history.undo.steps import Change, Line, Listing, Query
from stockade.history.worker.entries import Item, in_order, is_folder, verb_for
from stockade.history.worker.store import History
from stockade_policy.paths import overlaps, within_any


def _touching(history: History, folders: tuple[str, ...]) -> set[int] | None:
    """The changes with an entry in one of the folders. None stands for all."""
    if all(within_any(root, folders) for root in history.roots):
        return None
    numbers: set[int] = set()
    for folder in map(os.fsencode, folders):
        for column in ("path", "moved_to"):
            sql = f"SELECT DISTINCT change FROM entries WHERE {column} = ? OR {column} BETWEEN ? AND ?"
            numbers.update(row[0] for row in history.run(sql, folder, folder + b"/", folder + b"/\xff"))
    return numbers


def _with_work_trees(history: History, folders: tuple[str, ...], since: float) -> tuple[str, ...]:
    """The folders, and the other work trees of their repositories, also those that have been removed."""
    found = set(folders)
    for folder in folders:
        common_dir = discovery.read_layout(folder).common_dir
        if tops := linked.tops_in(common_dir):
            found.update(tops.values(), [common_dir.removesuffix("/.git")])
    sql = "SELECT git FROM changes WHERE time >= ? AND instr(git, ?) ORDER BY number DESC"
    for (git,) in history.run(sql, since, f'"{state.WORK_TREE}'.encode()):
        for change in unpack(git, list[state.GitChange]):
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


def listing(history: History, query: Query) -> Listing:
    since = max(query.since, time.time() - history.settings.keep if history.settings else 0)
    folders = _with_work_trees(history, query.folders, since) if query.with_work_trees else query.folders
    touching = _touching(history, folders)
    undone_by: dict[str, str] = {}
    changes: list[Change] = []
    sql = "SELECT number, id, time, undoes FROM changes WHERE time >= ? AND summary IS NOT NULL ORDER BY number DESC"
    for number, name, made, undoes in history.run(sql, since):
        if name not in undone_by:
            undone_by = dict.fromkeys(undoes.split(), name) | undone_by
        if len(changes) == query.most or (query.ids and not name.startswith(query.ids)):
            continue
        columns = "tool, label, summary, items, git, lost"
        [(tool, label, summary, count, git, lost)] = history.run(
            f"SELECT {columns} FROM changes WHERE number = ?", number
        )
        repositories = unpack(git or b"[]", list[state.GitChange])
        if (
            touching is not None
            and number not in touching
            and not any(overlaps(each.top, folders) for each in repositories)
        ):
            continue
        change = Change(
            name, made, tool, label, history.roots[0], undoes=undoes.split(), undone_by=undone_by.get(name, "")
        )
        if query.ids:
            change.paths = _every_path(history, number)
        else:
            change.paths = [Line(item.verb, item.path, item.files, item.to) for item in unpack(summary, list[Item])]
            change.more_paths = count - len(change.paths)
        change.git = [line for each in repositories for line in state.describe(each)]
        change.not_kept = unpack(lost or b"[]", list[str])
        changes.append(change)
    return Listing(changes, history.run("SELECT dropped FROM totals")[0][0])
