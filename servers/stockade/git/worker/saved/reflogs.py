"""Reading and rewriting reflogs. The text has the format of git's own file, even in a repository with a reftable."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stockade.git.worker import unfinished
from stockade.git.worker.repository import Repository

STASH = "refs/stash"

_ANY_BYTES = "latin-1"  # a message need not be UTF-8
_LINE = re.compile(r"([0-9a-f]{40,64}) ([0-9a-f]{40,64}) ([^<]*?) ?<([^>]*)> (\d+ [-+]\d{4})\t?(.*)")
_FIELDS = "--format=%H%x00%gn%x00%ge%x00%gD%x00%gs"


class Entry(NamedTuple):
    old: str
    new: str
    name: str
    email: str
    date: str  # in seconds, and then the time zone
    message: str


def parse(log: str) -> list[Entry]:
    """Return a reflog's entries, the oldest first. Damaged lines are skipped, as in git."""
    lines = os.fsdecode(log.encode(_ANY_BYTES)).split("\n")
    return [Entry(*found.groups()) for line in lines if (found := _LINE.fullmatch(line))]


def _as_bytes(entries: Iterable[Entry]) -> bytes:
    lines = (f"{each.old} {each.new} {each.name} <{each.email}> {each.date}\t{each.message}\n" for each in entries)
    return os.fsencode("".join(lines))


def _path(repo: Repository, ref: str) -> Path:
    return Path(repo.layout.git_dir if ref == "HEAD" else repo.layout.common_dir, "logs", ref)


def read(repo: Repository, ref: str) -> str:
    """Return a ref's reflog, or "" if it has none."""
    if not unfinished.has_file(repo, "reftable"):
        path = _path(repo, ref)
        return path.read_bytes().decode(_ANY_BYTES) if path.is_file() else ""
    options = ("--walk-reflogs", "-z", "--date=raw", _FIELDS)
    output = repo.run("log", *options, "--end-of-options", ref, "--", codes=(0, 128))
    fields = iter(os.fsdecode(output).split("\0"))
    entries = [
        Entry("", commit, name, email, selector.rpartition("{")[2].removesuffix("}"), message)
        for commit, name, email, selector, message in zip(fields, fields, fields, fields, fields, strict=False)
    ]
    return _as_bytes(chained(entries[::-1])).decode(_ANY_BYTES)


def ids(log: str) -> set[str]:
    return {name for entry in parse(log) for name in (entry.old, entry.new) if name.strip("0")}


def chained(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield the entries with each `old` id set to the previous entry's `new` id."""
    previous = ""
    for entry in entries:
        yield entry._replace(old=previous or "0" * len(entry.new))
        previous = entry.new


def entries_without(missing: Collection[str], log: str) -> list[Entry]:
    """Return a reflog's entries, except those that lead to a missing commit or delete the ref.

    An entry that starts at a missing commit is made to start where the last kept entry ends.
    """
    kept: list[Entry] = []
    for entry in parse(log):
        if entry.new in missing or not entry.new.strip("0"):
            continue
        if entry.old in missing:
            entry = entry._replace(old=kept[-1].new if kept else "0" * len(entry.old))
        kept.append(entry)
    return kept


def write(repo: Repository, ref: str, entries: Sequence[Entry]) -> None:
    """Replace a ref's reflog, and point the ref at the last entry's commit."""
    if unfinished.has_file(repo, "reftable"):
        _replay(repo, ref, entries)
        return
    repo.run("update-ref", "--no-deref", "--create-reflog", ref, entries[-1].new)
    path = _path(repo, ref)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_as_bytes(entries))


def _replay(repo: Repository, ref: str, entries: Sequence[Entry]) -> None:
    """Write a reflog by moving the ref once for each entry, since a reftable cannot be edited directly.

    Git logs nothing if the ref does not move. So a temporary entry is put between two equal stashes.
    """
    update = ("update-ref", "--no-deref", "--create-reflog")
    repo.run("update-ref", "--no-deref", "-d", ref)
    previous = ""
    for entry in entries:
        is_repeated = ref == STASH and entry.new == previous
        if is_repeated:
            repo.run(*update, ref, f"{entry.new}^")
        with repo.as_committer(entry.name, entry.email, entry.date):
            message = ("-m", entry.message) if entry.message else ()
            repo.run(*update, *message, ref, entry.new)
        if is_repeated:
            repo.run("reflog", "delete", "--rewrite", f"{ref}@{{1}}")
        previous = entry.new
