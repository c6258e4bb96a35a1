"""Containment: from a path that the model wrote to a descriptor that the policy allows.

The kernel never follows a link for us. Each name is opened beneath the one before, a link is
read and its target decided on afresh, and handlers then use only the descriptors. Swapping a
link in mid-call can make the call fail, but not land elsewhere. A name that is stored under another
spelling is treated like a link: the stored name is decided on afresh.
"""

import errno
import os
import stat
from typing import NamedTuple, Self

from msgspec import Struct

from stockade.calls.text import one_line
from stockade.calls.tool import Approval, Denied, Failure, require
from stockade.guards.facts import GIT_DIRECTORY
from stockade.guards.git_directories import is_head, would_complete
from stockade.guards.worker.survey import Survey
from stockade.history.worker.authorship import Authorship
from stockade.history.worker.landing import Landing
from stockade.history.worker.store import History
from stockade.worker.spellings import candidates_for, choose_name, has_other_spellings
from stockade_policy.decision import deny
from stockade_policy.files import MAX_PATH, Access, decide_path
from stockade_policy.model import Limits
from stockade_policy.paths import below, join

MAX_LINKS = 40
STEP_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW  # for a folder that is only passed through
LIST_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW  # for a folder whose entries are read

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


class _Detour(NamedTuple):
    """The path that a link or another spelling leads to, which must be decided on afresh."""

    path: str
    unresolved_names: int  # how many of the path's last names are still in the model's spelling
    is_link: bool


def require_file_type(path: str, status: os.stat_result, wanted: int) -> None:
    if (kind := stat.S_IFMT(status.st_mode)) != wanted:
        hint = " Use list_directory." if kind == stat.S_IFDIR else ""
        raise Failure(f"{one_line(path)} is {_KINDS.get(kind, 'a device')}, not {_KINDS[wanted]}.{hint}")


def open_regular(folder: int, name: str, path: str) -> tuple[int, os.stat_result]:
    # With O_NONBLOCK, a FIFO that was put there since the last look cannot hang the call.
    fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    try:
        status = os.fstat(fd)
        require_file_type(path, status, stat.S_IFREG)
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
    """Refuse a new entry that would make its folder a git directory. The person's git would obey a `config` there."""
    new = (*place.missing, place.name)
    folder = place.path.rsplit("/", len(new))[0] or "/"
    if would_complete(folder, new[:1]):
        raise Denied(deny(GIT_DIRECTORY, f"this would make {folder} a git directory", "Choose another name."))


def refuse_head(path: str, content: bytes) -> None:
    """Refuse a file that git would take for a HEAD, since that can turn its folder into a git directory."""
    if is_head(path, content):
        raise Denied(deny(GIT_DIRECTORY, f"git would take {path} for a repository's HEAD", "Choose another name."))


class Workspace:
    """One call's view of the grants. Its descriptors close when the call ends."""

    def __init__(self, survey: Survey, limits: Limits, history: History, approval: Approval) -> None:
        self.files = survey.files
        self.limits = limits
        self.history = history
        self._approval = approval
        self._last_path = ""
        self._open_fds: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.release()
        if isinstance(error, OSError):
            raise Failure(describe(error, self._last_path)) from None

    def landing(self) -> Landing:
        return Landing(self.history, self._approval, authorship=Authorship(self.files), may_settle_later=True)

    def keep(self, fd: int) -> int:
        """Return `fd`, and close it when the call ends or at `release`."""
        self._open_fds.append(fd)
        return fd

    def release(self) -> None:
        while self._open_fds:
            os.close(self._open_fds.pop())

    def locate(self, asked: str, access: Access, *, follow: bool = True, exact: bool = False) -> Place:
        """Find the place that a path names. Decide on the path asked for, and on each path that it leads to.

        `follow` says whether to follow a link at the last name. An `exact` path comes from the disk, so no other
        spelling of it is tried.
        """
        if "\0" in asked:
            raise Failure("A path cannot hold a NUL character.")
        path = self._last_path = self.files.absolute(asked)
        unresolved_names = path.count("/") if has_other_spellings(path) and not exact else 0
        links = 0
        while links < MAX_LINKS:
            if len(path) > MAX_PATH:
                raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
            require(decide_path(self.files, path, access))
            found = self._descend(path, unresolved_names, access, follow)
            if isinstance(found, Place):
                if access == "write" and not found.status:
                    _refuse_new_git_directory(found)
                return found
            path = self.files.absolute(found.path)
            unresolved_names = found.unresolved_names
            if found.is_link:
                links += 1
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))

    def _descend(self, path: str, unresolved_names: int, access: Access, follow: bool) -> Place | _Detour:
        """Open the path's folders one by one from its grant. Return the place, or the first detour on the way."""
        grant = self.files.grant_for(path)
        assert grant
        *folders, name = (below(path, grant.path) or ".").split("/")
        folder = self.keep(os.open(grant.path, STEP_FLAGS))
        reached = grant.path
        for index, step in enumerate(folders):
            rest = [*folders[index + 1 :], name]
            if len(rest) < unresolved_names and (stored := self._stored_name(folder, reached, step)) != step:
                return _Detour(os.path.join(reached, stored, *rest), len(rest), is_link=False)
            try:
                folder = os.open(step, STEP_FLAGS, dir_fd=folder)
            except FileNotFoundError:
                return Place(path, folder, name, None, tuple(folders[index:]))
            except NotADirectoryError:
                if not stat.S_ISLNK(os.lstat(step, dir_fd=folder).st_mode):
                    raise
                target = os.path.join(reached, os.readlink(step, dir_fd=folder), *rest)
                return _Detour(target, min(unresolved_names, len(rest)), is_link=True)
            os.close(self._open_fds.pop())  # only the deepest folder stays open
            self.keep(folder)
            reached = join(reached, step)
        if unresolved_names and (stored := self._stored_name(folder, reached, name)) != name:
            return _Detour(join(reached, stored), 0, is_link=False)
        try:
            status = os.lstat(name, dir_fd=folder)
        except FileNotFoundError:
            return Place(path, folder, name, None)
        if not stat.S_ISREG(status.st_mode):  # a link may stand for a directory
            require(decide_path(self.files, path, access, is_dir=True))
        if follow and stat.S_ISLNK(status.st_mode):
            return _Detour(os.path.join(reached, os.readlink(name, dir_fd=folder)), 0, is_link=True)
        return Place(path, folder, name, status)

    def _stored_name(self, folder: int, path: str, asked: str) -> str:
        """Return the name on disk that `asked` stands for. Hidden entries are ignored, so the reply reveals none."""
        if not has_other_spellings(asked):
            return asked
        if "\\" not in asked and os.access(asked, os.F_OK, dir_fd=folder, follow_symlinks=False):
            return asked
        try:
            fd = os.open(".", LIST_FLAGS, dir_fd=folder)
        except PermissionError:
            return asked
        try:
            with os.scandir(fd) as listing:
                is_file = {entry.name: entry.is_file(follow_symlinks=False) for entry in listing}
        finally:
            os.close(fd)
        candidates = [
            name
            for name in candidates_for(asked, is_file)
            if not decide_path(self.files, join(path, name), "read", is_dir=not is_file[name]).denied
        ]
        return choose_name(asked, candidates)

    def open_file(self, place: Place) -> tuple[int, os.stat_result]:
        require_file_type(place.path, place.existing(), stat.S_IFREG)
        fd, status = open_regular(place.folder, place.name, place.path)
        return self.keep(fd), status

    def open_directory(self, place: Place) -> int:
        require_file_type(place.path, place.existing(), stat.S_IFDIR)
        return self.keep(os.open(place.name, LIST_FLAGS, dir_fd=place.folder))
