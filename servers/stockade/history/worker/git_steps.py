"""The steps of a change in git directories. They land with the rest, but the history keeps only their meaning."""

import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from stockade.history.worker import disk
from stockade.history.worker.entries import Entry, State, grouped, is_folder
from stockade.history.worker.entry_steps import for_entry
from stockade.history.worker.places import Mirrors, place_finder
from stockade.history.worker.step import Step
from stockade_policy.builtin import TRANSIT
from stockade_policy.paths import below, join


class GitFiles(NamedTuple):
    folder: str
    mirrors: Mirrors  # the one of `folder` is the holder
    entries: list[Entry]
    locks: list[str]  # files that are made first and removed last, as git does it
    objects: Sequence[tuple[Entry, str]] = ()  # new objects, each with the place where it waits


class GitPart(NamedTuple):
    directories: Sequence[GitFiles] = ()
    record: bytes = b""  # the meaning of the changes: packed `GitChange` values
    packs: Sequence[str] = ()  # files with the objects that the change makes unreachable


def with_git_steps(steps: list[Step], git: GitFiles) -> list[Step]:
    """Return the work tree's `steps`, then steps for new objects and git's other files, all inside git's locks.

    Removals come last among git's files, so that no ref is missing meanwhile.
    """
    objects = [_step(entry, [], slot, "object") for entry, slot in git.objects]
    groups = sorted(grouped(git.entries), key=lambda group: not group[0].after)
    slot_of = place_finder(git.mirrors)
    git_files = [_step(entry, inner, slot_of(entry.path), "git") for entry, inner in groups]
    locking = []
    unlocking = []
    for number, lock in enumerate(git.locks):
        slot = join(git.mirrors[git.folder], f"{TRANSIT}{number}")
        disk.make(slot, State("file", 0o644, mtime=time.time_ns()))
        state = disk.state_of(slot)
        assert state
        state = replace(state, ctime=0)  # taking the lock changes the ctime
        locking.append(Step(lock, slot, None, state, role="lock"))
        unlocking.append(Step(lock, f"{slot}-released", state, None, role="lock"))
    return [*locking, *steps, *objects, *git_files, *unlocking]


def new_files(git: GitFiles) -> Iterator[str]:
    """Yield the places where git's new files wait to land."""
    yield from (slot for _, slot in git.objects)
    slot_of = place_finder(git.mirrors)
    yield from (slot_of(entry.path) for entry in git.entries if entry.after and entry.after.kind == "file")


def _step(entry: Entry, inner: list[Entry], slot: str, role: Literal["object", "git"]) -> Step:
    new = disk.state_of(slot) if entry.after else None
    arriving = {entry.path: new}
    if is_folder(new):
        arriving |= {join(entry.path, below(path, slot)): state for path, state in disk.walk(slot)}
    return replace(for_entry(entry, inner, slot, arriving), role=role)
