"""`stockade audit --verify`: following the chain of a log through its rotated files."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime

from stockade.monitor.audit import log_parts
from stockade.monitor.audit.chain import ORIGIN, Link, Start, Unchained, hash_of, link_of
from stockade.monitor.audit.reading import Log


@dataclass
class Verdict:
    fault: str = ""  # the first fault that was found
    head: Link | None = None
    start: Start | None = None  # where the log really starts
    first_place: str = ""  # the file and line number of the first record
    first_claim: Link | None = None  # the oldest line that says where the log starts
    last_claim: Start | None = None  # where the newest such line says that the log starts
    unchained: int = 0  # lines before the chain, from a version that made none
    torn: list[str] = field(default_factory=list)  # lines that a crash or a full disk cut short
    has_kept_head: bool = False  # whether the chain holds the hash that the person kept elsewhere


def _lines(log: Log) -> Iterator[tuple[str, bytes]]:
    """Yield each line after its `file:number`. Leave out a last line that a server is still writing."""
    for file in log.files():
        for number, line in enumerate(log_parts.lines_in(file), 1):
            if line.endswith(b"\n") or file is not log.newest:
                yield f"{file.name}:{number}", line.removesuffix(b"\n")


def _describe_removal(first: int, last: int, place: str) -> str:
    which = f"Record {first} was" if first == last else f"Records {first} to {last} were"
    return f"{which} removed before {place}."


def _describe_misplaced(place: str, link: Link, head: Link, rest: Iterator[tuple[str, bytes]]) -> str:
    expected = head.seq + 1
    if link.seq < expected:
        return f"{place} was moved or repeated: it is record {link.seq}, where {expected} belongs."
    for other, line in rest:
        if (later := link_of(line)) and later.seq == expected:
            return f"{place} is out of order: record {expected} belongs here, and was moved to {other}."
    return _describe_removal(expected, link.seq - 1, place)


def _fault_at_start(verdict: Verdict) -> str:
    """Describe what is wrong with the log's start, if anything.

    The log must start where its first claim says, or else later, once the lines before have expired.
    """
    found = verdict.start
    claim = verdict.first_claim
    latest = verdict.last_claim
    place = verdict.first_place
    if not found:
        return ""
    if claim and found == claim.start:
        return ""
    if found.unchained and (claim or (found.seq > 1 and verdict.unchained)):
        return f"The lines before {place} were changed, put in or stripped of their chain."
    if not claim or not claim.start or not latest or found.seq < claim.start.seq:
        return ""
    if found.seq > latest.seq:
        return _describe_removal(latest.seq, found.seq - 1, place)
    if latest == claim.start:
        return f"The lines before {place}, which an older version wrote, were removed."
    if not claim.has_expired(time.time()):
        return f"The lines before {place} were removed before they had been kept for audit.keep_for."
    return ""


def _describe_lone_part(log: Log, verdict: Verdict) -> str:
    """Return an explanation if the person gave one rotated part in place of the whole log."""
    whole, start, head = log_parts.log_of(log.path), verdict.start, verdict.head
    if not whole or log.parts or not start or not head or start.unchained:
        return ""
    return (
        f"{log.path} is one file of a log. Its records {start.seq} to {head.seq} fit together, "
        f"but only the whole log can be verified: give {whole}."
    )


def verify(log: Log, kept_head: str) -> Verdict:
    try:
        if part := next(filter(log_parts.compressed_copy_differs, log.parts), None):
            return Verdict(f"{part}{log_parts.COMPRESSED} is no copy of {part}: one of them was changed or put in.")
        verdict = _follow_chain(_lines(log), kept_head)
    except log_parts.Damaged as damaged:
        return Verdict(str(damaged))
    if not verdict.fault and (fault := _fault_at_start(verdict)):
        verdict.fault = _describe_lone_part(log, verdict) or fault
    if verdict.fault and log.parts and not log_parts.status_of(log.parts[0]):
        with closing(Log(log.path)) as again:
            if again.parts != log.parts:  # a server deleted expired files while we read
                return verify(again, kept_head)
    return verdict


def _follow_chain(lines: Iterator[tuple[str, bytes]], kept_head: str) -> Verdict:
    verdict = Verdict()
    unchained = Unchained()
    last_place = ""
    damaged = ""  # the first line since the last chained one that is no whole record
    for place, line in lines:
        link = link_of(line)
        head = verdict.head
        if not link and not head:
            unchained.add(line)
        if not link and not line.rstrip().endswith(b"}"):
            damaged = damaged or place
            verdict.torn.append(place)
            continue
        if not link and not head and b',"prev":' not in line:
            verdict.unchained += 1
            continue
        if not link:
            verdict.fault = f"{place} is not chained: it was changed or put in, or an older version wrote it."
        elif hash_of(line) != link.hash:
            verdict.fault = f"{place} was changed."
        elif not head and not link.is_first and link.prev != ORIGIN.hash:
            verdict.fault = f"{damaged} was changed." if damaged else f"Records were removed or changed before {place}."
        elif not head and link.is_first and not place.endswith(":1"):
            verdict.fault = f"Lines were put in before {place}, which opened its file."
        elif head and link.seq != head.seq + 1:
            verdict.fault = f"{damaged} was changed." if damaged else _describe_misplaced(place, link, head, lines)
        elif head and link.prev != head.hash:
            verdict.fault = f"{last_place} was changed, and given a new hash."
        if verdict.fault or not link:
            break
        verdict.head = link
        if not head:
            verdict.start = unchained.before(link.seq)
            verdict.first_place = place
        if link.start:
            verdict.first_claim = verdict.first_claim or link
            verdict.last_claim = link.start
        verdict.has_kept_head |= kept_head in (link.hash, link.prev)
        last_place = place
        damaged = ""
    else:
        if damaged and verdict.head:
            verdict.fault = f"{damaged} was changed, or a crash cut it short."
    return verdict


def report(path: str, verdict: Verdict) -> Iterator[str]:
    if verdict.unchained:
        state = (
            "but are as they were when this version first wrote" if verdict.first_claim else "and cannot be verified"
        )
        yield f"{path}: {verdict.unchained} lines from an older version are not chained, {state}."
    if verdict.torn:
        yield f"{path}: {len(verdict.torn)} lines are cut short and are no part of the chain, first {verdict.torn[0]}."
    if verdict.start and verdict.start.seq > 1:
        claim = verdict.first_claim
        if claim and claim.start and claim.start.seq < verdict.start.seq:
            yield f"{path}: earlier records expired on {datetime.fromtimestamp(claim.until):%Y-%m-%d}."
        else:
            yield f"{path}: earlier records are gone. An older version deleted files without noting it."
    if verdict.head and verdict.start:
        yield f"{path}: records {verdict.start.seq} to {verdict.head.seq} are intact. Keep this head elsewhere:"
        yield verdict.head.hash
    elif not verdict.unchained:
        yield f"{path} has no records."
