"""What a program really did to its layer, judged by the policy and set against what is on the disk now."""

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

MAX_LENGTH = 3500  # of a path, which must still fit once it lies in a holder or in the history
_READ_ONLY = "it is read-only"
_SET_ID = stat.S_ISUID | stat.S_ISGID
_MARKERS = {name.lower() for name in MARKERS}


class Judge:
    """Leaves in the layer only what may land."""

    def __init__(self, rules: Callable[[], Files], layer: Layer, *, by_content: bool = False) -> None:
        """`by_content` overlooks a file that was only written again, as by a hook that sets unstaged edits aside."""
        self._by_content = by_content
        self._rules = rules
        self._started = layer.started
        self._hidden = set(layer.hidden)
        self._arrived = layer.arrived
        self._edited = layer.edited
        self._not_copied = layer.not_copied
        self._folder_obstacle = cache(_folder_obstacle)
        self._deletes = False
        self._refused = set(layer.displaced)  # the size and time of each file that does not land
        self._maybe_deleted_meanwhile: list[tuple[Entry, str]] = []
        self.entries: list[Entry] = []
        self.dropped: dict[str, str] = {}  # a path, and why
        self.conflicts: list[str] = []  # someone else has changed these meanwhile
        self.in_use: list[str] = []  # another process has these open for writing, or a file of their database

    @cached_property
    def _files(self) -> Files:
        """A program that wrote nothing is spared their making."""
        return self._rules()

    @cached_property
    def _mount_points(self) -> set[str]:
        return disk.mount_points()

    def judge(self, root: str, upper: str) -> None:
        self._shared_folder(root, upper, os.lstat(root), self._open(upper), opaque=False, depth=1)
        # A renamed file looks just like one that was changed here and deleted there, but it leaves a whiteout.
        if not self._deletes:
            for entry, place in self._maybe_deleted_meanwhile:
                self.entries.remove(entry)
                self.conflicts.append(entry.path)
                disk.remove(place)
        self._maybe_deleted_meanwhile = []
        self._drop_exposing_links(root, upper)
        if self._refused:
            self._keep_sources_of_refused_moves()

    def _drop_exposing_links(self, root: str, upper: str) -> None:
        """What such a link was to replace is still deleted."""
        while any(entry.after and entry.after.kind == "link" for entry in self.entries):
            if not (exposing := links.exposing(self._files, planned_by(self.entries))):
                return
            for entry in self.entries:
                if entry.path in exposing:
                    self._drop(entry.path, join(upper, below(entry.path, root)), links.RULE)
                    entry.after = None
            self.entries = [entry for entry in self.entries if entry.before or entry.after]

    def _must_stay(self, path: str, host: os.stat_result | None) -> bool:
        """For a file that is to be replaced or deleted. A database stays together with its companions."""
        if not (stat.S_ISREG(host.st_mode) if host else path.endswith(COMPANIONS)):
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
        decision = decide_path(self._files, path, "write", is_dir=not stat.S_ISREG(mode))
        if decision.denied:
            return decision.rule
        return (stat.S_ISLNK(mode) and self._files.waypoint_at(path)) or ""

    def _open(self, place: str) -> os.stat_result:
        status = os.lstat(place)
        if status.st_mode & 0o700 != 0o700:
            os.chmod(place, stat.S_IMODE(status.st_mode) | 0o700)
        return status

    def _drop(self, path: str, place: str, why: str) -> None:
        self.dropped[path] = why
        self._refuse(place)

    def _refuse(self, place: str) -> None:
        """A file keeps its size and time when it is moved, which tells where this one may have come from."""
        with suppress(OSError):
            state = disk.state_of(place)
            inner = (each for _, each in disk.below_folder(place)) if is_folder(state) else ()
            self._refused.update((each.size, each.mtime) for each in (state, *inner) if each and each.kind == "file")
        disk.remove(place)

    def _keep_sources_of_refused_moves(self) -> None:
        deleted = [entry for entry in self.entries if not entry.after]
        sources = {e.path for e in deleted if e.before and (e.before.size, e.before.mtime) in self._refused}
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

    def _shared_folder(
        self, path: str, place: str, host: os.stat_result, own: os.stat_result, *, opaque: bool, depth: int
    ) -> None:
        """One that is on the disk and in the layer. Below an opaque one, whatever the layer lacks was deleted."""
        mode_differs = (own.st_mode ^ host.st_mode) & 0o777
        if mode_differs and not self._changed_meanwhile(host) and not self._rule_against(path, host.st_mode):
            before = state_from(host)
            self.entries.append(Entry(path, before, replace(before, mode=before.mode & ~0o777 | own.st_mode & 0o777)))
        opaque = opaque or OPAQUE in os.listxattr(place)
        names = os.listdir(place)
        with disk.Opened(path, disk.LIST) as folder:
            on_disk = {name: status for name in names if (status := _lstat(folder, name))}
            if opaque:
                for name in set(os.listdir(folder)) - set(names):
                    self._delete(join(path, name), _lstat(folder, name), depth)
        arriving = [name for name in names if name not in on_disk]
        completes = would_complete(path, arriving)
        for name in names:
            if completes and name in arriving and name.lower() in _MARKERS:
                self._drop(join(path, name), join(place, name), GIT_DIRECTORY)
            else:
                self._entry(join(path, name), join(place, name), on_disk.get(name), host, opaque, depth)

    def _entry(
        self, path: str, place: str, host: os.stat_result | None, parent: os.stat_result, opaque: bool, depth: int
    ) -> None:
        own = os.lstat(place)
        if is_whiteout(own):
            os.unlink(place)
            if path not in self._hidden and not self._delete(path, host, depth) and self._holds_hidden(path):
                self.dropped[path] = "the folder holds something that must stay"
            return
        if host and stat.S_ISDIR(own.st_mode) and (stat.S_ISDIR(host.st_mode) or path in self._hidden):
            self._open(place)
            if path in self._hidden:  # what is in it on the disk must not even be named
                if os.listdir(place):
                    self._drop(path, place, self._rule_against(path, own.st_mode) or "it cannot be checked")
            elif depth >= MAX_DEPTH or not os.access(path, os.R_OK | os.X_OK):
                self._drop(path, place, "it cannot be checked")
            else:
                self._shared_folder(path, place, host, own, opaque=opaque, depth=depth + 1)
            return
        if host and self._was_put_back(path, host, place, own):
            os.unlink(place)
            return
        if rule := self._rule_against(path, own.st_mode) or (host and self._rule_against(path, host.st_mode)):
            self._drop(path, place, rule)
            return
        if host and host.st_mtime_ns == own.st_mtime_ns and _is_alike(path, host, place, own):  # it was only opened
            os.unlink(place)
            return
        if obstacle := self._folder_obstacle(os.path.dirname(path)):
            self._drop(path, place, obstacle)
            return
        if not host and self._must_stay(path, None):
            self._refuse(place)
            return
        copied_up = stat.S_ISREG(own.st_mode) and (path in self._edited or "user.overlay.origin" in os.listxattr(place))
        first = len(self.entries)
        if not self._add(path, place, own, depth):
            return
        added = self.entries[first:]
        del self.entries[first:]
        if host and not self._delete(path, host, depth):
            del self.entries[first:]
            self._refuse(place)
            if stat.S_ISDIR(host.st_mode):
                self.dropped[path] = "the folder there holds something that must stay"
            return
        if host:
            added[0].before = self.entries.pop().before
        elif copied_up and self._changed_meanwhile(parent):
            self._maybe_deleted_meanwhile.append((added[0], place))
        self.entries += added

    def _holds_hidden(self, folder: str) -> bool:
        return any(within(path, folder) for path in self._hidden)

    def _was_put_back(self, path: str, host: os.stat_result, place: str, own: os.stat_result) -> bool:
        # Never for a hidden file: the reply would tell whether a guess at it was right.
        if not self._by_content or path in self._hidden or decide_path(self._files, path, "read").denied:
            return False
        # Git makes a file anew, and keeps only whether it is executable.
        return _is_alike(path, host, place, own, bits=stat.S_IXUSR)

    def _add(self, path: str, place: str, own: os.stat_result, depth: int) -> bool:
        """A new entry that its own name allows, with all that may land below it."""
        if names_head(path) and is_head(path, _start_of(place)):
            self._drop(path, place, GIT_DIRECTORY)
            return False
        if stat.S_ISLNK(own.st_mode):
            self.entries.append(Entry(path, None, state_from(own, os.fsencode(os.readlink(place)))))
            return True
        if not stat.S_ISREG(own.st_mode) and not stat.S_ISDIR(own.st_mode):
            self._drop(path, place, "it is a pipe or a socket")
            return False
        if depth > MAX_DEPTH or len(path) > MAX_LENGTH:
            self._drop(path, place, "it lies too deep")
            return False
        state = state_from(own)
        if state.kind == "folder":
            self._open(place)
            names = os.listdir(place)
            if would_complete(place, names):
                self._drop(path, place, GIT_DIRECTORY)
                return False
        elif own.st_mode & _SET_ID or own.st_mode & 0o600 != 0o600:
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
        suspects = self._files.needing_own_decision(names)
        for name in names:
            inner = f"{place}/{name}"
            own = os.lstat(inner)
            if is_whiteout(own):
                os.unlink(inner)
            elif name in suspects and (rule := self._rule_against(f"{path}/{name}", own.st_mode)):
                self._drop(f"{path}/{name}", inner, rule)
            else:
                self._add(f"{path}/{name}", inner, own, depth)

    def _delete(self, path: str, host: os.stat_result | None, depth: int, *, suspect: bool = True) -> bool:
        """Whether all of it may go. Its own entry is then the last one."""
        if not host:
            return True
        self._deletes = True
        if path in self._hidden or path in self._files.roots:
            return False
        if obstacle := self._obstacle_at(path, host):
            self.dropped[path] = obstacle
            return False
        if suspect and (rule := self._rule_against(path, host.st_mode)):
            self.dropped[path] = rule
            return False
        if stat.S_ISDIR(host.st_mode):
            if self._changed_meanwhile(host) and host.st_mtime_ns <= self._started:  # it has been moved here
                self.conflicts.append(path)
                return False
            if not self._delete_contents(path, depth + 1):
                return False
        elif self._must_stay(path, host):
            return False
        elif self._changed_meanwhile(host) or (self._arrived and not self._arrived.isdisjoint(upwards(path))):
            self.conflicts.append(path)
            return False
        state: State | None = disk.state_of(path) if stat.S_ISLNK(host.st_mode) else state_from(host)
        self.entries.append(Entry(path, state, None))
        return True

    def _obstacle_at(self, path: str, host: os.stat_result) -> str:
        """Why an entry of the host's cannot be changed, whatever the rules say."""
        if path in self._mount_points:
            return "something is mounted there"
        if path in self._not_copied:
            return "it cannot be read, so the program's copy lacked it"
        if stat.S_ISDIR(host.st_mode) and self._folder_obstacle(path) == _READ_ONLY:
            return _READ_ONLY
        return self._folder_obstacle(os.path.dirname(path))

    def _delete_contents(self, path: str, depth: int) -> bool:
        try:
            with disk.Opened(path, disk.LIST) as folder:
                on_disk = {name: _lstat(folder, name) for name in os.listdir(folder)}
        except PermissionError:
            self.dropped[path] = "it cannot be checked"
            return False
        if depth > MAX_DEPTH or is_listing_of_git_directory(on_disk):
            self.dropped[path] = "it lies too deep" if depth > MAX_DEPTH else GIT_DIRECTORY
            return False
        suspects = self._files.needing_own_decision(list(on_disk))
        gone = [self._delete(f"{path}/{name}", host, depth, suspect=name in suspects) for name, host in on_disk.items()]
        return all(gone)


def planned_by(entries: Iterable[Entry]) -> links.Planned:
    new_links = {}
    others = {}
    for entry in entries:
        if entry.after and entry.after.kind == "link":
            new_links[entry.path] = os.fsdecode(entry.after.target)
        else:
            others[entry.path] = bool(entry.after)
    return links.Planned(new_links, others)


def _start_of(place: str) -> bytes:
    """Of a file that is about to land, or the text of a link."""
    status = os.lstat(place)
    if stat.S_ISLNK(status.st_mode):
        return os.fsencode(os.readlink(place))
    if stat.S_ISREG(status.st_mode) and not status.st_mode & stat.S_IRUSR:  # it lands readable
        os.chmod(place, stat.S_IMODE(status.st_mode) | stat.S_IRUSR)
    return read_small(place)


def _folder_obstacle(folder: str) -> str:
    """Why no name in it can be changed. One of ours that only its mode closes is opened for the landing."""
    if os.access(folder, os.W_OK) or not (state := disk.state_of(folder)):
        return ""
    if os.lstat(folder).st_uid != os.geteuid():
        return "its folder belongs to another user"
    return _READ_ONLY if state.mode & stat.S_IWUSR else ""  # such as a Btrfs snapshot


def _lstat(folder: int, name: str) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        return os.lstat(name, dir_fd=folder)
    return None


def _is_alike(path: str, host: os.stat_result, place: str, own: os.stat_result, bits: int = 0o7777) -> bool:
    """Whether both are files with one content, whose modes agree in those bits."""
    if not stat.S_ISREG(host.st_mode) or not stat.S_ISREG(own.st_mode):
        return False
    if (host.st_mode ^ own.st_mode) & bits or host.st_size != own.st_size:
        return False
    return os.access(path, os.R_OK) and os.access(place, os.R_OK) and filecmp.cmp(path, place, shallow=False)
