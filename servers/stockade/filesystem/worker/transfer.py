"""Moving, copying and deleting. What holds for a path holds for everything below it, at both ends."""

import errno
import os
import stat
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from stockade.calls.text import one_line
from stockade.calls.tool import Denied, Effect, Failure, Reply, require
from stockade.filesystem.arguments import Copy, Delete, Move
from stockade.filesystem.worker.walk import MAX_DEPTH
from stockade.filesystem.worker.workspace import (
    LIST_FLAGS,
    Place,
    Workspace,
    open_regular,
    refuse_head,
    require_file_type,
)
from stockade.filesystem.worker.write import landed_reply, require_parent
from stockade.guards.facts import GIT_DIRECTORY
from stockade.guards.git_directories import is_listing_of_git_directory, names_head, read_small
from stockade.guards.worker import links
from stockade.history.rights import take_over_owner
from stockade.history.worker import attributes, disk
from stockade.history.worker.entries import Entry, State
from stockade.history.worker.in_use import require_no_open_database
from stockade.history.worker.judge import planned_links
from stockade.history.worker.landing import Landing
from stockade.history.worker.stage import ChangedMeanwhile
from stockade_policy.decision import deny
from stockade_policy.files import Files, decide_path
from stockade_policy.paths import below, join, within

Keep = Callable[[str, int], bool]  # takes a path and its mode, and tells whether to include that entry

_MODES = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK, "other": stat.S_IFIFO}


def _mode_of(entry: os.DirEntry[str]) -> int:
    """Return the entry's file type as far as the listing tells it, which spares a system call."""
    if entry.is_dir(follow_symlinks=False):
        return stat.S_IFDIR
    if entry.is_file(follow_symlinks=False):
        return stat.S_IFREG
    return stat.S_IFLNK if entry.is_symlink() else stat.S_IFIFO


def _entries_to_judge_below(
    files: Files, folder: int, name: str, path: str, keep: Keep, depth: int = 0
) -> Iterator[tuple[str, int]]:
    """Yield the path and mode of each entry below a folder that needs a decision of its own.

    Those are the links, and the entries whose name a rule ends in.
    """
    if depth == MAX_DEPTH:
        raise Failure(f"{one_line(path)} is over {MAX_DEPTH} levels deep. Work on its parts.")
    fd = os.open(name, LIST_FLAGS, dir_fd=folder)
    try:
        with os.scandir(fd) as listing:
            entries = list(listing)
        names = [entry.name for entry in entries]
        if is_listing_of_git_directory(names):  # a git directory that was made during this call, after the survey
            raise Denied(deny(GIT_DIRECTORY, f"{path} is hidden", "Work on the other entries one by one."))
        suspects = files.needing_own_decision(names)
        for entry in entries:
            if entry.name in suspects or entry.is_symlink():
                if not keep(join(path, entry.name), _mode_of(entry)):
                    continue
                yield join(path, entry.name), _mode_of(entry)
            if entry.is_dir(follow_symlinks=False):
                yield from _entries_to_judge_below(files, fd, entry.name, join(path, entry.name), keep, depth + 1)
    finally:
        os.close(fd)


def _entries_to_judge(space: Workspace, place: Place, keep: Keep = lambda *_: True) -> Iterator[tuple[str, int]]:
    yield place.path, place.existing().st_mode
    if place.is_dir:
        yield from _entries_to_judge_below(space.files, place.folder, place.name, place.path, keep)


def _require_changeable(files: Files, top: str, path: str, mode: int) -> None:
    """Raise `Denied` unless `path`, which is `top` or lies below it, may be changed."""
    decision = decide_path(files, path, "write", is_dir=not stat.S_ISREG(mode))
    if decision.denied and path != top:  # leave out the entry's name, which may be hidden
        reason = f"{top} holds, or would hold, something that may not be changed"
        decision = replace(decision, reason=reason, instead="Work on its other entries one by one.")
    require(decision)
    # A link in place of `.vscode` would decide what `.vscode/tasks.json` says.
    if stat.S_ISLNK(mode) and (rule := files.waypoint_at(path)):
        reason = f"a link at {path} would redirect a guarded path"
        raise Denied(deny(rule, reason, "Use a real directory."))


def _require_no_grant(space: Workspace, place: Place) -> None:
    for grant in space.files.grants:
        if within(grant.path, place.path):
            reason = f"{place.path} is, or holds, an allowed directory"
            raise Denied(deny(grant.rule, reason, "Work on the entries inside it."))


def _checked_for_removal(space: Workspace, place: Place) -> Iterator[tuple[str, int]]:
    """Yield the entries of `place` that need a decision, and raise at the first that may not be removed."""
    place.existing()
    _require_no_grant(space, place)
    for path, mode in _entries_to_judge(space, place):
        _require_changeable(space.files, place.path, path, mode)
        yield path, mode


def _destination(space: Workspace, source: Place, asked: str) -> Place:
    """Locate the destination.

    If its name is the source's name as a listing escapes it, the real name is kept, and gains no backslashes.
    """
    target = space.locate(asked, "write", follow=False)
    if not target.status and target.name != source.name and target.name == one_line(source.name):
        return space.locate(join(os.path.dirname(target.path), source.name), "write", follow=False, exact=True)
    return target


def _check_destination(space: Workspace, source: Place, target: Place, entries: Iterator[tuple[str, int]]) -> None:
    holds_link = False
    for path, mode in entries:
        holds_link |= stat.S_ISLNK(mode)
        _require_changeable(space.files, target.path, join(target.path, below(path, source.path)), mode)
    require_parent(target)
    if target.status:
        raise Failure(f"The destination {one_line(target.path)} already exists. Choose another name.")
    _require_no_grant(space, target)  # the destination could be a read grant that does not exist yet
    if within(target.path, source.path):
        raise Failure("The destination is inside the source.")
    if names_head(target.path):
        refuse_head(target.path, _state(source).target or read_small(source.path))
    if holds_link:
        _require_no_exposing_link(space, source, target)


def _require_no_exposing_link(space: Workspace, source: Place, target: Place) -> None:
    tree = [(source.path, _state(source)), *(disk.walk(source.path) if source.is_dir else ())]
    arriving = (Entry(join(target.path, below(path, source.path)), None, state) for path, state in tree)
    if exposing := links.exposing(space.files, planned_links(arriving)):
        reason = f"a link at {min(exposing)} would give a file in a dependency folder a hidden or protected name"
        raise Denied(deny(links.RULE, reason, "Use a real directory."))


def _state(place: Place) -> State:
    if state := disk.state_in(place.folder, place.name):
        return state
    raise ChangedMeanwhile(place.path)


def _rechecked_tree(space: Workspace, top: str, state: State, now_at: str) -> Iterator[tuple[str, State]]:
    """Yield each entry of the tree that now lies at `now_at`, under the path that it has or will have below `top`.

    The entries are checked again, since the tree may have changed after it was judged.
    """
    yield top, state
    if state.kind != "folder":
        return
    for path, inner in disk.walk(now_at):
        path = top + path[len(now_at) :]
        if space.files.every_pattern.may_match(disk.name_of(path)):
            _require_changeable(space.files, top, path, _MODES[inner.kind])
        yield path, inner


def _stage_removal(space: Workspace, landing: Landing, place: Place) -> tuple[list[Entry], dict[str, str]]:
    """Return the entries and the holder with which a landing removes `place`."""
    entries = [
        Entry(path, state, None) for path, state in _rechecked_tree(space, place.path, _state(place), place.path)
    ]
    return entries, {place.path: landing.reserve(os.path.dirname(place.path))}


def _stage_copy(
    space: Workspace, landing: Landing, source: Place, target: Place, keep: Keep
) -> tuple[list[Entry], dict[str, str]]:
    """Copy the source into a holder. Return the entries and the holder with which a landing puts it at `target`."""
    holder = landing.reserve(os.path.dirname(target.path))
    _Copier(space.files, keep).copy(source.folder, source.name, source.path, target.folder, holder)
    if not (copy := disk.state_of(holder)):
        raise ChangedMeanwhile(source.path)
    entries = [Entry(path, None, state) for path, state in _rechecked_tree(space, target.path, copy, holder)]
    return entries, {target.path: holder}


def move_file(space: Workspace, args: Move) -> Effect:
    source = space.locate(args.source, "write", follow=False)
    target = _destination(space, source, args.destination)
    _check_destination(space, source, target, _checked_for_removal(space, source))
    for place in (source, target):
        require_no_open_database(place.path)

    def move() -> Reply:
        text = f"Successfully moved {args.source} to {args.destination}"
        if not os.access(".", os.W_OK, dir_fd=source.folder):
            raise Failure(f"Permission denied: {one_line(source.path)} cannot be removed.")
        try:
            with space.landing() as landing:
                return landed_reply(text, landing.move(source.path, _state(source), target.path))
        except OSError as error:
            if error.errno != errno.EXDEV:  # each grant is a mount of its own, so a move between two must copy
                raise
        with space.landing() as landing:
            removed, removal_holders = _stage_removal(space, landing, source)
            added, holders = _stage_copy(space, landing, source, target, lambda *_: True)
            landed = landing.land(removed + added, removal_holders | holders)
        foreign = [entry.path for entry in removed if entry.before and entry.before.is_foreign]
        now_ours = [target.path + path.removeprefix(source.path) for path in foreign]
        return landed_reply(text, landed._replace(lacking=list(dict.fromkeys([*landed.lacking, *now_ours]))))

    return move


def copy_file(space: Workspace, args: Copy) -> Effect:
    source = space.locate(args.source, "read")
    target = _destination(space, source, args.destination)
    hidden: set[str] = set()

    def readable(path: str, mode: int) -> bool:
        if decide_path(space.files, path, "read", is_dir=not stat.S_ISREG(mode)).denied:
            hidden.add(path)
        return path not in hidden

    _check_destination(space, source, target, _entries_to_judge(space, source, readable))

    def copy() -> Reply:
        with space.landing() as landing:
            landed = landing.land(*_stage_copy(space, landing, source, target, readable))
        notice = f"Left out {len(hidden)} hidden entries." if hidden else ""
        return landed_reply(f"Successfully copied {args.source} to {args.destination}", landed, notice)

    return copy


def delete_file(space: Workspace, args: Delete) -> Effect:
    place = space.locate(args.path, "write", follow=False)
    for _ in _checked_for_removal(space, place):  # the generator makes the checks
        pass
    if place.is_dir and not args.recursive and os.listdir(space.open_directory(place)):
        raise Failure(f"{one_line(place.path)} is not empty. Set recursive to delete all of it.")

    def delete() -> Reply:
        with space.landing() as landing:
            return landed_reply(
                f"Successfully deleted {args.path}", landing.land(*_stage_removal(space, landing, place))
            )

    return delete


class _Copier:
    """Copies a tree. Holes stay holes, and several names of one file stay names of one file."""

    def __init__(self, files: Files, keep: Keep) -> None:
        self._files = files
        self._keep = keep
        self._copies: dict[tuple[int, int], str] = {}  # by the device and inode of a file with several names

    def copy(self, folder: int, name: str, path: str, to_folder: int, to_path: str, *, is_suspect: bool = True) -> None:
        """An entry shares the decision for its folder, unless it `is_suspect` for its name or is a link."""
        status = os.lstat(name, dir_fd=folder)
        to_name = disk.name_of(to_path)
        is_link = stat.S_ISLNK(status.st_mode)
        if (is_suspect or is_link) and not self._keep(path, status.st_mode):
            return
        if is_link:
            os.symlink(os.readlink(name, dir_fd=folder), to_name, dir_fd=to_folder)
            return
        if first := self._copies.get((status.st_dev, status.st_ino)):
            with disk.parent_of(first) as other:
                os.link(disk.name_of(first), to_name, src_dir_fd=other, dst_dir_fd=to_folder, follow_symlinks=False)
            return
        is_dir = stat.S_ISDIR(status.st_mode)
        if is_dir:
            os.mkdir(to_name, 0o700, dir_fd=to_folder)
            source = os.open(name, LIST_FLAGS, dir_fd=folder)
            flags = LIST_FLAGS
        else:
            require_file_type(path, status, stat.S_IFREG)
            source, _ = open_regular(folder, name, path)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            if status.st_nlink > 1:
                self._copies[status.st_dev, status.st_ino] = to_path
        try:
            target = os.open(to_name, flags, 0o600, dir_fd=to_folder)
            try:
                if is_dir:
                    self._copy_entries(source, path, target, to_path)
                else:
                    disk.copy_content(source, target)
                attributes.apply(target, attributes.read(source) or None, take_over_owner(target, status))
                os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
            finally:
                os.close(target)
        finally:
            os.close(source)

    def _copy_entries(self, folder: int, path: str, to_folder: int, to_path: str) -> None:
        names = sorted(os.listdir(folder))
        suspects = self._files.needing_own_decision(names)
        for name in names:
            self.copy(folder, name, join(path, name), to_folder, join(to_path, name), is_suspect=name in suspects)
