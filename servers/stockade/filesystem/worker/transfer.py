"""Moving, copying and deleting. What holds for a path holds for everything below it, at both ends."""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from stockade.calls.text import one_line
from stockade.calls.tool import Denied, Effect, Failure, Reply, require
from stockade.changes.rights import keep_access
from stockade.filesystem.arguments import Copy, Delete, Move
from stockade.filesystem.worker.atomic import copy_content, temporary_name
from stockade.filesystem.worker.walk import MAX_DEPTH, everything
from stockade.filesystem.worker.workspace import LIST, Place, Workspace, expect, open_regular
from stockade.filesystem.worker.write import need_parent
from stockade.guards.facts import GIT_DIRECTORY
from stockade.guards.git_directories import is_listing_of_git_directory
from stockade.worker.syscalls import rename_new
from stockade_policy.decision import deny
from stockade_policy.files import Files, decide_path
from stockade_policy.paths import below, join, within

Keep = Callable[[str, int], bool]  # given a path and its mode


def _subtree(folder: int, name: str, path: str, keep: Keep, depth: int = 0) -> Iterator[tuple[str, int]]:
    """The path and mode of an entry, and of everything below it."""
    mode = os.lstat(name, dir_fd=folder).st_mode
    if not keep(path, mode):
        return
    yield path, mode
    if stat.S_ISDIR(mode):
        if depth == MAX_DEPTH:
            raise Failure(f"{one_line(path)} is over {MAX_DEPTH} levels deep. Work on its parts.")
        fd = os.open(name, LIST, dir_fd=folder)
        try:
            entries = everything(fd)
            if is_listing_of_git_directory([entry.name for entry in entries]):  # one that the survey has not met yet
                raise Denied(deny(GIT_DIRECTORY, f"{path} is hidden", "Work on the other entries one by one."))
            for entry in entries:
                yield from _subtree(fd, entry.name, join(path, entry.name), keep, depth + 1)
        finally:
            os.close(fd)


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


def _removable(space: Workspace, place: Place) -> Iterator[tuple[str, int]]:
    place.existing()
    for grant in space.files.grants:
        if within(grant.path, place.path):
            reason = f"{place.path} is, or holds, an allowed directory"
            raise Denied(deny(grant.rule, reason, "Work on the entries inside it."))
    for path, mode in _subtree(place.folder, place.name, place.path, lambda *_: True):
        _may_change(space.files, place.path, path, mode)
        yield path, mode


def _check_destination(space: Workspace, source: Place, target: Place, entries: Iterator[tuple[str, int]]) -> None:
    for path, mode in entries:
        _may_change(space.files, target.path, join(target.path, below(path, source.path)), mode)
    need_parent(target)
    if target.status:
        raise Failure(f"The destination {one_line(target.path)} already exists. Choose another name.")
    if within(target.path, source.path):
        raise Failure("The destination is inside the source.")


def move_file(space: Workspace, args: Move) -> Effect:
    source = space.locate(args.source, "write", follow=False)
    target = space.locate(args.destination, "write", follow=False)
    _check_destination(space, source, target, _removable(space, source))

    def move() -> Reply:
        try:
            rename_new(source.folder, source.name, target.folder, target.name)
        except OSError as error:
            if error.errno != errno.EXDEV:  # each grant is a mount of its own
                raise
            if not os.access(".", os.W_OK, dir_fd=source.folder):
                raise Failure(f"Permission denied: {one_line(source.path)} cannot be removed.") from None
            _copy_into_place(source, target, lambda *_: True)
            _remove(source.folder, source.name)
        return Reply(f"Successfully moved {args.source} to {args.destination}")

    return move


def copy_file(space: Workspace, args: Copy) -> Effect:
    source = space.locate(args.source, "read")
    target = space.locate(args.destination, "write", follow=False)
    source.existing()
    hidden: set[str] = set()

    def readable(path: str, mode: int) -> bool:
        if decide_path(space.files, path, "read", is_dir=not stat.S_ISREG(mode)).denied:
            hidden.add(path)
        return path not in hidden

    _check_destination(space, source, target, _subtree(source.folder, source.name, source.path, readable))

    def copy() -> Reply:
        _copy_into_place(source, target, readable)
        notice = f"Left out {len(hidden)} hidden entries." if hidden else ""
        return Reply(f"Successfully copied {args.source} to {args.destination}", notice)

    return copy


def delete_file(space: Workspace, args: Delete) -> Effect:
    place = space.locate(args.path, "write", follow=False)
    for path, _ in _removable(space, place):
        if path != place.path and not args.recursive:
            raise Failure(f"{one_line(place.path)} is not empty. Set recursive to delete all of it.")

    def delete() -> Reply:
        _remove(place.folder, place.name)
        return Reply(f"Successfully deleted {args.path}")

    return delete


def _remove(folder: int, name: str) -> None:
    try:
        os.unlink(name, dir_fd=folder)
    except IsADirectoryError:
        shutil.rmtree(name, dir_fd=folder)


def _copy_into_place(source: Place, target: Place, keep: Keep) -> None:
    name = temporary_name()
    try:
        _copy(source.folder, source.name, source.path, target.folder, name, keep)
        rename_new(target.folder, name, target.folder, target.name)
    except BaseException:
        with suppress(OSError):
            _remove(target.folder, name)
        raise


def _copy(folder: int, name: str, path: str, to_folder: int, to_name: str, keep: Keep) -> None:
    status = os.lstat(name, dir_fd=folder)
    if not keep(path, status.st_mode):
        return
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=folder), to_name, dir_fd=to_folder)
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
    with ExitStack() as stack:
        stack.callback(os.close, source)
        target = os.open(to_name, flags, 0o600, dir_fd=to_folder)
        stack.callback(os.close, target)
        if is_dir:
            for entry in everything(source):
                _copy(source, entry.name, join(path, entry.name), target, entry.name, keep)
        else:
            copy_content(source, target)
        keep_access(target, status)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
