"""Which folders of the host a server in a container sees."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from stockade.calls.tool import Failure
from stockade.setup.adopt.conversion import values_of
from stockade.setup.adopt.entry import Entry
from stockade_policy.paths import below, join, within


class _Mount(NamedTuple):
    source: str  # as the entry spells it
    inside: str
    writable: bool


def _mounts(entry: Entry, words: list[str]) -> Iterator[_Mount]:
    for text in values_of(words, "--mount"):
        given = {key: value or "true" for key, _, value in (part.partition("=") for part in text.split(","))}
        if given.get("type") != "bind":
            raise Failure("it uses a volume, which has no folder on the host")
        inside = entry.expand(given.get("dst") or given.get("target") or given.get("destination", ""))
        writable = given.get("ro", given.get("readonly", "false")) in ("false", "0")
        yield _Mount(given.get("src") or given.get("source", ""), os.path.normpath(inside), writable)
    for text in values_of(words, "-v", "--volume"):
        # Not after a drive's letter, nor within ${env:NAME}.
        source, inside, modes, *_ = (*re.split(r"(?<!^[A-Za-z]):(?![^{]*\})", text), "", "")
        if not re.match(r"[/.~]|[A-Za-z]:", entry.expand(source)):
            raise Failure("it uses a volume, which has no folder on the host")
        yield _Mount(source, os.path.normpath(entry.expand(inside)), "ro" not in modes.split(","))


def on_host(entry: Entry, launcher: list[str], folders: list[str]) -> dict[str, bool]:
    """What lies behind the container's `folders`, each with whether it is writable."""
    mounts = list(_mounts(entry, launcher))
    grants = {}
    for folder in (os.path.normpath(entry.expand(word)) for word in folders):
        if around := [mount for mount in mounts if within(folder, mount.inside)]:
            nearest = max(around, key=lambda mount: len(mount.inside))
            grants[join(nearest.source, below(folder, nearest.inside))] = nearest.writable
        grants |= {mount.source: mount.writable for mount in mounts if within(mount.inside, folder)}
    if not grants:
        raise Failure("no folder of the host is mounted where it looks")
    return grants
