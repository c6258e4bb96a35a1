"""Knowing a project's folder again under a new name."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from stockade.guards.birth_time import birth_time_ns
from stockade.history.steps import renamed
from stockade_policy.files import Files
from stockade_policy.paths import below, join, upwards
from stockade_policy.patterns import Patterns


def identity_of(folder: str) -> str:
    """Its path, if it is missing or has no birth time: an inode number alone is soon used again."""
    with suppress(OSError):
        if born := birth_time_ns(folder):
            return f"{os.statvfs(folder).f_fsid}:{os.lstat(folder).st_ino}:{born}"
    return folder


def _guesses(root: str, folders: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The root, or a folder above it, could have become one of the folders, or one above them."""
    return ((old, new) for folder in folders for new in upwards(folder) for old in upwards(root) if old != "/")


def new_names(identities: Mapping[str, str], folders: Iterable[str]) -> dict[str, str]:
    """Folders that have been renamed, such that one of these roots now lies in or above one of `folders`."""
    found = {}
    for identity, root in identities.items():
        if identity != root and identity_of(root) != identity:
            for old, new in _guesses(root, folders):
                if identity_of(join(new, below(root, old))) == identity:
                    found[old] = new
    return found


def with_new_names(files: Files, folders: Mapping[str, str]) -> Files:
    def moved(each: Patterns) -> Patterns:
        """A pattern holds under both names."""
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
        denials=tuple(replace(denial, patterns=moved(denial.patterns)) for denial in files.denials),
        lifted=moved(files.lifted),
        waypoints=moved(files.waypoints),
        unprotected=moved(files.unprotected),
    )
