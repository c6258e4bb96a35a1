"""Finding files by name and by content."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from stockade.calls.text import fit, one_line
from stockade.calls.tool import Failure, Reply
from stockade.filesystem.arguments import SearchFiles, SearchText
from stockade.filesystem.worker import globs
from stockade.filesystem.worker.ignore import Ignores
from stockade.filesystem.worker.read import SNIFF, refuse_binary
from stockade.filesystem.worker.walk import Entry, Walk
from stockade.filesystem.worker.workspace import Workspace, open_regular
from stockade_policy.paths import below, join

BLOCK = 1 << 20
MAX_LINE = 400

# The offset of the first match in a block at or after a position, or -1.
Find = Callable[[bytes, int], int]


def _reply(space: Workspace, lines: Iterator[str], walk: Walk, narrow: str) -> Reply:
    with closing(lines):  # type: ignore[type-var]
        kept, more = fit(lines, space.limits.output_chars)
    cut = f"Cut after {len(kept)} lines. For the rest, narrow the {narrow}. " if more else ""
    return Reply("\n".join(kept) if kept or more else "No matches found", (cut + walk.notice).strip())


def search_files(space: Workspace, args: SearchFiles) -> Reply:
    place = space.locate(args.path, "read")
    wanted, excluded = globs.matcher([args.pattern]), globs.matcher(args.exclude_patterns)
    start = len(join(place.path, "x")) - 1

    def select(fd: int, path: str, entries: list[Entry]) -> list[Entry]:
        return [e for e in entries if not excluded(join(path, e.name)[start:])] if args.exclude_patterns else entries

    walk = Walk(space.files, select)
    levels = None if "**" in args.pattern or "!" in args.pattern else args.pattern.count("/") + 1
    entries = walk.entries(space.open_directory(place), place.path, levels)
    paths = (f"{path.rstrip('/')}/{entry.name}" for _, path, entry in entries)
    return _reply(space, (one_line(path) for path in paths if wanted(path[start:])), walk, "path or the pattern")


def search_text(space: Workspace, args: SearchText) -> Reply:
    place = space.locate(args.path, "read")
    find = _finder(args)
    wanted = globs.matcher([args.glob], anywhere=True) if args.glob else None
    walk = Walk(space.files, Ignores(space, place.path).select)

    def lines() -> Iterator[str]:
        if not place.is_dir:
            fd, _ = space.open_file(place)
            refuse_binary(place.path, os.pread(fd, SNIFF, 0))
            yield from _matches(fd, place.path, find, args.context)
            return
        for folder, path, entry in walk.entries(space.open_directory(place), place.path):
            path = join(path, entry.name)
            if entry.is_file(follow_symlinks=False) and (not wanted or wanted(below(path, place.path))):
                try:
                    fd, _ = open_regular(folder, entry.name, path)
                except (OSError, Failure):
                    walk.skipped.append(path)
                    continue
                try:
                    yield from _matches(fd, path, find, args.context)
                finally:
                    os.close(fd)

    return _reply(space, lines(), walk, "path, the glob or the pattern")


def _finder(args: SearchText) -> Find:
    import re2

    options = re2.Options()
    options.case_sensitive, options.never_nl = not args.ignore_case, True
    options.never_capture, options.log_errors = True, False
    try:
        regex: Any = re2.compile(b"(?m)" + args.pattern.encode(), options)
    except re2.error as error:
        reason = os.fsdecode(error.args[0]).replace("(?m)", "")
        raise Failure(f"Bad pattern: {reason}. RE2 has no look-around or back-references; escape ( and [.") from None

    def find(block: bytes, position: int) -> int:
        found = regex.search(block, position)
        return int(found.start()) if found else -1

    return find


def _blocks(fd: int) -> Iterator[tuple[bytes, bool]]:
    """Whole lines with plain line ends, and whether more follow. A line longer than a block is split."""
    position = 0
    while block := os.pread(fd, BLOCK, position):
        if not position and block.find(b"\0", 0, SNIFF) >= 0:
            return
        if more := len(block) == BLOCK:
            block = block[: block.rfind(b"\n") + 1 or BLOCK]
        text = block if position else block.removeprefix(b"\xef\xbb\xbf")
        yield text.replace(b"\r\n", b"\n") if b"\r" in text else text, more
        position += len(block)
        if not more:
            return


def _matches(fd: int, path: str, find: Find, context: int) -> Iterator[str]:
    """Lines as grep prints them: `path:7:match`, `path-8-context`, and `--` after a group."""
    number, owed, open_group = 1, 0, False
    before: deque[bytes] = deque(maxlen=context)
    for block, more in _blocks(fd):
        position = 0
        while position < len(block):
            found = find(block, position)
            start = len(block) if found < 0 else max(position, block.rfind(b"\n", position, found) + 1)
            if start == len(block) and not (more or owed or open_group):
                return
            while owed and position < start:
                end = block.find(b"\n", position) + 1 or len(block)
                yield _line(path, "-", number, block[position:end], 0)
                position, number, owed = end, number + 1, owed - 1
            skipped = block.count(b"\n", position, start)
            if context and position < start:
                if open_group and len(before) + skipped > context:
                    open_group = False
                    yield "--"
                before.extend(block[position:start].removesuffix(b"\n").rsplit(b"\n", context)[-context:])
            number += skipped
            if start == len(block):
                break
            for distance in range(len(before), 0, -1):
                yield _line(path, "-", number - distance, before.popleft(), 0)
            position = block.find(b"\n", start) + 1 or len(block)
            yield _line(path, ":", number, block[start:position], found - start)
            number, owed, open_group = number + block.endswith(b"\n", 0, position), context, context > 0
    if open_group:
        yield "--"


def _line(path: str, mark: str, number: int, line: bytes, column: int) -> str:
    line = line.removesuffix(b"\n")
    start = max(0, min(column - MAX_LINE // 4, len(line) - MAX_LINE))
    text = line[start : start + MAX_LINE].decode(errors="replace")
    if len(line) > MAX_LINE:
        text = "[...]" * (start > 0) + text.strip("\ufffd") + "[...]" * (start + MAX_LINE < len(line))
    return f"{one_line(path)}{mark}{number}{mark}{text}"
