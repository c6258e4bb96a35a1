"""Working out how to take back changes to files, without taking back anything that the person has done since."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from stockade.guards.facts import GIT_DIRECTORY
from stockade.guards.git_directories import MARKERS, has_markers
from stockade.history.undo.worker import versions
from stockade.history.undo.worker.difference import NOT_KEPT, Difference, have_same_rights
from stockade.history.undo.worker.others import OtherChanges
from stockade.history.undo.worker.versions import Comparer, Piece, Sources, Version
from stockade.history.undo.worker.view import PARKED, View, unknown_folder
from stockade.history.worker import digests, disk
from stockade.history.worker.entries import Entry, is_folder
from stockade.history.worker.in_use import is_in_use
from stockade.history.worker.stage import is_at_or_below
from stockade.history.worker.store import History, StoredEntry
from stockade_policy.files import Files
from stockade_policy.paths import below, join, upwards

CHANGED_SINCE = "it has been changed since"


class FilesPlan:
    """Call `take_back` for each change from the newest to the oldest, and then `changes` for the result."""

    def __init__(self, history: History, files: Files, git: str, scratch: str, only: Sequence[str] = ()) -> None:
        self._history = history
        self._files = files
        self._git = git
        self._only = set(only)
        self._above_only = {folder for path in only for folder in upwards(path)}
        self._compare = Comparer(scratch)
        self._others = OtherChanges(history)
        self._not_emptied: set[str] = set()  # folders that the agent made, which stay because they hold something else
        self._persons_file_kept_out: set[str] = set()  # by a folder; these are reported even if one was there at first
        self.sources = Sources(history)
        self.scratch = scratch
        self.view = View()
        self.left: dict[str, str] = {}  # the paths that the undo leaves as they are, and why
        self.immovable: set[str] = set()  # places on the disk that a landing could not move
        self.merged: set[str] = set()
        # Entries whose old version is restored, or was to be until an older change replaced it.
        self.returning: list[StoredEntry] = []

    def wants(self, path: str) -> bool:
        return not self._only or is_at_or_below(path, self._only)

    def will_exist(self, path: str) -> bool:
        """Return whether the path will exist after the undo.

        Call `changes` first, which finds out what is no longer kept.
        """
        return bool(self.view.get(path)) and path not in self.left

    def is_folder_as_left(self, folder: str, entries: list[StoredEntry]) -> bool:
        """Return whether everything in the folder is as these entries left it."""
        left = {stored.entry.path: versions.after(self._history, stored) for stored in entries}
        try:
            inside = ((path, now) for path, now in self.view.walk(folder) if path != folder)
            return all(self._compare.is_as_left(now, left.get(path)) for path, now in inside)
        except PermissionError:
            return False

    def take_back(self, entries: list[StoredEntry]) -> None:
        """Plan to take back one change: remove what it added from the inside out, then restore the rest from the
        outside in.
        """
        if entries:
            self._others.covered.add(entries[0].change)
        moves = [stored.entry for stored in entries if stored.entry.moved_to]
        if len(entries) == len(moves) == 1:
            [move] = moves
            self._try_or_leave(move.moved_to, self._move_back, move.moved_to, move.moved_to, move.path)
            return
        # Only an undo records several moves in one change. They can be in each other's way, so park them all first.
        parked = [(f"{PARKED}/{number}", entry) for number, entry in enumerate(moves)]
        for place, entry in sorted(parked, key=lambda pair: pair[1].moved_to, reverse=True):
            self._try_or_leave(entry.moved_to, self.view.move, entry.moved_to, place)
        others = sorted((each for each in entries if not each.entry.moved_to), key=lambda each: each.entry.path)
        added = self._removable([stored for stored in reversed(others) if _was_added(stored.entry)], others)
        for stored in (*added, *(stored for stored in others if not _was_added(stored.entry))):
            if self.wants(stored.entry.path):
                self._try_or_leave(stored.entry.path, self._take_back_entry, stored)
        for place, entry in sorted(parked, key=lambda pair: pair[1].path):
            self._try_or_leave(entry.moved_to, self._move_back, place, entry.moved_to, entry.path)
            if self.view.get(place):
                self.view.move(place, entry.moved_to)

    def _removable(self, added: list[StoredEntry], entries: list[StoredEntry]) -> list[StoredEntry]:
        """Return the added entries that may be removed.

        A program moves a file by deleting it and adding another. The added file stays if the deleted one cannot come
        back, since it would otherwise be lost.
        """
        new = {stored.entry.new for stored in added}
        blocked = {}
        for stored in entries:
            before = stored.entry.before
            if before and before.digest and before.digest in new and not stored.entry.after:
                with suppress(OSError):
                    now = self.view.get(stored.entry.path)
                    if now and not self._compare.same(now, versions.before(self._history, stored)):
                        blocked[before.digest] = stored.entry.path
        for entry in (stored.entry for stored in added):
            if entry.new in blocked and self.wants(entry.path):
                self.left[entry.path] = f"it was moved from {blocked[entry.new]}, where something else is now"
        return [stored for stored in added if stored.entry.new not in blocked]

    def _try_or_leave(self, path: str, work: Callable[..., None], *arguments: object) -> None:
        """Call `work`. If it raises `OSError`, leave the path as it is and record why."""
        try:
            work(*arguments)
        except OSError as error:
            self.left[path] = f"it cannot be looked at ({error.strerror})"

    def _take_back_entry(self, stored: StoredEntry) -> None:
        """Plan to restore an entry's old version, or to merge it with later edits, or record why the path stays."""
        path = stored.entry.path
        current = self.view.get(path)
        if stored.entry.appended:
            self._take_back_append(stored.entry, current)
            return
        before = self.sources.before(stored)
        after = versions.after(self._history, stored)
        if before and after and current:
            before = _with_later_rights(before, after, current)
        if self._compare.is_as_left(current, after):
            self.sources.note(current, after.state.digest if after else b"")
            if self._plan_version(path, before):
                self.returning.append(stored)
                place = self.sources.place_of(before) if before else ""
                if place and self._files.grant_for(place) == self._files.grant_for(path):
                    self.view.reuse(place, path)
        elif not current and not before and (place := self._others.moved_since(path, stored.change)):
            self.left[path] = f"a later change has moved it to {place}"
        elif self._compare.same(current, before):
            if path not in self._persons_file_kept_out:
                self.left.pop(path, None)
            if current and before and not have_same_rights(current, before):
                if after or path in self._not_emptied:
                    self._plan_version(path, before)
                else:
                    self.left[path] = "it has been made again since, with another mode or other attributes"
        elif before and current and current.by_model and current.state.kind == "file" and current.content() is None:
            self.left[path] = f"an older version is back, but not the last one, since {NOT_KEPT}"
            self._plan_version(path, before)
        elif current and after and before and (merged := self._merge(current, after, before)) is not None:
            state = replace(before.state, size=len(merged), mtime=time.time_ns(), ctime=0, links=1, digest=b"")
            if self._plan_version(path, Version(state, lambda: merged, before.by_model, is_mixed=True)):
                self.merged.add(path)
        else:
            self.left[path] = CHANGED_SINCE

    def _plan_version(self, path: str, version: Version | None) -> bool:
        """Plan the version for the path, or its removal for None. If that cannot be done, return False."""
        current = self.view.get(path)
        stays_a_folder = bool(current and version and is_folder(current.state) and is_folder(version.state))
        if current and is_folder(current.state) and not stays_a_folder and self.view.children(path):
            if version:
                self.left[path] = "a folder with other things in it is in the way"
                if not version.by_model:
                    self._persons_file_kept_out.add(path)
            # A folder that holds only the person's files stays unreported.
            elif any(child in self.left for child in self.view.children(path)):
                self.left[path] = "something in it stays"
            self._not_emptied.add(path)
            return False
        why = ""
        if (current or version) and not stays_a_folder:
            why = self._why_not_replaceable(path)
        if version and not why:
            why = self._why_not_placeable(path, version)
        if why:
            self.left[path] = why
            return False
        self.view.set(path, version)
        return True

    def _why_not_replaceable(self, path: str) -> str:
        """Return why nothing at the path can be replaced or created, or ""."""
        current = self.view.get(path)
        if current and current.place and current.state.kind == "file" and is_in_use(current.place):
            return "a process has it open for writing"
        folder = self.view.get(os.path.dirname(path))
        if folder and folder.place and folder.state.is_foreign and not _may_write(folder.place):
            return "its folder belongs to another user"
        return ""

    def _why_not_placeable(self, path: str, version: Version) -> str:
        """Return why the version cannot be put at the path, or "". If it can, plan any missing folders above it too."""
        grant = self._files.grant_for(path)
        if not grant or not grant.write:
            return "it is outside the write grants"
        if version.state.kind == "other" and not version.place and version.state.target not in disk.SPECIAL_FILES:
            return "it was a special file"
        # Otherwise the model could plant its own content at a guarded path by getting the person to undo a change.
        if version.by_model and (why := self._why_guarded(path, version)):
            return why
        if path == grant.path:
            return ""
        folder, name = os.path.split(path)
        if name in MARKERS and has_markers(lambda other: other == name or bool(self.view.get(join(folder, other)))):
            return f"that would make its folder a git directory ({GIT_DIRECTORY})"
        parent = self.view.get(folder)
        if parent:
            return "" if is_folder(parent.state) else "a link or a file is where its folder was"
        made = self._others.last_folder_at(folder) or unknown_folder()
        why = self._why_not_replaceable(folder) or self._why_not_placeable(folder, made)
        if not why:
            self.view.set(folder, made)
        return why

    def _why_guarded(self, path: str, version: Version) -> str:
        if found := self._files.denial_for(path, "write", version.state.kind != "file"):
            return f"the model wrote that version, and the path is guarded ({found[1]})"
        if version.state.kind == "link" and self._files.waypoint_at(path):
            return "a link there would redirect a guarded path"
        return ""

    def _merge(self, current: Version, after: Version, before: Version) -> bytes | None:
        """Apply to `before` the edits that the person has made to `after`. Return None unless they merge cleanly."""
        contents = [version.small_content() for version in (current, after, before)]
        paths = [join(self.scratch, name) for name in ("current", "after", "before")]
        for path, content in zip(paths, contents, strict=True):
            if content is None or not self._git:
                return None
            Path(path).write_bytes(content)
        argv = [self._git, "merge-file", "--stdout", "--quiet", *paths]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, cwd="/", env={})
        return None if done.returncode else done.stdout

    def _take_back_append(self, entry: Entry, current: Version | None) -> None:
        """Plan to remove what was appended to a large file, and to keep what has been appended since.

        Nothing is copied yet.
        """
        assert entry.before and entry.after
        start, end = entry.before.size, entry.after.size
        if not current or current.state.kind != "file":
            self.left[entry.path] = CHANGED_SINCE
            return
        first = current.pieces or Piece(0, current.state.size)
        if current.state.size == start and current.state.mtime == entry.before.mtime:
            return  # the append never reached the disk, or has been taken back
        added = current.read(start, end) if end <= first.end else b""
        if added is None or digests.of_bytes(added) != entry.new:
            self.left[entry.path] = NOT_KEPT if added is None else CHANGED_SINCE
            return
        later = Piece(end, first.end, first.next) if end < first.end else first.next
        mtime = time.time_ns() if later else entry.before.mtime
        size = current.state.size - (end - start)
        state = replace(current.state, size=size, mtime=mtime, ctime=0, links=1, digest=b"")
        state = replace(state, attributes=current.attributes())
        self._plan_version(entry.path, Version(state, current.content, is_mixed=True, pieces=Piece(0, start, later)))

    def _move_back(self, place: str, source: str, target: str) -> None:
        """Plan to move `source` back to `target`, with the person's edits. In the view, `source` now lies at `place`.

        A guarded path stays where the person put it, so a folder that holds one is moved entry by entry.
        """
        version = self.view.get(place)
        wanted = self.wants(source) or self.wants(target)
        if not wanted and source not in self._above_only and target not in self._above_only:
            return
        if not version:
            if wanted and not self.view.get(target):
                self.left[target] = f"{source}, to which it was moved, has gone"
            return
        if found := self._files.denial_for(source, "write", version.state.kind != "file"):
            self.left[source] = f"it is guarded ({found[1]})"
            return
        at_target = self.view.get(target)
        if wanted and at_target and not (is_folder(at_target.state) and is_folder(version.state)):
            self.left[source] = f"something else is now at {target}"
            return
        if wanted and not at_target:
            if self._is_immovable(version, target):
                self.left[source] = "it or its folder belongs to another user, so it cannot be moved back"
                return
            if why := self._why_not_replaceable(target) or self._why_not_placeable(
                target, replace(version, by_model=True)
            ):
                self.left[target] = why
                return
            if not self._holds_guarded(place, source, target):
                self.view.move(place, target)
                return
            self.view.set(target, Version(replace(version.state, attributes=version.attributes()), lambda: None))
        for child in self.view.children(place):
            name = below(child, place)
            self._try_or_leave(join(source, name), self._move_back, child, join(source, name), join(target, name))
        if wanted and not self.view.children(place):
            self.view.set(place, None)

    def _is_immovable(self, version: Version, target: str) -> bool:
        """Return whether permissions forbid the move. To move into another folder, a folder must itself be writable."""
        if not version.place:
            return False
        above = os.path.dirname(version.place)
        changes_folder = is_folder(version.state) and self.view.node(os.path.dirname(target)).origin != above
        needed = [above, version.place] if changes_folder else [above]
        return version.place in self.immovable or not all(map(_may_write, needed))

    def _holds_guarded(self, place: str, source: str, target: str) -> bool:
        """Return whether the tree holds a path that is guarded at either end of the move, or that cannot be moved.

        A folder that cannot be looked into is assumed to hold one.
        """
        try:
            for path, version in self.view.walk(place):
                if version.place in self.immovable:
                    return True
                if version.state.kind == "link" or self._files.needs_own_decision(disk.name_of(path)):
                    rest = below(path, place)
                    if self._files.denial_for(join(source, rest), "write", version.state.kind != "file"):
                        return True
                    if self._why_guarded(join(target, rest), version):
                        return True
        except PermissionError:
            return True
        return False

    def changes(self) -> Difference:
        difference = Difference(self.view, self._history, self._compare)
        self.left |= difference.left
        return difference


def _with_later_rights(before: Version, after: Version, current: Version) -> Version:
    """Return `before` with any mode or attribute that the person has set since the change."""
    if not before.state.kind == after.state.kind == current.state.kind:
        return before
    state = before.state
    if current.state.mode != after.state.mode:
        state = replace(state, mode=current.state.mode)
    if state.attributes is None or after.state.attributes is None:
        state = replace(state, attributes=current.attributes())
    elif (now := current.attributes()) not in (None, after.state.attributes):
        later, left = dict(now or ()), dict(after.state.attributes)
        names = (name for name in later.keys() | left.keys() if later.get(name) != left.get(name))
        merged = dict(state.attributes) | {name: later.get(name) for name in names}
        state = replace(
            state, attributes=tuple(sorted((name, value) for name, value in merged.items() if value is not None))
        )
    return replace(before, state=state)


def _may_write(folder: str) -> bool:
    with disk.Opened(folder, os.O_PATH) as fd:
        return os.fstat(fd).st_uid == os.geteuid() or os.access(f"/proc/self/fd/{fd}", os.W_OK)


def _was_added(entry: Entry) -> bool:
    return not entry.before or (is_folder(entry.after) and not is_folder(entry.before))
