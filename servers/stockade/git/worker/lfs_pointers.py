"""Reading LFS pointers, and finding the objects of hidden files. Anybody can write a pointer to any object."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from stockade.git.worker.repository import Repository
from stockade_policy.paths import join

MAX_POINTER_BYTES = 1024

_VERSION = re.compile(rb"^\s*version https?://(git-lfs|hawser|git-media)")
_OID = re.compile(rb"^oid sha256:([0-9a-f]{64})\s*$", re.MULTILINE)
_SIZE = re.compile(rb"^size (\d+)\s*$", re.MULTILINE)
_RAW = ("--raw", "-z", "--no-abbrev", "--no-renames")


class Pointer(NamedTuple):
    oid: str
    size: int
    path: str


def object_path(git_dir: str, oid: str) -> str:
    return join(git_dir, f"lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}")


def pointers_among(repo: Repository, blobs: dict[str, str]) -> list[Pointer]:
    """Return the LFS pointers among `blobs`, which maps ids to paths.

    A blob that a partial clone lacks was never checked out, and is skipped.
    """
    rows = map(bytes.split, repo.run("cat-file", "--batch-check", stdin=_lines(repo.present(blobs))).splitlines())
    small = [row[0].decode() for row in rows if row[1] == b"blob" and int(row[2]) <= MAX_POINTER_BYTES]
    found = []
    with repo.stream("cat-file", "--batch", stdin=_lines(small)) as out:
        for blob in small:
            content = out.read(int(out.readline().split()[2]) + 1)
            if _VERSION.match(content) and (oid := _OID.search(content)) and (size := _SIZE.search(content)):
                found.append(Pointer(oid[1].decode(), int(size[1]), blobs[blob]))
    return found


def _lines(ids: Iterable[str]) -> bytes:
    return "".join(f"{each}\n" for each in ids).encode()


def new_blobs(repo: Repository, *words: str) -> Iterator[tuple[str, str]]:
    """Run a `log` or `diff-tree`, and yield the id and the path of each file that is added or changed."""
    with repo.stream(words[0], *_RAW, *words[1:]) as out:
        fields = _fields(out)
        for change in fields:
            record = change.split()  # the old and new modes, the old and new ids, and a status letter
            if not record:  # an empty field lies between some commits
                continue
            path = os.fsdecode(next(fields))
            new_mode, new_id = record[len(record) // 2 - 1], record[-2]
            if new_mode.startswith(b"100"):  # a regular file
                yield new_id.decode(), path


def _fields(out: IO[bytes]) -> Iterator[bytes]:
    rest = b""
    while chunk := out.read(1 << 16):
        *whole, rest = (rest + chunk).split(b"\0")
        yield from whole


def hidden_objects(repo: Repository) -> dict[str, str]:
    """Map each LFS object that a hidden path has, in the index or in any commit, to that path."""
    staged = (entry.partition("\t") for entry in repo.run_fields("ls-files", "-z", "--stage"))
    blobs = {about.split()[1]: path for about, _, path in staged if repo.hidden(path)}
    is_hidden: dict[str, bool] = {}
    for blob, path in new_blobs(repo, "log", "--all", "--reflog", "--root", "-c", "--format="):
        if path not in is_hidden:
            is_hidden[path] = bool(repo.hidden(path))
        if is_hidden[path]:
            blobs[blob] = path
    return {pointer.oid: pointer.path for pointer in pointers_among(repo, blobs)} if blobs else {}
