"""Working out how to take changes to files back, without taking back anything that the person has done since."""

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
from stockade.history.undo.worker.view import PARKED, View, made_folder
from stockade.history.worker import digests, disk
from stockade.history.worker.entries import Entry, is_folder
from stockade.history.worker.in_use import is_in_use
from stockade.history.worker.stage import is_covered
from stockade.history.worker.store import History, Stored
from stockade_policy.files import Files
from stockade_policy.paths import below, join, upwards

CHANGED_SINCE = "it has been changed since"


class FilesPlan:
    """Give it changes from the newest to the oldest."""

    def __init__(self, history: History, files: Files, git: str, scratch: str, only: Sequence[str] = ()) -> None:
        self._history = history
        self._files = files
        self._git = git
        self._only = set(only)
        self._above_only = {folder for path in only for folder in upwards(path)}
        self._compare = Comparer(scratch)
        self._others = OtherChanges(history)
        self._not_emptied: set[str] = set()  # folders that the agent made, and that stay for what else is in them
        self.sources = Sources(history)
        self.scratch = scratch
        self.view = View()
        self.left: dict[str, str] = {}
        self.immovable: set[str] = set()  # places on the disk that a landing could not move
        self.merged: set[str] = set()
        self.returning: list[Stored] = []  # entries whose old version is planned, or was until an older one came

    def wants(self, path: str) -> bool:
        return not self._only or is_covered(path, self._only)

    def comes_back(self, path: str) -> bool:
        """Ask after `changes`, which finds out what is no longer kept."""
        return bool(self.view.get(path)) and path not in self.left

    def holds_only(self, folder: str, entries: list[Stored]) -> bool:
        """Whether all that is in it is as these entries left it."""
        left = {stored.entry.path: versions.after(self._history, stored) for stored in entries}
        try:
            inside = ((path, now) for path, now in self.view.walk(folder) if path != folder)
            return all(self._compare.is_as_left(now, left.get(path)) for path, now in inside)
        except PermissionError:
            return False

    def take_back(self, entries: list[Stored]) -> None:
        """What was added goes from the inside out. Then what was there comes back from the outside in."""
        self._others.covered.update(stored.change for stored in entries[:1])
        moves = [stored.entry for stored in entries if stored.entry.moved_to]
        if len(entries) == len(moves) == 1:
            self._try(moves[0].moved_to, self._move, moves[0].moved_to, moves[0].moved_to, moves[0].path)
            return
        # An undo moves several things at once, and they can be in each other's way.
        parked = [(f"{PARKED}/{number}", entry) for number, entry in enumerate(moves)]
        for place, entry in sorted(parked, key=lambda pair: pair[1].moved_to, reverse=True):
            self._try(entry.moved_to, self.view.move, entry.moved_to, place)
        others = sorted((each for each in entries if not each.entry.moved_to), key=lambda each: each.entry.path)
        added = self._removable([stored for stored in reversed(others) if _was_added(stored.entry)], others)
        for stored in (*added, *(stored for stored in others if not _was_added(stored.entry))):
            if self.wants(stored.entry.path):
                self._try(stored.entry.path, self._entry, stored)
        for place, entry in sorted(parked, key=lambda pair: pair[1].path):
            self._try(entry.moved_to, self._move, place, entry.moved_to, entry.path)
            if self.view.get(place):
                self.view.move(place, entry.moved_to)

    def _removable(self, added: list[Stored], entries: list[Stored]) -> list[Stored]:
        """A program moves a file by deleting it and adding another. That one stays if the first cannot come back."""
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

    def _try(self, path: str, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except OSError as error:
            self.left[path] = f"it cannot be looked at ({error.strerror})"

    def _entry(self, stored: Stored) -> None:
        path = stored.entry.path
        current = self.view.get(path)
        if stored.entry.appended:
            self._cut_out(stored.entry, current)
            return
        before = self.sources.before(stored)
        after = versions.after(self._history, stored)
        if before and after and current:
            before = _with_later_rights(before, after, current)
        if self._compare.is_as_left(current, after):
            self.sources.note(current, after.state.digest if after else b"")
            if self._put(path, before):
                self.returning.append(stored)
                place = self.sources.place_of(before) if before else ""
                if place and self._files.grant_for(place) == self._files.grant_for(path):
                    self.view.reuse(place, path)
        elif not current and not before and (place := self._others.moved_since(path, stored.change)):
            self.left[path] = f"a later change has moved it to {place}"
        elif self._compare.same(current, before):
            self.left.pop(path, None)
            if current and before and not have_same_rights(current, before):
                if after or path in self._not_emptied:
                    self._put(path, before)
                else:
                    self.left[path] = "it has been made again since, with another mode or other attributes"
        elif before and current and current.by_model and current.state.kind == "file" and current.content() is None:
            self.left[path] = f"an older version is back, but not the last one, since {NOT_KEPT}"
            self._put(path, before)
        elif current and after and before and (merged := self._merge(current, after, before)) is not None:
            state = replace(before.state, size=len(merged), mtime=time.time_ns(), ctime=0, links=1, digest=b"")
            if self._put(path, Version(state, lambda: merged, before.by_model, is_mixed=True)):
                self.merged.add(path)
        else:
            self.left[path] = CHANGED_SINCE

    def _put(self, path: str, version: Version | None) -> bool:
        current = self.view.get(path)
        stays_a_folder = bool(current and version and is_folder(current.state) and is_folder(version.state))
        if current and is_folder(current.state) and not stays_a_folder and self.view.children(path):
            if version:
                self.left[path] = "a folder with other things in it is in the way"
            elif any(child in self.left for child in self.view.children(path)):  # otherwise it holds the person's
                self.left[path] = "something in it stays"
            self._not_emptied.add(path)
            return False
        why = "" if stays_a_folder or not (current or version) else self._why_fixed(path)
        if why := why or (version and self._obstacle(path, version)) or "":
            self.left[path] = why
            return False
        self.view.set(path, version)
        return True

    def _why_fixed(self, path: str) -> str:
        """Why what is at the path, if anything, cannot be replaced."""
        current = self.view.get(path)
        if current and current.place and current.state.kind == "file" and is_in_use(current.place):
            return "a process has it open for writing"
        folder = self.view.get(os.path.dirname(path))
        if folder and folder.place and folder.state.is_foreign and not _may_write(folder.place):
            return "its folder belongs to another user"
        return ""

    def _obstacle(self, path: str, version: Version) -> str:
        """Why the version cannot come to lie at the path. If it can, the folders above it are planned too."""
        grant = self._files.grant_for(path)
        if not grant or not grant.write:
            return "it is outside the write grants"
        if version.state.kind == "other" and not version.place and version.state.target not in disk.SPECIAL_FILES:
            return "it was a special file"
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
        made = self._others.last_folder_at(folder) or made_folder()
        if not (why := self._why_fixed(folder) or self._obstacle(folder, made)):
            self.view.set(folder, made)
        return why

    def _why_guarded(self, path: str, version: Version) -> str:
        if found := self._files.denial_for(path, "write", version.state.kind != "file"):
            return f"the model wrote that version, and the path is guarded ({found[1]})"
        if version.state.kind == "link" and self._files.waypoint_at(path):
            return "a link there would redirect a guarded path"
        return ""

    def _merge(self, current: Version, after: Version, before: Version) -> bytes | None:
        """The person's edits to `after`, made to `before` instead. None unless that is clean."""
        contents = [version.small_content() for version in (current, after, before)]
        paths = [join(self.scratch, name) for name in ("current", "after", "before")]
        for path, content in zip(paths, contents, strict=True):
            if content is None or not self._git:
                return None
            Path(path).write_bytes(content)
        argv = [self._git, "merge-file", "--stdout", "--quiet", *paths]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, cwd="/", env={})
        return None if done.returncode else done.stdout

    def _cut_out(self, entry: Entry, current: Version | None) -> None:
        """Take out what was appended to a large file, and keep what has been appended since. Nothing is copied yet."""
        assert entry.before and entry.after
        start, end = entry.before.size, entry.after.size
        if not current or current.state.kind != "file":
            self.left[entry.path] = CHANGED_SINCE
            return
        first = current.pieces or Piece(0, current.state.size)
        if current.state.size == start and current.state.mtime == entry.before.mtime:
            return  # it never reached the disk, or has been taken back
        added = current.read(start, end) if end <= first.end else b""
        if added is None or digests.of_bytes(added) != entry.new:
            self.left[entry.path] = NOT_KEPT if added is None else CHANGED_SINCE
            return
        later = Piece(end, first.end, first.next) if end < first.end else first.next
        mtime = time.time_ns() if later else entry.before.mtime
        size = current.state.size - (end - start)
        state = replace(current.state, size=size, mtime=mtime, ctime=0, links=1, digest=b"")
        state = replace(state, attributes=current.attributes())
        self._put(entry.path, Version(state, current.content, is_mixed=True, pieces=Piece(0, start, later)))

    def _move(self, place: str, source: str, target: str) -> None:
        """Back from `source`, which lies at `place` in the view. The person's edits go along.

        A guarded path stays where they put it, so a folder that holds one goes entry by entry.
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
        there = self.view.get(target)
        if wanted and there and not (is_folder(there.state) and is_folder(version.state)):
            self.left[source] = f"something else is now at {target}"
            return
        if wanted and not there:
            if self._is_immovable(version, target):
                self.left[source] = "it or its folder belongs to another user, so it cannot be moved back"
                return
            if why := self._why_fixed(target) or self._obstacle(target, replace(version, by_model=True)):
                self.left[target] = why
                return
            if not self._holds_guarded(place, source, target):
                self.view.move(place, target)
                return
            self.view.set(target, Version(replace(version.state, attributes=version.attributes()), lambda: None))
        for child in self.view.children(place):
            name = below(child, place)
            self._try(join(source, name), self._move, child, join(source, name), join(target, name))
        if wanted and not self.view.children(place):
            self.view.set(place, None)

    def _is_immovable(self, version: Version, target: str) -> bool:
        """To go into another folder, a folder must be writable itself."""
        if not version.place:
            return False
        above = os.path.dirname(version.place)
        changes_folder = is_folder(version.state) and self.view.node(os.path.dirname(target)).origin != above
        needed = [above, version.place] if changes_folder else [above]
        return version.place in self.immovable or not all(map(_may_write, needed))

    def _holds_guarded(self, place: str, source: str, target: str) -> bool:
        """At either end. A folder that cannot be looked into might. What cannot be moved counts too."""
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
    """A mode or an attribute that the person has set since stays."""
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
