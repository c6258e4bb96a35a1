"""Landing a change whole.

New files wait in a holder: a hidden name in the grant. The change is recorded, and its steps go into the journal.
Each step then swaps a path with its place in the holder, and what was displaced goes to the history.
A landing that fails is rolled back. One that is cut off is finished from the journal.
"""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple, Self

from msgspec import Struct

from stockade.calls.text import one_line
from stockade.calls.tool import Approval, Changed, Failure
from stockade.history.steps import LANDING_JOURNAL, STAGING, UNDO
from stockade.history.worker import disk, room
from stockade.history.worker.entries import (
    Entry,
    Item,
    State,
    file_size,
    for_log,
    grouped,
    in_order,
    is_folder,
    state_from,
    summary,
)
from stockade.history.worker.in_use import database_kind
from stockade.history.worker.journal import Journal
from stockade.history.worker.step import Step, fingerprint, take, take_back
from stockade.history.worker.store import History, weights_of
from stockade.worker.loop import have_renamed
from stockade_policy.builtin import TRANSIT
from stockade_policy.model import MB
from stockade_policy.paths import below, join, within, within_any

# Up to here, copying is quicker than the sandbox that a rename between the history and a grant needs.
SMALL_BYTES = 4 * MB
SMALL_COUNT = 300
MAX_MERGED = MB  # of a file whose new content is recorded too


class ChangedMeanwhile(Failure):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"{one_line(path)} was changed by someone else meanwhile, so nothing was done. Look at it again."
        )
        self.path = path


class Stage(Struct, omit_defaults=True):
    version: int
    change: str
    holders: list[str]
    number: int = 0  # of the change in the history
    steps: list[Step] | None = None  # None: not yet begun
    modes: list[tuple[str, int]] = []  # of folders
    keep: dict[str, str] = {}  # holders that go to the history, and where below `kept`
    appended: str = ""  # a file that is being appended to


class GitFiles(NamedTuple):
    """What a change does in a git directory. It lands with the rest, but the history keeps only its meaning."""

    folder: str
    holder: str  # it mirrors that folder
    entries: list[Entry]
    locks: list[str]  # files that are made first and removed last, as git does it
    objects: Sequence[tuple[Entry, str]] = ()  # new ones, each with the place where it waits


class GitPart(NamedTuple):
    """What a change does in repositories."""

    directories: Sequence[GitFiles] = ()
    record: bytes = b""  # what that means
    packs: Sequence[str] = ()  # files with the objects that it makes unreachable


class Landed(NamedTuple):
    items: list[Item]
    skipped: list[str]  # paths that someone else had changed
    changed: Changed
    notice: str


@cache
def journal_of(history: History) -> Journal[Stage]:
    return Journal(join(history.folder, LANDING_JOURNAL), Stage)


def is_small(sizes: Iterable[int | None]) -> bool:
    of_files = [size for size in sizes if size is not None]
    return len(of_files) <= SMALL_COUNT and sum(of_files) <= SMALL_BYTES


class Landing:
    def __init__(self, history: History, approval: Approval, *, lenient: bool = False) -> None:
        """A lenient one skips a path that has changed meanwhile, and opens a closed folder for as long as it takes."""
        self._history = history
        self._approval = approval
        self._lenient = lenient
        self._journal = journal_of(history)
        self.stage = Stage(1, approval.change, [])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.stage.steps is None:
            abandon(self._history, self.stage)

    def reserve(self, folder: str) -> str:
        """A holder's path. Nothing is there yet."""
        self.stage.holders.append(join(folder, TRANSIT + os.urandom(8).hex()))
        self._journal.write(self.stage)
        return self.stage.holders[-1]

    def empty_holder(self, folder: str) -> str:
        disk.make(holder := self.reserve(folder), State("folder", 0o700))
        return holder

    def bring(self, source: str, root: str, entries: list[Entry], folder: str = "") -> str:
        """A holder that mirrors `root`, from a folder in the history that does. It lies in `folder`, or in `root`."""
        holder = self.reserve(folder or root)
        if not is_small(file_size(entry.after) for entry in entries) and have_renamed(source, holder):
            return holder
        disk.make(holder, State("folder", 0o700))
        for entry in entries:
            relative = below(entry.path, root)
            if relative and entry.after and disk.state_of(staged := join(source, relative)):
                disk.make_folders(os.path.dirname(join(holder, relative)))
                disk.make(join(holder, relative), entry.after, staged)
        return holder

    def require_room(self, entries: list[Entry]) -> None:
        """For a caller that must know before it brings anything."""
        if self._history.settings and self._history.settings.full == "confirm":
            worth = room.rater(self._history)
            room.require_room(self._history, self._approval, weights_of((entry, worth(entry)) for entry in entries))

    def land(
        self,
        entries: list[Entry],
        mirrors: Mapping[str, str],
        *,
        undoes: str = "",
        git: GitPart | None = None,
    ) -> Landed:
        """`mirrors` has paths, and the holder that stands for each."""
        entries = in_order(entries)
        mirrored = sorted(mirrors, key=len, reverse=True)

        def slot_of(path: str) -> str:
            top = next(top for top in mirrored if within(path, top))
            return join(mirrors[top], below(path, top))

        steps = [_step(entry, inner, slot_of(entry.path)) for entry, inner in grouped(entries) if not _only_mode(entry)]
        self.stage.modes = [
            (entry.path, entry.after.mode) for entry in entries[::-1] if entry.after and _needs_mode(entry)
        ]
        if self._history.settings:
            _read_new(entries, slot_of)
            self._place_old(entries, slot_of)
        git = git or GitPart()
        for directory in git.directories:
            steps = self._with_git_steps(steps, directory)
        for number, pack in enumerate(git.packs if self._history.settings else ()):
            os.makedirs(folder := join(self._history.kept, self._approval.change), exist_ok=True)
            disk.make(join(folder, f"{number}.pack"), State("file", 0o600, mtime=time.time_ns()), pack)
        return self._carry_out(entries, steps, undoes, git.record)

    def _with_git_steps(self, steps: list[Step], git: GitFiles) -> list[Step]:
        """The work tree, then objects, then git's other files. Removals come last, so no ref is missing meanwhile."""
        objects = [_step(entry, [], slot) for entry, slot in git.objects]
        groups = sorted(grouped(git.entries), key=lambda group: not group[0].after)
        own = [_step(entry, inner, join(git.holder, below(entry.path, git.folder))) for entry, inner in groups]
        locking = []
        unlocking = []
        for number, lock in enumerate(git.locks):
            slot = join(git.holder, f"{TRANSIT}{number}")
            disk.make(slot, State("file", 0o644, mtime=time.time_ns()))
            state = disk.state_of(slot)
            assert state
            locking.append(Step(lock, slot, None, state.inode))
            unlocking.append(Step(lock, f"{slot}-released", state, 0))
        return [*locking, *steps, *objects, *own, *unlocking]

    def move(self, source: str, state: State, target: str) -> Landed:
        return self._carry_out([Entry(source, state, None, moved_to=target)], [Step(target, source, None, state.inode)])

    def append(self, fd: int, entry: Entry, data: bytes) -> Landed:
        """In place, so that a program that holds the file open goes on writing to it."""
        assert entry.before
        items = summary([entry])
        self.stage.appended = entry.path
        self._record([entry], items)
        self.stage.steps = []
        self._journal.write(self.stage)
        written = 0
        try:
            while written < len(data):
                written += os.write(fd, data[written:])
        except OSError:
            if os.fstat(fd).st_size == entry.before.size + written:
                os.ftruncate(fd, entry.before.size)
            self.stage.steps = None
            raise
        after = state_from(os.fstat(fd))
        for stored in self._history.stored(self.stage.number) if self.stage.number else ():
            if after.size == entry.before.size + written:  # nobody else has added to it
                self._history.set_after(stored.row, after, entry.new)
        return self._landed(items, [], finish(self._history, self.stage))

    def _place_old(self, entries: list[Entry], slot_of: Callable[[str], str]) -> None:
        """Read what will be displaced. If that is much, it stays as it is and its holder goes to the history."""
        displaced = [entry for entry in entries if file_size(entry.before) is not None and entry.old is None]
        small = is_small(file_size(entry.before) for entry in displaced)
        # A job can have a database open through its layer, which goes wrong if the original is deleted.
        small = small and not any(database_kind(entry.path) == "journal" for entry in displaced)
        for entry in displaced:
            entry.old = disk.read(entry.path, file_size(entry.before) or 0) if small else None
            if entry.old is None:
                slot = slot_of(entry.path)
                holder = next(holder for holder in self.stage.holders if within(slot, holder))
                place = self.stage.keep.setdefault(holder, f"{self._approval.change}/{len(self.stage.keep)}")
                entry.kept = join(place, below(slot, holder))

    def _record(self, entries: list[Entry], items: list[Item], undoes: str = "", git: bytes = b"") -> None:
        history = self._history
        if not history.settings or not (entries or git):
            return
        worth = room.rater(history)
        rated = [(entry, worth(entry)) for entry in entries]
        weights = weights_of(rated)
        weights = weights._replace(rows=weights.rows + len(git))
        if self._approval.tool != UNDO:  # the person has asked for that one
            room.require_room(history, self._approval, weights)
        with history.transaction():
            self.stage.number = history.begin(self._approval, undoes)
            if not self.stage.holders:  # otherwise the journal names the change already
                self._journal.write(self.stage)
            history.add(self.stage.number, rated)
            history.describe(self.stage.number, items, weights, git)

    def _carry_out(self, entries: list[Entry], steps: list[Step], undoes: str = "", git: bytes = b"") -> Landed:
        items = summary(entries)
        self._record(entries, items, undoes, git)
        self.stage.steps = steps
        self._journal.write(self.stage)
        done: list[Step] = []
        skipped = []
        try:
            for step in steps:
                if take(step, lenient=self._lenient):
                    done.append(step)
                elif self._lenient:
                    skipped.append(step.path)
                else:
                    raise ChangedMeanwhile(step.path)
        except (OSError, ChangedMeanwhile):
            for step in reversed(done):
                take_back(step)
            self.stage.steps = None
            self._journal.write(self.stage)
            raise
        steps_taken(self._history, self.stage, skipped)
        items = [item for item in items if not within_any(item.path, skipped)]
        return self._landed(items, skipped, finish(self._history, self.stage))

    def _landed(self, items: list[Item], skipped: list[str], notice: str) -> Landed:
        change = self._approval.change if self._history.settings else ""
        return Landed(items, skipped, for_log(change, items), notice)


def _only_mode(entry: Entry) -> bool:
    return is_folder(entry.before) and is_folder(entry.after)


def _needs_mode(entry: Entry) -> bool:
    """A new folder has waited with all rights for its owner."""
    assert entry.after
    return _only_mode(entry) or (is_folder(entry.after) and entry.after.mode & 0o700 != 0o700)


def _step(entry: Entry, inner: list[Entry], slot: str) -> Step:
    new = disk.state_of(slot) if entry.after else None
    if entry.after and not new:
        raise ChangedMeanwhile(entry.path)
    if not entry.after:
        disk.make_folders(os.path.dirname(slot))
    contents = ""
    if is_folder(entry.before):
        contents = fingerprint(entry.path, ((each.path, each.before) for each in inner if each.before))
    return Step(entry.path, slot, entry.before, new.inode if new else 0, contents)


def _read_new(entries: list[Entry], slot_of: Callable[[str], str]) -> None:
    """As much as a small change has. Files that were there before come first: those the person may edit too."""
    wanted = [entry for entry in entries if entry.new is None and file_size(entry.after) is not None]
    wanted.sort(key=lambda entry: entry.before is None)
    room_left = SMALL_BYTES
    for count, entry in enumerate(wanted):
        size = file_size(entry.after) or 0
        if count >= SMALL_COUNT and not entry.before:
            return
        if size <= min(MAX_MERGED, room_left):
            entry.new = disk.read(slot_of(entry.path), size)
            room_left -= size


def steps_taken(history: History, stage: Stage, skipped: list[str]) -> None:
    for path, mode in stage.modes:
        if not within_any(path, skipped):
            with suppress(OSError):  # it has gone, or is another user's
                disk.set_mode(path, mode)
    if skipped and stage.number:
        with history.transaction():
            for stored in history.stored(stage.number):
                if within_any(stored.entry.moved_to or stored.entry.path, skipped):
                    history.run("DELETE FROM entries WHERE rowid = ?", stored.row)
            history.summarise_again(stage.number)
    stage.steps = []
    stage.modes = []
    journal_of(history).write(stage)


def finish(history: History, stage: Stage) -> str:
    """Once the steps are taken. Says what the history no longer keeps."""
    for holder, place in stage.keep.items():
        _keep(history, holder, join(history.kept, place))
    for holder in stage.holders:
        disk.remove(holder)
    notice = room.trim(history, stage.number) if stage.number else ""
    journal_of(history).clear()
    return notice


def _keep(history: History, holder: str, target: str) -> None:
    if os.path.lexists(target) or not disk.state_of(holder):
        return
    os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
    if have_renamed(holder, target):
        return
    copy = join(history.folder, STAGING)  # the history is on another file system
    disk.remove(copy)
    if not disk.run("cp", "-a", "--", holder, copy):
        disk.remove(copy)
        mend = f"No other change is made until the user frees space in {history.folder}, or removes {holder}."
        raise Failure(f"The change was made, but what it replaced could not be copied to the history. {mend}")
    os.rename(copy, target)


def abandon(history: History, stage: Stage) -> None:
    """For a landing that has taken no step."""
    if stage.number:
        history.forget(stage.number)
    for holder in stage.holders:
        disk.remove(holder)
    if stage.holders or stage.number:
        journal_of(history).clear()
