"""Knowing a project's folder again under a new name."""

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
    """Its path, if it is missing or has no birth time: an inode number alone is soon used again."""
    with suppress(OSError):
        if born := birth_time_ns(folder):
            return f"{os.statvfs(folder).f_fsid}:{os.lstat(folder).st_ino}:{born}"
    return folder


def is_replaced(root: str, identity: str) -> bool:
    """Whether another folder has taken its name. A file system can get another id when it is mounted again."""
    now = identity_of(root)
    return root not in (identity, now) and now.partition(":")[2] != identity.partition(":")[2]


def _guesses(root: str, folders: Collection[str]) -> Iterator[tuple[str, str]]:
    """The root, or a folder above it, could have become one of the folders, one above them, or one beside itself."""
    for old in list(upwards(root))[:-1]:
        yield from ((old, new) for folder in folders for new in upwards(folder))
        with suppress(OSError):
            for name in os.listdir(os.path.dirname(old)) if overlaps(root, folders) else ():
                yield old, join(os.path.dirname(old), name)


def new_names(identities: Mapping[str, str], folders: Collection[str]) -> dict[str, str]:
    """Folders that have been renamed, such that one of these roots now lies elsewhere."""
    found = {}
    for identity, root in identities.items():
        if identity != root and identity_of(root) != identity:
            for old, new in _guesses(root, folders):
                place = join(new, below(root, old))
                if identity_of(place) == identity and os.path.realpath(place) == place:
                    found[old] = new
                    break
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
