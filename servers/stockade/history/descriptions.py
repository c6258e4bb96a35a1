"""Finding the histories of a user account, by the description that lies beside each history's folder."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, structs

from stockade.calls.frames import unpack
from stockade.guards.stamp import Stamp, stamp
from stockade.history.identity import find_renames, is_replaced, with_new_names
from stockade.history.steps import (
    LANDING_JOURNAL,
    renamed,
)
from stockade_policy import model
from stockade_policy.files import Files
from stockade_policy.paths import join, overlaps
from stockade_policy.policy import Policy

MAX_REMEMBERED = 10_000


class Description(Struct, frozen=True):
    """The description of a history. It is stored beside the history's folder, where no worker can change it."""

    files: Files
    user: str | None
    settings: model.History | None
    version: int = 2
    identities: dict[str, str] = {}  # as in `HistorySetup`; version 1 has none
    first_identities: dict[str, str] = {}
    was_off: float = 0  # when a server last took over from one that had the history off
    longest_keep: float = 0  # the longest `history.keep` of all the servers that have used the history


class StoredHistory(NamedTuple):
    """A history's folder, with its description."""

    folder: str
    about: Description

    def under_present_names(self, near: Collection[str]) -> "StoredHistory":
        """Return this history with the present paths of its roots, if they have been renamed.

        The new paths are searched for in and above the folders in `near`, and beside the old paths.
        """
        about = self.about
        if not (names := find_renames(about.identities, near)):
            return self
        identities = {identity: renamed(root, names) for identity, root in about.identities.items()}
        return StoredHistory(
            self.folder, structs.replace(about, files=with_new_names(about.files, names), identities=identities)
        )

    @property
    def replaced_roots(self) -> list[str]:
        """The roots whose paths now belong to other folders."""
        return [root for identity, root in self.about.identities.items() if is_replaced(root, identity)]

    @property
    def is_in_place(self) -> bool:
        return not self.replaced_roots and all(map(os.path.isdir, self.about.files.write_roots))


def histories_folder(policy: Policy) -> str:
    """Return the folder that contains all of this user account's histories."""
    return join(policy.state_folder, "history")


def folders(policy: Policy) -> list[str]:
    """Return the folder of each of this user account's histories."""
    return sorted(str(path.with_suffix("")) for path in Path(histories_folder(policy)).glob("*.json"))


def _read(folder: str) -> Description:
    return unpack(Path(f"{folder}.json").read_bytes(), Description)


def read_descriptions(chosen: Iterable[str]) -> Iterator[StoredHistory]:
    """Read the description of each chosen history. Skip those that are missing or damaged."""
    for folder in chosen:
        with suppress(OSError, ValueError):
            yield StoredHistory(folder, _read(folder))


@lru_cache(maxsize=MAX_REMEMBERED)
def _write_roots(folder: str, version: Stamp) -> list[str]:
    return _read(folder).files.write_roots


def overlapping(policy: Policy, roots: Collection[str]) -> Iterator[str]:
    """Yield the folders of the histories whose write grants overlap these roots.

    A description is large, and a server has many users, so each is read again only when it has been replaced.
    """
    for folder in folders(policy):
        with suppress(OSError, ValueError):
            if any(overlaps(root, roots) for root in _write_roots(folder, stamp(f"{folder}.json"))):
                yield folder


def unreadable(policy: Policy) -> list[str]:
    """Return the paths of the descriptions that are damaged."""
    return [f"{folder}.json" for folder in folders(policy) if not any(read_descriptions([folder]))]


def has_journal(folder: str) -> bool:
    """Return whether the history's journal is not empty, which means that a landing has not ended."""
    with suppress(OSError):
        return bool(os.lstat(f"{folder}/{LANDING_JOURNAL}").st_size)
    return False
