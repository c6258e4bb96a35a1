"""Containment: from a path that the model wrote to a descriptor that the policy allows.

The kernel never follows a link for us. Each name is opened beneath the one before, a link is
read and its target decided on afresh, and handlers then use only the descriptors. Swapping a
link in mid-call can make the call fail, but not land elsewhere.
"""

import errno
import os
import stat
from typing import Self

from msgspec import Struct

from stockade.calls.text import one_line
from stockade.calls.tool import Approval, Denied, Failure, require
from stockade.changes.worker.landing import Landing
from stockade.changes.worker.store import History
from stockade.guards.facts import GIT_DIRECTORY
from stockade.guards.git_directories import would_complete
from stockade.guards.worker.survey import Survey
from stockade_policy.decision import deny
from stockade_policy.files import MAX_PATH, Access, decide_path
from stockade_policy.model import Limits
from stockade_policy.paths import below, join

MAX_LINKS = 40
STEP = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
LIST = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

_KINDS = {
    stat.S_IFREG: "a file",
    stat.S_IFDIR: "a directory",
    stat.S_IFLNK: "a symbolic link",
    stat.S_IFIFO: "a FIFO (named pipe)",
    stat.S_IFSOCK: "a socket",
}


class Place(Struct, frozen=True):
    """A name in an open directory. `missing` holds the folders that would have to be made in between."""

    path: str
    folder: int
    name: str
    status: os.stat_result | None
    missing: tuple[str, ...] = ()

    def existing(self) -> os.stat_result:
        if self.status is None:
            raise Failure(f"No such file or directory: {one_line(self.path)}")
        return self.status

    @property
    def is_dir(self) -> bool:
        return self.status is not None and stat.S_ISDIR(self.status.st_mode)


def expect(path: str, status: os.stat_result, wanted: int) -> None:
    if (kind := stat.S_IFMT(status.st_mode)) != wanted:
        hint = " Use list_directory." if kind == stat.S_IFDIR else ""
        raise Failure(f"{one_line(path)} is {_KINDS.get(kind, 'a device')}, not {_KINDS[wanted]}.{hint}")


def open_regular(folder: int, name: str, path: str) -> tuple[int, os.stat_result]:
    # O_NONBLOCK: a FIFO put there since the last look must not hang the call.
    fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    try:
        status = os.fstat(fd)
        expect(path, status, stat.S_IFREG)
    except BaseException:
        os.close(fd)
        raise
    return fd, status


def describe(error: OSError, path: str) -> str:
    hint = ""
    if error.errno == errno.EACCES and os.geteuid() == 0:
        hint = " In the sandbox root has no special powers: run Stockade as the owner of these files."
    return f"{error.strerror}: {one_line(path)}.{hint}"


def _refuse_new_git_directory(place: Place) -> None:
    """The person's git would obey a `config` in it."""
    new = (*place.missing, place.name)
    folder = place.path.rsplit("/", len(new))[0] or "/"
    if would_complete(folder, new[:1]):
        raise Denied(deny(GIT_DIRECTORY, f"this would make {folder} a git directory", "Choose another name."))


class Workspace:
    """One call's view of the grants. Its descriptors close when the call ends."""

    def __init__(self, survey: Survey, limits: Limits, history: History, approval: Approval) -> None:
        self.files = survey.files
        self.limits = limits
        self.history = history
        self._approval = approval
        self._survey = survey
        self._last_path = ""
        self._kept: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.release()
        if isinstance(error, OSError):
            raise Failure(describe(error, self._last_path)) from None

    def landing(self) -> Landing:
        return Landing(self.history, self._approval)

    def keep(self, fd: int) -> int:
        self._kept.append(fd)
        return fd

    def release(self) -> None:
        while self._kept:
            os.close(self._kept.pop())

    def locate(self, asked: str, access: Access, *, follow: bool = True) -> Place:
        """Decide on the name asked for and on each name that it leads to. `follow` is about the last name."""
        if "\0" in asked:
            raise Failure("A path cannot hold a NUL character.")
        path = self._last_path = self.files.absolute(asked)
        for _ in range(MAX_LINKS):
            if len(path) > MAX_PATH:
                raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
            self.files = self._survey.rules_for(path, changing=access == "write")
            require(decide_path(self.files, path, access))
            found = self._descend(path, access, follow)
            if isinstance(found, Place):
                if access == "write" and not found.status:
                    _refuse_new_git_directory(found)
                return found
            path = self.files.absolute(found)
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))

    def _descend(self, path: str, access: Access, follow: bool) -> Place | str:
        """The place, or the path that the first link on the way leads to."""
        grant = self.files.grant_for(path)
        assert grant
        *folders, name = (below(path, grant.path) or ".").split("/")
        folder = self.keep(os.open(grant.path, STEP))
        reached = grant.path
        for index, step in enumerate(folders):
            try:
                folder = os.open(step, STEP, dir_fd=folder)
            except FileNotFoundError:
                return Place(path, folder, name, None, tuple(folders[index:]))
            except NotADirectoryError:
                if not stat.S_ISLNK(os.lstat(step, dir_fd=folder).st_mode):
                    raise
                return os.path.join(reached, os.readlink(step, dir_fd=folder), *folders[index + 1 :], name)
            os.close(self._kept.pop())
            self.keep(folder)
            reached = join(reached, step)
        try:
            status = os.lstat(name, dir_fd=folder)
        except FileNotFoundError:
            return Place(path, folder, name, None)
        if not stat.S_ISREG(status.st_mode):  # a link may stand for a directory
            require(decide_path(self.files, path, access, is_dir=True))
        if follow and stat.S_ISLNK(status.st_mode):
            return os.path.join(reached, os.readlink(name, dir_fd=folder))
        return Place(path, folder, name, status)

    def open_file(self, place: Place) -> tuple[int, os.stat_result]:
        expect(place.path, place.existing(), stat.S_IFREG)
        fd, status = open_regular(place.folder, place.name, place.path)
        return self.keep(fd), status

    def open_directory(self, place: Place) -> int:
        expect(place.path, place.existing(), stat.S_IFDIR)
        return self.keep(os.open(place.name, LIST, dir_fd=place.folder))
