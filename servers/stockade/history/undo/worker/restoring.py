"""Putting the versions that an undo restores into holders.

A file is renamed out of the history if nothing else there needs it. That saves a copy, and restores the original inode.
"""

import os
from contextlib import suppress
from functools import cache, partial

from msgspec.structs import replace

from stockade.calls.requests import Rename
from stockade.history.undo.worker.difference import Planned
from stockade.history.undo.worker.files import FilesPlan
from stockade.history.undo.worker.versions import Version
from stockade.history.worker import attributes, disk, progress
from stockade.history.worker.contents import AwaitedFile
from stockade.history.worker.entries import State, is_folder
from stockade.history.worker.landing import Landing
from stockade.history.worker.store import History
from stockade.history.worker.tops import Tops
from stockade.worker.loop import ask_monitor
from stockade_policy.builtin import TRANSIT
from stockade_policy.paths import below, join

Placed = list[tuple[str, Version]]  # each with its path below the holder


class Restorer:
    def __init__(self, history: History, landing: Landing, files: FilesPlan, later: list[Planned]) -> None:
        """`later` is what a later landing of the same undo will need, which must stay in the history until then."""
        self._history = history
        self._landing = landing
        self._returning = {(stored.change, stored.position) for stored in files.returning}
        self._inodes = files.sources.inodes
        self._needed_later = {key for _, version in later if version for key in (version.key, version.state.digest)}
        self._tops: dict[bytes, set[str]] = {}  # the mounts on which each key is placed

    def bring(self, planned: list[Planned]) -> dict[str, str]:
        """Fill a holder for each mount or subvolume. Return the holders by the folders that they mirror."""
        tops = Tops((each.entry for each in planned), disk.mount_points().union(self._history.roots))
        by_top: dict[str, Placed] = {}
        for entry, version in sorted(planned, key=lambda each: each.entry.path):
            if entry.moved_to or not (is_folder(entry.before) and is_folder(entry.after)):
                top = tops.of_folder(os.path.dirname(entry.path))
                placed = by_top.setdefault(top, [])
                if version:
                    placed.append((below(entry.path, top), version))
                    self._tops.setdefault(version.key, set()).add(top)
        return {top: self._make_holder(top, placed) for top, placed in by_top.items()}

    def _make_holder(self, top: str, placed: Placed) -> str:
        history = self._history
        can_be_renamed = top in history.roots and os.lstat(top).st_dev == os.lstat(history.folder).st_dev
        if can_be_renamed and (borrowed := self._choose_borrowed(placed)):
            holder = self._landing.reserve(top)
            self._landing.borrow(holder, list(borrowed.values()))
            incoming_path = history.contents.incoming_path(holder)
            self._fill(incoming_path, placed, borrowed)
            if ask_monitor(Rename(incoming_path, holder)):
                for name, waiting in borrowed.items():
                    if waiting.place != os.fsencode(name):
                        self._landing.refills.spares[join(top, name)] = join(holder, os.fsdecode(waiting.place))
                return holder
            history.take_in_holders()
        holder = self._landing.reserve(top)
        self._fill(holder, placed, borrowed={})
        return holder

    def _choose_borrowed(self, placed: Placed) -> dict[str, AwaitedFile]:
        """Choose the files to rename out of the history, by their paths below the holder.

        If one file is needed in several places, the first gets the file and the others get copies.
        """
        borrowed: dict[bytes, tuple[str, AwaitedFile]] = {}

        def inode_of(key: bytes) -> int:
            is_free = key and key not in borrowed and key not in self._needed_later
            found = disk.state_of(self._history.contents.path_of(key)) if is_free else None
            return found.inode if found else 0

        lacking = []
        for name, version in placed:
            needs_its_inode = attributes.needs_its_inode(version.state)
            is_own = bool(version.key) and not (needs_its_inode and version.key == version.state.digest)
            if is_own and (inode := inode_of(version.key)) and self._may_leave(version):
                borrowed[version.key] = name, AwaitedFile(version.key, os.fsencode(name), inode)
            elif needs_its_inode and version.state.kind == "file":
                lacking.append((name, version.state.inode))
        for name, inode in lacking:  # the history may have the inode with another content
            if key := next((key for key in self._inodes.get(inode, ()) if inode_of(key) == inode), None):
                borrowed[key] = name, AwaitedFile(key, os.fsencode(f"{TRANSIT}{len(borrowed)}"), inode)
        return dict(borrowed.values())

    def _may_leave(self, version: Version) -> bool:
        """Return whether the version's file may be taken out of the history, rather than copied."""
        state = version.state
        if not state.digest or (version.key != state.digest and attributes.needs_its_inode(state)):
            return True  # a copy could not replace this file
        users = self._history.run("SELECT change, position FROM entries WHERE old = ? AND NOT returned", version.key)
        return len(self._tops[version.key]) == 1 and self._returning.issuperset(users)

    def _fill(self, holder: str, placed: Placed, borrowed: dict[str, AwaitedFile]) -> None:
        disk.make(holder, State("folder", 0o700))
        first_names: dict[object, str] = {}
        taken_out: dict[object, str] = {}  # the new place of each borrowed file, by its path in the history
        sources = {}  # the file with each version's content, looked up before any file is taken out
        if borrowed:
            for name, version in placed:
                content = version.content()
                if isinstance(content, str):
                    sources[name] = content
        make_folders = cache(disk.make_folders)
        for name, version in progress.counted(placed, "Preparing files"):
            place = join(holder, name)
            make_folders(os.path.dirname(place))
            group = _link_group(version.state)
            if group in first_names:
                _link(first_names[group], place)
            elif name in borrowed and borrowed[name].place == os.fsencode(name):
                disk.rename(self._history.contents.path_of(version.key), place)
                _set_rights(version, place)
                taken_out[self._history.contents.path_of(version.key)] = place
            elif version.state.kind == "file" and sources.get(name) in taken_out:
                _copy(replace(version, content=partial(str, taken_out[sources[name]])), place)
            else:
                _copy(version, place)
            if group:
                first_names.setdefault(group, place)
        # Move the spare inodes last, since what is left of an appended file is copied from one.
        for name, waiting in borrowed.items():
            if waiting.place != os.fsencode(name):
                disk.rename(self._history.contents.path_of(waiting.key), join(holder, os.fsdecode(waiting.place)))


def _set_rights(version: Version, place: str) -> None:
    """Restore the mode, attributes and time of a file from the history, which may have been kept for another path with
    the same content.
    """
    state = version.state
    with suppress(PermissionError):  # another user's file cannot be changed, and still has its rights
        if is_folder(state):
            disk.set_mode(place, state.mode | 0o700)
        elif version.key == state.digest or state.links == 1:  # a file with another name may be in use there
            disk.set_mode(place, 0o600)
            with disk.Opened(place, disk.READ) as fd:
                attributes.apply(fd, state.attributes, state.mode)
                os.utime(fd, ns=(state.mtime, state.mtime))


def _link_group(state: State) -> object:
    """Return a key that is equal for paths that were hard links to one file, or None for any other path."""
    return (state.inode, state.ctime, state.digest) if state.kind == "file" and state.links > 1 else None


def _link(source: str, place: str) -> None:
    with disk.parent_of(source) as folder, disk.parent_of(place) as other:
        os.link(disk.name_of(source), disk.name_of(place), src_dir_fd=folder, dst_dir_fd=other, follow_symlinks=False)


def _copy(version: Version, place: str) -> None:
    state = version.state
    if state.kind != "file":
        disk.make(place, state)
        if is_folder(state) and state.is_foreign:
            with disk.Opened(place, disk.LIST) as fd:
                os.fchmod(fd, os.fstat(fd).st_mode & attributes.mode_for_copy(fd, state) | 0o700)
        return
    with disk.Opened(place, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600) as fd:
        version.write_to(fd)
        attributes.apply(fd, state.attributes, attributes.mode_for_copy(fd, state))
        os.utime(fd, ns=(state.mtime, state.mtime))
