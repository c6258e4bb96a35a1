"""The list of stashes as one value: a line with the commit and the message of each, the newest first."""

import os
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher

from stockade.git.worker.repository import Repository
from stockade.git.worker.saved import reflogs


def lines(value: str) -> list[str]:
    return value.split("\n") if value else []


def commit_of(line: str) -> str:
    return line.partition(" ")[0]


def commits(value: str) -> list[str]:
    return [commit_of(line) for line in lines(value)]


def _line(entry: reflogs.Entry) -> str:
    return f"{entry.new} {entry.message}"


def read(repo: Repository, newest: str) -> str:
    """Return the list of stashes. If its reflog entry has expired, the `newest` stash is listed without a message."""
    found = [_line(entry) for entry in reversed(reflogs.entries_without((), reflogs.read(repo, reflogs.STASH)))]
    if not found or commit_of(found[0]) != newest:
        found.insert(0, f"{newest} ")
    return "\n".join(found)


def _matches(first: list[str], second: list[str]) -> dict[int, int]:
    """Map the position in `first` to the position in `second`, for each stash that both lists have."""
    blocks = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    found = {block.a + step: block.b + step for block in blocks for step in range(block.size)}
    taken = set(found.values())
    others = {place: commit_of(line) for place, line in enumerate(second) if place not in taken}
    for place, line in enumerate(first):
        if place not in found:  # it may have lost its message
            bare = f"{commit_of(line)} "
            same = (other for other, commit in others.items() if f"{commit} " == bare and bare in (line, second[other]))
            if (other := next(same, None)) is not None:
                found[place] = other
                del others[other]
    return found


def only_in(value: str, other: str) -> list[str]:
    """Return the stashes in `value` that `other` lacks. A stash that is listed twice counts twice."""
    shared = _matches(lines(value), lines(other))
    return [line for place, line in enumerate(lines(value)) if place not in shared]


def with_change_undone(before: str, after: str, current: str, keeping: Collection[str] = ()) -> str:
    """Return the `current` list with the change from `before` to `after` undone.

    A stash that the change added is removed, unless its commit is in `keeping`. A stash that it dropped is put back
    right above its older neighbour.
    """
    if current == after and not keeping:
        return before
    old, new, now = (lines(value)[::-1] for value in (before, after, current))
    old_to_new = _matches(old, new)
    new_to_now = _matches(new, now)
    stayed = set(old_to_new.values())
    added = {
        place for index, place in new_to_now.items() if index not in stayed and commit_of(now[place]) not in keeping
    }
    known = set(new_to_now.values())
    stored_since = [commit_of(line) for place, line in enumerate(now) if place not in known]
    above: dict[int, list[str]] = {}
    neighbour = -1
    for index, line in enumerate(old):
        if index in old_to_new:
            neighbour = new_to_now.get(old_to_new[index], neighbour)
        elif commit_of(line) in stored_since:
            stored_since.remove(commit_of(line))
        else:
            above.setdefault(neighbour, []).append(line)
    merged = above.get(-1, [])
    for place, line in enumerate(now):
        if place not in added:
            merged.append(line)
        merged += above.get(place, [])
    return "\n".join(reversed(merged))


def write(repo: Repository, value: str, earlier_log: Sequence[reflogs.Entry]) -> None:
    """Replace the list of stashes. Each keeps the author and date of its reflog entry, or else gets its commit's."""
    if not value:
        repo.run("update-ref", "--no-deref", "-d", reflogs.STASH)
        return
    known: dict[str, list[reflogs.Entry]] = {}
    present_log = reflogs.parse(reflogs.read(repo, reflogs.STASH))
    for entry in dict.fromkeys(each._replace(old="") for each in (*earlier_log, *present_log)):
        known.setdefault(_line(entry), []).append(entry)
    entries = []
    for line in reversed(lines(value)):
        candidates = known.get(line) or [_from_commit(repo, line)]
        entries.append(candidates.pop(0) if len(candidates) > 1 else candidates[0])
    reflogs.write(repo, reflogs.STASH, list(reflogs.chained(entries)))


def _from_commit(repo: Repository, line: str) -> reflogs.Entry:
    commit, _, message = line.partition(" ")
    output = repo.run("log", "-1", "-z", "--date=raw", "--format=%cn%x00%ce%x00%cd", "--end-of-options", commit, "--")
    name, email, date = os.fsdecode(output).split("\0")[:3]
    return reflogs.Entry("", commit, name, email, date, message)
