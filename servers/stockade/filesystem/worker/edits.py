"""Applying `oldText` and `newText` to a file's text. Every byte outside a match stays as it was."""

import os.path
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import islice

from stockade.calls.tool import Failure
from stockade.filesystem.arguments import Change

Span = tuple[int, int, str]  # what to replace, and with what

MAX_MATCHES = 100_000


def apply(text: str, changes: Sequence[Change], most: int) -> str:
    foreign = not text.isascii() and re.search("[\udc80-\udcff]", text)
    for number, change in enumerate(changes, 1):
        try:
            if foreign and not change.new_text.isascii():
                raise Failure("the file is not UTF-8, so only ASCII can be added. Convert it to UTF-8 first.")
            spans = _spans(text, change)
            if len(text) + sum(len(new) - (end - start) for start, end, new in spans) > most:
                raise Failure("the file would grow past what edit_file takes.")
        except Failure as failure:
            raise Failure(f"Nothing was changed. Edit {number} of {len(changes)}: {failure}") from None
        parts: list[str] = []
        position = 0
        for start, end, new in spans:
            parts += text[position:start], new
            position = end
        text = "".join((*parts, text[position:]))
    return text


def _spans(text: str, change: Change) -> list[Span]:
    if not change.old_text and text:
        raise Failure("oldText is empty. To add to the end, use write_file with append.")
    # An oldText that spells out its carriage returns is taken at its word.
    if "\r" not in text or ("\r" in change.old_text and change.old_text in text):
        old = change.old_text if "\r" in text else change.old_text.replace("\r\n", "\n")
        return _find(text, old, change.new_text, change.replace_all)
    plain = text.replace("\r\n", "\n")
    old, new = (part.replace("\r\n", "\n") for part in (change.old_text, change.new_text))
    crlf = [found.start() - count for count, found in enumerate(re.finditer("\r\n", text))]
    spans = []
    for span in _find(plain, old, new, change.replace_all):
        start, end, new = _trimmed(plain, *span)
        if "\n" in new:
            line_end = plain.find("\n", start) if plain.find("\n", start) >= 0 else plain.rfind("\n")
            if bisect_left(crlf, line_end + 1) > bisect_left(crlf, line_end):
                new = new.replace("\n", "\r\n")
        spans.append((start + bisect_left(crlf, start), end + bisect_left(crlf, end), new))
    return spans


def _trimmed(text: str, start: int, end: int, new: str) -> Span:
    """Without what is the same at both ends, so that those lines keep their own endings."""
    head = len(os.path.commonprefix([text[start:end], new]))
    tail = len(os.path.commonprefix([text[start + head : end][::-1], new[head:][::-1]]))
    return start + head, end - tail, new[head : len(new) - tail]


def _find(text: str, old: str, new: str, every: bool) -> list[Span]:
    starts = list(islice(_occurrences(text, old, overlapping=not every), MAX_MATCHES + 1 if every else 11))
    if len(starts) > MAX_MATCHES:
        raise Failure(f"oldText matches over {MAX_MATCHES} times.")
    spans = [(start, start + len(old), new) for start in starts]
    for start in starts if "\n" in new else ():
        _refuse_shift(text, start, old, new)
    spans = spans or list(islice(_shifted(text, old, new), MAX_MATCHES if every else 11))
    if not spans:
        raise Failure(f"oldText matches nowhere. {_nearest(text, old)}")
    if len(spans) > 1 and not every:
        lines = ", ".join(str(text.count("\n", 0, start) + 1) for start, _, _ in spans[:10])
        raise Failure(
            f"oldText matches more than once, at lines {lines}{', ...' * (len(spans) > 10)}. "
            "Add the lines around it, or set replaceAll."
        )
    return spans


def _occurrences(text: str, old: str, *, overlapping: bool) -> Iterator[int]:
    position = text.find(old)
    while position >= 0:
        yield position
        position = text.find(old, position + (1 if overlapping else len(old) or 1))


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _refuse_shift(text: str, start: int, old: str, new: str) -> None:
    """A line given with too little indentation still matches, but the lines added after it would shift."""
    before = text[max(0, start - 200) : start].rpartition("\n")[2]
    one_line = "\n" not in old.rstrip("\n")
    added = [line for line in new.split("\n")[1:] if line.strip()]
    if before.isspace() and one_line and added and not added[0].startswith(before + _indent(old)):
        raise Failure("oldText lacks some of its line's indentation. Give both texts from the start of the line.")


def _shifted(text: str, old: str, new: str) -> Iterator[Span]:
    """Whole lines that differ from `old` by one constant indentation. `new` moves by the same."""
    wanted = old.removesuffix("\n").split("\n")
    lines = text.split("\n")
    stripped = "\n" + "\n".join(line.strip(" \t") for line in lines) + "\n"
    needle = "\n" + "\n".join(line.strip(" \t") for line in wanted) + "\n"
    row = seen = start = 0
    position = stripped.find(needle) if old.strip() else -1
    while position >= 0:
        skipped = stripped.count("\n", seen, position)
        start += sum(len(line) + 1 for line in lines[row : row + skipped])
        row, seen = row + skipped, position
        actual = lines[row : row + len(wanted)]
        pairs = [(_indent(ours), _indent(theirs)) for ours, theirs in zip(actual, wanted, strict=True) if ours.strip()]
        ours, theirs = (os.path.commonprefix(side) for side in zip(*pairs, strict=True))
        common = len(os.path.commonprefix([ours[::-1], theirs[::-1]]))
        ours, theirs = ours[: len(ours) - common], theirs[: len(theirs) - common]
        added = new.split("\n")
        consistent = all(a[len(ours) :] == b[len(theirs) :] for a, b in pairs)
        if not consistent or (ours and theirs) or any(line.strip() and not line.startswith(theirs) for line in added):
            raise Failure(f"oldText differs in indentation from the text at line {row + 1}. Copy it exactly.")
        moved = "\n".join(ours + line[len(theirs) :] if line.strip() else line for line in added)
        yield start, min(len(text), start + len("\n".join(actual)) + old.endswith("\n")), moved
        position = stripped.find(needle, position + len(needle) - 1)


def _nearest(text: str, old: str) -> str:
    from difflib import get_close_matches

    lines = text.split("\n")
    rows = {line.strip()[:200]: row for row, line in reversed(list(enumerate(lines[:20_000])))}
    # The first line that the file lacks is the one that is wrong.
    wanted = [line.strip()[:200] for line in old.split("\n") if line.strip()] or [""]
    near = get_close_matches(next((line for line in wanted if line not in rows), wanted[0]), rows, 1, 0.4)
    if not near:
        return "No line is close to it; read the file again."
    shown = range(max(0, rows[near[0]] - 2), min(len(lines), rows[near[0]] + 3))
    return "The nearest lines are:\n" + "\n".join(f"{row + 1}: {lines[row][:200]}" for row in shown)
