"""Where a history's layers lie. An overlay needs them on a local disk, and a copy is slow on any other."""

import hashlib
import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from stockade.monitor.locks import liveness
from stockade_policy.builtin import TRANSIT
from stockade_policy.paths import join
from stockade_policy.policy import Policy
from stockade_sandbox import mount_table
from stockade_sandbox.diagnose import NoLayer

COPY = "copy-"  # starts the name of a folder that is kept for the next program

_TEMPORARY = ("/var/tmp", "/tmp")
_DISKS = ("ext4", "ext3", "xfs", "btrfs", "zfs", "f2fs", "bcachefs")
_OTHER_LOCAL = ("overlay", "tmpfs")


def places_for(history: str) -> list[str]:
    """All that `choose` can give. Every policy hides a folder whose name starts like these."""
    name = f"{TRANSIT}layers-{os.getuid()}-{hashlib.sha256(os.fsencode(history)).hexdigest()[:16]}"
    return [history, *(join(os.path.realpath(folder), name) for folder in _TEMPORARY)]


def is_private(folder: str) -> bool:
    """Another user can take a name in a temporary folder first."""
    with suppress(OSError):
        status = os.lstat(folder)
        return status.st_mode == stat.S_IFDIR | 0o700 and status.st_uid == os.geteuid()
    return False


def choose(policy: Policy, history: str) -> str:
    """The history's own folder, unless a temporary one lies on a better file system. That is then made."""
    mounts = mount_table.read()

    def kind_of(folder: str) -> str:
        mount = mount_table.showing(mounts, folder)
        return mount.kind if mount else ""

    own = kind_of(history)
    if own in (*_DISKS, "tmpfs"):  # from its own folder, a layer lands by a rename
        return history
    for better in (_DISKS,) if own in _OTHER_LOCAL else (_DISKS, _OTHER_LOCAL):
        for place in places_for(history)[1:]:
            if kind_of(os.path.dirname(place)) in better and not policy.files.grant_for(place):
                with suppress(OSError):
                    os.mkdir(place, 0o700)
                if is_private(place):
                    return place
    return history


def make_folder(folder: str) -> None:
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except OSError as error:
        raise NoLayer(f"{folder} cannot be made: {error.strerror}") from None


@contextmanager
def _first_free(names: Iterator[str]) -> Iterator[str]:
    """Meanwhile, no other process uses it or takes it for abandoned."""
    for folder in names:
        make_folder(folder)
        with ExitStack() as stack:
            try:
                stack.enter_context(liveness.claim_folder(folder))
            except (BlockingIOError, FileNotFoundError):  # in use, or removed as abandoned just now
                continue
            yield folder
            return


@contextmanager
def locked_folder(layers: str) -> Iterator[str]:
    """A new one. It is removed afterwards if it is empty."""
    with _first_free(join(layers, os.urandom(8).hex()) for _ in itertools.count()) as folder:
        try:
            yield folder
        finally:
            with suppress(OSError):
                os.rmdir(folder)


def folder_for_copy(layers: str, path: str) -> AbstractContextManager[str]:
    """One that holds an earlier copy of the path, if no other program is using that."""
    name = COPY + hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    return _first_free(join(layers, f"{name}-{number}") for number in itertools.count())
