"""Recognising a project's folder after it has been renamed."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from stockade.guards.birth_time import birth_time_ns
from stockade.history.steps import renamed
from stockade_policy.files import Files
from stockade_policy.paths import below, join, overlaps, upwards
from stockade_policy.patterns import Patterns


def identity_of(folder: str) -> str:
    """Return a name for the folder that survives a rename: its file system's id, its inode and its birth time.

    Return its path if the folder is missing or has no birth time, since an inode number alone is soon reused.
    """
    with suppress(OSError):
        if born := birth_time_ns(folder):
            return f"{os.statvfs(folder).f_fsid}:{os.lstat(folder).st_ino}:{born}"
    return folder


def is_replaced(root: str, identity: str) -> bool:
    """Return whether another folder has taken the root's path.

    The file system's id is not compared, since a file system can get a new id when it is mounted again.
    """
    now = identity_of(root)
    return root not in (identity, now) and now.partition(":")[2] != identity.partition(":")[2]


def _possible_renames(root: str, folders: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield pairs of an old and a new path, for the root and for each folder above it.

    The new path is one of `folders`, a folder above one of them, or a sibling of the old path.
    """
    for old in list(upwards(root))[:-1]:
        yield from ((old, new) for folder in folders for new in upwards(folder))
        if overlaps(root, folders):
            with suppress(OSError):
                for name in os.listdir(os.path.dirname(old)):
                    yield old, join(os.path.dirname(old), name)


def find_renames(identities: Mapping[str, str], folders: Collection[str]) -> dict[str, str]:
    """Find the renames that have moved one of the roots in `identities`.

    Return each folder's new path by its old path.
    """
    found = {}
    for identity, root in identities.items():
        if identity != root and identity_of(root) != identity:
            for old, new in _possible_renames(root, folders):
                place = join(new, below(root, old))
                if identity_of(place) == identity and os.path.realpath(place) == place:
                    found[old] = new
                    break
    return found


def with_new_names(files: Files, folders: Mapping[str, str]) -> Files:
    """Return the rules for files, adjusted to the renamed `folders`."""

    def under_both_names(each: Patterns) -> Patterns:
        """Make each pattern apply under both the old and the new name, so that a rename lifts no guard."""
        patterns = (
            replace(
                pattern,
                bases=tuple(dict.fromkeys([*(renamed(base, folders) for base in pattern.bases), *pattern.bases])),
            )
            for pattern in each.patterns
        )
        return Patterns(tuple(patterns))

    return replace(
        files,
        grants=tuple(replace(grant, path=renamed(grant.path, folders)) for grant in files.grants),
        aliases=(),
        denials=tuple(replace(denial, patterns=under_both_names(denial.patterns)) for denial in files.denials),
        lifted=under_both_names(files.lifted),
        waypoints=under_both_names(files.waypoints),
        unprotected=under_both_names(files.unprotected),
    )
