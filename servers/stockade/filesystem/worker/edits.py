"""Applying `oldText` and `newText` to a file's text. Every byte outside a match stays as it was."""

import os.path
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import islice

from stockade.calls.tool import Failure
from stockade.filesystem.arguments import Change

Span = tuple[int, int, str]  # the start and the end of the text to replace, and the new text

MAX_MATCHES = 100_000
MAX_LISTED = 10  # matches that an error names


def apply(text: str, changes: Sequence[Change], max_chars: int) -> str:
    undecodable = not text.isascii() and re.search("[\udc80-\udcff]", text)  # bytes that are not UTF-8
    for number, change in enumerate(changes, 1):
        try:
            if undecodable and not change.new_text.isascii():
                raise Failure("the file is not UTF-8, so only ASCII can be added. Convert it to UTF-8 first.")
            spans = _spans(text, change)
            growth = sum(len(new) - (end - start) for start, end, new in spans)
            if len(text) + growth > max_chars:
                raise Failure("the file would grow past what edit_file takes.")
        except Failure as failure:
            raise Failure(f"Nothing was changed. Edit {number} of {len(changes)}: {failure}") from None
        text = _replaced(text, spans)
    return text


def _replaced(text: str, spans: list[Span]) -> str:
    parts = []
    position = 0
    for start, end, new in spans:
        parts.append(text[position:start])
        parts.append(new)
        position = end
    parts.append(text[position:])
    return "".join(parts)


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n")


def _spans(text: str, change: Change) -> list[Span]:
    if not change.old_text and text:
        raise Failure("oldText is empty. To add to the end, use write_file with append.")
    if "\r" not in text:
        return _find(text, _with_lf(change.old_text), change.new_text, change.replace_all)
    # An oldText that spells out its carriage returns is matched exactly.
    if "\r" in change.old_text and change.old_text in text:
        return _find(text, change.old_text, change.new_text, change.replace_all)
    return _spans_with_crlf(text, change)


def _spans_with_crlf(text: str, change: Change) -> list[Span]:
    """Match as if every line ended in LF. New lines get the ending of the line where the change starts."""
    lf_text = _with_lf(text)
    # The positions in `lf_text` of the line feeds that had a carriage return.
    crlf = [found.start() - count for count, found in enumerate(re.finditer("\r\n", text))]
    spans = []
    for span in _find(lf_text, _with_lf(change.old_text), _with_lf(change.new_text), change.replace_all):
        start, end, new = _trimmed(lf_text, *span)
        if "\n" in new:
            line_end = lf_text.find("\n", start)
            if line_end < 0:  # the last line has no ending, so go by the one before
                line_end = lf_text.rfind("\n")
            index = bisect_left(crlf, line_end)
            if index < len(crlf) and crlf[index] == line_end:
                new = new.replace("\n", "\r\n")
        # Each carriage return before a position moves it by one in `text`.
        spans.append((start + bisect_left(crlf, start), end + bisect_left(crlf, end), new))
    return spans


def _common_suffix_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first[::-1], second[::-1]]))


def _trimmed(text: str, start: int, end: int, new: str) -> Span:
    """Shrink the span by what is the same at both ends, so that those lines keep their own endings."""
    head = len(os.path.commonprefix([text[start:end], new]))
    tail = _common_suffix_length(text[start + head : end], new[head:])
    return start + head, end - tail, new[head : len(new) - tail]


def _find(text: str, old: str, new: str, replace_all: bool) -> list[Span]:
    """Return the exact matches, or else the matches that differ only in indentation."""
    limit = MAX_MATCHES if replace_all else MAX_LISTED
    starts = list(islice(_occurrences(text, old, overlapping=not replace_all), limit + 1))
    spans = [(start, start + len(old), new) for start in starts]
    if not spans:
        spans = list(islice(_matches_with_other_indent(text, old, new), limit + 1))
    if len(spans) > MAX_MATCHES:
        raise Failure(f"oldText matches over {MAX_MATCHES} times.")
    if "\n" in new:
        for start in starts:
            _refuse_shift(text, start, old, new)
    if not spans:
        raise Failure(f"oldText matches nowhere. {_describe_nearest_lines(text, old)}")
    if len(spans) > 1 and not replace_all:
        lines = ", ".join(str(text.count("\n", 0, start) + 1) for start, _, _ in spans[:MAX_LISTED])
        if len(spans) > MAX_LISTED:
            lines += ", ..."
        raise Failure(f"oldText matches more than once, at lines {lines}. Add the lines around it, or set replaceAll.")
    return spans


def _occurrences(text: str, old: str, *, overlapping: bool) -> Iterator[int]:
    step = 1 if overlapping else max(1, len(old))
    position = text.find(old)
    while position >= 0:
        yield position
        position = text.find(old, position + step)


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _refuse_shift(text: str, start: int, old: str, new: str) -> None:
    """Refuse an `old` that lacks some of its indentation.

    It still matches, but the lines added after it would shift.
    """
    before = text[max(0, start - 200) : start].rpartition("\n")[2]
    one_line = "\n" not in old.rstrip("\n")
    added = [line for line in new.split("\n")[1:] if line.strip()]
    if before.isspace() and one_line and added and not added[0].startswith(before + _indent(old)):
        raise Failure("oldText lacks some of its line's indentation. Give both texts from the start of the line.")


def _matches_with_other_indent(text: str, old: str, new: str) -> Iterator[Span]:
    """Yield runs of whole lines that differ from `old` by one constant indentation. `new` is moved by the same."""
    if not old.strip():
        return
    wanted = old.removesuffix("\n").split("\n")
    lines = text.split("\n")
    haystack = _stripped(lines)
    needle = _stripped(wanted)
    row = 0  # of the latest match
    start = 0  # where that row starts in `text`
    previous = 0  # where that match starts in `haystack`
    position = haystack.find(needle)
    while position >= 0:
        skipped = haystack.count("\n", previous, position)
        start += sum(len(line) + 1 for line in lines[row : row + skipped])
        row += skipped
        previous = position

        actual = lines[row : row + len(wanted)]
        reindented = _reindented(new, wanted, actual)
        if reindented is None:
            raise Failure(f"oldText differs in indentation from the text at line {row + 1}. Copy it exactly.")
        end = start + len("\n".join(actual))
        if old.endswith("\n"):
            end += 1
        yield start, min(end, len(text)), reindented
        position = haystack.find(needle, position + len(needle) - 1)  # two matches can share a line feed


def _stripped(lines: list[str]) -> str:
    """Join the stripped lines with a line feed on both sides of each, so that a search finds only whole lines."""
    return "\n" + "\n".join(line.strip(" \t") for line in lines) + "\n"


def _reindented(new: str, given: list[str], actual: list[str]) -> str | None:
    """Indent `new` as `given` must be indented to become `actual`.

    Return None if the lines would not all move alike.
    """
    actual_indents = []
    given_indents = []
    for actual_line, given_line in zip(actual, given, strict=True):
        if actual_line.strip():
            actual_indents.append(_indent(actual_line))
            given_indents.append(_indent(given_line))
    actual_margin = os.path.commonprefix(actual_indents)
    given_margin = os.path.commonprefix(given_indents)
    shared = _common_suffix_length(actual_margin, given_margin)
    to_add = actual_margin[: len(actual_margin) - shared]
    to_remove = given_margin[: len(given_margin) - shared]
    if to_add and to_remove:  # such as tabs for spaces
        return None
    for actual_indent, given_indent in zip(actual_indents, given_indents, strict=True):
        if actual_indent.removeprefix(to_add) != given_indent.removeprefix(to_remove):
            return None

    moved = []
    for line in new.split("\n"):
        if not line.strip():
            moved.append(line)
        elif line.startswith(to_remove):
            moved.append(to_add + line.removeprefix(to_remove))
        else:
            return None
    return "\n".join(moved)


def _describe_nearest_lines(text: str, old: str) -> str:
    from difflib import get_close_matches

    lines = text.split("\n")
    first_rows: dict[str, int] = {}
    for row, line in enumerate(lines[:20_000]):
        first_rows.setdefault(line.strip()[:200], row)
    wanted = [line.strip()[:200] for line in old.split("\n") if line.strip()] or [""]
    # The first line that the file lacks is the one that is wrong.
    wrong = next((line for line in wanted if line not in first_rows), wanted[0])
    near = get_close_matches(wrong, first_rows, n=1, cutoff=0.4)
    if not near:
        return "No line is close to it; read the file again."
    middle = first_rows[near[0]]
    shown = range(max(0, middle - 2), min(len(lines), middle + 3))
    return "The nearest lines are:\n" + "\n".join(f"{row + 1}: {lines[row][:200]}" for row in shown)
