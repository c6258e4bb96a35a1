"""Working out how to take changes to files back, without taking back anything that the person has done since."""

import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from stockade.guards.facts import GIT_DIRECTORY
from stockade.guards.git_directories import MARKERS, has_markers
from stockade.history.undo.worker.view import Content, Version, View, on_disk, same_content
from stockade.history.worker import disk
from stockade.history.worker.entries import Entry, State, in_order, is_folder
from stockade.history.worker.store import PERSONS, History, Stored
from stockade_policy.files import Files
from stockade_policy.paths import below, join, within_any

CHANGED_SINCE = "it has been changed since"
NOT_KEPT = "the history no longer keeps it"


class FilesPlan:
    """Give it changes from the newest to the oldest."""

    def __init__(self, history: History, files: Files, git: str, scratch: str, only: Sequence[str] = ()) -> None:
        self._history = history
        self._files = files
        self._git = git
        self._scratch = self.scratch = scratch
        self._only = only
        self.view = View()
        self.left: dict[str, str] = {}
        self.merged: set[str] = set()
        self.lacks_content = False  # once `changes` has met a version that is no longer kept

    def wants(self, path: str) -> bool:
        return not self._only or within_any(path, self._only)

    def comes_back(self, path: str) -> bool:
        """Ask after `changes`, which finds out what is no longer kept."""
        return bool(self.view.planned.get(path)) and path not in self.left

    def holds_only(self, folder: str, entries: list[Stored]) -> bool:
        """Whether all that is in it is as these entries left it."""
        recorded = {stored.entry.path: stored for stored in entries}
        waiting = self.view.children(folder)
        for path in waiting:
            current = self.view.get(path)
            stored = recorded.get(path)
            if not stored or not stored.entry.after:
                return False
            if not same_content(current, Version(stored.entry.after, partial(self._history.new_content, stored))):
                return False
            if is_folder(stored.entry.after):
                waiting += self.view.children(path)
        return True

    def take_back(self, entries: list[Stored], *, by_git: bool) -> None:
        """What was added goes from the inside out. Then what was there comes back from the outside in."""
        entries = sorted(entries, key=lambda stored: stored.entry.path)
        for stored in reversed(entries):
            if _was_added(stored.entry):
                self._entry(stored, by_git)
        for stored in entries:
            if stored.entry.moved_to:
                self._move(stored.entry.moved_to, stored.entry.path)
            elif not _was_added(stored.entry):
                self._entry(stored, by_git)

    def _entry(self, stored: Stored, by_git: bool) -> None:
        entry = stored.entry
        path = entry.path
        if not self.wants(path):
            return
        current = self.view.get(path)
        if entry.appended:
            self._cut_out(stored, current)
            return
        by_model = stored.worth != PERSONS and not by_git
        old = self._history.old_state(stored)
        before = Version(old, lambda: self._history.old_content(stored), by_model) if old else None
        after = Version(entry.after, lambda: self._history.new_content(stored)) if entry.after else None
        if before and after and current and current.state.mode != after.state.mode:  # the person's mode stays
            before = replace(before, state=replace(before.state, mode=current.state.mode))
        if same_content(current, after):
            self._put(path, before)
        elif same_content(current, before):
            self.left.pop(path, None)
        elif current and after and before and (merged := self._merge(current, after, before)) is not None:
            state = State("file", before.state.mode, len(merged), time.time_ns())
            self._put(path, Version(state, lambda: merged, by_model))
            self.merged.add(path)
        else:
            self.left[path] = CHANGED_SINCE

    def _put(self, path: str, version: Version | None) -> bool:
        current = self.view.get(path)
        if current and is_folder(current.state) and not (version and is_folder(version.state)):
            if self.view.children(path):  # what stays in it is named by itself, or is the person's
                if version:
                    self.left[path] = "a folder with other things in it is in the way"
                return False
        elif version and (why := self._obstacle(path, version)):
            self.left[path] = why
            return False
        self.view.set(path, version)
        return True

    def _obstacle(self, path: str, version: Version) -> str:
        """Why the version cannot come to lie at the path. If it can, the folders above it are planned too."""
        grant = self._files.grant_for(path)
        if not grant or not grant.write:
            return "it is outside the write grants"
        if version.state.kind == "other":
            return "it was a pipe or a socket"
        if version.by_model:
            if found := self._files.denial_for(path, "write", version.state.kind != "file"):
                return f"the model wrote that version, and the path is guarded ({found[1]})"
            if version.state.kind == "link" and self._files.waypoint_at(path):
                return "a link there would redirect a guarded path"
        if path == grant.path:
            return ""
        folder, name = os.path.split(path)
        if name in MARKERS and has_markers(lambda other: other == name or bool(self.view.get(join(folder, other)))):
            return f"that would make its folder a git directory ({GIT_DIRECTORY})"
        parent = self.view.get(folder)
        if parent:
            return "" if is_folder(parent.state) else "a link or a file is where its folder was"
        made = Version(State("folder", 0o755), lambda: None)
        if not (why := self._obstacle(folder, made)):
            self.view.set(folder, made)
        return why

    def _merge(self, current: Version, after: Version, before: Version) -> bytes | None:
        """The person's edits to `after`, made to `before` instead. None unless that is clean."""
        contents = [version.small_content() for version in (current, after, before)]
        paths = [join(self._scratch, name) for name in ("current", "after", "before")]
        for path, content in zip(paths, contents, strict=True):
            if content is None or not self._git:
                return None
            Path(path).write_bytes(content)
        argv = [self._git, "merge-file", "--stdout", "--quiet", *paths]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, cwd="/", env={})
        return None if done.returncode else done.stdout

    def _cut_out(self, stored: Stored, current: Version | None) -> None:
        """Take out what was appended to a large file, and keep what has been appended since."""
        entry = stored.entry
        assert entry.before and entry.after
        added = self._history.new_content(stored)
        source = current.content() if current and current.state.kind == "file" else None
        if not current or source is None or (added is None and current.state != entry.after):
            self.left[entry.path] = CHANGED_SINCE
            return
        fd, cut = tempfile.mkstemp(dir=self._scratch)
        os.close(fd)
        os.unlink(cut)
        disk.make(cut, replace(current.state, mode=0o600), source)
        with open(cut, "r+b") as file:
            file.seek(entry.before.size)
            found = file.read(entry.after.size - entry.before.size)
            if added not in (None, found):
                self.left[entry.path] = CHANGED_SINCE
                return
            later = file.read()
            file.seek(entry.before.size)
            file.write(later)
            size = file.truncate()
        mtime = time.time_ns() if later else entry.before.mtime
        os.utime(cut, ns=(mtime, mtime))
        os.chmod(cut, current.state.mode | 0o400)
        self._put(entry.path, Version(State("file", current.state.mode, size, mtime), lambda: cut))

    def _move(self, source: str, target: str) -> None:
        """Back, entry by entry. The person's edits go along, and a guarded path stays where they put it."""
        version = self.view.get(source)
        wanted = self.wants(source) or self.wants(target)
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
        if wanted and not there and not self._put(target, replace(version, by_model=True)):
            return
        for child in self.view.children(source) if is_folder(version.state) else ():
            self._move(child, join(target, below(child, source)))
        if wanted:
            self._put(source, None)

    def changes(self) -> list[tuple[Entry, Content]]:
        """What differs from the disk, each with its new content."""
        found = []
        for path, version in self.view.planned.items():
            current = on_disk(path)
            alike = same_content(current, version)
            if alike and (not current or not version or current.state.mode == version.state.mode):
                continue
            content = None
            if version and version.state.kind == "file":
                content = path if alike else version.content()
                if content is None:
                    self.left[path] = NOT_KEPT
                    self.lacks_content = True
                    continue
            entry = Entry(path, current.state if current else None, version.state if version else None)
            if entry.after and isinstance(content, bytes) and not self._history.knows_only_by_time(path, entry.after):
                entry.after = replace(entry.after, mtime=time.time_ns())  # so that a build tool sees the change
            found.append((entry, content))
        return self._without_orphans(found)

    def _without_orphans(self, found: list[tuple[Entry, Content]]) -> list[tuple[Entry, Content]]:
        """A folder stays whole if the file that was to replace it is no longer kept."""
        staying = [path for path, why in self.left.items() if why == NOT_KEPT and is_folder(disk.state_of(path))]
        contents = {entry.path: content for entry, content in found}
        entries = in_order(entry for entry, _ in found if not within_any(entry.path, staying))
        return [(entry, contents[entry.path]) for entry in entries]


def _was_added(entry: Entry) -> bool:
    return not entry.before or (is_folder(entry.after) and not is_folder(entry.before))
