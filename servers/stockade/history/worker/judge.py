"""Judging what a program really did in its layer, by the policy and against what is on the disk now.

Throughout, `path` is a path in a grant and `on_disk` its status. `place` is the same path in the layer's upper folder,
and `in_layer` its status.
"""

import filecmp
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property

from msgspec.structs import replace

from stockade.guards.facts import GIT_DIRECTORY
from stockade.guards.git_directories import (
    MARKERS,
    is_head,
    is_listing_of_git_directory,
    names_head,
    read_small,
    would_complete,
)
from stockade.guards.worker import links
from stockade.guards.worker.tree import MAX_DEPTH
from stockade.history.steps import Layer
from stockade.history.worker import disk
from stockade.history.worker.entries import Entry, State, is_folder, state_from
from stockade.history.worker.in_use import COMPANIONS, has_writer_in, present_with_companions
from stockade.history.worker.layer import is_whiteout, remove_overlay_marks
from stockade_policy.files import Files, decide_path
from stockade_policy.paths import below, join, upwards, within
from stockade_sandbox.layers import OPAQUE

MAX_PATH_LENGTH = 3500  # a path must still fit in a system call once it lies in a holder or in the history
_READ_ONLY = "it is read-only"
_SET_ID = stat.S_ISUID | stat.S_ISGID
_MARKERS = {name.lower() for name in MARKERS}


class Judge:
    """Removes from a layer all that may not land, and lists the rest in `entries`."""

    def __init__(self, rules: Callable[[], Files], layer: Layer, *, by_content: bool = False) -> None:
        """With `by_content`, ignore a file that was rewritten with the same content, as by a hook that sets unstaged
        edits aside.
        """
        self._by_content = by_content
        self._rules = rules
        self._started = layer.started
        self._hidden = set(layer.hidden)
        self._arrived = layer.arrived
        self._edited = layer.edited
        self._not_copied = layer.not_copied
        self._folder_obstacle = cache(_folder_obstacle)
        self._has_deletions = False
        self._refused = set(layer.displaced)  # the size and mtime of each file that does not land
        self._maybe_deleted_meanwhile: list[tuple[Entry, str]] = []
        self.entries: list[Entry] = []
        self.rewritten: list[str] = []  # files that were written again as they are, and so do not land
        self.dropped: dict[str, str] = {}  # the paths whose change does not land, each with the reason
        self.conflicts: list[str] = []  # someone else has changed these meanwhile
        self.in_use: list[str] = []  # another process has these open for writing, or a file of their database

    @cached_property
    def _files(self) -> Files:
        """The rules, which are built only if the program wrote something."""
        return self._rules()

    @cached_property
    def _mount_points(self) -> set[str]:
        return disk.mount_points()

    def judge(self, root: str, upper: str) -> None:
        self._judge_folder(root, upper, os.lstat(root), self._make_accessible(upper), opaque=False, depth=1)
        # A file that the program edited while someone else deleted it must not come back. A file that the program
        # renamed looks the same, but a rename also deletes the old name.
        if not self._has_deletions:
            for entry, place in self._maybe_deleted_meanwhile:
                self.entries.remove(entry)
                self.conflicts.append(entry.path)
                disk.remove(place)
        self._maybe_deleted_meanwhile = []
        self._drop_exposing_links(root, upper)
        if self._refused:
            self._keep_sources_of_refused_moves()

    def _drop_exposing_links(self, root: str, upper: str) -> None:
        """Drop new links that would expose a guarded path. Whatever such a link was to replace is still deleted."""
        while any(entry.after and entry.after.kind == "link" for entry in self.entries):
            if not (exposing := links.exposing(self._files, planned_links(self.entries))):
                return
            for entry in self.entries:
                if entry.path in exposing:
                    self._drop(entry.path, join(upper, below(entry.path, root)), links.RULE)
                    entry.after = None
            self.entries = [entry for entry in self.entries if entry.before or entry.after]

    def _must_stay(self, path: str, on_disk: os.stat_result | None) -> bool:
        """Return whether a file must not be replaced or deleted, and record why.

        It must stay if it is being written. A database and its companions all stay if one of them is being written, or
        has been changed meanwhile.
        """
        if not (stat.S_ISREG(on_disk.st_mode) if on_disk else path.endswith(COMPANIONS)):
            return False
        name = disk.name_of(path)
        with suppress(FileNotFoundError, NotADirectoryError), disk.parent_of(path) as folder:
            group = present_with_companions(folder, name)
            if any(has_writer_in(folder, each) for each in group):
                self.in_use.append(path)
                return True
            if any(self._changed_meanwhile(os.lstat(other, dir_fd=folder)) for other in group if other != name):
                self.conflicts.append(path)
                return True
        return False

    def _rule_against(self, path: str, mode: int) -> str:
        """Return the rule that forbids writing an entry of this kind at the path, or ""."""
        decision = decide_path(self._files, path, "write", is_dir=not stat.S_ISREG(mode))
        if decision.denied:
            return decision.rule
        if stat.S_ISLNK(mode):  # a link on the way to a guarded path would redirect that path
            return self._files.waypoint_at(path) or ""
        return ""

    def _make_accessible(self, place: str) -> os.stat_result:
        """Give ourselves full access to a folder in the layer. Return its status from before that."""
        status = os.lstat(place)
        if status.st_mode & 0o700 != 0o700:
            os.chmod(place, stat.S_IMODE(status.st_mode) | 0o700)
        return status

    def _drop(self, path: str, place: str, why: str) -> None:
        self.dropped[path] = why
        self._refuse(place)

    def _refuse(self, place: str) -> None:
        """Remove an entry from the layer, and remember the size and mtime of its files.

        A move preserves both, so they identify the file that a refused one may have been moved from.
        """
        with suppress(OSError):
            state = disk.state_of(place)
            inner = (each for _, each in disk.walk(place)) if is_folder(state) else ()
            self._refused.update((each.size, each.mtime) for each in (state, *inner) if each and each.kind == "file")
        disk.remove(place)

    def _keep_sources_of_refused_moves(self) -> None:
        """Keep a file that seems to have been moved to a place where it cannot land, since it would be lost."""
        deleted = [entry for entry in self.entries if not entry.after]
        sources = {
            entry.path for entry in deleted if entry.before and (entry.before.size, entry.before.mtime) in self._refused
        }
        replaced_folders = {
            entry.path
            for entry in self.entries
            if is_folder(entry.before) and entry.after and not is_folder(entry.after)
        }
        sources = {path for path in sources if replaced_folders.isdisjoint(upwards(path))}
        staying = {above for path in sources for above in upwards(path)}
        self.entries = [entry for entry in self.entries if entry.after or entry.path not in staying]
        self.dropped |= dict.fromkeys(sources, "it was moved to a place where it could not land")

    def _changed_meanwhile(self, status: os.stat_result) -> bool:
        return status.st_ctime_ns > self._started

    def _judge_folder(
        self, path: str, place: str, on_disk: os.stat_result, in_layer: os.stat_result, *, opaque: bool, depth: int
    ) -> None:
        """Judge a folder that is both on the disk and in the layer.

        Below an opaque folder, whatever the layer lacks was deleted.
        """
        mode_differs = (in_layer.st_mode ^ on_disk.st_mode) & 0o777
        if mode_differs and not self._changed_meanwhile(on_disk) and not self._rule_against(path, on_disk.st_mode):
            before = state_from(on_disk)
            self.entries.append(
                Entry(path, before, replace(before, mode=before.mode & ~0o777 | in_layer.st_mode & 0o777))
            )
        opaque = opaque or OPAQUE in os.listxattr(place)
        names = os.listdir(place)
        with disk.Opened(path, disk.LIST) as folder:
            statuses = {name: status for name in names if (status := _lstat(folder, name))}
            if opaque:
                for name in set(os.listdir(folder)) - set(names):
                    self._delete(join(path, name), _lstat(folder, name), depth)
        arriving = [name for name in names if name not in statuses]
        # New entries must not turn a folder into a git directory, whose configuration can make git run programs.
        completes_git_directory = would_complete(path, arriving)
        for name in names:
            if completes_git_directory and name in arriving and name.lower() in _MARKERS:
                self._drop(join(path, name), join(place, name), GIT_DIRECTORY)
            else:
                self._judge_entry(
                    join(path, name), join(place, name), statuses.get(name), parent=on_disk, opaque=opaque, depth=depth
                )

    def _judge_entry(
        self, path: str, place: str, on_disk: os.stat_result | None, *, parent: os.stat_result, opaque: bool, depth: int
    ) -> None:
        in_layer = os.lstat(place)
        if is_whiteout(in_layer):
            os.unlink(place)
            if path in self._hidden:  # the whiteout only hides the path
                return
            is_deleted = self._delete(path, on_disk, depth)
            if not is_deleted and self._holds_hidden(path):
                self.dropped[path] = "the folder holds something that must stay"
            return
        if on_disk and stat.S_ISDIR(in_layer.st_mode) and (stat.S_ISDIR(on_disk.st_mode) or path in self._hidden):
            self._make_accessible(place)
            if path in self._hidden:  # do not compare it with the disk: the reply must not even name what is hidden
                if os.listdir(place):
                    self._drop(path, place, self._rule_against(path, in_layer.st_mode) or "it cannot be checked")
            elif depth >= MAX_DEPTH or not os.access(path, os.R_OK | os.X_OK):
                self._drop(path, place, "it cannot be checked")
            else:
                self._judge_folder(path, place, on_disk, in_layer, opaque=opaque, depth=depth + 1)
            return
        if on_disk and self._was_rewritten_unchanged(path, on_disk, place, in_layer):
            self.rewritten.append(path)
            os.unlink(place)
            return
        rule = self._rule_against(path, in_layer.st_mode)
        if on_disk and not rule:
            rule = self._rule_against(path, on_disk.st_mode)
        if rule:
            self._drop(path, place, rule)
            return
        # The program opened the file for writing, but did not change it.
        if on_disk and on_disk.st_mtime_ns == in_layer.st_mtime_ns and _are_equal_files(path, on_disk, place, in_layer):
            self.rewritten.append(path)
            os.unlink(place)
            return
        if obstacle := self._folder_obstacle(os.path.dirname(path)):
            self._drop(path, place, obstacle)
            return
        if not on_disk and self._must_stay(path, None):
            self._refuse(place)
            return
        copied_up = stat.S_ISREG(in_layer.st_mode) and (
            path in self._edited or "user.overlay.origin" in os.listxattr(place)
        )
        first = len(self.entries)
        if not self._add(path, place, in_layer, depth):
            return
        added = self.entries[first:]
        del self.entries[first:]
        if on_disk and not self._delete(path, on_disk, depth):
            del self.entries[first:]
            self._refuse(place)
            if stat.S_ISDIR(on_disk.st_mode):
                self.dropped[path] = "the folder there holds something that must stay"
            return
        if on_disk:
            added[0].before = self.entries.pop().before  # merge the deletion and the addition into one entry
        elif copied_up and self._changed_meanwhile(parent):
            self._maybe_deleted_meanwhile.append((added[0], place))
        self.entries += added

    def _holds_hidden(self, folder: str) -> bool:
        return any(within(path, folder) for path in self._hidden)

    def _was_rewritten_unchanged(
        self, path: str, on_disk: os.stat_result, place: str, in_layer: os.stat_result
    ) -> bool:
        """Return whether the program only wrote the file again, with the content that it has on the disk."""
        # Never compare a hidden file: the reply would tell whether a guess at its content was right.
        if not self._by_content or path in self._hidden or decide_path(self._files, path, "read").denied:
            return False
        # Git recreates a file, and preserves only whether it is executable.
        return _are_equal_files(path, on_disk, place, in_layer, bits=stat.S_IXUSR)

    def _add(self, path: str, place: str, in_layer: os.stat_result, depth: int) -> bool:
        """Add a new entry whose path the rules allow, with all that may land below it.

        Return False if the entry is dropped.
        """
        if names_head(path) and is_head(path, _start_of(place)):
            self._drop(path, place, GIT_DIRECTORY)
            return False
        if stat.S_ISLNK(in_layer.st_mode):
            self.entries.append(Entry(path, None, state_from(in_layer, os.fsencode(os.readlink(place)))))
            return True
        if not stat.S_ISREG(in_layer.st_mode) and not stat.S_ISDIR(in_layer.st_mode):
            self._drop(path, place, "it is a pipe or a socket")
            return False
        if depth > MAX_DEPTH or len(path) > MAX_PATH_LENGTH:
            self._drop(path, place, "it lies too deep")
            return False
        state = state_from(in_layer)
        if state.kind == "folder":
            self._make_accessible(place)
            names = os.listdir(place)
            if would_complete(place, names):
                self._drop(path, place, GIT_DIRECTORY)
                return False
        elif in_layer.st_mode & _SET_ID or in_layer.st_mode & 0o600 != 0o600:
            state = replace(state, mode=state.mode & ~_SET_ID | stat.S_IRUSR)
            os.chmod(place, state.mode | stat.S_IWUSR)
        remove_overlay_marks(place)
        self.entries.append(Entry(path, None, state))
        if state.kind == "folder":
            self._add_contents(path, place, names, depth + 1)
        elif not state.mode & stat.S_IWUSR:
            os.chmod(place, state.mode)
        return True

    def _add_contents(self, path: str, place: str, names: list[str], depth: int) -> None:
        needing_decision = self._files.needing_own_decision(names)
        for name in names:
            inner = f"{place}/{name}"
            in_layer = os.lstat(inner)
            if is_whiteout(in_layer):
                os.unlink(inner)
            elif name in needing_decision and (rule := self._rule_against(f"{path}/{name}", in_layer.st_mode)):
                self._drop(f"{path}/{name}", inner, rule)
            else:
                self._add(f"{path}/{name}", inner, in_layer, depth)

    def _delete(self, path: str, on_disk: os.stat_result | None, depth: int, *, needs_decision: bool = True) -> bool:
        """Add the entries that delete a path, and return whether all of it may go. If so, the path's own entry is last.

        Without `needs_decision`, the rules are not asked, since the path shares the decision for its folder.
        """
        if not on_disk:
            return True
        self._has_deletions = True
        if path in self._hidden or path in self._files.roots:
            return False
        if obstacle := self._obstacle_at(path, on_disk):
            self.dropped[path] = obstacle
            return False
        if needs_decision and (rule := self._rule_against(path, on_disk.st_mode)):
            self.dropped[path] = rule
            return False
        if stat.S_ISDIR(on_disk.st_mode):
            # Someone has moved the folder here meanwhile.
            if self._changed_meanwhile(on_disk) and on_disk.st_mtime_ns <= self._started:
                self.conflicts.append(path)
                return False
            if not self._delete_contents(path, depth + 1):
                return False
        elif self._must_stay(path, on_disk):
            return False
        elif self._changed_meanwhile(on_disk) or (self._arrived and not self._arrived.isdisjoint(upwards(path))):
            self.conflicts.append(path)
            return False
        state: State | None = disk.state_of(path) if stat.S_ISLNK(on_disk.st_mode) else state_from(on_disk)
        self.entries.append(Entry(path, state, None))
        return True

    def _obstacle_at(self, path: str, on_disk: os.stat_result) -> str:
        """Return why an entry on the disk cannot be changed whatever the rules say, or ""."""
        if path in self._mount_points:
            return "something is mounted there"
        if path in self._not_copied:
            return "it cannot be read, so the program's copy lacked it"
        if stat.S_ISDIR(on_disk.st_mode) and self._folder_obstacle(path) == _READ_ONLY:
            return _READ_ONLY
        return self._folder_obstacle(os.path.dirname(path))

    def _delete_contents(self, path: str, depth: int) -> bool:
        try:
            with disk.Opened(path, disk.LIST) as folder:
                statuses = {name: _lstat(folder, name) for name in os.listdir(folder)}
        except PermissionError:
            self.dropped[path] = "it cannot be checked"
            return False
        if depth > MAX_DEPTH or is_listing_of_git_directory(statuses):
            self.dropped[path] = "it lies too deep" if depth > MAX_DEPTH else GIT_DIRECTORY
            return False
        needing_decision = self._files.needing_own_decision(list(statuses))
        gone = [
            self._delete(f"{path}/{name}", on_disk, depth, needs_decision=name in needing_decision)
            for name, on_disk in statuses.items()
        ]
        return all(gone)


def planned_links(entries: Iterable[Entry]) -> links.Planned:
    """Return what the entries would do, in the form that the check for exposing links takes."""
    new_links = {}
    others = {}
    for entry in entries:
        if entry.after and entry.after.kind == "link":
            new_links[entry.path] = os.fsdecode(entry.after.target)
        else:
            others[entry.path] = bool(entry.after)
    return links.Planned(new_links, others)


def _start_of(place: str) -> bytes:
    """Return the first bytes of a file that is about to land, or the target of a link."""
    status = os.lstat(place)
    if stat.S_ISLNK(status.st_mode):
        return os.fsencode(os.readlink(place))
    if stat.S_ISREG(status.st_mode) and not status.st_mode & stat.S_IRUSR:  # the file would land readable anyway
        os.chmod(place, stat.S_IMODE(status.st_mode) | stat.S_IRUSR)
    return read_small(place)


def _folder_obstacle(folder: str) -> str:
    """Return why no name in the folder can be changed, or "".

    A folder of ours that only its mode closes is no obstacle, since the landing opens it.
    """
    if os.access(folder, os.W_OK) or not (state := disk.state_of(folder)):
        return ""
    if os.lstat(folder).st_uid != os.geteuid():
        return "its folder belongs to another user"
    return _READ_ONLY if state.mode & stat.S_IWUSR else ""  # such as a Btrfs snapshot


def _lstat(folder: int, name: str) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        return os.lstat(name, dir_fd=folder)
    return None


def _are_equal_files(
    path: str, on_disk: os.stat_result, place: str, in_layer: os.stat_result, bits: int = 0o7777
) -> bool:
    """Return whether both are regular files with the same content, and with modes that agree in `bits`."""
    if not stat.S_ISREG(on_disk.st_mode) or not stat.S_ISREG(in_layer.st_mode):
        return False
    if (on_disk.st_mode ^ in_layer.st_mode) & bits or on_disk.st_size != in_layer.st_size:
        return False
    return os.access(path, os.R_OK) and os.access(place, os.R_OK) and filecmp.cmp(path, place, shallow=False)
