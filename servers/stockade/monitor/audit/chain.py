"""The audit log's hash chain.

Each line ends with where the log starts, the line's number, the previous line's hash, and its own hash.
"""

import hashlib
import re
from collections.abc import Iterable

from msgspec import Struct

KEPT_FORMAT = 1
MAX_ENDING_BYTES = 400

_ENDING = re.compile(
    rb'(?:"kept":\{"version":1,"from":(?P<start>\d{1,18})(?:,"unchained":"(?P<unchained>[0-9a-f]{64})")?'
    rb',"until":(?P<until>\d{1,30})\},)?'
    rb'"seq":(?P<seq>\d{1,18})(?P<first>,"first":true)?,"prev":"(?P<prev>[0-9a-f]{64})","hash":"(?P<hash>[0-9a-f]{64})"}$',
    re.MULTILINE,
)
_HASH_BYTES = len(',"hash":""}') + 64


class Start(Struct, frozen=True):
    """Where the log begins. Each line repeats it, so the newest line vouches for the oldest."""

    seq: int
    unchained: str = ""  # the hash of the lines before that record, if there are any


class Link(Struct, frozen=True):
    """The chain's fields of one line."""

    seq: int
    hash: str
    prev: str = ""
    is_first: bool = False  # whether the line opened its file
    start: Start | None = None  # None in lines from older servers
    until: int = 0  # the Unix time before which neither this line nor an earlier one may be deleted

    def has_expired(self, now: float) -> bool:
        return self.start is not None and self.until <= now


ORIGIN = Link(0, "0" * 64)


class Unchained:
    """Hashes the lines before the first record: those of a version that made no chain, and any that were cut short."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._is_empty = True

    def add(self, line: bytes) -> None:
        self._hash.update(line + b"\n")
        self._is_empty = False

    def before(self, seq: int) -> Start:
        """Return the log's start, if the record `seq` follows these lines."""
        return Start(seq, "" if self._is_empty else self._hash.hexdigest())


def start_of(lines: Iterable[bytes]) -> Start:
    """Return where a log with these lines starts. If it has no record, the next one written will be its first."""
    unchained = Unchained()
    for line in (each.removesuffix(b"\n") for each in lines):
        if link := link_of(line):
            return unchained.before(link.seq)
        unchained.add(line)
    return unchained.before(1)


def _link(found: re.Match[bytes]) -> Link:
    start = Start(int(found["start"]), (found["unchained"] or b"").decode()) if found["start"] else None
    digest, prev = found["hash"].decode(), found["prev"].decode()
    return Link(int(found["seq"]), digest, prev, bool(found["first"]), start, int(found["until"] or 0))


def link_of(line: bytes) -> Link | None:
    """Return the link of a line that is given without its line break, or None if the line is not chained."""
    if not line.startswith(b',"hash":"', len(line) - _HASH_BYTES):  # quicker, for a long log without a chain
        return None
    found = _ENDING.search(line, max(0, len(line) - MAX_ENDING_BYTES))
    return _link(found) if found else None


def last_link(lines: Iterable[bytes]) -> Link | None:
    last = None
    for line in lines:
        last = link_of(line.removesuffix(b"\n")) or last
    return last


def hash_of(line: bytes) -> str:
    return hashlib.sha256(line[:-_HASH_BYTES]).hexdigest()


def chained(record: bytes, head: Link, start: Start, until: int, *, is_first: bool) -> tuple[bytes, Link]:
    """Return the line that follows `head`, and its link. `record` is a JSON object."""
    seq = head.seq + 1
    unchained = f',"unchained":"{start.unchained}"' if start.unchained else ""
    kept = f'"kept":{{"version":{KEPT_FORMAT},"from":{start.seq}{unchained},"until":{until}}}'
    first = ',"first":true' if is_first else ""
    hashed = record[:-1] + f',{kept},"seq":{seq}{first},"prev":"{head.hash}"'.encode()
    digest = hashlib.sha256(hashed).hexdigest()
    return b'%b,"hash":"%b"}' % (hashed, digest.encode()), Link(seq, digest, head.hash, is_first, start, until)
