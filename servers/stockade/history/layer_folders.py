"""Choosing where a history's layers lie. An overlay needs them on a local disk, and a copy is slow anywhere else."""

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

COPY_PREFIX = "copy-"  # starts the name of a folder whose copy is kept for the next program

_TEMPORARY_FOLDERS = ("/var/tmp", "/tmp")
_DISK_TYPES = ("ext4", "ext3", "xfs", "btrfs", "zfs", "f2fs", "bcachefs")
_OTHER_LOCAL_TYPES = ("overlay", "tmpfs")


def places_for(history: str) -> list[str]:
    """Return every folder that `choose` can return, the history's own first.

    Every policy hides a folder whose name starts like those of the temporary ones.
    """
    name = f"{TRANSIT}layers-{os.getuid()}-{hashlib.sha256(os.fsencode(history)).hexdigest()[:16]}"
    return [history, *(join(os.path.realpath(folder), name) for folder in _TEMPORARY_FOLDERS)]


def is_private(folder: str) -> bool:
    """Return whether this is a real folder that only we can use.

    In a temporary folder, another user can take a name first.
    """
    with suppress(OSError):
        status = os.lstat(folder)
        return status.st_mode == stat.S_IFDIR | 0o700 and status.st_uid == os.geteuid()
    return False


def choose(policy: Policy, history: str) -> str:
    """Return the folder for the layers: the history's own, or a private temporary one on a better file system.

    The temporary folder is created if it is missing.
    """
    mounts = mount_table.read()

    def file_system_of(folder: str) -> str:
        mount = mount_table.mount_of(mounts, folder)
        return mount.kind if mount else ""

    own_type = file_system_of(history)
    if own_type in (*_DISK_TYPES, "tmpfs"):  # from the history's own folder, a layer can land by a rename
        return history
    preferences = [_DISK_TYPES] if own_type in _OTHER_LOCAL_TYPES else [_DISK_TYPES, _OTHER_LOCAL_TYPES]
    for better_types in preferences:
        for place in places_for(history)[1:]:
            if file_system_of(os.path.dirname(place)) in better_types and not policy.files.grant_for(place):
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
def _claim_first_free(names: Iterator[str]) -> Iterator[str]:
    """Create and claim the first of these folders that is free.

    While it is claimed, no other process uses the folder or removes it as abandoned.
    """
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
    """Create and claim a new folder in `layers`. Remove it afterwards if it is empty."""
    with _claim_first_free(join(layers, os.urandom(8).hex()) for _ in itertools.count()) as folder:
        try:
            yield folder
        finally:
            with suppress(OSError):
                os.rmdir(folder)


def folder_for_copy(layers: str, path: str) -> AbstractContextManager[str]:
    """Claim a folder for a copy of the path.

    Reuse the folder of an earlier copy, unless another program is using it.
    """
    name = COPY_PREFIX + hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    return _claim_first_free(join(layers, f"{name}-{number}") for number in itertools.count())
