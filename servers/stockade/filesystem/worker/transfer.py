"""Moving, copying and deleting. What holds for a path holds for everything below it, at both ends."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from msgspec.structs import replace

from stockade.calls.text import one_line
from stockade.calls.tool import Denied, Effect, Failure, Reply, require
from stockade.filesystem.arguments import Copy, Delete, Move
from stockade.filesystem.worker.walk import MAX_DEPTH, everything
from stockade.filesystem.worker.workspace import LIST, Place, Workspace, expect, open_regular, refuse_head
from stockade.filesystem.worker.write import done, need_parent
from stockade.guards.facts import GIT_DIRECTORY
from stockade.guards.git_directories import is_listing_of_git_directory, names_head, read_small
from stockade.guards.worker import links
from stockade.history.rights import take_over_owner
from stockade.history.worker import attributes, disk
from stockade.history.worker.entries import Entry, State
from stockade.history.worker.in_use import require_no_open_database
from stockade.history.worker.judge import planned_by
from stockade.history.worker.landing import Landing
from stockade.history.worker.stage import ChangedMeanwhile
from stockade_policy.decision import deny
from stockade_policy.files import Files, decide_path
from stockade_policy.paths import below, join, within

Keep = Callable[[str, int], bool]  # given a path and its mode

_MODES = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK, "other": stat.S_IFIFO}


def _mode_of(entry: os.DirEntry[str]) -> int:
    """As much as the listing tells, which spares a system call."""
    if entry.is_dir(follow_symlinks=False):
        return stat.S_IFDIR
    if entry.is_file(follow_symlinks=False):
        return stat.S_IFREG
    return stat.S_IFLNK if entry.is_symlink() else stat.S_IFIFO


def _suspects(files: Files, folder: int, name: str, path: str, keep: Keep, depth: int = 0) -> Iterator[tuple[str, int]]:
    """The path and mode of each link below a folder, and of each entry whose name a rule ends in."""
    if depth == MAX_DEPTH:
        raise Failure(f"{one_line(path)} is over {MAX_DEPTH} levels deep. Work on its parts.")
    fd = os.open(name, LIST, dir_fd=folder)
    try:
        with os.scandir(fd) as listing:
            entries = list(listing)
        names = [entry.name for entry in entries]
        if is_listing_of_git_directory(names):  # one that was made during this call
            raise Denied(deny(GIT_DIRECTORY, f"{path} is hidden", "Work on the other entries one by one."))
        suspects = files.needing_own_decision(names)
        for entry in entries:
            if entry.name in suspects or entry.is_symlink():
                if not keep(join(path, entry.name), _mode_of(entry)):
                    continue
                yield join(path, entry.name), _mode_of(entry)
            if entry.is_dir(follow_symlinks=False):
                yield from _suspects(files, fd, entry.name, join(path, entry.name), keep, depth + 1)
    finally:
        os.close(fd)


def _to_judge(space: Workspace, place: Place, keep: Keep = lambda *_: True) -> Iterator[tuple[str, int]]:
    yield place.path, place.existing().st_mode
    if place.is_dir:
        yield from _suspects(space.files, place.folder, place.name, place.path, keep)


def _may_change(files: Files, top: str, path: str, mode: int) -> None:
    decision = decide_path(files, path, "write", is_dir=not stat.S_ISREG(mode))
    if decision.denied and path != top:  # without the name, which may be hidden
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


def _removable(space: Workspace, place: Place) -> Iterator[tuple[str, int]]:
    place.existing()
    _require_no_grant(space, place)
    for path, mode in _to_judge(space, place):
        _may_change(space.files, place.path, path, mode)
        yield path, mode


def _destination(space: Workspace, source: Place, asked: str) -> Place:
    """A name that is given as it was listed stays the same name, and does not gain the listing's backslashes."""
    target = space.locate(asked, "write", follow=False)
    if not target.status and target.name != source.name and target.name == one_line(source.name):
        return space.locate(join(os.path.dirname(target.path), source.name), "write", follow=False, exact=True)
    return target


def _check_destination(space: Workspace, source: Place, target: Place, entries: Iterator[tuple[str, int]]) -> None:
    holds_link = False
    for path, mode in entries:
        holds_link |= stat.S_ISLNK(mode)
        _may_change(space.files, target.path, join(target.path, below(path, source.path)), mode)
    need_parent(target)
    if target.status:
        raise Failure(f"The destination {one_line(target.path)} already exists. Choose another name.")
    _require_no_grant(space, target)  # a read grant that is missing
    if within(target.path, source.path):
        raise Failure("The destination is inside the source.")
    if names_head(target.path):
        refuse_head(target.path, _state(source).target or read_small(source.path))
    if holds_link:
        _require_no_exposing_link(space, source, target)


def _require_no_exposing_link(space: Workspace, source: Place, target: Place) -> None:
    tree = [(source.path, _state(source)), *(disk.below_folder(source.path) if source.is_dir else ())]
    arriving = (Entry(join(target.path, below(path, source.path)), None, state) for path, state in tree)
    if exposing := links.exposing(space.files, planned_by(arriving)):
        reason = f"a link at {min(exposing)} would give a file in a dependency folder a hidden or protected name"
        raise Denied(deny(links.RULE, reason, "Use a real directory."))


def _state(place: Place) -> State:
    if state := disk.state_in(place.folder, place.name):
        return state
    raise ChangedMeanwhile(place.path)


def _as_it_is(space: Workspace, top: str, state: State, now_at: str) -> Iterator[tuple[str, State]]:
    """Each entry of a tree that is, or is to be, at `top`. It may have changed since it was judged."""
    yield top, state
    for path, inner in disk.below_folder(now_at) if state.kind == "folder" else ():
        path = top + path[len(now_at) :]
        if space.files.every_pattern.may_match(disk.name_of(path)):
            _may_change(space.files, top, path, _MODES[inner.kind])
        yield path, inner


def _removal(space: Workspace, landing: Landing, place: Place) -> tuple[list[Entry], dict[str, str]]:
    entries = [Entry(path, state, None) for path, state in _as_it_is(space, place.path, _state(place), place.path)]
    return entries, {place.path: landing.reserve(os.path.dirname(place.path))}


def _copying(
    space: Workspace, landing: Landing, source: Place, target: Place, keep: Keep
) -> tuple[list[Entry], dict[str, str]]:
    holder = landing.reserve(os.path.dirname(target.path))
    _Copier(keep).copy(source.folder, source.name, source.path, target.folder, holder)
    if not (copy := disk.state_of(holder)):
        raise ChangedMeanwhile(source.path)
    return [Entry(path, None, state) for path, state in _as_it_is(space, target.path, copy, holder)], {
        target.path: holder
    }


def move_file(space: Workspace, args: Move) -> Effect:
    source = space.locate(args.source, "write", follow=False)
    target = _destination(space, source, args.destination)
    _check_destination(space, source, target, _removable(space, source))
    for place in (source, target):
        require_no_open_database(place.path)

    def move() -> Reply:
        text = f"Successfully moved {args.source} to {args.destination}"
        if not os.access(".", os.W_OK, dir_fd=source.folder):
            raise Failure(f"Permission denied: {one_line(source.path)} cannot be removed.")
        try:
            with space.landing() as landing:
                return done(text, landing.move(source.path, _state(source), target.path))
        except OSError as error:
            if error.errno != errno.EXDEV:  # each grant is a mount of its own
                raise
        with space.landing() as landing:
            removed, bins = _removal(space, landing, source)
            added, holders = _copying(space, landing, source, target, lambda *_: True)
            landed = landing.land(removed + added, bins | holders)
        foreign = [entry.path for entry in removed if entry.before and entry.before.is_foreign]
        now_ours = [target.path + path.removeprefix(source.path) for path in foreign]
        return done(text, landed._replace(lacking=list(dict.fromkeys([*landed.lacking, *now_ours]))))

    return move


def copy_file(space: Workspace, args: Copy) -> Effect:
    source = space.locate(args.source, "read")
    target = _destination(space, source, args.destination)
    hidden: set[str] = set()

    def readable(path: str, mode: int) -> bool:
        if decide_path(space.files, path, "read", is_dir=not stat.S_ISREG(mode)).denied:
            hidden.add(path)
        return path not in hidden

    _check_destination(space, source, target, _to_judge(space, source, readable))

    def copy() -> Reply:
        with space.landing() as landing:
            landed = landing.land(*_copying(space, landing, source, target, readable))
        notice = f"Left out {len(hidden)} hidden entries." if hidden else ""
        return done(f"Successfully copied {args.source} to {args.destination}", landed, notice)

    return copy


def delete_file(space: Workspace, args: Delete) -> Effect:
    place = space.locate(args.path, "write", follow=False)
    for _ in _removable(space, place):
        pass
    if place.is_dir and not args.recursive and os.listdir(space.open_directory(place)):
        raise Failure(f"{one_line(place.path)} is not empty. Set recursive to delete all of it.")

    def delete() -> Reply:
        with space.landing() as landing:
            return done(f"Successfully deleted {args.path}", landing.land(*_removal(space, landing, place)))

    return delete


class _Copier:
    """Holes stay holes, and several names of one file stay names of one file."""

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self._copies: dict[tuple[int, int], str] = {}  # by the device and inode of a file with several names

    def copy(self, folder: int, name: str, path: str, to_folder: int, to_path: str) -> None:
        status = os.lstat(name, dir_fd=folder)
        to_name = disk.name_of(to_path)
        if not self._keep(path, status.st_mode):
            return
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(name, dir_fd=folder), to_name, dir_fd=to_folder)
            return
        if first := self._copies.get((status.st_dev, status.st_ino)):
            with disk.parent_of(first) as other:
                os.link(disk.name_of(first), to_name, src_dir_fd=other, dst_dir_fd=to_folder, follow_symlinks=False)
            return
        is_dir = stat.S_ISDIR(status.st_mode)
        if is_dir:
            os.mkdir(to_name, 0o700, dir_fd=to_folder)
            source = os.open(name, LIST, dir_fd=folder)
            flags = LIST
        else:
            expect(path, status, stat.S_IFREG)
            source, _ = open_regular(folder, name, path)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            if status.st_nlink > 1:
                self._copies[status.st_dev, status.st_ino] = to_path
        with ExitStack() as stack:
            stack.callback(os.close, source)
            target = os.open(to_name, flags, 0o600, dir_fd=to_folder)
            stack.callback(os.close, target)
            if is_dir:
                for entry in everything(source):
                    self.copy(source, entry.name, join(path, entry.name), target, join(to_path, entry.name))
            else:
                disk.copy_content(source, target)
            attributes.give(target, attributes.read(source) or None, take_over_owner(target, status))
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
